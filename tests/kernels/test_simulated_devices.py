"""The real kernels in the interpreter, with the tiles and grids of devices that are not here."""

from dataclasses import replace

import pytest
import torch
from support.checks import check
from support.inputs import Maker
from support.op_table import OP, each_op

import liger_ops
from kernels.odd_shapes import EXTRAS
from liger_ops import DeviceProfile

# Three cores and five programs, so that small inputs outnumber them.
PROFILES = {
    "amd": replace(DeviceProfile.amd(3), max_programs=5),
    "xpu": replace(DeviceProfile.intel_xpu(3), max_programs=5),
    "ascend": DeviceProfile.ascend(3),
}
HEAD = "fused_linear_cross_entropy"
# Op, sequence length, options. Each has more tiles than programs, in some or all of its kernels.
LARGE = [
    ("rms_norm", 300, {"width": 80}),
    ("rms_norm", 7, {"width": 20000}),
    ("layer_norm", 13, {"width": 2304}),
    ("layer_norm", 7, {"width": 12280}),
    ("layer_norm", 7, {"width": 40001}),
    ("poly_norm", 7, {"width": 5121}),
    ("fused_add_rms_norm", 7, {"width": 12291}),
    ("rope", 13, {"width": 200, "heads": (7, 3), "partial": True}),
    ("rope", 3, {"width": 1030, "interleaved": True}),
    ("llama4_rope", 33, {"width": 128}),
    ("qwen2vl_mrope", 33, {"width": 80, "heads": (7, 1)}),
    ("qk_norm_rope", 33, {"width": 128, "heads": (5, 2)}),
    ("qk_norm_rope", 33, {"width": 72, "heads": (3, 1)}),
    ("qk_norm_rope", 7, {"width": 510, "partial": True}),
    ("qk_norm_rope", 3, {"width": 1030}),
    ("swiglu", 7, {"width": 2520}),
    ("geglu", 13, {"width": 1153}),
    ("embedding", 67, {"width": 4100, "rows": 3}),
    ("tvd", 7, {"width": 5000}),
    ("cross_entropy", 7, dict(EXTRAS, width=20001)),
    (HEAD, 7, dict(EXTRAS, width=5003, weighted=False)),
    (HEAD, 7, {"width": 5003, "weighted": False, "biased": False}),
    ("varlen_attention", 1400, {"width": 8, "longest": 2}),
]


@pytest.fixture(params=PROFILES)
def launches(request, monkeypatch):
    """Plans for the profile, and lists the tiles and programs of each launch."""
    if liger_ops.implementation("cpu") != "triton-interpreter":
        pytest.skip("needs Triton's interpreter, which is off")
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


@each_op()
def test_every_op_meets_the_error_bound(op, launches):
    check(op, op.sample(Maker("cpu", torch.float16, torch.float32, ["heads", "unaligned"])))
    assert launches


@pytest.mark.parametrize(
    ("name", "seq", "options"), LARGE, ids=[f"{case[0]}-{case[2]['width']}" for case in LARGE]
)
def test_programs_stride_over_the_remaining_tiles(name, seq, options, launches):
    op = OP[name]
    dtype = torch.float32 if op.gemm else torch.float16  # fp16 would skip the one-pass kernel
    check(op, op.sample(Maker("cpu", dtype), batch=1, seq=seq, **options))
    assert any(tiles > programs for tiles, programs in launches)


def test_every_op_has_a_large_case():
    assert {case[0] for case in LARGE} == set(OP)


def test_unpadded_logits_are_not_written_past_their_rows(launches):
    """A bias leaves 1160 classes unpadded, and a frozen one would allow the one-pass kernel."""
    arguments = OP[HEAD].sample(Maker("cpu"), width=1160, weighted=False)
    check(OP[HEAD], arguments, wanted=["x", "weight"])
