"""Every op on inputs that are empty, narrow, wide, long, strided or far apart in memory."""

import pytest
import torch

from liger_ops.devices import profile_of
from tests.support.checks import (
    assert_identical,
    check,
    run,
    runnable,
    tensors,
)
from tests.support.inputs import Maker
from tests.support.op_table import GROUPS, each_op


@each_op()
def test_many_rows_are_right_and_deterministic(op, kernels, device):
    """Enough rows that each program of a persistent grid loops, and programs could race."""
    seq = 8191 if device.type == "cuda" else 101
    arguments = op.sample(Maker(device), batch=3, seq=seq)
    first = check(op, arguments)
    for _ in range(3 if device.type == "cuda" else 1):
        assert_identical(run(op.function, arguments), first)


@pytest.mark.parametrize(("batch", "seq"), [(3, 0), (0, 5)])
@each_op()
def test_no_rows(op, batch, seq, backend, device):
    values = check(op, op.sample(Maker(device), batch, seq))
    assert not any(value.any() for value in values.values())


@pytest.mark.parametrize("leading", [(), (6,), (2, 1, 3, 2)], ids=str)
@each_op(where=lambda op: op.rowwise)
def test_any_number_of_leading_dimensions(op, leading, backend, device):
    arguments = op.sample(Maker(device), batch=1, seq=torch.Size(leading).numel())
    for name in op.per_token:
        arguments[name] = arguments[name].reshape(leading + arguments[name].shape[2:])
    check(op, arguments)


@each_op(where=lambda op: op.rowwise)
def test_no_columns(op, backend, device):
    values = check(op, op.sample(Maker(device), width=0))
    assert not any(value.any() for value in values.values())


@each_op(where=lambda op: op.rowwise)
def test_one_column(op, backend, device):
    # With a small eps a norm of one value is constant, and its gradient is all rounding error.
    options = {"eps": 1.0} if "eps" in op.options else {}
    check(op, op.sample(Maker(device), seq=16, width=1, **options))


@pytest.mark.parametrize("width", [1, 2, 3])
@each_op("rms_norm", "layer_norm", "poly_norm")
def test_rows_whose_gradient_almost_cancels(op, width, kernels, device):
    for seed in range(10):
        check(op, op.sample(Maker(device, seed=seed), width=width))


@each_op(where=lambda op: op.family == "norms")
def test_narrow_rows_in_bf16(op, kernels, device):
    """Not through `check`, whose bound the interpreter misses: it truncates to bf16."""
    arguments = op.sample(Maker(device, torch.bfloat16), width=7)
    ours, eager = (run(function, arguments) for function in (op.function, op.formula))
    for name, value in eager.items():
        assert (ours[name] - value).norm() <= 0.03 * value.norm(), name


@pytest.mark.parametrize("width", [5120, 20000, 65537])
@each_op(where=lambda op: op.family == "norms")
def test_wide_norms(op, width, kernels, device):
    dtype = torch.float32 if width == 65537 else runnable(torch.bfloat16, device)
    check(op, op.sample(Maker(device, dtype), batch=1, seq=3, width=width))


@pytest.mark.parametrize("wanted", [["x"], ["x", "weight"], None], ids=str)
@pytest.mark.parametrize("width", [6140, 9001])
@each_op("layer_norm")
def test_a_program_gives_each_wide_row_its_own_mean(op, width, wanted, kernels, device):
    rows = 2 * profile_of(device).cores + 1
    arguments = op.sample(Maker(device), batch=1, seq=rows, width=width)
    arguments["x"] += torch.arange(rows, device=device)[:, None] % 7 - 3
    check(op, arguments, wanted=wanted)


@each_op(where=lambda op: not (op.family == "norms" or op.rotary or op.gemm))
def test_wide_rows(op, kernels, device):
    check(op, op.sample(Maker(device), batch=1, seq=3, width=65537))


@pytest.mark.parametrize(
    ("width", "heads"), [(128, (32, 8)), (256, (71, 1)), (72, (5, 3))], ids=str
)
@each_op(where=lambda op: op.rotary)
def test_heads_of_real_models(op, width, heads, kernels, device):
    maker = Maker(device, runnable(torch.bfloat16, device), layouts=["heads"])
    check(op, op.sample(maker, batch=1, seq=3, width=width, heads=heads), upstream=maker)


def copies_made(action, size):
    """The shapes of the tensors of `size` elements that `action` copies."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        action()
    shapes = [
        e.input_shapes[0] for e in profile.events() if e.name in ("aten::clone", "aten::copy_")
    ]
    # The interpreter copies whole buffers, which are flat.
    return [shape for shape in shapes if len(shape) > 1 and torch.Size(shape).numel() == size]


@each_op(where=lambda op: op.rowwise or op.rotary)
def test_the_usual_views_are_read_in_place(op, kernels, device):
    arguments = op.sample(Maker(device, layouts=["heads" if op.rotary else "packed"]))
    first = next(iter(arguments.values()))
    assert copies_made(first.contiguous, first.numel())
    assert copies_made(lambda: op.function(**arguments), first.numel()) == []


def spread_out(arguments, dim, buffer):
    """Move the fp16 tensors into `buffer`, with the last index of `dim` past element 2³¹."""
    moved, offset = {}, 0
    for name, x in tensors(arguments).items():
        if x.dtype == torch.float16 and x.ndim > dim + 1 and x.shape[dim] > 2:
            strides = list(x.stride())
            strides[dim] = 2**31 // (x.shape[dim] - 1) // 16 * 16 + 16
            moved[name] = buffer.as_strided(x.shape, strides, offset).copy_(x)
            offset += (x.numel() + 15) // 16 * 16
    assert moved
    return {**arguments, **moved}


# Each buffer takes 4 GiB on a GPU, and on a CPU only the pages that are touched.
@pytest.mark.parametrize("group", GROUPS)
def test_offsets_past_2_to_the_31(group, kernels, device):
    buffer = torch.empty(2**31 + 2**16, dtype=torch.float16, device=device)
    for op in GROUPS[group]:
        options = {"seq": 3, "heads": (3, 3)} if op.rotary else {"seq": 1}
        if "index_dtype" in op.options:
            options["index_dtype"] = torch.int32
        arguments = op.sample(Maker(device, torch.float16), batch=3, **options)
        dense = check(op, arguments)
        for dim in range(3 if op.rotary else 1):
            far = run(op.function, spread_out(arguments, dim, buffer))
            for name in dense:
                torch.testing.assert_close(far[name], dense[name], msg=f"{op.name}: {name}")
