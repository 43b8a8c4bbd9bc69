"""First, second and forward-mode derivatives, against finite differences and the formulas."""

import pytest
import torch
from torch.autograd import forward_ad

from tests.support.checks import (
    as_tuple,
    floating,
    with_grad,
)
from tests.support.inputs import Maker
from tests.support.op_table import each_op


def tiny_sample(op, device, variant=0):
    """A float64 sample that is small enough for finite differences."""
    options = {**op.variant(variant), "width": 6}
    if op.rotary:
        options["heads"] = (2, 1)
    if "hidden" in options:
        options["hidden"] = 3
    return op.sample(Maker(device, torch.float64), batch=2, seq=2, **options)


def over_inputs(function, arguments):
    """`function` with only its floating inputs left as arguments, and those inputs."""
    names = floating(arguments)

    def partial(*inputs):
        return as_tuple(function(**{**arguments, **dict(zip(names, inputs, strict=True))}))

    return partial, tuple(arguments[name] for name in names)


@pytest.mark.parametrize("variant", [0, 3])
@each_op()
def test_gradcheck(op, variant, reference):
    arguments = tiny_sample(op, "cpu", variant)
    assert torch.autograd.gradcheck(*over_inputs(op.function, with_grad(arguments)))


@each_op()
def test_gradcheck_of_the_kernels(op, kernels, device):
    arguments = with_grad(tiny_sample(op, device))
    assert torch.autograd.gradcheck(*over_inputs(op.function, arguments), fast_mode=True)


@pytest.mark.parametrize("variant", [0, 1, 3])
@each_op()
def test_gradgradcheck(op, variant, reference):
    arguments = with_grad(tiny_sample(op, "cpu", variant))
    assert torch.autograd.gradgradcheck(*over_inputs(op.function, arguments), fast_mode=True)


def jvp_by_functorch(function, inputs, tangents):
    return torch.func.jvp(function, inputs, tangents)[1]


def jvp_by_dual_tensors(function, inputs, tangents):
    with forward_ad.dual_level():
        results = function(*map(forward_ad.make_dual, inputs, tangents))
        return tuple(forward_ad.unpack_dual(y).tangent for y in results)


@pytest.mark.parametrize("jvp", [jvp_by_functorch, jvp_by_dual_tensors])
@each_op()
def test_forward_mode_is_right_or_raises(op, jvp, device):
    """Left to itself, a custom op gives a tangent of zeros, or none."""
    arguments = tiny_sample(op, device)
    formula, inputs = over_inputs(op.formula, arguments)
    tangents = tuple(map(torch.randn_like, inputs))
    expected = jvp(formula, inputs, tangents)
    torch.testing.assert_close(
        jvp(over_inputs(op.function, arguments)[0], inputs, tangents), expected
    )
    try:
        actual = jvp(over_inputs(op.raw, arguments)[0], inputs, tangents)
    except RuntimeError as error:
        assert op.name in str(error)
    else:
        torch.testing.assert_close(actual, expected)


@each_op()
def test_func_grad(op, device):
    arguments = tiny_sample(op, device)

    def gradients(function):
        partial, inputs = over_inputs(function, arguments)
        return torch.func.grad(lambda xs: sum(y.sin().sum() for y in partial(*xs)))(inputs)

    torch.testing.assert_close(gradients(op.function), gradients(op.formula))
