"""What the census does not cover, on the best-known families.

That is the exact ops, the device's kernels, images, AOTAutograd, 16 bits and all but training.
"""

import pytest
import torch

import liger_ops

from .families import (
    FAMILIES,
    FAMILY,
    WINDOW,
    batch,
    build,
    fewest_layers,
    ops_on_uneven_batches,
    pair,
)
from .steps import (
    ATTENTION,
    FUSED_LOSS,
    Compiled,
    TokenCounter,
    assert_as_accurate,
    compare,
    cpu_only,
    kinds,
    seen_ops,
    step,
)

each_family = pytest.mark.parametrize("name", FAMILY)
DECODERS = [name for name in FAMILY if name != "bert"]
VISION = [family.name for family in FAMILIES if family.vision]
# The others build their masks as one of these does.
COMPILED = ["llama", "mistral", "qwen3", "gemma2", "gemma3", "llama4", "mixtral", "gpt_oss", "gpt2"]


@each_family
def test_eager_step_runs_the_expected_ops(name, device):
    family, stock, patched = FAMILY[name], build(name, device), build(name, device)
    report = liger_ops.patch(patched)
    actual = compare(patched, stock, batch("image" if family.vision else "plain", device))
    assert actual.ops == family.ops
    assert kinds(report.left) == family.left, report
    assert (actual.output.logits is None) == (FUSED_LOSS in family.ops)


@cpu_only
@pytest.mark.parametrize("name", [*COMPILED, *VISION, "bert"])
def test_compiled_step_needs_no_dense_mask(name):
    family = FAMILY[name]
    stock, patched = (build(name, **fewest_layers(name), **family.to_compile) for _ in range(2))
    report = liger_ops.patch(patched)
    if family.config.get("output_router_logits"):
        # transformers installs its hooks for them in the first call, which it cannot do in a graph.
        patched(**batch())
    compiled = Compiled(patched)
    actual = compare(compiled, stock, batch(length=WINDOW - 1))
    assert (FUSED_LOSS in actual.ops) == (FUSED_LOSS in family.ops)
    unmasked = bool({"causal_path", "attention"} & kinds(report.replaced))
    unmasked = unmasked and (None in compiled.sdpa_masks or ATTENTION in actual.ops)
    # Later releases give Gemma 2 eager attention, which needs its mask where the op cannot run.
    needs_mask = stock.config._attn_implementation == "eager" and "attention" in family.left
    assert unmasked != needs_mask


@cpu_only
@pytest.mark.parametrize("name", [*VISION, "bert"])
def test_padded_and_packed_batches_outside_the_census(name):
    stock, patched = pair(name)
    padded = batch("padded")
    with TokenCounter(patched) as tokens:
        ops = compare(patched, stock, padded).ops
    # Text alone leaves out the ops that only a vision tower runs.
    tower_only = {"layer_norm", "rope"} - ops if name in VISION else set()
    assert ops == ops_on_uneven_batches(name) - tower_only
    assert tokens.seen == {padded["attention_mask"].sum().item()}
    compare(patched, stock, {**padded, "labels": padded["input_ids"]})
    compare(patched, stock, batch("packed"))


@pytest.mark.parametrize("name, kind", [("llama", "padded"), ("gemma3", "packed")])
def test_the_kernels_take_the_stock_step(name, kind, kernels, device):
    stock, patched = pair(name, device, num_hidden_layers=2 if name == "gemma3" else 1)
    assert compare(patched, stock, batch(kind, device)).ops == ops_on_uneven_batches(name)


def _check_in_16_bits(name, device, autocast, kind="padded"):
    """Asserts that the patched step is as accurate as the stock one, and returns its ops."""
    # A near tie between experts would make any two roundings differ widely, so all are chosen.
    routed = {"num_experts_per_tok": 4}
    stock, patched = pair(name, device, **routed)
    inputs = batch("image" if FAMILY[name].vision else kind, device)
    truth = step(build(name, device, **routed), inputs)
    if autocast:
        actual, expected = (step(model, inputs, torch.bfloat16) for model in (patched, stock))
    else:
        actual, expected = (step(model.bfloat16(), inputs) for model in (patched, stock))
    assert_as_accurate(actual, expected, truth)
    return actual.ops


def _ops_in_16_bits(name):
    return FAMILY[name].ops if FAMILY[name].vision else ops_on_uneven_batches(name)


@each_family
def test_bf16_weights(name, device):
    assert _check_in_16_bits(name, device, autocast=False) == _ops_in_16_bits(name)


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_moe"])
def test_bf16_weights_on_packed_batches(name, device):
    assert _check_in_16_bits(name, device, autocast=False, kind="packed") == _ops_in_16_bits(name)


@each_family
def test_autocast(name, device):
    # A vision tower's layer norms get 16-bit input, for which autocast chooses the result's dtype.
    stock_parts = {"layer_norm"} if FAMILY[name].vision else set()
    assert _check_in_16_bits(name, device, autocast=True) == _ops_in_16_bits(name) - stock_parts


@cpu_only
@each_family
@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
def test_gradient_checkpointing(name, reentrant):
    stock, patched = pair(name)
    for model in (stock, patched):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    actual = compare(patched, stock, batch("image" if FAMILY[name].vision else "plain"))
    assert actual.ops == FAMILY[name].ops


@pytest.mark.parametrize("name", VISION)
def test_the_vision_tower_itself_runs_rope(name, device):
    inputs = batch("image", device)
    with seen_ops() as ops:
        pair(name, device)[1].model.visual(inputs["pixel_values"], inputs["image_grid_thw"])
    assert "rope" in ops


@cpu_only
@each_family
def test_evaluation_returns_the_logits(name):
    stock, patched = pair(name)
    with torch.no_grad(), seen_ops() as ops:
        actual, expected = (model.eval()(**batch()) for model in (patched, stock))
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(actual.loss, expected.loss)
    assert ops and FUSED_LOSS not in ops


@cpu_only
@pytest.mark.parametrize("name", DECODERS)
def test_generation_with_a_cache(name):
    # The stock auxiliary loss fails on a step with a cache.
    stock, patched = pair(name, output_router_logits=False)
    ids = batch(length=6)["input_ids"]
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (
        model.eval().generate(ids, attention_mask=torch.ones_like(ids), **options)
        for model in (patched, stock)
    )
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)


@cpu_only
@each_family
def test_unpatch_gives_the_stock_step_bit_for_bit(name):
    stock, patched = pair(name)
    liger_ops.unpatch(patched)
    for ours, theirs in zip(patched.modules(), stock.modules(), strict=True):
        assert type(ours) is type(theirs)
        assert vars(ours).keys() == vars(theirs).keys()
    actual, expected = step(patched, batch()), step(stock, batch())
    assert not actual.ops
    torch.testing.assert_close(actual.values, expected.values, rtol=0, atol=0)


@cpu_only
@each_family
def test_hidden_states_are_the_stock_ones(name):
    stock, patched = pair(name)
    actual, expected = (model(**batch(), output_hidden_states=True) for model in (patched, stock))
    assert len(expected.hidden_states) == 3
    torch.testing.assert_close(actual.hidden_states, expected.hidden_states, rtol=1e-4, atol=1e-4)
