"""What the generic tests' samples miss in the gated norm, the activations and deinterleaving."""

import math

import pytest
import torch
from torch.testing import assert_close

import liger_ops
from tests.ops.test_shapes import copies_made
from tests.support.checks import check, run
from tests.support.inputs import Maker
from tests.support.op_table import OP, each_op

GATED_NORM = OP["gated_rms_norm"]
# The interpreter computes with numpy, which warns of what these tests do on purpose.
not_finite = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def assert_as_eager(op, arguments, upstream):
    ours, eager = (run(function, arguments, [upstream]) for function in (op.function, op.formula))
    assert_close(ours, eager, equal_nan=True)


@not_finite
@pytest.mark.parametrize("gradient", [1.0, math.inf])
def test_relu_squared_of_values_that_are_not_finite(gradient, backend, device):
    x = torch.tensor([-math.inf, -1.0, -0.0, 0.0, 2.0, math.inf, math.nan], device=device)
    assert_as_eager(OP["relu_squared"], {"x": x}, torch.full_like(x, gradient))


def test_relu_squared_of_a_scalar(backend, device):
    check(OP["relu_squared"], {"x": torch.tensor(1.5, device=device)})


@not_finite
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_clamps_at_and_beyond_their_limit(interleaved, backend, device):
    values = torch.tensor([-200.0, -7.0, -6.5, 0.0, 6.5, 7.0, 7.5, math.inf], device=device)
    gate_up = torch.stack(torch.meshgrid(values, values, indexing="ij"), 2 if interleaved else 1)
    arguments = {"gate_up": gate_up.flatten(1), "interleaved": interleaved}
    assert_as_eager(OP["clamped_swiglu"], arguments, torch.ones(8, 8, device=device))


@not_finite
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
@pytest.mark.parametrize("gate_first", [False, True])
def test_gates_that_saturate(gate_first, activation, backend, device):
    arguments = GATED_NORM.sample(Maker(device), gate_first=gate_first, activation=activation)
    arguments["gate"] *= 60
    check(GATED_NORM, arguments)


@pytest.mark.parametrize("gate_first", [False, True])
def test_groups_of_a_packed_gate_are_read_in_place(gate_first, kernels, device):
    maker = Maker(device, layouts=["packed"])
    arguments = GATED_NORM.sample(maker, groups=3, gate_first=gate_first)
    upstream = maker.upstream([arguments["x"]])
    size = arguments["x"].numel()
    assert copies_made(lambda: run(GATED_NORM.function, arguments, upstream), size) == []
    for wanted in (["x"], ["gate"], ["weight"]):
        check(GATED_NORM, arguments, upstream, wanted)


def test_deepseeks_rotary_channels_are_read_in_place(kernels, device):
    maker = Maker(device)
    q = maker.activation(2, 3, 5, 192)[..., 128:].transpose(1, 2)
    k = maker.activation(2, 1, 3, 576)[..., 512:]
    cos, sin = maker.param(1, 3, 64), maker.param(1, 3, 64)
    arguments = {"q": q, "k": k, "cos": cos, "sin": sin, "deinterleave": True}
    for x in (q, k):
        assert copies_made(lambda: liger_ops.rope(**arguments), x.numel()) == []
    check(OP["rope"], arguments)


@each_op("rope", "rope_single")
def test_pairs_cannot_both_stay_interleaved_and_be_deinterleaved(op):
    arguments = dict(op.sample(Maker("cpu")), interleaved=True, deinterleave=True)
    with pytest.raises(ValueError, match=f"{op.name}: deinterleave must be False"):
        op.function(**arguments)
