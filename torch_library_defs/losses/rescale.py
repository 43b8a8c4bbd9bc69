"""rescale: a tensor times a wider scalar, for gradients that were found in the forward pass.

`x * factor` would round the factor to x's 16 bits first, and an fp32 copy of dW is too large.
"""

from typing import Any

from torch import Tensor

from ..core import checks
from ..core.axes import ELEMENTS, Axes
from ..core.op import Op
from ..core.precision import compute_dtype
from ..core.torch_internals import is_fake


def _check(x: Tensor, factor: Tensor) -> None:
    checks.floating("x", x)
    checks.gradient("factor", factor, (), x)


def reference(x: Tensor, factor: Tensor) -> Tensor:
    return (x.to(compute_dtype(x, factor)) * factor).to(x.dtype)


def _in_pieces(result: Tensor, x: Tensor, factor: Tensor) -> None:
    pieces = zip(result.view(-1).split(2**20), x.reshape(-1).split(2**20), strict=True)
    for result_piece, piece in pieces:
        result_piece.copy_(reference(piece, factor))


rescale = Op(
    "rescale(Tensor x, Tensor factor) -> Tensor",
    check=_check,
    allocate=lambda x, factor: x.new_empty(x.shape),
    reference=reference,
    kernel=_in_pieces,
    axes=Axes({"x": ELEMENTS}, results=("x",), may_be_plain=("factor",)),
)


def rescaled(x: Any, factor: Tensor) -> Tensor:
    # Inductor scales in place, or fuses the product into whatever reads it.
    return reference(x, factor) if is_fake(factor) else rescale(x, factor)
