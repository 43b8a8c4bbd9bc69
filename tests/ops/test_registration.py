"""What torch.library is told about each op: schemas, fakes and derivatives."""

import pytest
import torch
from support.checks import (
    as_tuple,
    assert_identical,
    floating,
    record,
    run,
    runnable,
    tensors,
    with_grad,
)
from support.inputs import LAYOUTS, Maker
from support.op_table import each_op
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only


def tiny_sample(op, device, variant=0):
    """A float64 sample small enough for finite differences, with each option's n-th value."""
    options = {name: values[variant % len(values)] for name, values in op.options.items()}
    options["width"] = 6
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


@each_op()
def test_raw_op_matches_the_function(op, backend, device):
    arguments = op.sample(Maker(device))
    assert_identical(run(op.raw, arguments), run(op.function, arguments))


@each_op()
def test_opcheck_of_forward_and_backward_ops(op, kernels, device):
    calls = record(op, op.sample(Maker(device), seq=3))
    assert any("backward" in func.name() for func, *_ in calls)
    for func, args, kwargs, _ in calls:
        differentiable = "backward" not in func.name()
        args = tree_map_only(
            torch.Tensor,
            lambda x, d=differentiable: x.detach().requires_grad_(d and x.requires_grad),
            args,
        )
        outcomes = torch.library.opcheck(func, args, kwargs)
        assert set(outcomes.values()) == {"SUCCESS"}


def describe(results):
    def strides(x):  # The stride of a dimension of size 1 means nothing.
        return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]

    return [x if x is None else (x.shape, x.dtype, x.device, strides(x)) for x in results]


@each_op()
def test_fake_results_have_the_real_strides(op, backend, device):
    """opcheck can miss wrong strides, on which Inductor's code then fails."""
    dtypes = runnable(torch.bfloat16, device), torch.float32
    for layout in LAYOUTS:
        if device.type == "cuda" and layout not in ("contiguous", "heads"):
            continue  # each layout may compile kernels, and the launchers are those of the CPU run
        maker = Maker(device, *dtypes, layouts=[layout])
        for func, args, kwargs, results in record(op, op.sample(maker, seq=3), maker):
            with FakeTensorMode() as mode, torch.no_grad():
                fakes = tree_map_only(torch.Tensor, mode.from_tensor, args)
                promised = describe(as_tuple(func(*fakes, **kwargs)))
            assert describe(results) == promised, (func, layout)


@pytest.mark.parametrize("layout", ["contiguous", "heads"])
@each_op()
def test_layout_of_results(op, layout, backend, device):
    arguments = op.sample(Maker(device, layouts=[layout]))
    results = as_tuple(op.function(**arguments))
    if op.rotary:
        assert [y.stride() for y in results] == [arguments[name].stride() for name in "qk"]
    else:
        assert all(y.is_contiguous() for y in results)


@each_op()
def test_meta_tensors_give_shapes_and_dtypes(op):
    dtypes = torch.bfloat16, torch.float32
    expected = run(op.formula, op.sample(Maker("cpu", *dtypes)))
    actual = run(op.function, op.sample(Maker("meta", *dtypes)))
    assert {name: (x.shape, x.dtype, x.is_meta) for name, x in actual.items()} == {
        name: (x.shape, x.dtype, True) for name, x in expected.items()
    }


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


@each_op()
def test_results_do_not_alias_inputs(op, backend, device):
    arguments = op.sample(Maker(device))
    results = as_tuple(op.function(**arguments))
    buffers = [x.untyped_storage().data_ptr() for x in (*tensors(arguments).values(), *results)]
    assert len(set(buffers)) == len(buffers)
