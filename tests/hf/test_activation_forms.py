"""`relu(x) ** 2` and clamped gates, as modules, as functions and spelled out."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import ReLUSquaredActivation

import liger_ops

from .families import batch, build
from .parts import details, patched_pair, same_call, same_on_some_rows
from .steps import compare, cpu_only, kinds

pytestmark = [cpu_only, pytest.mark.filterwarnings("error:patch. the stock code runs")]

WIDTH = 8


def rows(dtype=torch.float32):
    return (torch.randn(2, 5, WIDTH) * 10).to(dtype)


def stock_runs():
    return pytest.warns(UserWarning, match="the stock code runs for gated")


def ramp_squared(x):
    return x.clamp(min=0) * x


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.ramp, self.bend = nn.ReLU(), ramp_squared
        self.slope, self.cap = 1.702, 3.0


class Square(MLP):
    def forward(self, x):
        return self.narrow(F.relu(self.narrow(x)).square())


class Power(MLP):
    def forward(self, x):
        x = self.ramp(x) ** 2
        return self.narrow(x)


class Methods(MLP):
    def forward(self, x):
        return torch.pow(self.wide(x).relu(), 2)


class Function(MLP):
    def forward(self, x):
        return ramp_squared(x) + self.bend(self.narrow(x)) * x


class Interleaved(MLP):
    def forward(self, x):
        both = self.wide(x)
        gate, up = both[..., ::2], both[..., 1::2]
        gate = gate.clamp(max=self.cap)
        up = up.clamp(-self.cap, self.cap)
        return self.narrow((up + 1) * (gate * torch.sigmoid(self.slope * gate)))


class Halves(MLP):
    def forward(self, x):
        gate, up = self.wide(x).chunk(2, -1)
        gate, up = gate.clamp(max=2), up.clamp(-2, 2)
        return gate * (1.5 * gate).sigmoid() * up + x


class Limited(MLP):
    limit = None

    def forward(self, x):
        gate, up = F.silu(self.narrow(x)), x.flip(-1)
        if self.limit is not None:
            gate = gate.clamp(max=self.limit)
        return gate * up


def sequential():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), ReLUSquaredActivation())


FORMS = {
    **dict.fromkeys((Square, Power, Methods, Function, sequential), "relu_squared"),
    **dict.fromkeys((Interleaved, Halves), "clamped_swiglu"),
    Limited: "swiglu",
}


@pytest.mark.parametrize("make", FORMS)
def test_each_form_runs_its_op_and_compiled_code_leaves_it_to_inductor(make):
    torch.manual_seed(0)
    stock, patched, report = patched_pair(make())
    ops = {FORMS[make]}
    assert details(report.replaced) == ops and not report.left
    assert same_call(copy.deepcopy(patched), stock, rows()) == ops
    assert not same_on_some_rows(patched, stock, rows())
    with torch.autocast("cpu"):
        assert same_call(patched, stock, rows()) == ops
    assert same_call(patched.bfloat16(), stock.bfloat16(), rows(torch.bfloat16)) == ops


class Cube(MLP):
    def forward(self, x):
        return F.relu(x) ** 3


class Capped(MLP):
    def forward(self, x):
        return F.relu6(x).square() + self.ramp(x).clamp(max=100).square()


class UnclampedUp(MLP):
    def forward(self, x):
        gate, up = self.wide(x).chunk(2, -1)
        gate = gate.clamp(max=self.cap)
        return gate * torch.sigmoid(self.slope * gate) * up


class ReadAgain(MLP):
    def forward(self, x):
        gate, up = self.wide(x).chunk(2, -1)
        gate, up = gate.clamp(max=2), up.clamp(-2, 2)
        return gate * gate.sigmoid() * up + up


class TwoNames(MLP):
    def forward(self, x):
        first = second = F.silu(x)
        return first * x + second


class Dropped(nn.Module):
    def forward(self, x):
        return F.dropout(F.relu(x) * x, 0.5, self.training)


@pytest.mark.parametrize("cls", [Cube, Capped, UnclampedUp, ReadAgain, TwoNames, Dropped])
def test_look_alikes_are_not_replaced(cls):
    assert not patched_pair(cls().eval())[2].replaced


@pytest.mark.parametrize(
    "cls, name, value",
    [(Interleaved, "cap", 1.0), (Power, "ramp", nn.Tanh()), (Limited, "limit", 0.5)],
)
def test_an_attribute_that_changes_after_the_patch(cls, name, value):
    stock, patched, _ = patched_pair(cls())
    for module in (stock, patched):
        setattr(module, name, value)
    with stock_runs():
        assert not same_call(patched, stock, rows())


@pytest.mark.parametrize(
    "make, owner, name",
    [(Square, F, "relu"), (sequential, F, "relu"), (Interleaved, torch, "sigmoid")],
)
def test_a_function_that_is_rebound_after_the_patch(make, owner, name, monkeypatch):
    stock, patched, _ = patched_pair(make())
    monkeypatch.setattr(owner, name, torch.tanh)
    with stock_runs():
        assert not same_call(patched, stock, rows())


def test_a_hook_on_an_activation_still_runs():
    stock, patched, _ = patched_pair(sequential())
    for model in (stock, patched):
        model[1].register_forward_hook(lambda module, args, y: y + 1)
    assert same_call(patched, stock, rows()) == {"relu_squared"}


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_gate_of_relu_squared(name):
    stock, patched = (build(name, hidden_act="relu2", num_hidden_layers=1) for _ in range(2))
    for experts in (False, True):
        report = liger_ops.patch(patched, strict=True, experts=experts)
        ops = compare(patched, stock, batch()).ops
        is_apart = name == "llama" or not experts
        assert ("relu_squared" in ops) == ("gated" in kinds(report.replaced)) == is_apart


def test_gpt_oss_without_the_op_for_experts():
    stock, patched = build("gpt_oss"), build("gpt_oss")
    liger_ops.patch(patched, strict=True, experts=False)
    assert "clamped_swiglu" in compare(patched, stock, batch()).ops


class Positions(nn.Embedding):
    def forward(self, positions):
        return self.weight[positions]


def test_an_embedding_that_indexes_its_table():
    stock, patched, _ = patched_pair(Positions(5, WIDTH, padding_idx=0))
    assert same_call(patched, stock, torch.tensor([[0, -1, 2, 2]])) == {"embedding"}
    with pytest.warns(UserWarning, match="the stock code runs for embeddings"):
        assert not same_call(patched, stock, torch.arange(5) > 2)
