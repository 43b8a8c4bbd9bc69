"""Models that edit a part's input in place, within the part or after it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .parts import details, patched_pair, same_call
from .steps import Compiled, cpu_only

pytestmark = [cpu_only, pytest.mark.filterwarnings("error:patch. the stock code runs")]


def norm(x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).type_as(x)


class Norm(nn.Module):
    def forward(self, x):
        return norm(x)


class ReluSquared(nn.Module):
    def forward(self, x):
        return F.relu(x).square()


class Residuals(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.activation = Norm(), ReluSquared()

    def forward(self, x, y):
        x += self.norm(x)
        residual = x
        x = norm(x)
        residual.add_(x)
        total = residual + y
        normed = self.norm(total)
        total += normed
        y += F.relu(y) ** 2
        y[0] = self.activation(y)[1]
        return total, y


def test_an_input_that_is_edited_after_the_op_has_saved_it():
    stock, patched, _ = patched_pair(Residuals())
    inputs = torch.randn(2, 2, 3, 16).bfloat16()
    assert same_call(patched, stock, *inputs) == {"rms_norm", "relu_squared"}
    same_call(Compiled(patched, "eager"), stock, *inputs)


class EditsGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.Sigmoid()

    def forward(self, gate, up):
        weights = self.act(gate)
        gate += up
        return weights * up, gate


class EditsGateThroughView(EditsGate):
    def forward(self, gate, up):
        weights = self.act(gate)
        gate.flatten().mul_(2)
        return weights * up


class EditsGateInHelper(EditsGate):
    def double(self, x):
        x *= 2

    def forward(self, gate, up):
        weights = self.act(gate)
        self.double(gate)
        return weights * up


@pytest.mark.parametrize("cls", [EditsGate, EditsGateThroughView, EditsGateInHelper])
def test_a_gate_that_is_edited_between_its_activation_and_the_product(cls):
    stock, patched, _ = patched_pair(cls())
    assert same_call(patched, stock, *torch.randn(2, 3, 16)) == {"glu"}


class GatesInPlaceNorm(nn.Module):
    def forward(self, x, gate):
        x *= F.silu(gate)
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def test_a_norm_that_edits_its_input_is_left():
    _, _, report = patched_pair(GatesInPlaceNorm())
    assert not report.replaced and [entry.kind for entry in report.left] == ["norms"]


def rotary_in_place(x, cos, sin):
    a, b = x.clone().chunk(2, -1)
    return x.copy_(torch.cat((a * cos - b * sin, b * cos + a * sin), -1))


class DropsResult(nn.Module):
    def forward(self, x, cos, sin):
        rotary_in_place(x, cos, sin)
        return x


class Rebinds(nn.Module):
    def forward(self, x, cos, sin):
        x = rotary_in_place(x, cos, sin)
        return x


@pytest.mark.parametrize(("cls", "ops"), [(DropsResult, set()), (Rebinds, {"rope_single"})])
def test_a_rotation_in_place_is_replaced_only_if_its_input_is_rebound(cls, ops):
    stock, patched, report = patched_pair(cls())
    assert details(report.replaced) == ops
    assert same_call(patched, stock, torch.randn(2, 3, 6, 8), *torch.randn(2, 6, 4)) == ops
