"""The padding stays wherever a cache, a loss, a layer or a hook could tell that it was gone."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import liger_ops

from .families import (
    DECODER,
    EVERY_TOKEN,
    batch,
    build,
    padded_batch,
    pair,
    right_padded,
)
from .steps import (
    CLOSE,
    compare,
    cpu_only,
    kinds,
    tokens_in_layers,
)

pytestmark = cpu_only


def test_a_cache_that_the_caller_asks_for_keeps_the_padding():
    stock, patched = pair("llama")
    assert patched.config.use_cache and patched(**right_padded()).past_key_values is None
    assert tokens_in_layers(patched, stock, {**right_padded(), "use_cache": True}) == EVERY_TOKEN
    caches = [transformers.DynamicCache() for _ in range(2)]
    for model, cache in zip((patched, stock), caches, strict=True):
        model(**right_padded(), past_key_values=cache)
    torch.testing.assert_close(*(cache.layers[1].keys for cache in caches), **CLOSE)


def test_a_loss_that_patch_cannot_read_keeps_its_positions():
    stock, patched = build("llama"), build("llama")
    liger_ops.patch(patched, unpad="always")
    for model in (stock, patched):
        model.loss_function = lambda logits, **_: logits.square().mean()
    assert tokens_in_layers(patched, stock, right_padded()) == EVERY_TOKEN


def test_a_balancing_loss_that_reads_the_padding_keeps_it(monkeypatch):
    from transformers.models.mixtral import modeling_mixtral

    (stock, early), masked = pair("mixtral"), modeling_mixtral.load_balancing_loss_func
    assert tokens_in_layers(early, stock, right_padded()) == 28
    monkeypatch.setattr(modeling_mixtral, masked.__name__, lambda *args: masked(*args[:3]))
    for patched in (early, pair("mixtral")[1]):
        assert tokens_in_layers(patched, stock, right_padded()) == EVERY_TOKEN


@pytest.mark.parametrize("positions", [torch.arange(12)[None] / 2, torch.tensor([[3]])], ids=str)
def test_unusual_positions_keep_the_padding(positions):
    stock, patched = pair("llama")
    assert tokens_in_layers(patched, stock, {**batch("padded"), "position_ids": positions}) == 24


def test_always_leaves_the_padding_that_another_kind_of_loss_reads():
    stock = transformers.LlamaForQuestionAnswering(transformers.LlamaConfig(**DECODER))
    patched, inputs, answers = copy.deepcopy(stock), batch("padded"), torch.tensor([4, 5])
    assert kinds(liger_ops.patch(patched, unpad="always").left) == {"unpad"}
    del inputs["labels"]
    compare(patched, stock, {**inputs, "start_positions": answers, "end_positions": answers})


def last_states(states, count):
    return states[:, -count:]


class SlicesInAHelper(transformers.LlamaForCausalLM):
    """Slices the states in a function before the lm_head, as later releases of transformers do."""

    def forward(self, input_ids, attention_mask, labels, logits_to_keep=0, **kwargs):
        outputs = self.model(input_ids=input_ids, attention_mask=attention_mask, **kwargs)
        states = outputs.last_hidden_state
        states = last_states(states, logits_to_keep)
        logits = self.lm_head(states)
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.vocab_size)
        return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)


def test_a_helper_before_the_head_is_probed(monkeypatch):
    stock, early, late = (build("llama") for _ in range(3))
    stock.__class__ = early.__class__ = late.__class__ = SlicesInAHelper
    liger_ops.patch(early)
    assert tokens_in_layers(early, stock, right_padded()) == 28
    monkeypatch.setitem(globals(), "last_states", lambda states, count: states.flip(1))
    assert kinds(liger_ops.patch(late).left) == {"unpad"}
    for patched in (early, late):
        assert tokens_in_layers(patched, stock, right_padded()) == EVERY_TOKEN


class Mixing(nn.Module):
    def __init__(self, mlp, mix):
        super().__init__()
        self.mlp, self.mix = mlp, mix

    def forward(self, x):
        return self.mlp(x) + 0.1 * self.mix(x)


MIXERS = {
    "shift": lambda x: F.pad(x, (0, 0, 1, -1)),
    "running sum": lambda x: x.cumsum(1),
    "mean of the batch": lambda x: x.mean((0, 1)),
    "late positions": lambda x: (torch.arange(x.shape[1]) > 15)[:, None] * x,
    "gradient only": lambda x: (x - x.detach()).roll(1, 1),
}


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("when", ["before the patch", "after it"])
def test_a_layer_that_mixes_tokens_keeps_the_padding(mixer, when):
    stock, patched = (build("llama", num_hidden_layers=5) for _ in range(2))
    if when == "after it":
        liger_ops.patch(patched)
        assert tokens_in_layers(patched, stock, right_padded()) == 28
    for model in (stock, patched):
        model.model.layers[3].mlp = Mixing(model.model.layers[3].mlp, MIXERS[mixer])
    if when == "before the patch":
        # A mean over the batch also makes a row alone differ from that row in a batch.
        left = {"unpad", "attention"} if mixer == "mean of the batch" else {"unpad"}
        assert kinds(liger_ops.patch(patched).left) == left
    assert tokens_in_layers(patched, stock, padded_batch("both sides", "real pairs")) == EVERY_TOKEN


@pytest.mark.parametrize("path", ["model", "model.layers.0", "model.layers.1.mlp", "model.norm"])
def test_a_hook_sees_the_padded_batch(path):
    stock, patched = pair("llama")
    seen = []
    for model in (patched, stock):
        model.get_submodule(path).register_forward_hook(lambda m, args, y: seen.append(y[0]))
    assert tokens_in_layers(patched, stock, right_padded()) == EVERY_TOKEN
    torch.testing.assert_close(*seen, **CLOSE)
