"""The interpreter accepts code that the compiler does not, so every kernel is compiled too."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.profiles import KB

pytest.importorskip("triton")

from liger_ops.kernels.runtime.launch import Kernel


def every_kernel():
    modules = [m for name, m in sys.modules.items() if name.startswith("liger_ops.kernels.")]
    return {x.name for m in modules for x in vars(m).values() if isinstance(x, Kernel)}


def variants_for(target):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("ahead_of_time.py")
    done = subprocess.run(
        [sys.executable, script, target], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    built = [json.loads(line) for line in done.stdout.splitlines()]
    assert {variant["name"] for variant in built} == every_kernel()
    return built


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
