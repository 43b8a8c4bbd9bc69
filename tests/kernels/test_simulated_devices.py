"""The real kernels in the interpreter, with the tiles and grids of devices that are not here."""

from dataclasses import replace

import pytest
import torch

import liger_ops
from liger_ops import DeviceProfile
from liger_ops.devices import profile_of
from tests.support.checks import check
from tests.support.inputs import Maker
from tests.support.op_table import OP, OPS, each_op

# Three cores and five programs, so that small inputs outnumber them.
PROFILES = {
    "amd": replace(DeviceProfile.amd(3), max_programs=5, matrix_units=True),
    "xpu": replace(DeviceProfile.intel_xpu(3), max_programs=5),
    "ascend": DeviceProfile.ascend(3),
}
MANY_TILES = [
    pytest.param(op, options, id=f"{op.name}-{options['width']}")
    for op in OPS
    for options in op.many_tiles
]


@pytest.fixture(params=PROFILES)
def launches(request, interpreted, monkeypatch):
    """Plans for the profile, and lists the tiles and programs of each launch."""
    from liger_ops.kernels.runtime.launch import Kernel

    profile, launch, seen = PROFILES[request.param], Kernel.__call__, []

    def watched(kernel, device, tiles, args, T, *constants):
        programs = launch(kernel, device, tiles, args, T, *constants)
        assert T.profile is profile and programs <= profile.max_programs
        seen.append((tiles, programs))
        return programs

    monkeypatch.setattr(Kernel, "__call__", watched)
    liger_ops.enable_triton("cpu", profile)
    yield seen
    liger_ops.enable_triton("cpu")


def has_kernels(op):
    return op.has_kernels(profile_of(torch.device("cpu")))


@each_op(*OP)
def test_every_op_meets_the_error_bound(op, launches):
    check(op, op.sample(Maker("cpu", torch.float16, torch.float32, ["heads", "unaligned"])))
    assert bool(launches) == has_kernels(op)


@pytest.mark.parametrize(("op", "options"), MANY_TILES)
def test_programs_stride_over_the_remaining_tiles(op, options, launches):
    dtype = torch.float32 if op.gemm else torch.float16  # fp16 would skip the one-pass kernel
    check(op, op.sample(Maker("cpu", dtype), batch=1, **options))
    assert any(tiles > programs for tiles, programs in launches) == has_kernels(op)


def test_unpadded_logits_are_not_written_past_their_rows(launches):
    """A bias leaves 1160 classes unpadded, and a frozen one would allow the one-pass kernel."""
    op = OP["fused_linear_cross_entropy"]
    check(op, op.sample(Maker("cpu"), width=1160, weighted=False), wanted=["x", "weight"])
    assert launches
