"""The report is true: a part that it lists runs, or says once why it does not and what to do."""

import contextlib
import copy
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.llama import modeling_llama

import liger_ops

from .adapters import changed_pair, either_order, lora
from .families import DECODER, WIDTH, WINDOW, batch, build, pair, right_padded
from .steps import ATTENTION, Compiled, compare, cpu_only, kinds

pytestmark = cpu_only


@contextlib.contextmanager
def fallbacks():
    """Gives a list that, after the block, holds each warning as its kind, cause and cure."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    for message in (str(warning.message) for warning in caught):
        if message.startswith("patch:"):
            parts = re.fullmatch(
                r"patch: the stock code runs for (.+), because (.+); (.+)", message
            )
            found.append(parts.groups())


def hook(path):
    return lambda model: model.get_submodule(path).register_forward_hook(lambda *_: None)


def own_loss(model):
    model.loss_function = lambda logits, labels, **_: logits.square().mean()


def nothing(model):
    pass


# A change of the model, the call's further arguments, a kind that loses its op, and the cause.
CAUSES = {
    "hooked head": (hook("lm_head"), {}, "loss_head", "its head has a hook"),
    "own loss": (own_loss, {}, "loss_head", "a loss_function of its own"),
    "evaluation mode": (torch.nn.Module.eval, {}, "loss_head", "trained in evaluation mode"),
    "no labels": (nothing, {"labels": None}, "loss_head", "trained without labels"),
    "hooked activation": (hook("model.layers.1.mlp.act_fn"), {}, "gated", "has a hook"),
    "hooked layer": (hook("model.layers.0.mlp"), {}, "unpad", "a LlamaMLP has a hook"),
    "hooked attention": (hook("model.layers.0.self_attn"), {}, "attention", "has a hook"),
    "hooked norm": (hook("model.layers.0.post_attention_layernorm"), {}, "norms", "has a hook"),
    "cache": (nothing, {"use_cache": True}, "unpad", "asks for a cache"),
    "not causal": (nothing, {"is_causal": False}, "attention", "is not causal"),
    "hidden states": (nothing, {"output_hidden_states": True}, "unpad", "hidden states"),
    "custom mask": (
        nothing,
        {"attention_mask": torch.ones(3, 1, 20, 20).tril().bool()},
        "attention",
        "a custom mask",
    ),
}


@pytest.mark.parametrize("name", CAUSES)
def test_a_listed_part_that_runs_the_stock_code_warns_once(name):
    change, extra, kind, cause = CAUSES[name]
    model = build("llama")
    assert kind in kinds(liger_ops.patch(model).replaced)
    change(model)
    with fallbacks() as found:
        for _ in range(2):
            output = model(**{**right_padded(), **extra})
            (output.logits.sum() if output.loss is None else output.loss).backward()
    assert [cause in said for of, said, _ in found if of == kind] == [True], found


def test_the_warning_comes_under_compile_too_and_breaks_no_graph():
    stock, patched = pair("llama", num_hidden_layers=1)
    hook("lm_head")(patched)
    with fallbacks() as found:
        compare(Compiled(patched, "eager"), stock, batch())
    assert found == [("loss_head", "its head has a hook", "remove it")]


def test_ordinary_use_does_not_warn():
    model = pair("qwen3")[1]
    with fallbacks() as found:
        for inputs in (batch(), batch("packed"), right_padded()):
            model.train()(**inputs).loss.backward()
            with torch.no_grad():
                model.eval()(**inputs)
        model.generate(batch()["input_ids"], max_new_tokens=2)
    assert found == []


@pytest.mark.parametrize("name", ["hooked head", "own loss", "hooked layer", "hooked attention"])
def test_a_cause_that_is_there_at_the_patch_is_listed_and_not_warned_of(name):
    change, _, kind, cause = CAUSES[name]
    model = build("llama")
    change(model)
    report = liger_ops.patch(model)
    assert any(entry.kind == kind and cause in entry.detail for entry in report.left), report
    with fallbacks() as found:
        model(**right_padded()).loss.backward()
    assert found == []


def test_a_wrapper_of_torch_compile_is_not_said_to_hide_the_patch():
    model = pair("llama", num_hidden_layers=1)[1]
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    with fallbacks() as found, torch.compiler.set_stance("force_eager"):
        model(**right_padded())
    cause = "a part of the model is wrapped by torch.compile"
    assert [warning[:2] for warning in found] == [("attention", cause), ("unpad", cause)]


def test_a_copy_warns_as_its_original_does():
    model = copy.deepcopy(pair("llama")[1])
    hook("model.layers.0")(model)
    with fallbacks() as found:
        model(**right_padded())
    assert {kind for kind, _, _ in found} == {"attention", "unpad"}


def test_a_decoder_that_gets_its_stock_forward_back_warns():
    model = build("llama")
    forward = model.model.forward
    liger_ops.patch(model)
    model.model.forward = forward
    with fallbacks() as found:
        model(**right_padded())
    ((kind, cause, _),) = found
    assert "attention" in kind and "the forward of a LlamaModel has been replaced" in cause


def test_a_model_whose_body_builds_the_masks_does_not_warn():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.PaliGemmaConfig(
        text_config={**DECODER, "model_type": "gemma"},
        vision_config={**vision, "num_hidden_layers": 1},
        projection_dim=WIDTH,
    )
    model = transformers.PaliGemmaForConditionalGeneration(config).train()
    liger_ops.patch(model)
    with fallbacks() as found:
        output = model(**right_padded(), token_type_ids=torch.ones(3, 20, dtype=torch.long))
    assert output.logits is None and found == []


def test_a_window_that_is_set_after_the_patch_is_used():
    stock, patched = pair("mistral", sliding_window=None)
    compare(patched, stock, batch())
    stock.config.sliding_window = patched.config.sliding_window = 4
    with fallbacks() as found:
        assert ATTENTION in compare(patched, stock, batch()).ops
    assert found == []


@pytest.mark.parametrize("copied", [False, True])
def test_training_the_decoder_without_its_model_warns(copied):
    model = pair("llama")[1]
    model = copy.deepcopy(model) if copied else model
    with fallbacks() as found:
        model.model(batch()["input_ids"]).last_hidden_state.sum().backward()
    ((kind, cause, _),) = found
    assert kind == "loss_head" and "without the forward of LlamaForCausalLM" in cause


@pytest.mark.parametrize("name", ["gpt_oss", "llama"])
def test_eager_attention_is_not_said_to_have_a_causal_path(name):
    report = liger_ops.patch(build(name, attn_implementation="eager"))
    assert "causal_path" not in kinds(report.replaced)


def test_windows_are_used_beside_an_empty_cache():
    stock, patched = pair("mistral", num_hidden_layers=1)
    compiled = Compiled(patched, "eager")
    assert (
        ATTENTION in compare(compiled, stock, {**batch(length=3 * WINDOW), "use_cache": True}).ops
    )
    assert compiled.sdpa_masks == []


@either_order
def test_layers_stay_one_class_when_peft_copies_one_norm(order):
    """FSDP's policies find one layer by its class name, and then look for others of that class."""
    from accelerate.utils.dataclasses import get_module_class_from_name

    change = lora(["q_proj"], modules_to_save=["layers.1.post_attention_layernorm"])
    stock, patched = changed_pair("llama", order, change, num_hidden_layers=4)
    cls = get_module_class_from_name(patched, "LlamaDecoderLayer")
    assert sum(type(module) is cls for module in patched.modules()) == 4
    with fallbacks():
        compare(patched, stock, batch())


@pytest.fixture
def apply_liger_kernel(monkeypatch):
    """Its patch of one model also rebinds names for the process, which this puts back."""
    peer = pytest.importorskip("liger_kernel.transformers")
    for name, value in list(vars(modeling_llama).items()):
        monkeypatch.setattr(modeling_llama, name, value)
    model_class = modeling_llama.LlamaForCausalLM
    monkeypatch.setattr(model_class, "forward", model_class.forward)
    monkeypatch.setattr(F, "cross_entropy", F.cross_entropy)
    return peer.apply_liger_kernel_to_llama


def test_a_model_that_liger_kernel_has_patched_is_reported_as_such(apply_liger_kernel):
    model = build("llama")
    apply_liger_kernel(model=model)
    report = liger_ops.patch(model)
    blamed = kinds(entry for entry in report.left if "liger-kernel has replaced" in entry.detail)
    assert blamed >= {"norms", "gated", "rotary", "loss_head"}, report
    assert not kinds(report.replaced) & {"gated", "rotary", "loss_head"}


def test_a_model_that_liger_kernel_patches_afterwards_warns(apply_liger_kernel):
    model = pair("llama")[1]
    apply_liger_kernel(model=model)
    # Its kernels may not run on the CPU, but the warnings come before the first of them.
    with fallbacks() as found, contextlib.suppress(Exception):
        model(**batch())
    blamed = {kind for kind, cause, _ in found if "liger-kernel has replaced" in cause}
    assert blamed >= {"norms", "gated", "loss_head"}, found
