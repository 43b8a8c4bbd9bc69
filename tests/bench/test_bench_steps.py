"""The benchmark of whole steps, on tiny models, and the example that draws loss curves."""

import gc
import json
import os
import runpy
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from liger_ops.__main__ import main
from liger_ops.bench import cli, finetune, steps, table
from liger_ops.bench.results import load, new_results, save
from liger_ops.bench.steps import MODELS, Settings, Task, Variant, patched, report, runner
from tests.support.doc_samples import ROOT, documented

pytest.importorskip("transformers")

SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "num_hidden_layers": 1,
}
TINY = replace(MODELS["Llama-3.2-1B"], config=MODELS["Llama-3.2-1B"].config | SMALL)
QUICK = Settings(device="cpu", batch=(2, 8), backend="aot_eager", warm_up=0, rounds=1, steps=1)


@pytest.fixture
def quick_workers(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def die(_):
    os._exit(3)


def fail(_):
    raise ValueError("no good")


def hang(_):
    time.sleep(600)


def spoil(model):
    model.model.norm.weight.detach().mul_(2)


def break_graph(model):
    model.model.norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())


def inspect_worker(training):
    """When the turn ended, what the batch held, how many models are alive, and Inductor's mode."""
    gc.unfreeze()
    models = sum(type(each) is type(training.model) for each in gc.get_objects())
    found = {"time": time.time(), "inputs": sorted(training.batch), "models": models}
    return found | {"tunes": torch._inductor.config.coordinate_descent_tuning}


def test_workers_compile_together_and_take_turns(tmp_path, quick_workers):
    variants = [
        Variant("eager", after=inspect_worker),
        Variant("patched + compiled", patched(), compiled=True, after=inspect_worker),
        Variant("broken", break_graph, compiled=True, after=fail),
        Variant("padded", patched(), padded=True, after=inspect_worker, max_autotune=True),
        Variant("spoilt", spoil, after=die),
        Variant("dies", die, compiled=True),
        Variant("raises", fail),
    ]
    path, lines = tmp_path / "steps.json", []

    def progress(line):
        lines.append((line.split()[0], len(load(path)["steps"]) if path.exists() else 0))

    tasks = [Task(TINY, variant) for variant in variants]
    results = steps.run_tasks(tasks, 3, QUICK, path, progress=progress)
    records = results["steps"]
    eager, ours, broken, padded, spoilt, dies, raises = records
    assert load(path) == results
    assert lines == [("prepared", 0)] * 7 + [("timed", saved) for saved in range(1, 8)]
    checks = ["reference", "ok", "ok", "unchecked", "WRONG", "failed", "failed"]
    assert [report.check(record, records) for record in records] == checks
    assert (ours["graph_breaks"], ours["graphs"]) == (0, 1)
    assert broken["graph_breaks"] > 0
    assert eager["hook"]["time"] < ours["hook"]["time"] < padded["hook"]["time"]
    assert "attention_mask" in set(padded["hook"]["inputs"]) - set(eager["hook"]["inputs"])
    assert padded["hook"]["models"] == 1  # the dry run's model would count towards the peak
    assert padded["hook"]["tunes"] and not ours["hook"]["tunes"]
    assert broken["hook_failed"] == raises["failed"] == "ValueError: no good"
    assert spoilt["hook_failed"] == dies["failed"] == "the worker died with exit code 3"
    assert not report.succeeded(records)


def test_a_worker_that_hangs_is_stopped():
    tasks = [Task(TINY, Variant("hangs", before=hang))]
    [record] = steps.run_tasks(tasks, 2, replace(QUICK, compile_timeout=0.5))["steps"]
    assert record["failed"] == "the worker ran out of time"


def test_max_autotune_doubles_only_the_compiled_peers():
    tasks = [*steps.default_tasks(MODELS.values()), *finetune.default_tasks(finetune.WORKLOADS)]
    added = [task.variant for task in steps.with_max_autotune(tasks) if task not in tasks]
    names = {"torch.compile, max-autotune", "each layer compiled, max-autotune"}
    assert {variant.name for variant in added} == names
    assert all(variant.max_autotune for variant in added)
    tuned = step("torch.compile, max-autotune", 110, 20, stock=True)
    *_, row = report.ratio_rows([*PEERS, tuned, step("patched", 100, 10)])
    assert row[2:] == [tuned["variant"], "1.100x", "0.500x"]


def test_jobs_limits_the_models_that_compile_at_once():
    tasks = steps.default_tasks(MODELS.values())
    waves = list(runner._waves(tasks, 5))
    assert [task for wave in waves for task in wave] == tasks
    assert [sum(task.variant.compiled for task in wave) for wave in waves] == [5, 5, 2]


@pytest.mark.parametrize(
    ("name", "layers", "parameters"),
    [
        ("Llama-3.2-1B", 16, 1_235_814_400),
        ("Llama-3-8B", 32, 8_030_261_248),
        ("Gemma-3-1B", 26, 999_885_952),
        ("Qwen3-0.6B", 28, 596_049_920),
    ],
)
def test_models_have_their_published_sizes(name, layers, parameters):
    from transformers import AutoConfig, AutoModelForCausalLM

    model = MODELS[name]
    config = AutoConfig.for_model(model.model_type, **model.config | {"num_hidden_layers": layers})
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(config).num_parameters() == parameters


def step(variant, ms, gib, **fields):
    return {
        "model": "M",
        "layers": 2,
        "batch": [4, 2048],
        "variant": variant,
        "padded": False,
        "stock": variant in ("eager", "torch.compile"),
        "compiled": "compile" in variant,
        "ms": ms,
        "peak_bytes": gib * 2**30,
        "first_step_s": 1.0,
        "graph_breaks": 0,
        "loss": 12.0,
        "gradient_norm": 3.0,
        **fields,
    }


PEERS = [step("eager", 150, 30), step("torch.compile", 120, 20), step("liger-kernel", 130, 10)]


@pytest.mark.parametrize(
    ("ours", "over_compiled", "over_liger_kernel"),
    [
        (step("patched + compiled", 100, 9), ["1.200x", "0.450x"], ["1.300x", "0.900x"]),
        (step("patched + compiled", 115, 10), ["1.043x", "0.500x"], ["1.130x", "1.000x"]),
        (step("patched", 129, 9), ["0.930x", "0.450x"], ["1.008x", "0.900x"]),
        (step("patched", 131, 11), ["0.916x", "0.550x"], ["0.992x", "1.100x"]),
    ],
)
def test_speed_and_memory_are_compared_with_each_peer(ours, over_compiled, over_liger_kernel):
    _, *rows = report.ratio_rows([*PEERS, ours])
    assert rows == [
        ["M, 2 layers", ours["variant"], "torch.compile", *over_compiled],
        ["M, 2 layers", ours["variant"], "liger-kernel", *over_liger_kernel],
    ]


@pytest.mark.parametrize(
    ("ours", "check"),
    [
        (step("patched + compiled", 100, 9, loss=12.1), "WRONG"),
        (step("patched + compiled", 100, 9, gradient_norm=float("nan")), "WRONG"),
        (step("patched + compiled", 100, 9, padded=True), "unchecked"),
        (step("patched", 1, 1, failed="no good"), "failed"),
    ],
)
def test_a_step_that_is_not_known_to_be_right_gets_no_ratios(ours, check):
    assert report.check(ours, [*PEERS, ours]) == check
    _, *rows = report.ratio_rows([*PEERS, ours])
    assert rows == []


def test_a_wrong_peer_and_unmeasured_memory_are_not_compared():
    wrong = step("liger-kernel", 1, 1, loss=1.0)
    _, row = report.ratio_rows([step("torch.compile", 120, 0), wrong, step("patched", 100, 0)])
    assert row == ["M, 2 layers", "patched", "torch.compile", "1.200x", "-"]


def test_the_command_times_saves_and_loads(tmp_path, monkeypatch, capsys):
    def run_tasks(tasks, jobs, settings, path, results, progress):
        assert {(task.model.name, task.model.layers) for task in tasks} == {("Qwen3-0.6B", 2)}
        results["steps"] = [*PEERS, step("patched", 131, 9)]
        save(results, path)

    monkeypatch.setattr(cli, "open_probe", lambda: SimpleNamespace(device=torch.device("cpu")))
    monkeypatch.setattr(steps, "run_tasks", run_tasks)
    path = str(tmp_path / "steps.json")
    flags = ["--suite", "steps", "--model", "Qwen3-0.6B", "--layers", "2", "--jobs", "2"]
    assert main(["bench", *flags, "--json", path, "--markdown"]) == 0
    printed = capsys.readouterr().out
    assert "### Training step" in printed and "0.992x |" in printed
    assert main(["bench", "--load", path, "--markdown"]) == 0
    assert capsys.readouterr().out == printed


def test_files_without_steps_load_and_damaged_ones_do_not(tmp_path, capsys):
    path = tmp_path / "old.json"
    save(new_results({}), path)
    assert "step" not in table.render(load(path))
    path.write_text(json.dumps(new_results({}) | {"steps": [step("eager", "fast", 1)]}))
    assert main(["bench", "--load", str(path)]) == 2
    assert "damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layers 2", "need --suite steps"),
        ("--suite steps --op rope", "do not apply"),
        ("--suite steps", "needs transformers"),
    ],
)
def test_mistakes_are_explained(flags, message, monkeypatch, capsys):
    monkeypatch.setattr(cli, "find_spec", lambda name: None)
    assert main(["bench", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("lora", [[], ["--lora"]], ids=["full", "lora"])
def test_loss_curve_example(lora, tmp_path, capsys, reference, without_inductor, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    _, script, *flags = documented("python examples/loss_curve.py")
    flags += lora
    runpy.run_path(str(ROOT / script))["main"]([*flags, "--steps", "2", "--layers", "1"])
    assert float(capsys.readouterr().out.split("largest gap")[1].split()[0]) < 0.02
    assert Path("loss_curve.png").read_bytes().startswith(b"\x89PNG")
