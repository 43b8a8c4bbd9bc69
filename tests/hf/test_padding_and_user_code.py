"""Modules and losses that users add get the padding whenever they could tell that it is gone."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import liger_ops

from .adapters import changed_pair, either_order
from .families import EVERY_TOKEN, WIDTH, batch, build, padded_batch, pair, right_padded
from .steps import CLOSE, Compiled, TokenCounter, compare, cpu_only, kinds, tokens_in_layers

pytestmark = [cpu_only, pytest.mark.filterwarnings("ignore:patch. the stock code runs")]


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.vector, self._is_on, self.shared = inner, None, False, SimpleNamespace()
        self.down, self.up = nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH)


class Adapter(Wrapper):
    def forward(self, x):
        y = self.inner(x)
        if self._is_on:
            y = y + self.up(F.gelu(self.down(x))).to(y.dtype)
        return y if self.vector is None else y + self.vector


class SteersAPrefix(Wrapper):
    def forward(self, x):
        y = self.inner(x)
        return torch.cat([y[:, :15] + 1, y[:, 15:]], 1)


class MixesOnceSwitchedOn(Wrapper):
    def forward(self, x):
        y = self.inner(x)
        return y + y.mean(1, keepdim=True) if self._is_on else y


class StoresOnItself(Wrapper):
    def forward(self, x):
        self.last = self.inner(x).mT
        return self.last.mT


class StoresOnASharedObject(Wrapper):
    def forward(self, x):
        self.shared.last = x
        return self.inner(x)


class ReadsASharedObject(Wrapper):
    def forward(self, x):
        return self.inner(x) * getattr(self.shared, "gate", 1)


RECORDED = []


class Records(Wrapper):
    def forward(self, x):
        RECORDED.append(x.shape[:-1].numel())
        return self.inner(x)


def wrapped_pair(cls, order):
    """The wrapper is in a layer that a probe would otherwise take for one like the others."""

    def wrap(model):
        model.model.layers[3].mlp = cls(model.model.layers[3].mlp)

    return changed_pair("llama", order, wrap, num_hidden_layers=5)


def set_on_wrappers(models, **attributes):
    for model in models:
        vars(model.model.layers[3].mlp).update(attributes)


@either_order
@pytest.mark.parametrize(
    "cls",
    [SteersAPrefix, MixesOnceSwitchedOn, StoresOnItself, StoresOnASharedObject, ReadsASharedObject],
)
def test_a_wrapper_that_may_need_the_padding_gets_it(cls, order):
    stock, patched = models = wrapped_pair(cls, order)
    for is_on in (False, True):
        set_on_wrappers(models, _is_on=is_on)
        assert tokens_in_layers(patched, stock, right_padded()) == EVERY_TOKEN
    assert "unpad" in kinds(liger_ops.patch(patched).left)


@either_order
def test_a_wrapper_that_writes_to_a_global_sees_no_probe(order):
    RECORDED.clear()
    wrapped_pair(Records, order)[1](**right_padded())
    assert RECORDED == [EVERY_TOKEN]


@either_order
def test_a_tokenwise_adapter_runs_without_padding_until_it_has_a_value_for_each_row(order):
    stock, patched = models = wrapped_pair(Adapter, order)
    by_channel, by_row = torch.randn(WIDTH), torch.randn(3, 1, WIDTH)
    for vector, tokens in [(None, 28), (by_channel, 28), (by_row, EVERY_TOKEN), (None, 28)]:
        set_on_wrappers(models, _is_on=True, vector=vector)
        assert tokens_in_layers(patched, stock, right_padded()) == tokens


def test_an_adapter_that_mixes_tokens_is_found_while_it_is_disabled():
    import peft

    def add_lily(model):
        config = peft.LilyConfig(target_modules=["down_proj"], init_weights=False)
        return peft.get_peft_model(model, config)

    stock, patched = changed_pair("llama", "patch first", add_lily)
    with torch.no_grad(), patched.disable_adapter():
        patched(**right_padded())
    assert tokens_in_layers(patched, stock, right_padded()) == EVERY_TOKEN


@pytest.mark.parametrize("compiled", [False, True])
def test_always_keeps_the_padding_for_a_stock_forward_that_computes_a_loss(compiled):
    stock, patched = (build("llama", num_hidden_layers=1) for _ in range(2))
    liger_ops.patch(patched.model, unpad="always")
    model = Compiled(patched, "eager") if compiled else patched
    with pytest.warns(UserWarning, match="a model's stock forward calls the decoder"):
        compare(model, stock, padded_batch("left", "every position"))


def test_a_loss_on_the_router_logits_of_padding_warns_and_gets_the_padding_back():
    def z_loss(model):
        output = model(**right_padded())
        return sum(logits.logsumexp(-1).square().mean() for logits in output.router_logits)

    stock, patched = pair("mixtral")
    for _ in range(2):  # The balancing loss ignores the padding.
        assert tokens_in_layers(patched, stock, right_padded()) == 28
    with pytest.warns(UserWarning, match="a loss reads the router logits of padded positions"):
        z_loss(patched).backward()
    with TokenCounter(patched) as tokens:
        torch.testing.assert_close(z_loss(patched), z_loss(stock))
    assert tokens.seen == {EVERY_TOKEN}


def test_compiled_layers_fill_the_cache_of_a_call_without_labels():
    stock, patched = build("llama"), build("llama")
    liger_ops.patch(patched, compile=True)
    with pytest.warns(UserWarning, match="layers that fill a cache run uncompiled"):
        caches = [model(batch()["input_ids"]).past_key_values for model in (patched, stock)]
    torch.testing.assert_close(*(cache.layers[1].keys for cache in caches), **CLOSE)
