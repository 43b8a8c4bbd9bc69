"""Forward and backward of every op on shapes and strides that fill no tile.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer python tests/kernels/odd_shapes.py [I N]

With I and N, runs share I (from 0) of N. Without the caching allocator every tensor is an
allocation of its own, so the sanitizer sees a step past its end. Without a GPU, set
TRITON_INTERPRET=1.
"""

import sys
from pathlib import Path

sys.path += map(str, Path(__file__).resolve().parents[1:3])  # the tests, and the checkout

import torch
from support.checks import run, runnable
from support.inputs import Maker
from support.op_table import OP

import liger_ops

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
EXTRAS = {"label_smoothing": 0.1, "softcap": 3.0, "lse_square_scale": 0.01}
# The scale spreads the logits enough for the one-pass kernel's rare branches.
ONE_PASS = {"weighted": False, "biased": False, "logit_scale": 40.0}
# Enough rows to outnumber an H100's cores, or the two that the slow interpreter plans for.
CORES = 132 if torch.cuda.is_available() else 2

# Op, dtype, layout, batch, sequence length, options.
CASES = [
    ("rms_norm", BF16, "unaligned", 3, 37, {"width": 7}),
    ("rms_norm", BF16, "packed", 3, 7, {"width": 1160, "casting_mode": "gemma", "offset": 1.0}),
    ("rms_norm", F16, "contiguous", 1, 5, {"width": 20000}),
    ("rms_norm", BF16, "unaligned", 1, CORES + 3, {"width": 12291}),
    ("rms_norm", F32, "shifted", 1, 3, {"width": 65537}),
    ("layer_norm", F64, "contiguous", 3, 37, {"width": 33}),
    ("layer_norm", BF16, "unaligned", 3, 7, {"width": 5121}),
    ("layer_norm", BF16, "contiguous", 3, 37, {"width": 75}),
    ("layer_norm", BF16, "contiguous", 1, 2 * CORES + 3, {"width": 12280}),  # reads two rows ahead
    ("layer_norm", BF16, "packed", 1, 5, {"width": 20000}),
    ("layer_norm", F16, "contiguous", 1, 3, {"width": 65537}),
    ("poly_norm", F16, "transposed", 3, 37, {"width": 13}),
    ("poly_norm", BF16, "contiguous", 3, 7, {"width": 1153}),
    ("poly_norm", F32, "unaligned", 1, 5, {"width": 20000}),
    ("poly_norm", F32, "contiguous", 1, 3, {"width": 65537}),
    ("fused_add_rms_norm", F32, "contiguous", 3, 37, {"width": 1, "affine": False}),
    ("fused_add_rms_norm", BF16, "contiguous", 3, 7, {"width": 2520}),
    ("fused_add_rms_norm", BF16, "shifted", 1, 5, {"width": 20000}),
    ("fused_add_rms_norm", F16, "packed", 1, 3, {"width": 65537}),
    ("rope", BF16, "heads", 3, 7, {"width": 80, "heads": (7, 3), "table": "shared"}),
    (
        "rope",
        F16,
        "unaligned",
        2,
        5,
        {"width": 42, "heads": (3, 1), "partial": True, "unsqueeze_dim": 2},
    ),
    (
        "rope",
        F32,
        "contiguous",
        1,
        3,
        {"width": 200, "heads": (71, 1), "interleaved": True, "table": "2d"},
    ),
    ("llama4_rope", BF16, "contiguous", 3, 7, {"width": 6, "heads": (5, 3), "table": "long"}),
    ("llama4_rope", F16, "packed", 3, 5, {"width": 80, "real": True, "table": "one_row"}),
    ("qwen2vl_mrope", BF16, "heads", 3, 7, {"width": 80, "heads": (7, 1), "table": "shared"}),
    ("qwen2vl_mrope", F32, "shifted", 2, 3, {"width": 22, "unsqueeze_dim": 2}),
    ("qk_norm_rope", BF16, "heads", 3, 7, {"width": 80, "heads": (7, 3), "table": "shared"}),
    (
        "qk_norm_rope",
        F16,
        "unaligned",
        2,
        5,
        {"width": 42, "partial": True, "casting_mode": "gemma"},
    ),
    ("qk_norm_rope", BF16, "shifted", 1, 5, {"width": 134, "heads": (3, 1)}),
    ("qk_norm_rope", F32, "heads", 1, 3, {"width": 1030, "heads": (5, 1)}),
    ("swiglu", BF16, "contiguous", 3, 7, {"width": 1153}),
    ("swiglu", BF16, "packed", 3, 7, {"width": 2520}),
    ("geglu", F16, "contiguous", 3, 7, {"width": 1160}),
    ("geglu", F32, "unaligned", 3, 7, {"width": 7, "approximate": "none"}),
    ("embedding", BF16, "contiguous", 3, 67, {"width": 7, "rows": 3, "padding_idx": 1}),
    ("embedding", F32, "unaligned", 3, 7, {"width": 5121, "rows": 37, "index_dtype": torch.int32}),
    ("tvd", BF16, "contiguous", 3, 7, {"width": 7, "reduction": "none"}),
    ("tvd", F32, "unaligned", 1, 5, {"width": 50257}),
    ("cross_entropy", F32, "shifted", 3, 7, dict(EXTRAS, width=7, reduction="none")),
    ("cross_entropy", BF16, "contiguous", 1, 5, {"width": 50257, "weighted": False}),
    ("cross_entropy", F16, "unaligned", 1, 5, dict(EXTRAS, width=20000)),
    ("fused_linear_cross_entropy", BF16, "contiguous", 1, 7, {"width": 50257, "weighted": False}),
    ("fused_linear_cross_entropy", BF16, "contiguous", 1, 7, {"width": 1160}),
    ("fused_linear_cross_entropy", F32, "contiguous", 1, 7, dict(ONE_PASS, width=50257)),
    (
        "fused_linear_cross_entropy",
        F16,
        "unaligned",
        3,
        7,
        dict(EXTRAS, width=1153, hidden=9, reduction="none", memory_budget=2**15),
    ),
    ("fused_linear_cross_entropy", BF16, "unaligned", 3, 7, {"width": 1160, "skip_ignored": True}),
    ("varlen_attention", BF16, "packed", 3, 211, {"width": 72, "window": 37}),
    ("varlen_attention", F16, "unaligned", 45, 7, {"width": 8, "padded": "ends"}),
    ("varlen_attention", F32, "shifted", 3, 7, {"width": 6, "padded": "anywhere"}),
]


def main(share=0, shares=1):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if liger_ops.implementation(device) == "reference":
        sys.exit("No kernel would run: use a GPU, or set TRITON_INTERPRET=1.")
    for name, dtype, layout, batch, seq, options in CASES[share::shares]:
        maker = Maker(device, runnable(dtype, device), layouts=[layout])
        values = run(OP[name].function, OP[name].sample(maker, batch, seq, **options), maker)
        # The gaps in a strided input hold NaN, so a stray read inside its buffer shows too.
        for what, value in values.items():
            assert value.cpu().isfinite().all(), f"{name} {options}: {what} is not finite"
        print(f"ok {name} {maker.dtype} {layout} {batch}x{seq} {options}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
