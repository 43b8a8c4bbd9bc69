"""Compiles the kernels that the ops would launch, for a device that need not be present.

    python tests/kernels/ahead_of_time.py sm_90

Prints a JSON line for each variant. For "ascend", whose compiler is not at hand, it stops at
Triton's neutral IR and measures that. TRITON_INTERPRET must not be set.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # The checkout.

import torch
import triton
from triton.backends.compiler import GPUTarget

import liger_ops
from liger_ops.kernels.runtime import launch
from tests.kernels import live_bytes
from tests.support.checks import run
from tests.support.inputs import Maker
from tests.support.op_table import OP, OPS
from tests.support.profiles import PROFILES

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
CASES = [(op, options) for op in OP.values() for options in ({}, *op.ahead_of_time)]
FULL_TILES = [(op, options) for op in OPS for options in op.full_tiles]


def build_each_variant(profile, cases, dtype, measure):
    seen = set()

    def compile_only(kernel, _, tiles, args, T, *constants):
        kinds, _ = launch.describe(args)
        if (kernel, kinds, T, constants) not in seen:
            seen.add((kernel, kinds, T, constants))
            print(json.dumps({"name": kernel.name, **measure(kernel, kinds, T, constants)}))
        return T.programs(tiles)

    launch.Kernel.__call__ = compile_only
    liger_ops.enable_triton("cpu", profile)
    for op, options in cases:
        for wanted in op.trained:
            run(op.function, op.sample(Maker(torch.device("cpu"), dtype), **options), None, wanted)


def main(name):
    def binary(kernel, *variant):
        built = kernel.compile(*variant, TARGETS[name]).metadata
        return {"threads": built.num_warps * built.warp_size, "shared": built.shared}

    def neutral(kernel, kinds, T, constants):
        module = kernel.compile(kinds, T, constants)
        peak = live_bytes.peak_bytes(module)
        return {"live": peak, "planned": T.live_bytes, "float64": "f64" in str(module)}

    if name in TARGETS:
        build_each_variant(PROFILES[name], CASES, torch.bfloat16, binary)
    else:
        triton.compile = lambda source, target, options: live_bytes.neutral_ir(source, options)
        build_each_variant(PROFILES[name], FULL_TILES, torch.float32, neutral)


if __name__ == "__main__":
    main(sys.argv[1])
