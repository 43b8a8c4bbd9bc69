"""softmax and group_norm on rows and groups that programs share, and on awkward values."""

from dataclasses import replace

import pytest
import torch

import liger_ops
from liger_ops.devices import profile_of
from tests.ops.test_shapes import copies_made
from tests.support.checks import assert_identical, check, run
from tests.support.inputs import F16, F32, Maker
from tests.support.op_table import OP, each_op
from tests.support.profiles import PROFILES

SOFTMAX, GROUP_NORM = OP["softmax"], OP["group_norm"]


@pytest.fixture(params=["one launch", "two launches"])
def route(request, kernels, device, monkeypatch):
    """In the interpreter no other program is running, so each one takes any missing tiles too."""
    from liger_ops.kernels.runtime.launch import Kernel

    exchanges, launch, seen = request.param == "one launch", Kernel.__call__, []
    profile = profile_of(device) if device.type == "cuda" else PROFILES["sm_80"]
    if exchanges and not profile.staging_bytes:
        pytest.skip("only NVIDIA's programs exchange their sums")

    def watched(kernel, device, tiles, args, T, *constants):
        seen.extend([args[-3]] if T.peers else [])  # The first task is 0 but in a second launch.
        return launch(kernel, device, tiles, args, T, *constants)

    monkeypatch.setattr(Kernel, "__call__", watched)
    liger_ops.enable_triton(
        device.type, profile if exchanges else replace(profile, staging_bytes=0)
    )
    yield
    liger_ops.enable_triton(device.type)
    assert seen and any(seen) != exchanges


@pytest.mark.parametrize(("dtype", "width"), [(F16, 40000), (F32, 33001)], ids=str)
def test_softmax_of_masked_vocabularies(dtype, width, route, device):
    x = Maker(device, dtype).activation(3, width, std=2.0)
    x[0, :-5] = -torch.inf  # whole tiles, as after top-k
    x[1, ::2] = -torch.inf
    x[2] -= 300
    values = check(SOFTMAX, {"x": x})
    assert not values["result 0"][x.isinf()].any() and not values["gradient of x"][x.isinf()].any()


@pytest.mark.parametrize("width", [33, 197, 577, 4600, 32768])
def test_softmax_of_rows_that_end_in_any_piece(width, kernels, device):
    x = Maker(device, F16).activation(3, width)
    x[0, 1:] = -torch.inf
    check(SOFTMAX, {"x": x})


def assert_bad_rows_stay_apart(width, device):
    x = Maker(device).activation(4, width)
    x[0], x[1, -1], x[2, 0] = -torch.inf, torch.nan, torch.inf
    y = liger_ops.softmax(x)
    assert y[:3].isnan().all()
    torch.testing.assert_close(y, x.softmax(-1), equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_wide_rows_without_a_softmax_are_nan(route, device):
    assert_bad_rows_stay_apart(33001, device)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_narrow_rows_without_a_softmax_are_nan(backend, device):
    assert_bad_rows_stay_apart(7, device)


@pytest.mark.parametrize(("grouping", "width"), [((6, 1), 9000), ((30, 1), 1700)], ids=str)
def test_group_norm_of_tiles_with_unlike_means(grouping, width, route, device):
    arguments = GROUP_NORM.sample(Maker(device), 1, 1, width=width, grouping=grouping)
    x = arguments["x"]
    x += torch.linspace(-3, 3, x.numel(), device=device).view(x.shape) * 4
    check(GROUP_NORM, arguments)
    check(GROUP_NORM, arguments, wanted=["weight"])


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("width", [50, 2100])
def test_group_norm_far_from_zero(width, last, kernels, device):
    """The mean of the squares less the square of the mean would have no digit left."""
    arguments = GROUP_NORM.sample(Maker(device), 1, 1, width=width, last=last)
    near = liger_ops.group_norm(**arguments)
    arguments["x"] += 3000
    torch.testing.assert_close(liger_ops.group_norm(**arguments), near, rtol=0, atol=5e-3)


@pytest.mark.parametrize("shape", [(3, 6), (3, 6, 1), (2, 6, 3, 5), (2, 6, 2, 3, 4)], ids=str)
def test_group_norm_of_any_rank_keeps_channels_last(shape, backend, device):
    maker = Maker(device)
    x, upstream = maker.activation(*shape), [maker.activation(*shape)]
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    for layout in {torch.contiguous_format, layouts.get(x.ndim, torch.contiguous_format)}:
        x = x.contiguous(memory_format=layout)
        values = check(GROUP_NORM, {"x": x, "num_groups": 2, "weight": maker.param(6)}, upstream)
        assert values["result 0"].stride() == values["gradient of x"].stride() == x.stride()


def test_group_norm_takes_a_slice_of_a_concatenation_in_place(kernels, device):
    maker = Maker(device)
    x, upstream = (maker.activation(3, 10, 4, 6)[:, 2:8] for _ in range(2))
    check(GROUP_NORM, {"x": x, "num_groups": 3}, [upstream])
    assert copies_made(lambda: liger_ops.group_norm(x, 3), x.numel()) == []


@pytest.mark.gpu
@each_op("softmax", "group_norm")
def test_programs_that_wait_in_vain_give_the_same_bits(op, kernels, device):
    """With fewer programs than a row has tiles, some tiles cannot come however long one waits."""
    arguments = op.sample(Maker(device), 2, 3, width=70001)
    expected = check(op, arguments)
    liger_ops.enable_triton("cuda", replace(profile_of(device), max_programs=3))
    try:
        assert_identical(run(op.function, arguments), expected)
    finally:
        liger_ops.enable_triton("cuda")


@pytest.mark.gpu
@each_op("softmax", "group_norm")
def test_nearby_lengths_compile_no_kernels(op, kernels, device):
    from liger_ops.kernels.runtime.launch import compiled_variants

    run(op.function, op.sample(Maker(device), width=904))
    before = compiled_variants()
    for width in (912, 1000, 1024):
        check(op, op.sample(Maker(device), width=width))
    assert compiled_variants() == before
