"""What torch.library is told about each op holds: its schema, its fake and its results' layout."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

from tests.support.checks import (
    as_tuple,
    assert_identical,
    record,
    run,
    runnable,
    tensors,
)
from tests.support.inputs import LAYOUTS, Maker
from tests.support.op_table import each_op


@each_op()
def test_raw_op_matches_the_function(op, backend, device):
    arguments = op.sample(Maker(device))
    assert_identical(run(op.raw, arguments), run(op.function, arguments))


@each_op()
def test_opcheck_of_forward_and_backward_ops(op, kernels, device):
    # For a mean, the fused divergence finds its gradients in forward.
    options = {"reduction": "none"} if op.name == "fused_linear_divergence" else {}
    calls = record(op, op.sample(Maker(device), seq=3, **options))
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
        assert [y.stride() for y in results] == [arguments[name].stride() for name in op.per_token]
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


@each_op()
def test_results_do_not_alias_inputs(op, backend, device):
    arguments = op.sample(Maker(device))
    results = as_tuple(op.function(**arguments))
    buffers = [x.untyped_storage().data_ptr() for x in (*tensors(arguments).values(), *results)]
    assert len(set(buffers)) == len(buffers)
