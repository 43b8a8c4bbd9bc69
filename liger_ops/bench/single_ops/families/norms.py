"""The norms over rows."""

from typing import Any

from liger_ops.bench.single_ops import formulas
from liger_ops.bench.single_ops.formulas import EPS
from liger_ops.bench.single_ops.record import (
    ROWS,
    Case,
    Maker,
    Op,
    Shape,
    passes,
    peer,
    scaled,
)


def _rms_norm_inputs(make: Maker, shape: Shape) -> list[Any]:
    _, width = shape
    return [make.leaf(*shape), make.norm_weight(width)]


def _layer_norm_inputs(make: Maker, shape: Shape) -> list[Any]:
    _, width = shape
    return [make.leaf(*shape), make.norm_weight(width), make.leaf(width, std=0.1)]


def _poly_norm_inputs(make: Maker, shape: Shape) -> list[Any]:
    return [make.leaf(*shape), make.norm_weight(3), make.leaf(std=0.1)]


def _add_rms_norm_inputs(make: Maker, shape: Shape) -> list[Any]:
    _, width = shape
    return [make.leaf(*shape), make.leaf(*shape), make.norm_weight(width)]


OPS = {
    "rms_norm": Op(
        ROWS,
        _rms_norm_inputs,
        formulas.rms_norm,
        passes(forward=2, backward=3),
        aten=formulas.aten_rms_norm,
        liger_kernel=peer("liger_rms_norm", EPS),
    ),
    "layer_norm": Op(
        ROWS,
        _layer_norm_inputs,
        formulas.layer_norm,
        passes(forward=2, backward=3),
        liger_kernel=peer("liger_layer_norm", 1e-5),
    ),
    "poly_norm": Op(
        ROWS,
        _poly_norm_inputs,
        formulas.poly_norm,
        passes(forward=2, backward=3),
        liger_kernel=peer("liger_poly_norm"),
    ),
    "fused_add_rms_norm": Op(
        ROWS,
        _add_rms_norm_inputs,
        formulas.fused_add_rms_norm,
        # Backward reads the sum and two gradients, and writes one gradient for x and residual.
        passes(forward=4, backward=4),
        aten=formulas.aten_fused_add_rms_norm,
        results=2,
        liger_kernel=peer("liger_fused_add_rms_norm", EPS),
    ),
}

# Head sizes and hidden sizes of open models, and one beyond them.
_WIDTHS = (
    *(64, 80, 128, 256, 576, 768, 896, 1024, 1152, 1536, 2048, 2304, 2560, 2880),
    *(3072, 3584, 4096, 5120, 5376, 6144, 7168, 8192, 12288, 14336, 16384, 18432, 20000),
)
_SWEPT = ("rms_norm", "layer_norm", "poly_norm")

SUITES = {
    "ops": [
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
    ],
    "fused": [Case("fused_add_rms_norm", (16384, width)) for width in (1152, 2048, 4096)],
    "host": [Case("rms_norm", (8, 1024), host=True)],
    "sweep": [
        # Every width gets the same number of elements, so that a cliff shows as a longer time.
        *(Case(op, (2**26 // width, width)) for op in _SWEPT for width in _WIDTHS),
        *(case for op in _SWEPT for case in scaled(op, (8192, 4096))),
    ],
}
