"""Compiles the kernels that the ops would launch, for a device that need not be present.

    python tests/kernels/ahead_of_time.py sm_90

Prints a JSON line for each variant. For "ascend", whose compiler is not at hand, it stops at
Triton's neutral IR and measures that. TRITON_INTERPRET must not be set.
"""

import json
import sys
from pathlib import Path

sys.path += map(str, Path(__file__).resolve().parents[1:3])  # the tests, and the checkout

import torch
import triton
from support.checks import run
from support.inputs import Maker
from support.op_table import OP, OPS
from support.profiles import PROFILES
from triton.backends.compiler import GPUTarget

import liger_ops
from kernels import live_bytes
from liger_ops.kernels.runtime import launch

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
HEAD = "fused_linear_cross_entropy"
# Every op, then the loss head's other paths, and the plans with the most threads and shared memory.
CASES = [(op.name, {}) for op in OPS] + [
    (HEAD, {"weighted": False}),
    (HEAD, {"weighted": False, "biased": False, "width": 50257}),
    ("fused_add_rms_norm", {"width": 8192}),
    ("rms_norm", {"width": 3}),  # in float64
    ("rms_norm", {"width": 16384}),
    ("layer_norm", {"width": 12288}),
    ("rms_norm", {"width": 65544}),
]
COSTLIEST_LOSS = {"width": 20001, "label_smoothing": 0.1, "softcap": 3.0, "lse_square_scale": 0.1}
# Full tiles with each kernel's costliest options.
FULL_TILES = [
    *(
        (name, {"width": width})
        for name in ("layer_norm", "poly_norm", "fused_add_rms_norm")
        for width in (2304, 20000)
    ),
    *((name, {"width": 512}) for name in ("rope", "llama4_rope", "qwen2vl_mrope", "qk_norm_rope")),
    ("qk_norm_rope", {"width": 512, "partial": True, "offset": 1.0}),
    ("rope", {"width": 512, "interleaved": True}),
    ("geglu", {"width": 4096, "approximate": "tanh"}),
    ("embedding", {"width": 4096}),
    ("tvd", {"width": 4096, "reduction": "none"}),
    ("varlen_attention", {}),
    ("cross_entropy", COSTLIEST_LOSS),
    (HEAD, dict(COSTLIEST_LOSS, weighted=False, logit_scale=0.5)),
    (HEAD, {"weighted": False, "biased": False, "width": 20001}),
]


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
    for name, options in cases:
        run(OP[name].function, OP[name].sample(Maker(torch.device("cpu"), dtype), **options))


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
