"""Padding in decoders that are more than a loop over layers of causal attention."""

import copy
import itertools

import pytest
import torch
import transformers

import liger_ops
from liger_ops.hf.rules.attention import runtime as attention

from .census import models
from .families import (
    DECODER,
    EVERY_TOKEN,
    LABELS,
    PADDINGS,
    WINDOW,
    batch,
    build,
    padded_batch,
    pair,
    right_padded,
)
from .steps import ATTENTION, CLOSE, Compiled, compare, cpu_only, kinds, tokens_in_layers

pytestmark = cpu_only


@pytest.fixture(autouse=True)
def _references():
    """The interpreter would take most of the time, and these tests are about the tokens."""
    with liger_ops.use_reference():
        yield


def patched_copy(stock, **options):
    patched = copy.deepcopy(stock)
    return patched, liger_ops.patch(patched, **options)


def assert_same_on_any_padding(patched, stock):
    for padding, labels in itertools.product(PADDINGS, LABELS):
        compare(patched, stock, padded_batch(padding, labels))
    last_row = {name: rows[1:2] for name, rows in padded_batch("holes", "real tokens").items()}
    compare(patched, stock, last_row)


@pytest.mark.parametrize("name", ["lfm2", "falcon_h1", "qwen3_5_text", "gemma3n_text"])
def test_hybrids_and_streams_give_the_stock_step_on_any_padding(name):
    stock = models.build(name)
    patched, report = patched_copy(stock)
    assert {"attention", "unpad"} <= kinds(report.replaced)
    assert_same_on_any_padding(patched, stock)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_mixers_get_their_rows_under_a_checkpoint(use_reentrant):
    stock = models.build("lfm2")
    patched, _ = patched_copy(stock)
    patched.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert tokens_in_layers(patched, stock, right_padded()) == 28
    assert tokens_in_layers(copy.deepcopy(patched), stock, right_padded()) == 28


UNMASKED = {
    "always": lambda states, mask: states,
    "in a batch of one row": lambda states, mask: (
        states * mask[..., None] if mask is not None and len(mask) > 1 else states
    ),
}


@pytest.mark.parametrize("when", UNMASKED)
def test_a_mixer_that_reads_the_padding_keeps_it(when, monkeypatch):
    from transformers.models.lfm2 import modeling_lfm2

    stock = models.build("lfm2")
    early, _ = patched_copy(stock)
    monkeypatch.setattr(modeling_lfm2, "apply_mask_to_padding_states", UNMASKED[when])
    late, report = patched_copy(stock)
    assert kinds(report.left) == {"unpad"}
    inputs = padded_batch("left", "real pairs")
    assert tokens_in_layers(late, stock, inputs) == EVERY_TOKEN
    with pytest.warns(UserWarning, match="the stock code runs for unpad"):
        assert tokens_in_layers(early, stock, inputs) == EVERY_TOKEN


def test_a_cache_of_the_models_own_kind_does_not_keep_the_padding():
    stock = models.build("minimax")
    patched, _ = patched_copy(stock)
    step = compare(patched, stock, right_padded())
    assert stock.config.use_cache and step.output.past_key_values is None and ATTENTION in step.ops


def test_the_padding_of_streams_has_no_nan_gradient():
    patched, _ = patched_copy(models.build("gemma3n_text"))
    with torch.autograd.set_detect_anomaly(True):
        patched(**right_padded()).loss.backward()
    assert patched.model.norm.weight.grad.isfinite().all()


def test_the_hidden_states_of_streams_keep_their_shape():
    stock = models.build("gemma3n_text")
    patched, _ = patched_copy(stock, unpad="always")
    inputs = {**right_padded(), "labels": None, "output_hidden_states": True}
    real = inputs["attention_mask"][..., None]
    states = (model(**inputs).hidden_states for model in (patched, stock))
    for ours, theirs in zip(*states, strict=True):
        torch.testing.assert_close(ours, theirs * real, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_bidirectional_attention_gives_the_stock_step_on_any_padding(implementation):
    stock, patched = pair("bert", attn_implementation=implementation)
    assert tokens_in_layers(patched, stock, right_padded()) == 28
    assert ATTENTION in compare(patched, stock, right_padded()).ops
    assert_same_on_any_padding(patched, stock)
    compare(patched, stock, batch("packed"))


def test_an_accelerator_keeps_the_stock_bidirectional_attention_around_padding(monkeypatch):
    stock, patched = pair("bert")
    monkeypatch.setattr(attention, "_needs_fused_kernel", lambda *_: True)
    monkeypatch.setattr(attention, "_has_fused_kernel", lambda *_: True)
    assert ATTENTION in compare(patched, stock, right_padded()).ops
    with pytest.warns(UserWarning, match="no fused kernel around padding"):
        assert ATTENTION not in compare(patched, stock, padded_batch("right", "every position")).ops


def test_bidirectional_attention_traces_in_one_graph():
    stock, patched = pair("bert")
    compiled = Compiled(patched, "eager")
    for padding, labels in (("right", "real tokens"), ("holes", "every position")):
        assert ATTENTION in compare(compiled, stock, padded_batch(padding, labels)).ops


def test_an_encoder_that_becomes_a_decoder_is_probed_again():
    stock, patched = pair("bert")
    for model in (stock, patched):
        model.config.is_decoder = True
    for inputs in (right_padded(), batch()):
        compare(patched, stock, inputs)


def test_a_pooled_state_keeps_the_padding():
    stock = transformers.BertModel(build("bert").config)
    patched, report = patched_copy(stock, unpad="always")
    assert kinds(report.left) == {"attention", "unpad"}
    inputs = padded_batch("left", "real tokens")
    del inputs["labels"]
    torch.testing.assert_close(patched(**inputs).to_tuple(), stock(**inputs).to_tuple(), **CLOSE)


def gemma4_with_shared_keys():
    config = transformers.Gemma4TextConfig(
        **{**DECODER, "num_hidden_layers": 4},
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=WINDOW,
        global_head_dim=16,
        num_kv_shared_layers=2,
        vocab_size_per_layer_input=DECODER["vocab_size"],
        hidden_size_per_layer_input=8,
    )
    torch.manual_seed(0)
    return transformers.Gemma4ForCausalLM(config).train()


def test_layers_that_share_keys_and_values():
    stock = gemma4_with_shared_keys()
    patched, _ = patched_copy(stock)
    assert tokens_in_layers(patched, stock, right_padded()) == 28
    for inputs in (padded_batch("holes", "real pairs"), batch("packed")):
        assert ATTENTION in compare(patched, stock, inputs).ops
    inputs = {**padded_batch("left", "real tokens"), "labels": None, "logits_to_keep": 1}
    with torch.no_grad():
        torch.testing.assert_close(patched(**inputs).logits, stock(**inputs).logits, **CLOSE)
    inputs = {**right_padded(), "return_shared_kv_states": True}
    with pytest.warns(UserWarning, match="return_shared_kv_states"):
        assert tokens_in_layers(patched, stock, inputs) == EVERY_TOKEN


def test_a_multimodal_model_leaves_its_masks_for_text_to_its_decoder():
    stock = models.build("gemma3")
    patched, _ = patched_copy(stock)
    # The holder sees packed documents even though the decoder would make a cache.
    packed = {**batch("packed"), "use_cache": True}
    text = {**right_padded(), "token_type_ids": torch.zeros(3, 20, dtype=torch.long)}
    for inputs in (padded_batch("both sides", "real pairs"), packed, text):
        assert ATTENTION in compare(patched, stock, inputs).ops
    # Tokens of an image see each other, which only the holder's masks say.
    inputs = {**right_padded(), "token_type_ids": (torch.arange(20) < 4).long().expand(3, -1)}
    with pytest.warns(UserWarning, match="custom mask"):
        assert ATTENTION not in compare(patched, stock, inputs).ops
