"""Code that an op stands in for can be replaced, before the patch or after it, and is obeyed."""

import pytest
import torch
import torch.nn.functional as F
from transformers import activations
from transformers.loss import loss_utils
from transformers.models.llama import modeling_llama

import liger_ops

from .adapters import either_order
from .families import batch, build, right_padded
from .steps import FUSED_LOSS, Compiled, assert_same, compare, cpu_only, kinds, step

pytestmark = cpu_only


def with_z_loss(stock):
    def changed(logits, *args, **kwargs):
        return stock(logits, *args, **kwargs) + 0.01 * logits.logsumexp(-1).square().mean()

    return changed


def scaled(stock):
    return lambda *args, **kwargs: 1.1 * stock(*args, **kwargs)


def smoothed(stock):
    return lambda *args, **kwargs: stock(*args, **{**kwargs, "label_smoothing": 0.2})


# The owner and the name of a function, what makes its replacement, and the kind that it affects.
REBINDINGS = {
    "fixed_cross_entropy": (loss_utils, "fixed_cross_entropy", with_z_loss, "loss_head"),
    "F.cross_entropy": (F, "cross_entropy", smoothed, "loss_head"),
    "F.linear": (F, "linear", scaled, "loss_head"),
    "F.embedding": (F, "embedding", scaled, "embeddings"),
    "F.silu": (F, "silu", scaled, "gated"),
    "an activation's forward": (activations.SiLUActivation, "forward", scaled, "gated"),
    "an MLP's forward": (modeling_llama.LlamaMLP, "forward", scaled, "gated"),
    "torch.rsqrt": (torch, "rsqrt", scaled, "norms"),
    "a norm's forward": (modeling_llama.LlamaRMSNorm, "forward", scaled, "norms"),
    "rotate_half": (modeling_llama, "rotate_half", scaled, "rotary"),
    "SDPA": (F, "scaled_dot_product_attention", scaled, "attention"),
}


@either_order
@pytest.mark.parametrize("name", REBINDINGS)
def test_a_rebound_function_is_obeyed_and_named(name, order, monkeypatch, recwarn):
    owner, attribute, change, kind = REBINDINGS[name]
    stock, patched = (build("llama", num_hidden_layers=1) for _ in range(2))
    unchanged = step(stock, right_padded())
    if order == "patch first":
        report = liger_ops.patch(patched)
        step(patched, right_padded())
    monkeypatch.setattr(owner, attribute, change(getattr(owner, attribute)))
    if order == "patch last":
        report = liger_ops.patch(patched)
    actual = compare(patched, stock, right_padded())
    with pytest.raises(AssertionError):  # The replacement must make a difference.
        assert_same(actual, unchanged)
    warned = any(f"the stock code runs for {kind}" in str(w.message) for w in recwarn)
    assert warned if order == "patch first" else kind not in kinds(report.replaced)


@pytest.mark.filterwarnings("ignore:patch. the stock code runs")
@pytest.mark.parametrize("name", ["fixed_cross_entropy", "rotate_half", "SDPA"])
def test_a_function_that_is_rebound_after_compiling_is_obeyed(name, monkeypatch):
    owner, attribute, change, _ = REBINDINGS[name]
    stock, patched = (build("llama", num_hidden_layers=1) for _ in range(2))
    liger_ops.patch(patched)
    compiled = Compiled(patched, "eager")
    ops = compare(compiled, stock, right_padded()).ops
    with monkeypatch.context() as rebound:
        rebound.setattr(owner, attribute, change(getattr(owner, attribute)))
        compare(compiled, stock, right_padded())
    assert compare(compiled, stock, right_padded()).ops == ops >= {FUSED_LOSS}


@either_order
@pytest.mark.filterwarnings("ignore:patch. the stock code runs")
def test_attention_that_is_made_bidirectional(order):
    stock, patched = build("llama"), build("llama")
    if order == "patch first":
        liger_ops.patch(patched)
    for model in (stock, patched):
        model.model.layers[0].self_attn.is_causal = False
    if order == "patch last":
        liger_ops.patch(patched)
    for inputs in (batch(), batch("packed"), right_padded()):
        compare(patched, stock, inputs)
