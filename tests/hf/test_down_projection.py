"""When the linear layer after a gated product joins the op, and when it is called."""

import pickle
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.support.checks import Recorder

from .adapters import lora_config
from .parts import patched_pair, same_call
from .steps import cpu_only

pytestmark = [cpu_only, pytest.mark.filterwarnings("error:patch")]
WIDTH, INNER = 8, 24


class Nested(nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, INNER), nn.Linear(WIDTH, INNER)
        self.down, self.act = nn.Linear(INNER, WIDTH, bias), nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Returned(Nested):
    def forward(self, x):
        up = self.up(x)
        up = up * F.gelu(self.gate(x))
        return self.down(up)


class Assigned(Nested):
    def forward(self, x):
        hidden = self.act(self.gate(x)) * self.up(x)
        result = self.down(hidden)
        result += x
        return result


class ReadAgain(Nested):
    def forward(self, x):
        hidden = self.act(self.gate(x)) * self.up(x)
        result = self.down(hidden)
        return result + hidden.sum()


class ReadByAClosure(Nested):
    def forward(self, x):
        read = lambda: hidden  # noqa: E731
        hidden = self.act(self.gate(x)) * self.up(x)
        return self.down(hidden), read()


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def is_joined(patched, stock):
    """Asserts that the two agree."""
    x = torch.randn(2, 3, WIDTH)
    same_call(patched, stock, x)
    with Recorder() as recorder:
        patched(x)
    return any("glu_linear" in func.name() for func, *_ in recorder.calls)


@pytest.mark.parametrize(
    ("cls", "expected"),
    [
        (Nested, True),
        (Returned, True),
        (Assigned, True),
        (ReadAgain, False),
        (ReadByAClosure, False),
    ],
)
def test_only_a_product_with_no_other_reader_is_joined(cls, expected):
    stock, patched, _ = patched_pair(cls(bias=True))
    assert is_joined(patched, stock) == expected


def test_the_product_is_not_saved():
    def wide_tensors(module):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            module(torch.randn(5, WIDTH))
        return sum(x.shape == (5, INNER) for x in saved)

    _, patched, _ = patched_pair(Nested())
    assert wide_tensors(patched) == wide_tensors(pickle.loads(pickle.dumps(patched))) == 2


CHANGES = {
    "hook": lambda mlp: mlp.down.register_forward_hook(lambda _, args, y: 2 * y),
    "pre-hook": lambda mlp: mlp.down.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "forward": lambda mlp: setattr(mlp.down, "forward", partial(F.linear, weight=mlp.up.weight.T)),
    "subclass": lambda mlp: setattr(mlp.down, "__class__", Doubling),
    "parametrised": lambda mlp: nn.utils.parametrizations.weight_norm(mlp.down),
    "scalar bias": lambda mlp: setattr(mlp.down, "bias", nn.Parameter(torch.ones(()))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_is_no_longer_plain_is_called(change):
    stock, patched, _ = patched_pair(Nested())
    for mlp in (stock, patched):
        CHANGES[change](mlp)
    assert not is_joined(patched, stock)


def test_a_frozen_layer_is_called():
    _, patched, _ = patched_pair(Nested())
    patched.down.requires_grad_(False)
    with Recorder() as recorder:
        patched(torch.randn(3, WIDTH))
    assert [func for func, *_ in recorder.calls] == [torch.ops.liger.swiglu.default]


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize(("owner", "name"), [(nn.Linear, "forward"), (F, "linear")])
def test_replaced_code_runs(owner, name, before, monkeypatch):
    original = getattr(owner, name)
    pair = None if before else patched_pair(Nested())
    monkeypatch.setattr(owner, name, lambda *args: 2 * original(*args))
    stock, patched, _ = pair or patched_pair(Nested())
    assert not is_joined(patched, stock)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_fp32_weights(dtype, reference):
    stock, patched, _ = patched_pair(Nested(bias=True))
    with torch.autocast("cpu", dtype):
        assert is_joined(patched, stock)


@pytest.mark.parametrize("before", [False, True])
def test_adapters_come_and_go(before):
    def adapted(mlp):
        torch.manual_seed(0)
        return peft.get_peft_model(mlp, lora_config(["down"]))

    stock, patched, _ = patched_pair(adapted(Nested()) if before else Nested())
    if not before:
        stock, patched = adapted(stock), adapted(patched)
    for model in (stock, patched):
        model.requires_grad_()
    assert not is_joined(patched, stock)
    assert is_joined(patched.unload(), stock.unload())


class Checkpointed(nn.Module):
    def __init__(self, mlp, **options):
        super().__init__()
        self.mlp, self.options = mlp, options

    def forward(self, x):
        return checkpoint(lambda x: self.mlp(x) + x, x, **self.options)


def gradients(model, between=lambda: None):
    torch.manual_seed(0)
    x = torch.randn(3, WIDTH, requires_grad=True)
    loss = model(x).sin().sum()
    between()
    loss.backward()
    return [x.grad, *(parameter.grad for parameter in model.parameters())]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("hooked_first", [False, True])
def test_a_hook_that_comes_or_goes_under_a_checkpoint(reentrant, hooked_first):
    stock, patched, _ = patched_pair(Nested())
    add = partial(patched.down.register_forward_hook, lambda *_: None)
    between = add().remove if hooked_first else add
    actual = gradients(Checkpointed(patched, use_reentrant=reentrant), between)
    torch.testing.assert_close(actual, gradients(Checkpointed(stock, use_reentrant=reentrant)))


def test_a_selective_checkpoint_sees_the_activation_and_the_product():
    def policy(_, func, *args, **kwargs):
        seen.append(func)
        return func is torch.ops.aten.mm.default

    stock, patched, _ = patched_pair(Nested())
    seen, contexts = [], partial(create_selective_checkpoint_contexts, policy)
    actual = gradients(Checkpointed(patched, use_reentrant=False, context_fn=contexts))
    torch.testing.assert_close(actual, gradients(Checkpointed(stock, use_reentrant=False)))
    assert {torch.ops.liger.swiglu.default, torch.ops.aten.mm.default} <= set(seen)


def test_double_backward():
    def penalty_gradients(mlp):
        x = torch.linspace(-2, 2, 3 * WIDTH).view(3, WIDTH).requires_grad_()
        (slope,) = torch.autograd.grad(mlp(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(mlp.parameters()))

    stock, patched, _ = patched_pair(Nested(bias=True))
    torch.testing.assert_close(penalty_gradients(patched), penalty_gradients(stock))
