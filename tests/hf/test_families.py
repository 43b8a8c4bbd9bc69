"""Every family takes the stock model's training step, and docs/models.md says what ran."""

import pytest
import torch

import liger_ops
from tests.support.doc_samples import documented

from . import table
from .families import FAMILIES, FAMILY, batch, build, ops_on_uneven_batches, pair
from .steps import FUSED_LOSS, TokenCounter, assert_as_accurate, compare, cpu_only, seen_ops, step

each_family = pytest.mark.parametrize("name", FAMILY)
DECODERS = [name for name in FAMILY if name != "bert"]


@each_family
def test_eager_step_is_as_documented(name, device):
    ops, left, _, _ = table.documented()[name]
    assert table.eager_cells(FAMILY[name], device) == [ops, left]


@cpu_only
@each_family
def test_compiled_step_is_as_documented(name, device):
    _, _, fullgraph, no_dense_mask = table.documented()[name]
    assert table.compiled_cells(FAMILY[name], device) == [fullgraph, no_dense_mask]


@cpu_only
def test_the_documented_command_writes_the_table(monkeypatch, tmp_path):
    assert documented("python -m tests.hf.table")[2] == table.__name__
    llama, page = table.documented()["llama"], tmp_path / "models.md"
    page.write_text("Before\n\n| Family | stale |\n\nAfter\n")
    monkeypatch.setattr(table, "PAGE", page)
    monkeypatch.setattr(table, "FAMILIES", [FAMILY["llama"]])
    table.main()
    assert table.documented() == {"llama": llama} and page.read_text().endswith("\n\nAfter\n")


def test_the_table_lists_exactly_these_families():
    assert list(table.documented()) == [family.name for family in FAMILIES]


@cpu_only
@each_family
def test_padded_and_packed_batches(name):
    stock, patched = pair(name)
    padded = batch("padded")
    with TokenCounter(patched) as tokens:
        ops = compare(patched, stock, padded).ops
    # Text alone leaves out the ops that only a vision tower runs.
    tower_only = {"layer_norm", "rope"} - ops if FAMILY[name].vision else set()
    assert ops == ops_on_uneven_batches(name) - tower_only
    keeps_padding = "unpad" in FAMILY[name].left or name not in DECODERS
    assert tokens.seen == {24 if keeps_padding else padded["attention_mask"].sum().item()}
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


@pytest.mark.parametrize("name", [family.name for family in FAMILIES if family.vision])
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
