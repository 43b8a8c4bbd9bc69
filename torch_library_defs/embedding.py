"""embedding: a lookup of rows, whose gradient is summed in fp32 and in a fixed order."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .core import checks, gradients
from .core.axes import ELEMENTS, Axes
from .core.op import Op
from .core.precision import compute_dtype
from .core.torch_internals import in_func_transform

_TABLE, _LOOKED_UP = (None, "width"), (..., "width")


def _check_padding(padding_idx: int | None, count: int) -> None:
    if padding_idx is not None and not -count <= padding_idx < count:
        checks.reject("padding_idx", f"lie in [{-count}, {count})", padding_idx)


def check(weight: Tensor, indices: Tensor, padding_idx: int | None) -> None:
    checks.floating("weight", weight)
    checks.rank("weight", weight, 2, "[num_embeddings, dim]")
    checks.indices("indices", indices, weight)
    _check_padding(padding_idx, weight.shape[0])


def check_values(weight: Tensor, indices: Tensor, padding_idx: int | None) -> None:
    checks.indices_in_range("indices", indices, weight.shape[0])


def allocate(weight: Tensor, indices: Tensor, padding_idx: int | None) -> Tensor:
    return weight.new_empty((*indices.shape, weight.shape[1]))


def reference(weight: Tensor, indices: Tensor, padding_idx: int | None) -> Tensor:
    if in_func_transform():
        # The transform will sum this function's own gradient, which must not happen in 16 bits.
        return F.embedding(indices, weight.to(compute_dtype(weight)), padding_idx).to(weight.dtype)
    return F.embedding(indices, weight, padding_idx)


embedding = Op(
    "embedding(Tensor weight, Tensor indices, SymInt? padding_idx=None) -> Tensor",
    check=check,
    check_values=check_values,
    allocate=allocate,
    reference=reference,
    axes=Axes({"weight": _TABLE, "indices": ELEMENTS}, (_LOOKED_UP,), may_be_plain=("indices",)),
)


def padding_row(padding_idx: int | None, count: int) -> int:
    """The row that gets no gradient, or -1."""
    return -1 if padding_idx is None else padding_idx % count


def check_backward(grad: Tensor, indices: Tensor, count: int, padding_idx: int | None) -> None:
    checks.rows("grad", grad)
    checks.indices("indices", indices, grad)
    checks.shape("indices", indices, grad.shape[:-1], "the leading dimensions of grad")
    checks.not_negative("num_embeddings", count)
    _check_padding(padding_idx, count)


def check_values_backward(grad: Tensor, indices: Tensor, count: int, padding_idx: Any) -> None:
    checks.indices_in_range("indices", indices, count)


def allocate_backward(grad: Tensor, indices: Tensor, count: int, padding_idx: Any) -> Tensor:
    return grad.new_empty((count, grad.shape[-1]))


def reference_backward(
    grad: Tensor, indices: Tensor, count: int, padding_idx: int | None
) -> Tensor:
    # ATen's CUDA kernel faults on rows of no width.
    if grad.numel() == 0:
        return grad.new_zeros((count, grad.shape[-1]))
    wide, skipped = grad.to(compute_dtype(grad)), padding_row(padding_idx, count)
    summed = torch.ops.aten.embedding_dense_backward(wide, indices, count, skipped, False)
    return summed.to(grad.dtype)


embedding_backward = Op(
    "embedding_backward(Tensor grad, Tensor indices, SymInt num_embeddings, "
    "SymInt? padding_idx=None) -> Tensor",
    check=check_backward,
    check_values=check_values_backward,
    allocate=allocate_backward,
    reference=reference_backward,
    axes=Axes({"grad": _LOOKED_UP, "indices": ELEMENTS}, (_TABLE,), may_be_plain=("indices",)),
)
_WRT = embedding.positions(("weight",))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    weight, indices, padding_idx = inputs
    gradients.save_arguments(ctx, (indices, weight.shape[0], padding_idx))


def _formula(ctx: Any, grad: Tensor) -> gradients.Gradients:
    summed = gradients.call_backward(embedding_backward, grad, *gradients.saved_arguments(ctx))
    return gradients.in_positions(ctx, _WRT, (summed,))


embedding.register_autograd(_formula, setup_context=_setup_context)
