"""Adapters and hooks keep their meaning, whether they come before the patch or after it."""

import copy

import pytest
import torch

import liger_ops

from .adapters import changed_pair, either_order, lora
from .families import FAMILY, batch, build, ops_on_uneven_batches
from .steps import (
    CLOSE,
    FUSED_LOSS,
    Compiled,
    assert_same,
    checkpoint_for_one_graph,
    compare,
    cpu_only,
    step,
)

pytestmark = cpu_only


@either_order
@pytest.mark.parametrize("name", ["llama", "qwen3", "phi3", "gemma2"])
def test_lora(name, order):
    stock, patched = changed_pair(name, order, lora())
    actual = compare(patched, stock, batch("padded"))
    assert actual.ops - {"swiglu", "geglu"} == ops_on_uneven_batches(name) - {"swiglu", "geglu"} | {
        "lora_linear"
    }
    assert all("lora" in name for name in actual.values.keys() - {"loss"})


@either_order
@pytest.mark.filterwarnings("ignore:.*embedding")
@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_lora_on_the_head_or_the_embedding_gets_its_gradient(target, order):
    stock, patched = changed_pair("llama", order, lora(["q_proj", target]))
    actual = compare(patched, stock, batch())
    gradients = [gradient for name, gradient in actual.values.items() if target in name]
    assert len(gradients) == 2 and all(gradient.any() for gradient in gradients)
    assert FUSED_LOSS in actual.ops


@either_order
def test_modules_to_save(order):
    saved = ["lm_head", "post_attention_layernorm", "q_norm"]
    stock, patched = changed_pair("qwen3", order, lora(["q_proj"], modules_to_save=saved))
    actual = compare(patched, stock, batch())
    assert all(any(part in name for name in actual.values) for part in saved)


@either_order
def test_merging_lora(order):
    stock, patched = (
        m.merge_and_unload().requires_grad_() for m in changed_pair("llama", order, lora())
    )
    assert compare(patched, stock, batch()).ops == FAMILY["llama"].ops


@either_order
def test_lora_with_checkpointing_compiles(order):
    stock, patched = changed_pair("llama", order, lora(), num_hidden_layers=1)
    checkpoint_for_one_graph(patched)
    compiled = Compiled(patched)
    assert FUSED_LOSS in compare(compiled, stock, {**batch(), "use_cache": False}).ops
    assert compiled.sdpa_masks == [None]


def _align_devices(model):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    for module in model.modules():
        add_hook_to_module(module, AlignDevicesHook("cpu"))


@either_order
def test_accelerate_hooks_that_place_tensors(order):
    from accelerate.hooks import remove_hook_from_module

    stock, patched = changed_pair("qwen3", order, _align_devices, num_hidden_layers=1)
    assert {FUSED_LOSS, "rms_norm", "rope", "embedding"} <= compare(patched, stock, batch()).ops
    hookless = copy.deepcopy(patched)
    remove_hook_from_module(hookless, recurse=True)
    assert compare(hookless, stock, batch()).ops == FAMILY["qwen3"].ops
    assert FUSED_LOSS in compare(Compiled(hookless, "eager"), stock, batch()).ops
    for model in (patched, hookless):
        liger_ops.unpatch(model)
        assert not compare(model, stock, batch()).ops


@either_order
def test_accelerate_offloading(order):
    from accelerate import cpu_offload

    stock, patched = changed_pair(
        "qwen3", order, lambda model: cpu_offload(model, torch.device("cpu"))
    )
    assert patched.lm_head.weight.is_meta
    with torch.no_grad():
        actual, expected = patched(**batch()), stock(**batch())
    assert actual.logits is None
    torch.testing.assert_close(actual.loss, expected.loss)


@either_order
def test_accelerate_mixed_precision_wrapper(order):
    """`Accelerator.prepare` sets a forward on the instance, around the one that it finds."""
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    # The state is global, and an earlier test's Trainer may have set another precision.
    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        accelerator = Accelerator(mixed_precision="bf16", cpu=True)
        stock, patched = changed_pair("llama", order, accelerator.prepare)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    actual, expected = patched(**batch()), stock(**batch())
    torch.testing.assert_close(actual.loss, expected.loss, rtol=2**-8, atol=0)
    assert actual.logits is None and not liger_ops.patch(patched).left


def _accelerate_hook(module):
    from accelerate.hooks import ModelHook, add_hook_to_module

    class Sine(ModelHook):
        def post_forward(self, module, output):
            return output.sin()

    add_hook_to_module(module, Sine())


def _own_forward(module):
    forward = module.forward
    module.forward = lambda x: forward(x).sin()


def _triple_input_gradient(module, values, *ignored):
    return (None if values[0] is None else values[0] * 3,)


HOOKS = {
    "forward": lambda module: module.register_forward_hook(lambda m, args, y: y.sin()),
    "pre": lambda module: module.register_forward_pre_hook(lambda m, args: (args[0].sin(),)),
    "backward": lambda module: module.register_full_backward_hook(_triple_input_gradient),
    "accelerate": _accelerate_hook,
    "own forward": _own_forward,
}
FUSED_PARTS = [
    "lm_head",
    "model.layers.0.post_attention_layernorm",
    "model.layers.0.self_attn.k_norm",
    "model.layers.0.mlp.act_fn",
]


@either_order
@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("path", FUSED_PARTS, ids=lambda path: path.split(".")[-1])
def test_a_hook_on_a_part_that_would_be_fused_away(path, hook, order):
    def add_hook(model):
        HOOKS[hook](model.get_submodule(path))

    stock, patched = changed_pair("qwen3", order, add_hook)
    actual = compare(patched, stock, batch())
    with pytest.raises(AssertionError):  # The hook must make a difference.
        assert_same(actual, step(build("qwen3"), batch()))
    # The second layer has no hook, and is still fused.
    assert actual.ops >= FAMILY["qwen3"].ops - {FUSED_LOSS}


def test_the_head_is_fused_again_once_its_hook_is_removed():
    stock, patched = build("llama"), build("llama")
    handle = patched.lm_head.register_forward_hook(lambda *args: None)
    liger_ops.patch(patched)
    assert FUSED_LOSS not in compare(patched, stock, batch()).ops
    handle.remove()
    assert FUSED_LOSS in compare(patched, stock, batch()).ops


@pytest.mark.filterwarnings("ignore:patch. the stock code runs")
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("path", FUSED_PARTS[1:], ids=lambda path: path.split(".")[-1])
def test_a_hook_that_comes_or_goes_before_a_checkpoint_runs_again(path, in_backward):
    gradients = []
    for model in changed_pair("qwen3", "patch first", lambda model: None):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        loss = model(**batch()).loss
        with model.get_submodule(path).register_forward_hook(lambda *_: None):
            loss = loss + model(**batch("padded")).loss
        loss = loss + model(**batch("packed")).loss
        if in_backward:
            model.get_submodule(path).register_forward_hook(lambda *_: None)
        loss.backward()
        gradients.append({name: p.grad for name, p in model.named_parameters()})
    torch.testing.assert_close(*gradients, **CLOSE)


def test_a_global_hook_sees_every_module_run():
    def calls(model):
        seen = []
        hook = lambda module, *_: seen.append(type(module).__name__)  # noqa: E731
        with torch.nn.modules.module.register_module_forward_hook(hook):
            model(**batch())
        return sorted(seen)

    stock, patched = changed_pair("qwen3", "patch first", lambda model: None)
    assert calls(patched) == calls(stock)


@either_order
@pytest.mark.parametrize("path", FUSED_PARTS[:3], ids=lambda path: path.split(".")[-1])
def test_a_parametrised_weight(path, order):
    def parametrise(model):
        torch.nn.utils.parametrize.register_parametrization(
            model.get_submodule(path), "weight", torch.nn.Tanh()
        )

    stock, patched = changed_pair("qwen3", order, parametrise)
    assert f"{path}.parametrizations.weight.original" in compare(patched, stock, batch()).values
    liger_ops.unpatch(patched)
    assert not compare(patched, stock, batch()).ops
    for model in (stock, patched):
        torch.nn.utils.parametrize.remove_parametrizations(model.get_submodule(path), "weight")
    assert f"{path}.weight" in compare(patched, stock, batch()).values
