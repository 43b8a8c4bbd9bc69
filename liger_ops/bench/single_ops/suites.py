"""The cases of each suite of single ops."""

from dataclasses import dataclass

from liger_ops.bench.results import label
from liger_ops.bench.single_ops.ops import Shape


@dataclass(frozen=True)
class Case:
    op: str
    shape: Shape
    dtype: str = "bf16"
    host: bool = False
    """Time the host rather than the device."""

    def __str__(self) -> str:
        return label(self.op, self.shape, self.dtype)


_LLAMA_HEADS = (4, 4096, 32, 8, 128)

_OPS = [
    Case("rms_norm", (16384, 4096)),
    Case("rms_norm", (8192, 5120)),
    Case("rms_norm", (16384, 1152)),
    Case("rms_norm", (524288, 128)),
    Case("rms_norm", (4096, 16384)),
    Case("rms_norm", (1024, 65536)),
    Case("layer_norm", (16384, 4096)),
    Case("layer_norm", (8192, 5120)),
    Case("layer_norm", (16384, 1152)),
    Case("layer_norm", (4096, 16384)),
    Case("poly_norm", (16384, 4096)),
    Case("poly_norm", (4096, 16384)),
    Case("swiglu", (8192, 14336)),
    Case("geglu", (8192, 14336)),
    Case("rope", _LLAMA_HEADS),
    Case("qwen2vl_mrope", _LLAMA_HEADS),
    Case("llama4_rope", _LLAMA_HEADS),
    Case("embedding", (128256, 4096, 16384)),
    Case("tvd", (4096, 128256)),
    Case("cross_entropy", (4096, 128256)),
]

_FUSED = [
    *(Case("fused_add_rms_norm", (16384, width)) for width in (1152, 2048, 4096)),
    *(
        Case("qk_norm_rope", (4, 4096, *heads))
        for heads in ((32, 8, 128), (16, 8, 128), (8, 4, 256))
    ),
]

_LM_HEAD = [
    Case("fused_linear_cross_entropy", (8192, 2048, 128256)),
    Case("fused_linear_cross_entropy", (8192, 4096, 128256)),
    Case("fused_linear_cross_entropy", (8192, 1152, 262144)),
    Case("fused_linear_cross_entropy", (32768, 4096, 128256)),
]

# Head sizes and hidden sizes of open models, and one beyond them.
_WIDTHS = (
    *(64, 80, 128, 256, 576, 768, 896, 1024, 1152, 1536, 2048, 2304, 2560, 2880),
    *(3072, 3584, 4096, 5120, 5376, 6144, 7168, 8192, 12288, 14336, 16384, 18432, 20000),
)
# Query heads, key heads and head size.
_ODD_HEADS = (
    *((9, 3, 64), (14, 2, 64), (71, 1, 64), (16, 16, 72), (32, 32, 80), (32, 32, 96)),
    *((12, 2, 128), (28, 4, 128), (40, 10, 128), (32, 8, 160), (8, 1, 256)),
)
# One shape for each op, to compare fp16 with bf16 and with ten times the rows.
_TYPICAL = {
    "rms_norm": (8192, 4096),
    "layer_norm": (8192, 4096),
    "poly_norm": (8192, 4096),
    "swiglu": (4096, 8192),
    "geglu": (4096, 8192),
    "rope": (2, 4096, 32, 8, 128),
    "tvd": (2048, 32000),
    "cross_entropy": (2048, 32000),
}

_SWEEP = [
    # Every width gets the same number of elements, so that a cliff shows as a longer time.
    *(
        Case(op, (2**26 // width, width))
        for op in ("rms_norm", "layer_norm", "poly_norm")
        for width in _WIDTHS
    ),
    *(Case(op, (4, 4096, *heads)) for op in ("rope", "qk_norm_rope") for heads in _ODD_HEADS),
    *(
        Case(op, (times * rows, *rest), dtype=dtype)
        for op, (rows, *rest) in _TYPICAL.items()
        for times, dtype in ((1, "fp16"), (1, "bf16"), (10, "bf16"))
    ),
]

SUITES = {
    "ops": _OPS,
    "fused": _FUSED,
    "head": _LM_HEAD,
    "host": [Case("rms_norm", (8, 1024), host=True)],
    "sweep": _SWEEP,
}
DEFAULT_SUITES = ("ops", "fused", "head", "host")
