"""Compiles the kernels that the ops would launch, for a GPU that need not be present.

    python tests/ahead_of_time.py sm_90

Prints a JSON line for each variant. TRITON_INTERPRET must not be set.
"""

import json
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # for a checkout that is not installed

import torch
from checks import run
from inputs import Maker
from op_table import OP, OPS
from triton.backends.compiler import GPUTarget

import liger_ops
from liger_ops.kernels import device, launch

TARGETS = {
    "sm_90": (
        GPUTarget("cuda", 90, 32),
        device.DeviceProfile(cores=132, staging_bytes=227 * 1024, bulk_prefetch=True),
    ),
}
# Every op, then the loss head's other paths and the norms' plans for wide rows.
CASES = [(op, {}) for op in OPS] + [
    (OP["fused_linear_cross_entropy"], {"weighted": False}),
    (OP["fused_linear_cross_entropy"], {"weighted": False, "biased": False, "width": 50257}),
    (OP["rms_norm"], {"width": 16384}),
    (OP["rms_norm"], {"width": 65544}),
]


def main(name):
    target, profile = TARGETS[name]
    seen = set()

    def compile_only(kernel, _, tiles, args, T, *constants):
        kinds, _ = launch.describe(args)
        if (kernel, kinds, T, constants) not in seen:
            seen.add((kernel, kinds, T, constants))
            built = kernel.compile(kinds, T, constants, target).metadata
            threads = built.num_warps * target.warp_size
            print(json.dumps({"name": built.name, "threads": threads, "shared": built.shared}))
        return T.programs(tiles)

    launch.Kernel.__call__ = compile_only
    device.set_profile("cpu", profile)
    liger_ops.backend.serve("cpu")
    for op, options in CASES:
        arguments = op.sample(Maker(torch.device("cpu"), torch.bfloat16), **options)
        run(op.function, arguments)


if __name__ == "__main__":
    main(sys.argv[1])
