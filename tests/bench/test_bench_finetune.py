"""The benchmarks on uneven batches, on tiny models, and the example that uses the Trainer."""

import json
import runpy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import liger_ops
from liger_ops.__main__ import main
from liger_ops.bench import cli, finetune, steps, varlen
from liger_ops.bench.finetune import SETUPS, WORKLOADS, Task, Workload
from liger_ops.bench.steps.report import check
from tests.bench.test_bench_steps import QUICK, TINY
from tests.support.doc_samples import ROOT, documented


@pytest.mark.parametrize("workload", WORKLOADS[:2], ids=lambda workload: workload.name)
def test_every_set_up_gets_the_same_conversations(workload):
    shapes = set()
    for index in range(8):
        standard, flat = workload.batch(index), workload.batch(index, flattened=True)
        real = standard.get("attention_mask", torch.ones_like(standard["labels"])).bool()
        for name in ("input_ids", "labels"):
            assert torch.equal(standard[name][real], flat[name][0])
        assert (standard["labels"][~real] == -100).all()
        assert (flat["labels"][0, flat["cu_seq_lens_q"][:-1]] == -100).all()
        assert real.sum() == workload.real_tokens(index) == flat["cu_seq_lens_q"][-1]
        assert 0.2 < (flat["labels"] == -100).float().mean() < 0.6
        shapes.add(tuple(flat["cu_seq_lens_q"].tolist()))
        assert real.shape == (1, 8192) if workload.packed else len(real) == 8
    assert len(shapes) == 8


def test_the_command_times_checks_saves_and_charts(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    chat = Workload(TINY, longest=32)
    lora, run_tasks = replace(chat, lora=True, optimizer=True), steps.run_tasks
    few = [(chat, "eager"), (chat, "patched, torch.compile"), (lora, "eager"), (lora, "patched")]

    def run_few(tasks, jobs, settings, *rest):
        assert {task.variant.name for task in tasks} >= {"expert", "patched, compile=True"}
        return run_tasks([Task(w, SETUPS[name]) for w, name in few], jobs, QUICK, *rest)

    monkeypatch.setattr(cli, "open_probe", lambda: SimpleNamespace(device=torch.device("cpu")))
    monkeypatch.setattr(cli, "find_spec", lambda name: True)
    monkeypatch.setattr(steps, "run_tasks", run_few)
    path, chart = tmp_path / "run.json", tmp_path / "run.png"
    flags = ["--suite", "finetune", "--jobs", "2", "--json", str(path), "--chart", str(chart)]
    assert main(["bench", *flags]) == 0
    printed, results = capsys.readouterr().out, json.loads(path.read_text())
    runs = results["finetune"]
    assert [check(run, runs) for run in runs] == ["reference", "ok"] * 2
    assert runs[0]["tokens"] == sum(map(chat.real_tokens, range(8))) / 8
    assert f"{finetune.report.tokens_per_second(runs[1]):,.0f}" in printed
    assert f"{runs[3]['ms'] / runs[3]['products_ms']:.2f}" in printed
    assert runs[1]["graph_breaks"] == 0 and chart.read_bytes().startswith(b"\x89PNG")
    assert main(["bench", "--load", str(path)]) == 0 and capsys.readouterr().out == printed

    runs[1]["gradient_norm"] *= 1.1
    assert not finetune.report.succeeded(runs)
    del runs[1]["tokens"]
    path.write_text(json.dumps(results))
    assert main(["bench", "--load", str(path)]) == 2 and "damaged" in capsys.readouterr().err


def test_the_varlen_suite_checks_before_it_times(monkeypatch, reference):
    def functions(lengths, window, device, max_autotune):
        offsets = torch.tensor([0, *lengths]).cumsum(0).int()
        return {
            name: lambda *heads, w=w: liger_ops.varlen_attention(*heads, offsets, 64, window=w)
            for name, w in (("ours", window), ("same", window), ("wrong", 2))
        }

    for name, value in {
        "TOKENS": 64,
        "LM_HEAD": (8, 32),
        "REPEATS": 1,
        "_attention_functions": functions,
    }.items():
        monkeypatch.setattr(varlen, name, value)
    probe = SimpleNamespace(device=torch.device("cpu"), device_us=lambda work, _: len(work()))
    *attention, head = varlen.measure(probe)
    assert [row[1:] for row in varlen.rows(attention)[1:]] == [["4", "4", "failed", "1.00"]] * 4
    assert varlen.rows([head])[1][1:] == ["3", "3", "1.00"]


def test_finetune_example(capsys, reference, monkeypatch):
    _, script, *flags = documented("python examples/finetune.py")
    example = runpy.run_path(str(ROOT / script))["main"]
    example.__globals__["ON_GPU"] = False  # which keeps the model tiny
    example([flag for flag in flags if flag != "--compile"] + ["--steps", "2"])
    stock, patched = (line.split() for line in capsys.readouterr().out.splitlines()[-2:])
    assert (stock[0], patched[0]) == ("stock", "patched")
    assert float(patched[1].replace(",", "")) > 0
    assert float(patched[3]) == pytest.approx(float(stock[3]), abs=0.01)
