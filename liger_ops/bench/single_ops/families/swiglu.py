"""swiglu and geglu."""

from typing import Any

from liger_ops.bench.single_ops import formulas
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


def _gated_inputs(make: Maker, shape: Shape) -> list[Any]:
    return [make.leaf(*shape), make.leaf(*shape)]


OPS = {
    "swiglu": Op(
        ROWS,
        _gated_inputs,
        formulas.swiglu,
        passes(forward=3, backward=5),
        liger_kernel=peer("liger_swiglu"),
    ),
    "geglu": Op(
        ROWS,
        _gated_inputs,
        formulas.geglu,
        passes(forward=3, backward=5),
        liger_kernel=peer("liger_geglu"),
    ),
}

SUITES = {
    "ops": [Case(op, (8192, 14336)) for op in OPS],
    "sweep": [case for op in OPS for case in scaled(op, (4096, 8192))],
}
