"""The `token-heads`, `lora`, `experts` and `trainers` suites, at tiny sizes."""

import json

import pytest
import torch

from liger_ops.__main__ import main
from liger_ops.bench import cli, experts, lora, products, token_heads, trainers
from tests.bench.test_bench import HostProbe
from tests.bench.test_bench_steps import TINY

pytest.importorskip("trl")


def run_and_reload(suite, folder, monkeypatch, capsys, *flags):
    """The suite's cases. Its table must be the same when it is made from the saved file."""
    monkeypatch.setattr(cli, "open_probe", HostProbe)
    path = folder / "results.json"
    assert main(["bench", "--suite", suite, "--json", str(path), *flags]) == 0
    printed = capsys.readouterr().out
    assert main(["bench", "--load", str(path)]) == 0
    assert printed.endswith(capsys.readouterr().out)
    return json.loads(path.read_text())[suite]


def test_token_heads_are_checked_against_trl(tmp_path, monkeypatch, capsys, reference):
    monkeypatch.setattr(token_heads, "SHAPES", [token_heads.Shape(16, 8, 64, 12)])
    monkeypatch.setattr(products, "ROUNDS", 1)
    monkeypatch.setattr(token_heads, "find_spec", lambda name: name == "trl")
    # In Inductor's place, a peer that doubles its first result.
    monkeypatch.setattr(torch, "compile", lambda f, **_: lambda *a: (2 * f(*a)[0], *f(*a)[1:]))
    cases = run_and_reload("token-heads", tmp_path, monkeypatch, capsys)
    outcomes = [{n: "us" in t for n, t in case["implementations"].items()} for case in cases]
    with_peers = {"ours": True, "TRL": True, "inductor": False}
    assert outcomes == [with_peers, with_peers, {"ours": True}, with_peers]


def test_max_autotune_is_a_peer_on_request(tmp_path, monkeypatch, capsys, reference):
    def fake_compile(formula, mode, **_):
        scale = 2 if mode == "max-autotune-no-cudagraphs" else 1
        return lambda *args: [scale * result for result in formula(*args)]

    monkeypatch.setattr(token_heads, "SHAPES", [token_heads.Shape(16, 8, 64, 12)])
    monkeypatch.setattr(token_heads, "KINDS", token_heads.KINDS[:1])
    monkeypatch.setattr(products, "ROUNDS", 1)
    monkeypatch.setattr(token_heads, "find_spec", lambda name: None)
    monkeypatch.setattr(torch, "compile", fake_compile)
    [case] = run_and_reload("token-heads", tmp_path, monkeypatch, capsys, "--max-autotune")
    outcomes = {name: "us" in timing for name, timing in case["implementations"].items()}
    assert outcomes == {"ours": True, "inductor": True, "inductor, max-autotune": False}


def test_lora_layers_are_checked_against_peft(tmp_path, monkeypatch, capsys, reference):
    for name, size in {"TOKENS": 9, "HIDDEN": 64, "KEYS": 32, "INTERMEDIATE": 64}.items():
        monkeypatch.setattr(lora, name, size)
    monkeypatch.setattr(products, "ROUNDS", 1)
    monkeypatch.setattr(torch, "compile", lambda f, **_: lambda x: [2 * y for y in f(x)])
    for case in run_and_reload("lora", tmp_path, monkeypatch, capsys):
        outcomes = {name: "us" in timing for name, timing in case["implementations"].items()}
        assert outcomes == {"ours": True, "peft": True, "peft, inductor": "dropout" in case["case"]}


def test_experts_are_checked_against_transformers(tmp_path, monkeypatch, capsys, reference):
    layers = [layer._replace(experts=4, top_k=2, hidden=128, inner=64) for layer in experts.LAYERS]
    cases = [*(experts.Case(layer, 9) for layer in layers), experts.Case(layers[0], 9, lora=True)]
    monkeypatch.setattr(experts, "CASES", cases)
    monkeypatch.setattr(products, "ROUNDS", 1)
    monkeypatch.setattr(experts, "find_spec", lambda name: name == "peft")
    monkeypatch.setattr(torch, "compile", lambda f, **_: lambda *inputs: 2 * f(*inputs))
    for case in run_and_reload("experts", tmp_path, monkeypatch, capsys):
        ours, triton, stock, *compiled = case["implementations"].values()
        assert "us" in triton and len(compiled) == ("LoRA" not in case["case"])
        assert all("differ" in timing["failed"] for timing in compiled)
        assert 9 * 2 * 128 * 2 <= ours["saved_bytes"] < stock["saved_bytes"]


def test_trainers_reach_the_same_loss(tmp_path, monkeypatch, capsys, reference):
    jobs = [trainers.Job(method, TINY, steps=2, longest=32) for method in ("SFT", "DPO")]
    monkeypatch.setattr(trainers, "JOBS", jobs)
    monkeypatch.setattr(trainers, "_UNTIMED_STEPS", 1)
    monkeypatch.setattr(trainers, "SETUPS", {"stock": None, "ours": {}})
    for case in run_and_reload("trainers", tmp_path, monkeypatch, capsys):
        stock, ours = case["implementations"].values()
        assert ours["loss"] == pytest.approx(stock["loss"], rel=0.01)
        assert min(stock["tokens_per_s"], ours["tokens_per_s"]) > 0
