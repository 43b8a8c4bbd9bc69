"""Launches the kernels of softmax."""

from torch import Tensor

import torch_library_defs as defs
from torch_library_defs.core.precision import compute_dtype

from ...backend import kernel_for
from ...devices import profile_of
from ..runtime import exchange
from ..runtime.launch import TRITON_DTYPES
from ..runtime.rows import as_rows
from ..runtime.tiling import ceil_div, check_width, vector_in
from . import held, plans, split


def _launch(result: Tensor, x: Tensor, grad: Tensor | None = None) -> None:
    if result.numel() == 0:
        return
    width, device, wide = result.shape[-1], result.device, compute_dtype(x, grad)
    check_width(width)
    rows, profile, inputs = result.numel() // width, profile_of(device), 1 + (grad is not None)
    itemsize = 8 if wide.itemsize == 8 else x.itemsize
    piece, vector = plans.piece_for(width), vector_in(width, x.itemsize)
    operands = ((result,), as_rows(x), as_rows(grad))
    if T := plans.held(profile, piece, ceil_div(width, piece), vector, itemsize):
        kernel = held.forward if grad is None else held.backward
        args = (*operands[: 1 + inputs], rows, width // T.vector)
        kernel(device, T.row_tiles(rows), args, T, TRITON_DTYPES[wide])
        return
    T = plans.split(profile, vector)
    steps = plans.steps(T, width, itemsize * inputs)
    board = (rows, ceil_div(width, steps * T.width), 2 if grad is None else 1)
    args = (*operands, rows, width // T.vector, steps)
    exchange.launch(split.either_pass, device, board, wide, args, T, TRITON_DTYPES[wide])


@kernel_for(defs.softmax.softmax)
def forward(y: Tensor, x: Tensor) -> None:
    _launch(y, x)


@kernel_for(defs.softmax.softmax_backward)
def backward(grad_x: Tensor, grad: Tensor, y: Tensor) -> None:
    _launch(grad_x, y, grad)
