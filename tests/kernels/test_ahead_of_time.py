"""The interpreter accepts code that the compiler does not, so every kernel is compiled too."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.fresh_process import output_of
from tests.support.op_table import OPS
from tests.support.profiles import KB, PROFILES

pytest.importorskip("triton")

from liger_ops.kernels.runtime.launch import Kernel

# Only NVIDIA's programs work in teams, and a core with one buffer has no cache to read again from.
UNPLANNED = {
    "gfx942": ("liger_norms_split_backward_",),
    "ascend": ("liger_norms_split_backward_", "liger_norms_reread_backward_"),
}


def kernel_names():
    """One name for each kernel, so a name that two kernels share appears twice."""
    modules = [m for name, m in sys.modules.items() if name.startswith("liger_ops.kernels.")]
    kernels = {x for m in modules for x in vars(m).values() if isinstance(x, Kernel)}
    assert kernels
    return sorted(kernel.name for kernel in kernels)


def variants_for(target):
    unused = tuple(f"liger_{op.family}_" for op in OPS if not op.has_kernels(PROFILES[target]))
    unused += UNPLANNED.get(target, ())
    script = Path(__file__).with_name("ahead_of_time.py")
    printed = output_of(script, target, TRITON_INTERPRET=None)
    built = [json.loads(line) for line in printed.splitlines()]
    expected = [name for name in kernel_names() if not name.startswith(unused)]
    assert sorted({variant["name"] for variant in built}) == expected
    return built


def test_no_two_kernels_share_a_name():
    names = kernel_names()
    assert names == sorted(set(names))


@pytest.mark.parametrize(
    ("target", "shared_bytes"),
    [("sm_80", 163 * KB), ("sm_90", 227 * KB), ("sm_100", 227 * KB), ("gfx942", 64 * KB)],
)
def test_every_kernel_compiles_within_the_limits(target, shared_bytes):
    for variant in variants_for(target):
        assert variant["threads"] <= 1024, variant
        assert variant["shared"] <= shared_bytes, variant


def test_ascend_plans_count_all_that_the_kernels_keep_live():
    for variant in variants_for("ascend"):
        assert 0 < variant["live"] <= variant["planned"] <= 0.9 * 192 * KB, variant
        assert not variant["float64"], variant
