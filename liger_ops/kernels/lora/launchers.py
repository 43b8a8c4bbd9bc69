"""The products of LoRA on a GPU.

cuBLAS runs a plain narrow product at the speed of memory for any rank, so it keeps those.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_library_defs.core.matmul import add_product
from torch_library_defs.lora import linear, mlp
from torch_library_defs.lora.products import PORTABLE, Deferred, Products

from ...backend import INTERPRETING, kernel_for
from ...devices import profile_of
from ..runtime.elementwise import plan_blocks
from ..runtime.rows import Operand, block_tiles
from ..runtime.tiling import ceil_div
from . import dropout, low_rank, plans, split


def _rows(matrix: Tensor | None) -> Operand | None:
    """For a matrix with adjacent columns. It takes less host time than `as_rows`."""
    if matrix is None:
        return None
    return matrix.view(torch.uint8) if matrix.dtype is torch.bool else matrix, matrix.stride(0)


def _as_terms(factor: Tensor, scale: float) -> Tensor:
    """`scale * factor`, for an fp32 `[K, r]`, as bf16 `[K, 3r]`: its three terms side by side."""
    is_transposed = factor.stride(1) != 1
    source = factor.t() if is_transposed else factor
    (rows, width), dim = source.shape, 0 if is_transposed else 1
    shape = (split.TERMS * rows, width) if is_transposed else (rows, split.TERMS * width)
    terms = source.new_empty(shape, dtype=torch.bfloat16)
    T = plan_blocks(profile_of(source.device), width, source.itemsize)
    args = (*map(_rows, (*terms.chunk(split.TERMS, dim), source)), float(scale), rows)
    split.split(source.device, block_tiles(rows, T), args, T)
    return terms.t() if is_transposed else terms


def _launch_gated(
    results: Sequence[Tensor | None],
    grad: Tensor | None,
    gate: Deferred,
    up: Deferred,
    activation: str,
) -> None:
    (rows, width), device = gate.base.shape, gate.base.device
    args: list[Any] = [*map(_rows, results), _rows(grad)]
    for base, narrow, lora_b, scale in (gate, up):
        args += _rows(base), _rows(narrow), lora_b, float(scale)
    ranks = gate.narrow.shape[1], up.narrow.shape[1]
    T, step = plans.plan_wide(profile_of(device), width), plans.rank_step(max(ranks))
    low_rank.gated(device, block_tiles(rows, T), (*args, rows), T, *ranks, step, activation)


class _Kernels(Products):
    def multiply(self, out: Tensor, a: Tensor, b: Tensor, scale: float = 1.0) -> None:
        # Where dtypes differ, the activations are bf16 and the narrow factor is fp32.
        if {a.dtype, b.dtype} != {torch.bfloat16, torch.float32} or not (a.numel() and b.numel()):
            return super().multiply(out, a, b, scale)
        if a.dtype is torch.float32:
            out, a, b = out.t(), b.t(), a.t()
        sums = b.new_empty((out.shape[0], split.TERMS * out.shape[1]))
        add_product(sums, a, _as_terms(b, scale), first=True)
        _add_up(out, sums.unflatten(1, (split.TERMS, -1)), 1)

    def masked_narrow(self, out: Tensor, x: Tensor, mask: Tensor, lora_a: Tensor) -> None:
        (rows, width), rank = x.shape, lora_a.shape[0]
        T = plans.plan_narrow(profile_of(x.device), width, lora_a.itemsize)
        step = plans.rank_step(rank)
        args = (_rows(out), _rows(x), _rows(mask), lora_a, rows)
        dropout.narrow(x.device, T.row_tiles(rows) * ceil_div(rank, step), args, T, rank, step)

    def masked_grad_a(self, out: Tensor, x: Tensor, mask: Tensor, grad_narrow: Tensor) -> None:
        (rows, width), rank = x.shape, grad_narrow.shape[1]
        T = plans.plan_over_tokens(profile_of(x.device), width, x.itemsize)
        step, splits = plans.rank_step(rank), plans.TOKEN_SPLITS
        partials = x.new_empty((splits, rank, width), dtype=torch.float32)
        args = (partials, _rows(x), _rows(mask), _rows(grad_narrow), rows)
        tiles = splits * ceil_div(rank, step) * T.pieces
        dropout.grad_a(x.device, tiles, args, T, rank, step, splits)
        _add_up(out, partials, 0)

    def widen(
        self,
        out: Tensor,
        narrow: Tensor,
        factor: Tensor,
        scale: float = 1.0,
        addend: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> None:
        # cuBLAS would first copy an addend that is a whole matrix.
        is_plain = mask is None and (addend is None or addend.dim() == 1)
        if (is_plain and narrow.dtype is out.dtype) or out.dtype is torch.float64:
            return super().widen(out, narrow, factor, scale, addend, mask)
        (rows, width), rank = out.shape, narrow.shape[1]
        if addend is not None and addend.dim() == 1:
            addend = addend.contiguous().expand(rows, width)
        T = plans.plan_wide(profile_of(out.device), width)
        args = (_rows(out), _rows(narrow), factor, float(scale), _rows(addend), _rows(mask), rows)
        constants = (rank, plans.rank_step(rank), not factor.is_contiguous())
        low_rank.widen(out.device, block_tiles(rows, T), args, T, *constants)

    def gated(self, out: Tensor, gate: Deferred, up: Deferred, activation: str) -> None:
        _launch_gated((out, None, None), None, gate, up, activation)

    def gated_backward(
        self,
        results: Sequence[Tensor | None],
        grad: Tensor,
        gate: Deferred,
        up: Deferred,
        activation: str,
    ) -> None:
        grad_gate, grad_up, product = results
        _launch_gated((product, grad_gate, grad_up), grad, gate, up, activation)


def _add_up(out: Tensor, sums: Tensor, dim: int) -> None:
    if out.dtype is sums.dtype:
        torch.sum(sums, dim, out=out)
    else:
        out.copy_(sums.sum(dim))


_KERNELS = _Kernels()


def _products_for(x: Tensor, narrow: Tensor) -> Products:
    """PyTorch's, where `tl.dot` does not serve."""
    if narrow.dtype is torch.float64 or x.numel() == 0 or profile_of(x.device).buffer_bytes:
        return PORTABLE
    # The interpreter multiplies bf16 as if it were an integer.
    return PORTABLE if INTERPRETING and x.dtype is torch.bfloat16 else _KERNELS


@kernel_for(linear.lora_projections)
def forward(results: Sequence[Tensor], x: Tensor, *args: Any) -> Any:
    return linear.forward(_products_for(x, results[0]), results, x, *args)


@kernel_for(linear.lora_projections_backward)
def backward(results: Any, upstream: linear.Upstream, x: Tensor, *args: Any) -> None:
    linear.backward(_products_for(x, upstream.narrow), results, upstream, x, *args)


@kernel_for(mlp.lora_mlp)
def mlp_forward(results: Sequence[Tensor], call: mlp.Mlp, *args: Any) -> Any:
    return mlp.forward(_products_for(call.x, results[1]), results, call, *args)


@kernel_for(mlp.lora_mlp_backward)
def mlp_backward(
    results: Any, upstream: mlp.Upstream, saved: mlp.Saved, call: mlp.Mlp, *args: Any
) -> None:
    mlp.backward(_products_for(call.x, saved.narrow), results, upstream, saved, call, *args)
