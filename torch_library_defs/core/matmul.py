"""What the ops that are built on matrix products need to know of cuBLAS."""

import torch
from torch import Tensor

_UPCAST_PIECES = 16


def compact(matrix: Tensor) -> Tensor:
    """Copies a matrix whose strides reach past 32-bit offsets, on which cuBLAS may fault."""
    if matrix.is_contiguous():
        return matrix
    reach = max(size * stride for size, stride in zip(matrix.shape, matrix.stride(), strict=True))
    return matrix.contiguous() if reach >= 2**31 else matrix


def has_widening_product(a: Tensor) -> bool:
    """Whether `addmm` can write a product of these 16-bit operands in fp32. Only cuBLAS can."""
    if not a.is_cuda or torch.version.hip is not None:
        return False
    if a.dtype is torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(a.device) >= (8, 0)


def add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """`total += a @ b`, or `=` when first; total may be wider than a and b."""
    beta = 0 if first else 1
    if total.dtype is a.dtype:
        total.addmm_(a, b, beta=beta)
    elif has_widening_product(a):
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, out=total)
    else:
        # A wide copy of all of a would take twice its memory.
        rows, b = -(-a.shape[0] // _UPCAST_PIECES), b.to(total.dtype)
        for total_piece, piece in zip(total.split(rows), a.split(rows), strict=True):
            total_piece.addmm_(piece.to(total.dtype), b, beta=beta)
