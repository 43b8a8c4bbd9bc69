"""The whole benchmark at tiny shapes. Without a GPU, only the device's timer is replaced."""

import contextlib
import fcntl
import json
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pytest
import torch

import liger_ops
from liger_ops.__main__ import main
from liger_ops.bench import cli, results
from liger_ops.bench.probe import CudaProbe
from liger_ops.bench.single_ops import measure, peers, screening, suites, trial, warm, worker
from liger_ops.bench.single_ops.device_lock import DeviceLock
from liger_ops.bench.single_ops.ops import OPS
from liger_ops.bench.single_ops.record import Case

# A tiny size for each dimension, by its name. Any other gets 8.
TINY = {"ROWS": 6, "WIDTH": 40, "VOCABULARY": 20, "HIDDEN": 16, "TOKENS": 12, "GROUPS": 2}
TINY |= {"BATCH": 2, "LENGTH": 3, "Q_HEADS": 3, "K_HEADS": 1, "HEAD_SIZE": 16}


def tiny(op):
    return tuple(TINY.get(name, 8) for name in OPS[op].dims.split("x"))


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class HostProbe:
    device = torch.device("cpu")

    def device_us(self, work, host_us):
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) * 1e6

    def peak_bytes(self, work):
        work()
        return 2**20

    def free_bytes(self):
        return 2**34


@pytest.fixture
def bench(monkeypatch, capsys, tmp_path, device):
    """Runs the command in an empty directory, and returns its status and output."""
    if device.type == "cpu":
        monkeypatch.setattr(cli, "open_probe", HostProbe)
    monkeypatch.setattr(measure, "REPEATS", 3)
    monkeypatch.setattr(measure, "HOST_CALLS", 2)
    monkeypatch.chdir(tmp_path)

    def run(arguments):
        with liger_ops.use_reference(device.type == "cpu"):
            status = main(["bench", *arguments.split()])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def tiny_suites(monkeypatch):
    for name in suites.SUITES:
        cases = [replace(case, shape=tiny(case.op)) for case in suites.SUITES[name]]
        monkeypatch.setitem(suites.SUITES, name, list({c.op: c for c in cases}.values()))


def replace_eager(monkeypatch, function):
    build = peers.build
    monkeypatch.setattr(peers, "build", lambda i, op: function if i == "eager" else build(i, op))


def test_default_run_and_its_reports(bench, tiny_suites, tmp_path):
    status, table, progress = bench("--impl ours eager aten --json run.json")
    assert status == 0
    assert "failed" not in table
    assert "geometric mean of 13" in table
    assert "timed 15/15" in progress
    saved = results.load(tmp_path / "run.json")
    assert saved["format"] == 1
    # Released readers of format 1 refuse a case that lacks these fields.
    assert all(case["bar"] is case["memory_bar"] is None for case in saved["cases"])
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]

    assert bench("--load run.json") == (0, table, "")
    assert "\n| rms_norm 6x40 bf16 " in bench("--load run.json --markdown").out
    pytest.importorskip("matplotlib")
    assert bench("--load run.json --chart run.png").status == 0
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_every_other_op_is_in_a_further_suite(bench, tiny_suites, tmp_path):
    status, table, _ = bench("--suite hybrid vision --impl ours eager aten --json run.json")
    assert status == 0
    assert "failed" not in table
    timed = {case["op"] for case in results.load(tmp_path / "run.json")["cases"]}
    assert timed == set(OPS) - {c.op for name in suites.DEFAULT_SUITES for c in suites.SUITES[name]}
    assert "timed 2/2" in bench("--op dyt swiglu --impl ours").err


def work_under_test_settings(vec_isa_ok, *args):
    """A worker with the test process's Inductor settings, which may not compile while it times."""
    from torch._inductor import config

    from tests import conftest  # noqa: F401

    config.cpp.vec_isa_ok, measure.REPEATS = vec_isa_ok, 3
    worker.measure_case = torch.compiler.set_stance("fail_on_recompile")(worker.measure_case)
    worker.work(*args)


def test_workers_time_what_they_have_compiled(bench, monkeypatch):
    from torch._inductor import config

    monkeypatch.setattr(warm, "work", partial(work_under_test_settings, config.cpp.vec_isa_ok))
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    status, table, progress = bench("--op rope --shape 2x3x3x1x16 --impl ours inductor --jobs 1")
    assert status == 0
    assert "failed" not in table
    assert "compiled 1/1 rope 2x3x3x1x16 bf16\n" in progress


def test_a_worker_that_faults_or_dies_is_replaced(bench, monkeypatch):
    def work(connection, implementations, *_):
        while True:
            method, case, *crashed = connection.recv()
            if method == "prepare":
                faults = case.shape[0] == 3
                connection.send(({"eager": "no room", "ours": "bad address"}, faults))
            elif case.shape[0] == 4:
                os._exit(1)
            else:
                reason = f"crashed: {crashed[0]}"
                connection.send((measure.failed_case(case, implementations, reason), False))

    forking = multiprocessing.get_context("fork")
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: forking)
    monkeypatch.setattr(warm, "work", work)
    monkeypatch.setattr(warm, "_EXIT_SECONDS", 0.0)
    status, table, progress = bench("--op swiglu --shape 4x8 3x8 2x8 --impl ours --jobs 1")
    assert status == 1
    assert "compiled 3/3 swiglu 2x8 bf16; eager: no room" in progress
    assert "4x8 bf16: not run: the worker died" in table
    assert "3x8 bf16: not run: crashed: {'ours': 'bad address'}" in table
    assert "2x8 bf16: not run: crashed: {}" in table


def test_only_long_products_far_behind_the_best_are_timed_once(monkeypatch):
    monkeypatch.setattr(screening, "_second_run_ms", lambda run: run())
    screen, repeated = screening.Screen(), []
    benchmark = screen.timing(lambda run: repeated.append(run()) or run())

    def time_all(*times):
        assert [benchmark(lambda ms=ms: ms) for ms in times] == list(times)

    screen.choice()(time_all)(10, 16, 14, 4, 7)
    screen.choice()(time_all)(30, 0.5, 5)
    time_all(2, 9)
    assert repeated == [10, 14, 4, 30, 0.5, 5, 2, 9]


def test_the_device_lock_is_let_go_and_taken_back(tmp_path):
    def is_free():
        with (tmp_path / "lock").open() as file, contextlib.suppress(BlockingIOError):
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB) is None
        return False

    lock = DeviceLock(tmp_path / "lock", torch.device("cpu"))
    with lock.held():
        with lock.held(False):
            assert is_free() and not lock.held()(is_free)() and is_free()
        with ThreadPoolExecutor() as pool:
            assert not pool.submit(lock.held(False)(is_free)).result()
        assert not is_free()
    assert is_free()


@pytest.mark.gpu
def test_liger_kernel_passes_the_check(bench, tiny_suites):
    pytest.importorskip("liger_kernel")
    assert (
        "failed" not in bench("--suite ops fused head host hybrid vision --impl liger-kernel").out
    )


@pytest.mark.gpu
def test_probe_hides_host_time():
    probe, x = CudaProbe(), torch.ones(8, device="cuda")

    def slow_to_launch():
        time.sleep(1e-3)
        x.add_(1)

    assert min(probe.device_us(slow_to_launch, host_us=2000) for _ in range(20)) < 500
    assert probe.peak_bytes(lambda: x.new_empty(2**18)) == 2**20


@pytest.mark.parametrize(
    ("peer", "message"),
    [
        (lambda gate, up: gate * up, "wrong result"),
        (lambda gate, up: gate * up * torch.nan, "wrong result"),
        (lambda gate, up: gate.sigmoid().detach() * gate * up, "wrong result"),
        (lambda gate, up: gate[:1] * up[:1], "ValueError: shape"),
        (lambda gate, up: 1 / 0, "ZeroDivisionError"),
    ],
    ids=["result", "nan", "gradient", "shape", "crash"],
)
def test_bad_peer_is_shown_as_failed(peer, message, bench, monkeypatch):
    replace_eager(monkeypatch, peer)
    status, table, _ = bench("--op swiglu --shape 6x40 --impl ours eager")
    assert status == 0
    assert f"Failed: eager on swiglu 6x40 bf16: {message}" in table
    assert "geometric mean" not in table


def test_our_failure_sets_the_status(bench, monkeypatch):
    monkeypatch.setattr(liger_ops, "swiglu", torch.mul)
    assert bench("--op swiglu --shape 6x40 --impl ours").status == 1


def test_case_that_cannot_be_set_up_is_reported(bench, monkeypatch):
    def too_large(inputs):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(measure, "expected", too_large)
    status, table, _ = bench("--op swiglu --shape 6x40 --impl ours")
    assert status == 1
    assert "not run: OutOfMemoryError: no room" in table


def test_killed_run_keeps_finished_cases(bench, monkeypatch, tmp_path):
    def interrupted_on_wide_rows(gate, up):
        if gate.shape[1] > 8:
            raise KeyboardInterrupt
        return OPS["swiglu"].eager(gate, up)

    replace_eager(monkeypatch, interrupted_on_wide_rows)
    assert bench("--op swiglu --shape 2x8 2x16 --impl eager --json run.json").status == 130
    assert [case["shape"] for case in results.load(tmp_path / "run.json")["cases"]] == [[2, 8]]


def test_overwriting_peer_gets_restored_copies(monkeypatch, device):
    seen = []

    def overwrites(q, k, cos, sin):
        seen.append((q.detach().clone(), q.stride()))
        q.data.zero_()
        return q * 1, k * 1

    monkeypatch.setattr(peers, "build", lambda implementation, op: overwrites)
    inputs = trial.make_inputs(Case("rope", tiny("rope")), device)
    run = trial.Trial("liger-kernel", inputs)
    for _ in range(2):
        run.prepare()
        run.forward()
    q, *_ = inputs.args
    assert q.any()
    assert q.transpose(1, 2).is_contiguous()
    assert inputs.upstream[0].stride() == q.stride()
    assert all(torch.equal(value, q) and strides == q.stride() for value, strides in seen)


@pytest.mark.parametrize("op", [name for name, op in OPS.items() if op.row_args])
def test_loss_reference_is_the_same_in_chunks(op, monkeypatch, device):
    inputs = trial.make_inputs(Case(op, tiny(op), dtype="fp32"), device)
    whole = trial.expected(inputs)
    monkeypatch.setattr(trial, "_LOSS_CHUNK_ROWS", 5)
    torch.testing.assert_close(trial.expected(inputs), whole)


def test_summary_arithmetic(bench, tmp_path):
    def case(rows, **times):
        extras = {"host_forward_us": 1, "host_backward_us": 1, "extra_bytes": 0, "error": 0}
        return {
            "op": "rms_norm",
            "shape": [rows, 8],
            "dtype": "bf16",
            "kind": "device",
            "floor": {"kind": "copy", "forward_us": 30, "backward_us": 50},
            "implementations": {
                name: {"forward_us": 40, "backward_us": total - 40, **extras}
                for name, total in times.items()
            },
        }

    cases = [case(1, ours=100, eager=900, aten=800), case(2, ours=200, eager=100), {"kind": "new"}]
    results.save({**results.new_results({}), "cases": cases}, tmp_path / "run.json")
    table = " ".join(bench("--load run.json").out.split())
    assert "80.0% 8.00x" in table
    assert "40.0% 0.50x" in table
    assert "2.00x the speed" in table
    assert "Lost: rms_norm 2x8 bf16, 100% slower" in table


def test_every_suite_is_well_formed():
    for cases in suites.SUITES.values():
        for case in cases:
            assert len(case.shape) == len(tiny(case.op))
            trial.make_inputs(case, torch.device("meta"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shape 4x4", "--shape needs --op"),
        ("--op rope --shape 4x4", "BATCHxLENGTH"),
        ("--op rope --shape 1x2x2x2x7", "even"),
        ("--op rope --suite head", "no case of rope"),
        ("--json kept", "--force"),
        ("--json . --force", "not a regular file"),
        ("--json missing/run.json", "not a writable directory"),
        ("--chart run.svg", ".png"),
        ("--load kept --chart kept --force", "different files"),
        ("--load kept --op rope", "no --op"),
        ("--load missing", "cannot read"),
        ("--load kept", "not JSON"),
    ],
)
def test_bad_request_is_refused(arguments, message, bench, tmp_path):
    (tmp_path / "kept").write_text("precious")
    status, _, error = bench(arguments)
    assert status == 2
    assert message in error
    assert (tmp_path / "kept").read_text() == "precious"


@pytest.mark.parametrize(
    ("content", "message"),
    [([], "does not hold"), ({"format": 2}, "format 2"), ({"format": 1}, "damaged")],
)
def test_foreign_json_is_refused(content, message, bench, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(content))
    assert message in bench("--load run.json").err


def test_says_when_there_is_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench"]) == 2
    assert "needs a CUDA GPU" in capsys.readouterr().err
