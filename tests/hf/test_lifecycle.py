"""Options and the report; and copying, pickling, saving and unpatching a patched model."""

import copy
import inspect
import io
import json
import pickle
from pathlib import Path

import pytest
import torch

import liger_ops
from tests.support.fresh_process import python

from .families import FAMILY, batch, build, fewest_layers, pair
from .steps import FUSED_LOSS, compare, cpu_only, kinds

pytestmark = cpu_only
OPS_OF_KIND = {
    "norms": {"rms_norm", "fused_add_rms_norm"},
    "gated": {"swiglu"},
    "rotary": {"rope"},
    "embeddings": {"embedding"},
    "loss_head": {FUSED_LOSS},
    "causal_path": set(),
    "attention": set(),
    "unpad": set(),
}


@pytest.mark.parametrize("kind", OPS_OF_KIND)
def test_each_kind_can_be_switched_off_or_used_alone(kind):
    stock, patched = build("llama"), build("llama")
    report = liger_ops.patch(patched, **{kind: False})
    # Without the fused head, the caller would see that the padding is gone.
    off = {kind, "unpad"} if kind == "loss_head" else {kind}
    assert kinds(report.replaced) == OPS_OF_KIND.keys() - off
    assert compare(patched, stock, batch()).ops == FAMILY["llama"].ops - OPS_OF_KIND[kind]
    alone = {other: other == kind for other in OPS_OF_KIND}
    report = liger_ops.patch(patched, **{**alone, "unpad": "always" if kind == "unpad" else False})
    assert kinds(report.replaced) == {kind}
    assert compare(patched, stock, batch()).ops == OPS_OF_KIND[kind]


@pytest.mark.parametrize("off, runs", [("norms", "rope"), ("rotary", "rms_norm")])
def test_norm_and_rotary_are_fused_only_when_both_are_on(off, runs):
    stock, patched = pair("qwen3")
    liger_ops.patch(patched, **{off: False})
    ops = compare(patched, stock, batch()).ops
    assert runs in ops and "qk_norm_rope" not in ops


def test_the_report_names_each_module():
    model = build("llama", hidden_act="mish")
    report = liger_ops.patch(model)
    assert isinstance(report.replaced, tuple) and isinstance(report.left, tuple)
    assert [entry.path for entry in report.left] == [f"model.layers.{i}.mlp" for i in (0, 1)]
    for entry in (*report.replaced, *report.left):
        assert type(model.get_submodule(entry.path)).__name__ == entry.module
        assert entry.kind in OPS_OF_KIND
        assert entry.module in str(report) and entry.detail in str(report)


def test_strict_raises_before_changing_anything():
    model = build("llama", hidden_act="mish")
    classes = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match="LlamaMLP"):
        liger_ops.patch(model, strict=True)
    assert [type(module) for module in model.modules()] == classes
    assert not liger_ops.patch(model, strict=True, gated=False).left


def test_strict_counts_attention_and_unpad_only_when_they_are_given():
    model = build("gemma2")
    assert kinds(liger_ops.patch(model, strict=True).left) == {"attention"}
    with pytest.raises(ValueError, match="softcap"):
        liger_ops.patch(model, strict=True, attention=True)
    with pytest.raises(ValueError, match="unpad must be True, False or"):
        liger_ops.patch(model, unpad="never")


def test_patching_nothing_warns():
    with pytest.warns(UserWarning, match="nothing in Linear"):
        assert not liger_ops.patch(torch.nn.Linear(2, 2)).replaced
    with pytest.warns(UserWarning, match="nothing in LlamaForCausalLM"):
        liger_ops.patch(build("llama"), **dict.fromkeys(OPS_OF_KIND, False))


@pytest.mark.parametrize("function", [liger_ops.patch, liger_ops.unpatch])
def test_only_modules_are_accepted(function):
    with pytest.raises(TypeError, match="got str"):
        function("llama")


def test_patching_twice_changes_nothing_more():
    model = build("qwen3")
    report = liger_ops.patch(model)
    classes = [type(module) for module in model.modules()]
    assert liger_ops.patch(model) == report
    assert [type(module) for module in model.modules()] == classes
    liger_ops.unpatch(model)
    assert not compare(model, build("qwen3"), batch()).ops


def test_parameters_names_signatures_and_random_numbers_are_untouched():
    def snapshot():
        return (
            [(name, id(tensor)) for name, tensor in model.state_dict(keep_vars=True).items()],
            [tensor.tolist() for tensor in model.state_dict().values()],
            repr(model),
            inspect.signature(model.forward),
            model.config.to_dict(),
            torch.get_rng_state().tolist(),
        )

    model = build("gemma3")
    before = snapshot()
    liger_ops.patch(model)
    assert snapshot() == before


def test_other_instances_are_untouched():
    earlier, (_, patched) = build("llama"), pair("llama")
    for other in (earlier, build("llama")):
        assert isinstance(patched, type(other)) and type(patched) is not type(other)
        assert compare(patched, other, batch()).ops == FAMILY["llama"].ops


def test_patching_on_the_meta_device():
    stock = build("qwen3")
    with torch.device("meta"):
        patched = type(stock)(stock.config)
        liger_ops.patch(patched, strict=True)
    patched.to_empty(device="cpu").load_state_dict(stock.state_dict())
    patched.model.rotary_emb = stock.model.rotary_emb
    assert compare(patched, stock, batch()).ops == FAMILY["qwen3"].ops


def _saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": _saved_and_loaded,
}


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("name", FAMILY)
def test_a_copy_is_patched_and_independent(name, how):
    stock, patched = pair(name, **fewest_layers(name))
    copied = COPIES[how](patched)
    liger_ops.unpatch(patched)
    for parameter in patched.parameters():
        parameter.detach().zero_()
    inputs = batch("image" if FAMILY[name].vision else "plain")
    assert compare(copied, stock, inputs).ops == FAMILY[name].ops


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_keeps_the_options(how):
    stock, patched = pair("llama")
    liger_ops.patch(patched, gated=False, keep_logits=True)
    ops = compare(COPIES[how](patched), stock, batch()).ops
    assert ops == FAMILY["llama"].ops - {"swiglu", FUSED_LOSS} | {"cross_entropy"}


LOAD_AND_RUN = """
import json, pickle, sys
with open(sys.argv[1], "rb") as file:
    model, inputs = pickle.load(file)
output = model(**inputs)
print(json.dumps([output.loss.item(), output.logits is None]))
"""


def test_a_pickle_loads_in_a_fresh_process(tmp_path):
    stock, patched = pair("qwen3")
    (tmp_path / "model").write_bytes(pickle.dumps((patched, batch())))
    printed = python(LOAD_AND_RUN, tmp_path / "model", LIGER_OPS_REFERENCE="1")
    assert json.loads(printed) == [pytest.approx(stock(**batch()).loss.item(), rel=1e-5), True]


def test_a_pickle_from_the_first_release_still_opens():
    """It holds a patched Qwen3, a batch, and the stock model's loss. Never write it again."""
    file = Path(__file__).with_name("patched_qwen3.pt")
    patched, inputs, loss = torch.load(file, weights_only=False)
    stock = copy.deepcopy(patched)
    liger_ops.unpatch(stock)
    actual = compare(patched, stock, inputs)
    assert actual.ops == FAMILY["qwen3"].ops
    assert actual.values["loss"].item() == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("name", FAMILY)
def test_save_pretrained_writes_what_the_stock_model_writes(name, tmp_path):
    stock, patched = pair(name, **fewest_layers(name))
    written = []
    for model, folder in ((stock, tmp_path / "stock"), (patched, tmp_path / "patched")):
        model.save_pretrained(folder)
        written.append({file.name: file.read_bytes() for file in folder.iterdir()})
    assert written[0].keys() == written[1].keys()
    assert not [file for file in written[0] if written[0][file] != written[1][file]]
    loaded = type(stock).from_pretrained(tmp_path / "patched").train()
    assert compare(patched, loaded, batch()).ops


def test_plain_modules_are_patched_without_transformers():
    script = (
        "import sys; sys.modules['transformers'] = None; import torch, liger_ops;"
        "print(liger_ops.patch(torch.nn.Sequential(torch.nn.LayerNorm(4))).replaced[0].detail)"
    )
    assert python(script).strip() == "layer_norm"
