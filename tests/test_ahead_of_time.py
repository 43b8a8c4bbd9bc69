"""The interpreter accepts code that the compiler does not, so every kernel is compiled too."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from liger_ops.kernels.launch import Kernel


def every_kernel():
    modules = [m for name, m in sys.modules.items() if name.startswith("liger_ops.kernels.")]
    return {x.name for m in modules for x in vars(m).values() if isinstance(x, Kernel)}


@pytest.mark.parametrize(("target", "shared_bytes"), [("sm_90", 227 * 1024)])
def test_every_kernel_compiles_within_the_limits(target, shared_bytes):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("ahead_of_time.py")
    done = subprocess.run(
        [sys.executable, script, target], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    built = [json.loads(line) for line in done.stdout.splitlines()]
    assert {variant["name"] for variant in built} == every_kernel()
    assert max(variant["threads"] for variant in built) <= 1024
    assert max(variant["shared"] for variant in built) <= shared_bytes
