"""vmap, and the torch.func transforms that combine with it, through both ways of calling an op."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.checks import Recorder, as_tuple, floating, tensors
from tests.support.inputs import Maker
from tests.support.op_table import each_op
from tests.support.records.rotary import LLAMA4_ROPE, QK_NORM_ROPE, QWEN2VL_MROPE, ROPE

MAPPED = 3  # the size of the dimension that vmap maps over


def stacked_samples(op, device, names, **options):
    """A sample, stacked values for each of `names`, and the dimensions that they are stacked on."""
    samples = [op.sample(Maker(device, torch.float64, seed=i), **options) for i in range(MAPPED)]
    dims = tuple(min(1, samples[0][name].ndim) for name in names)
    pairs = zip(names, dims, strict=True)
    return samples[0], [torch.stack([s[name] for s in samples], dim) for name, dim in pairs], dims


def over(function, arguments, names):
    """`function` with only the arguments `names` left to give, by position."""
    return lambda *values: as_tuple(
        function(**{**arguments, **dict(zip(names, values, strict=True))})
    )


def looped(function, values, dims):
    """What vmap should give: the stacked results of one call for each index."""
    calls = zip(*(x.unbind(dim) for x, dim in zip(values, dims, strict=True)), strict=True)
    return tuple(map(torch.stack, zip(*(function(*one) for one in calls), strict=True)))


def names_to_map(op):
    """Each tensor alone, then all of them."""
    names = list(tensors(op.sample(Maker("cpu"))))
    return [[name] for name in names] + [names]


@each_op()
def test_vmap_over_any_argument_and_backward_through_it(op, backend, device):
    for names in names_to_map(op) if backend == "reference" else names_to_map(op)[:1]:
        arguments, values, dims = stacked_samples(op, device, names)
        trained = floating(dict(zip(names, values, strict=True)))
        leaves = [x.requires_grad_() for n, x in zip(names, values, strict=True) if n in trained]
        actual = torch.vmap(over(op.raw, arguments, names), dims)(*values)
        expected = looped(over(op.formula, arguments, names), values, dims)
        assert_close(actual, expected, msg=lambda text, n=names: f"{n}: {text}")
        if leaves:
            totals = [sum(y.sin().sum() for y in ys) for ys in (actual, expected)]
            assert_close(*(torch.autograd.grad(total, leaves) for total in totals))


@each_op()
def test_vmap_over_rows_is_one_call_of_the_op(op, reference, device):
    """Or one call for each index, where the op's record says so."""
    options = {"table": "shared"} if op.rotary else {}
    names = op.per_token[:1]
    arguments, values, dims = stacked_samples(op, device, names, **options)
    with Recorder() as recorder:
        actual = torch.vmap(over(op.function, arguments, names), dims)(*values)
    assert len(recorder.calls) == (MAPPED if op.vmap_loops else 1)
    assert_close(actual, looped(over(op.formula, arguments, names), values, dims))


@pytest.mark.parametrize(
    "op", [ROPE, LLAMA4_ROPE, QWEN2VL_MROPE, QK_NORM_ROPE], ids=lambda op: op.name
)
def test_vmap_over_tables_with_a_row_for_each_sample_is_one_call(op, reference, device):
    names = [name for name in tensors(op.sample(Maker("cpu"))) if "weight" not in name]
    arguments, values, dims = stacked_samples(op, device, names, table="per_sample")
    with Recorder() as recorder:
        actual = torch.vmap(over(op.function, arguments, names), dims)(*values)
    assert len(recorder.calls) == 1
    assert_close(actual, looped(over(op.formula, arguments, names), values, dims))


@pytest.mark.parametrize("way", ["function", "raw"])
@each_op()
def test_per_sample_gradients(op, way, device):
    names = names_to_map(op)[-1]
    arguments, values, dims = stacked_samples(op, device, names)
    positions = tuple(names.index(name) for name in floating(arguments))

    def gradients(function):
        results = over(function, arguments, names)
        return torch.func.grad(lambda *xs: sum(y.sin().sum() for y in results(*xs)), positions)

    actual = torch.vmap(gradients(getattr(op, way)), dims)(*values)
    assert_close(actual, looped(gradients(op.formula), values, dims))


@each_op()
def test_batched_upstream_gradients(op, reference, device):
    arguments = op.sample(Maker(device, torch.float64))
    leaves = [arguments[name].requires_grad_() for name in floating(arguments)[:1]]
    ours, formula = (as_tuple(f(**arguments))[0] for f in (op.function, op.formula))
    upstream = torch.randn(MAPPED, *ours.shape, dtype=ours.dtype, device=device)

    def backward(y):
        return lambda g: torch.autograd.grad(y, leaves, g, retain_graph=True)

    expected = looped(backward(formula), [upstream], [0])
    assert_close(torch.vmap(backward(ours))(upstream), expected)
    assert_close(torch.autograd.grad(ours, leaves, upstream, is_grads_batched=True), expected)


@each_op("rms_norm", "rope", "cross_entropy")
def test_nested_empty_and_compiled_vmap(op, reference, device):
    names = names_to_map(op)[-1]
    arguments, values, dims = stacked_samples(op, device, names)
    mapped = torch.vmap(over(op.function, arguments, names), dims)
    expected = looped(over(op.formula, arguments, names), values, dims)
    twice = torch.vmap(mapped)(*(torch.stack([x, x]) for x in values))
    assert_close(twice, tuple(torch.stack([y, y]) for y in expected))
    empty = mapped(*(x.narrow(dim, 0, 0) for x, dim in zip(values, dims, strict=True)))
    assert [y.shape for y in empty] == [y[:0].shape for y in expected]
    torch.compiler.reset()
    assert_close(torch.compile(mapped, fullgraph=True, backend="aot_eager")(*values), expected)
