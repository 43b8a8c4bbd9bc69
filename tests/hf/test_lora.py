"""peft's LoRA layers run as ops, and keep everything that peft lets a user do with them.

Dropout draws for each token, so tests of it take packed batches, from which no padding is removed.
"""

import copy
import io
import warnings
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
from peft.helpers import rescale_adapter_scale
from torch import nn

import liger_ops
from tests.support.fresh_process import python

from .adapters import (
    changed_pair,
    compare_and_count,
    either_order,
    lora,
    lora_calls,
    lora_config,
    seeded_step,
)
from .families import batch, build
from .steps import Compiled, assert_as_accurate, assert_same, compare, cpu_only, kinds

# One layer of a Llama: q, k and v, then o, then the MLP.
FUSED = {3: 1, 1: 1, "mlp": 1}
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
UP_PROJ = "base_model.model.model.layers.0.mlp.up_proj"
no_warning = pytest.mark.filterwarnings("error:patch")


def llamas(change=None, order="patch last", options=None, device="cpu"):
    return changed_pair(
        "llama", order, change or lora(), options, device=device, num_hidden_layers=1
    )


def lora_entries(entries):
    return [entry for entry in entries if entry.kind == "lora"]


@cpu_only
@no_warning
@either_order
@pytest.mark.parametrize(
    ("name", "calls"),
    [("llama", FUSED), ("qwen3", FUSED), ("qwen2", FUSED), ("phi3", {1: 4}), ("gemma2", FUSED)],
)
def test_projections_of_one_input_run_together(name, calls, order):
    stock, patched = changed_pair(name, order, lora(lora_dropout=0.2))
    assert compare_and_count(patched, stock, batch("packed")) == {
        k: 2 * n for k, n in calls.items()
    }


@cpu_only
@either_order
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_no_layer_is_left_in_modules_that_are_not_edited(name, order):
    stock, patched = changed_pair(name, order, lambda m: peft.get_peft_model(m, lora_config()))
    counts = compare_and_count(patched, stock, batch())
    layers = sum(isinstance(module, peft.tuners.lora.Linear) for module in patched.modules())
    assert sum(size * counts[size] for size in (1, 2, 3)) == layers
    assert counts["own"] == (layers if name == "gpt2" else 0)


@no_warning
@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["plain", "autocast"])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_fp32_adapters_beside_a_bf16_base(dropout, autocast, device):
    stock, patched = llamas(lambda m: lora(r=8, lora_dropout=dropout)(m.bfloat16()), device=device)
    exact, inputs = copy.deepcopy(stock).float(), batch("packed", device)
    actual = seeded_step(patched, inputs, autocast)
    assert_as_accurate(actual, seeded_step(stock, inputs, autocast), seeded_step(exact, inputs))
    assert "lora_linear" in actual.ops


@no_warning
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(reentrant, device, kernels):
    stock, patched = llamas(lora(lora_dropout=0.2), device=device)
    for model in (stock, patched):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    inputs = {**batch("packed", device), "use_cache": False}
    torch.manual_seed(2)
    # Without the recorder, which would take the ops off their eager route.
    patched(**inputs).loss.backward()
    expected = seeded_step(stock, inputs)
    gradients = {n: p.grad for n, p in patched.named_parameters() if p.grad is not None}
    assert_same(expected._replace(values={**expected.values, **gradients}), expected)
    assert gradients.keys() == expected.values.keys() - {"loss"}


@cpu_only
@no_warning
@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({"use_rslora": True, "lora_alpha": 3}, FUSED),
        ({"rank_pattern": {"k_proj": 2, "up_proj": 7}, "alpha_pattern": {"v_proj": 1}}, FUSED),
        ({"targets": ["q_proj", "v_proj"]}, {2: 1}),
        ({"targets": ["gate_proj", "down_proj"]}, {1: 2}),
        ({"bias": "all"}, FUSED),
    ],
    ids=str,
)
def test_options_of_the_config(options, calls):
    stock, patched = changed_pair("qwen2", "patch last", lora(**options), num_hidden_layers=1)
    assert compare_and_count(patched, stock, batch()) == calls


@cpu_only
@no_warning
def test_adapters_are_switched_scaled_and_merged_as_in_peft():
    models = stock, patched = llamas()
    inputs = batch()

    def same_logits():
        found = []
        with torch.no_grad():
            counts = lora_calls(lambda: found.append(patched(inputs["input_ids"]).logits))
            torch.testing.assert_close(
                found[0], stock(inputs["input_ids"]).logits, rtol=0, atol=1e-4
            )
        return counts

    with stock.disable_adapter(), patched.disable_adapter():
        assert not same_logits()
    with rescale_adapter_scale(stock, 0.3), rescale_adapter_scale(patched, 0.3):
        assert compare_and_count(patched, stock, inputs) == FUSED
    for model in models:
        torch.manual_seed(3)
        model.add_adapter("other", lora_config(["q_proj", "up_proj"], r=2))
        model.set_adapter("other")
    assert compare_and_count(patched, stock, inputs) == {1: 2}
    for model in models:
        model.base_model.set_adapter(["default", "other"])
    assert compare_and_count(patched, stock, inputs) == {1: 9, "own": 2}
    for model in models:
        model.merge_adapter()
    assert not same_logits()
    for model in models:
        model.unmerge_adapter()
        model.delete_adapter("other")
    assert same_logits() == FUSED
    mixed = {"input_ids": inputs["input_ids"], "adapter_names": ["default", "__base__"]}
    with torch.no_grad():
        torch.testing.assert_close(*(m.eval()(**mixed).logits for m in models), rtol=0, atol=1e-4)


@cpu_only
def test_the_saved_adapter_is_pefts_and_loads_without_us(tmp_path):
    stock, patched = llamas(order="patch first")
    stock.save_pretrained(tmp_path / "stock")
    patched.save_pretrained(tmp_path / "adapter")
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "adapter" / file.name).read_bytes()
    build("llama", num_hidden_layers=1).save_pretrained(tmp_path / "base")
    ids = batch()["input_ids"]
    torch.save((ids, patched.eval()(ids).logits.detach()), tmp_path / "call.pt")
    script = """
import sys
sys.modules["liger_ops"] = None
import peft, torch, transformers
base = transformers.AutoModelForCausalLM.from_pretrained(f"{sys.argv[1]}/base")
ids, logits = torch.load(f"{sys.argv[1]}/call.pt")
found = peft.PeftModel.from_pretrained(base, f"{sys.argv[1]}/adapter")(ids).logits
print(torch.allclose(found, logits, atol=1e-4))
"""
    assert python(script, tmp_path).split() == ["True"]


@cpu_only
@pytest.mark.parametrize(
    ("options", "reason"), [({"use_dora": True}, "DoRA"), ({"lora_bias": True}, "lora_bias")]
)
@pytest.mark.filterwarnings("ignore:.*lora_bias=True")
def test_what_is_not_fused_runs_in_peft_and_is_reported(options, reason):
    stock, patched = llamas(lora(["q_proj", "k_proj"], **options))
    report = liger_ops.patch(patched, strict=True)
    assert [reason in entry.detail for entry in lora_entries(report.left)] == [True, True]
    assert not lora_entries(report.replaced)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "patch:")
        assert not compare_and_count(patched, stock, batch())
    with pytest.raises(ValueError, match=reason):
        liger_ops.patch(patched, strict=True, lora=True)

    stock, patched = llamas(lora(["q_proj", "k_proj"], **options), "patch first")
    with pytest.warns(UserWarning, match=f"stock code runs for lora.*{reason}"):
        assert not compare_and_count(patched, stock, batch())


@cpu_only
@either_order
def test_the_switch_unpatch_and_other_models(order):
    stock, patched = llamas(order=order, options={"lora": False})
    assert not compare_and_count(patched, stock, batch())
    assert len(lora_entries(liger_ops.patch(patched).replaced)) == 7
    assert not lora_calls(lambda: stock(**batch()))
    liger_ops.unpatch(patched)
    patched = lora()(patched.unload())
    assert type(patched.get_submodule(Q_PROJ)) is peft.tuners.lora.Linear


@cpu_only
@either_order
def test_copies_keep_the_fused_layers(order):
    stock, patched = llamas(order=order)
    file = io.BytesIO()
    torch.save(patched, file)
    for twin in (
        copy.deepcopy(patched),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert compare_and_count(twin, stock, batch()) == FUSED
    copied = lora()(copy.deepcopy(patched.unload()))
    assert lora_calls(lambda: copied(**batch())) == FUSED


@cpu_only
@pytest.mark.filterwarnings("ignore:patch. the stock code runs")
@pytest.mark.parametrize("layer", [Q_PROJ, UP_PROJ], ids=["q_proj", "up_proj"])
@pytest.mark.parametrize(
    "part", ["", ".base_layer", ".lora_A.default", ".lora_B.default", ".lora_dropout.default"]
)
def test_a_hook_on_any_part_is_obeyed(layer, part):
    stock, patched = llamas(lora(lora_dropout=0.2))
    for model in (stock, patched):
        model.get_submodule(layer + part).register_forward_hook(lambda m, args, y: y.sin())
    counts = compare_and_count(patched, stock, batch())
    in_ops = 3 * counts["mlp"] + sum(size * counts[size] for size in (1, 2, 3))
    assert in_ops == (6 if "lora_" in part else 7)


@cpu_only
@no_warning
def test_adapters_that_arrive_on_the_meta_device(tmp_path, monkeypatch):
    monkeypatch.setattr("liger_ops.hf.rules.lora.match._recognised", {})
    lora()(build("llama", num_hidden_layers=1)).save_pretrained(tmp_path)
    options = {"is_trainable": True, "low_cpu_mem_usage": True}
    load = partial(peft.PeftModel.from_pretrained, model_id=tmp_path, **options)
    assert compare_and_count(*llamas(load, "patch first")[::-1], batch()) == FUSED


@cpu_only
def test_an_input_from_inference_mode_is_left_to_peft():
    layer = llamas(lambda model: lora()(model.bfloat16()))[1].get_submodule(Q_PROJ)
    with torch.inference_mode():
        x = torch.randn(3, 64).bfloat16()
    with pytest.warns(UserWarning, match="inference mode"):
        layer(x).sum().backward()
    assert layer.lora_A.default.weight.grad.any()


def _doubling(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


@cpu_only
@either_order
@pytest.mark.filterwarnings("ignore:patch. the stock code runs")
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (peft.tuners.lora.Linear, "forward"),
        (peft.tuners.lora.Linear, "_cast_input_dtype"),
        (nn.Identity, "forward"),
        (F, "linear"),
    ],
    ids=["forward", "cast", "Identity", "F.linear"],
)
def test_rebound_code_is_obeyed(owner, name, order, monkeypatch):
    stock, patched = llamas(lora(["q_proj", "v_proj"]))
    monkeypatch.setattr(owner, name, _doubling(getattr(owner, name)))
    if order == "patch last":
        assert len(lora_entries(liger_ops.patch(patched).left)) == 2
    assert not compare_and_count(patched, stock, batch())


@cpu_only
def test_a_layer_is_known_by_what_it_computes():
    class Renamed(peft.tuners.lora.Linear):
        pass

    class Linear(peft.tuners.lora.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    def change(model):
        model = lora(["q_proj", "up_proj"])(model)
        model.get_submodule(Q_PROJ).__class__ = Renamed
        model.get_submodule(UP_PROJ).__class__ = Linear
        return model

    stock, patched = llamas(change)
    report = liger_ops.patch(patched)
    assert [entry.path for entry in lora_entries(report.replaced)] == [Q_PROJ]
    assert [entry.path for entry in lora_entries(report.left)] == [UP_PROJ]
    assert compare_and_count(patched, stock, batch()) == {1: 1}


@cpu_only
def test_other_tuners_of_peft_are_left():
    config = peft.AdaLoraConfig(target_modules=["q_proj"], total_step=9, init_lora_weights=False)
    _, patched = llamas(lambda model: peft.get_peft_model(model, config))
    report = liger_ops.patch(patched)
    assert "lora" in kinds(report.left) and "lora" not in kinds(report.replaced)


@no_warning
@either_order
def test_a_whole_model_compiles_to_one_graph_that_follows_peft(order, device):
    stock, patched = llamas(order=order, device=device)
    compiled, inputs = Compiled(patched), batch("padded", device)
    assert "lora_linear" in compare(compiled, stock, inputs).ops
    if order == "patch last":
        with rescale_adapter_scale(stock, 0.3), rescale_adapter_scale(patched, 0.3):
            compare(compiled, stock, inputs)
        with stock.disable_adapter(), patched.disable_adapter(), torch.no_grad():
            torch.testing.assert_close(compiled.call(**inputs).loss, stock(**inputs).loss)


@no_warning
@either_order
def test_compiled_layers_with_checkpointing(order, device, request):
    if device.type == "cpu":
        request.getfixturevalue("without_inductor")
    stock, patched = changed_pair("llama", order, lora(), {"compile": True}, device=device)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for length in (12, 17):
        inputs = {**batch("padded", device, length), "use_cache": False}
        expected = seeded_step(stock, inputs)
        patched.zero_grad()
        (loss := patched(**inputs).loss).backward()
        gradients = {n: p.grad for n, p in patched.named_parameters() if p.grad is not None}
        assert_same(expected._replace(values={"loss": loss.detach(), **gradients}), expected)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - before == 1
    assert "lora_linear" in liger_ops.verify(patched, **inputs).ops


def test_compiled_dropout_uses_one_mask_in_forward_and_backward(device):
    layer = peft.get_peft_model(
        nn.ModuleDict({"b": nn.Linear(8, 8)}), lora_config(["b"], lora_dropout=0.5)
    )
    layer = layer.to(device).get_base_model().b
    liger_ops.patch(layer)
    nn.init.zeros_(layer.base_layer.weight), nn.init.zeros_(layer.base_layer.bias)
    x = torch.randn(64, 8, device=device, requires_grad=True)
    checkpointed = partial(torch.utils.checkpoint.checkpoint, layer, use_reentrant=False)
    y = torch.compile(lambda x: checkpointed(x), fullgraph=True)(x)
    y.sum().backward()
    # The layer is linear in x only if both passes dropped the same elements.
    torch.testing.assert_close((x * x.grad).sum(1), y.sum(1))
    assert 0.35 < (x.grad == 0).float().mean() < 0.65
