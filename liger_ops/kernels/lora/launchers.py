"""Launches the LoRA kernels.

A step of a small model is limited by the host, so all the narrow products of an op take one launch
in forward and two in backward, with no cast or view.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_library_defs.lora import linear, mlp, split_mlp
from torch_library_defs.lora.products import PORTABLE, Products, as_matrix
from torch_library_defs.lora.projection import Grads, Projection

from ...backend import INTERPRETING, kernel_for
from ...devices import has_lora_kernels, profile_of
from ..runtime.rows import Operand
from ..runtime.tiling import ceil_div
from . import backward, forward, gated, plans

_MOST_RANK_OF_PLAIN = 32


def _rows(tensor: Tensor | None) -> Operand | None:
    if tensor is None:
        return None
    if tensor.is_contiguous():
        return (tensor,)
    matrix = as_matrix(tensor)
    return matrix, matrix.stride(0)


def _addend(projection: Projection) -> Operand | None:
    if projection.bias is not None:
        return projection.bias.contiguous(), 0
    return _rows(projection.base)


def _slots(narrow: Tensor, offset: int, projections: Sequence[Projection]) -> tuple[Any, ...]:
    sizes = tuple([(each.lora_a.shape[1], *each.lora_b.shape) for each in projections])
    return plans.slots(sizes, offset, narrow.shape[-1])


def _factors(projection: Projection) -> tuple[Any, ...]:
    a, b, scale = projection[:3]
    return a.contiguous(), b.contiguous(), float(scale), _rows(projection.mask)


def _for_three(args: list[Any], each: int, count: int) -> list[Any]:
    """Fills the places of the projections that are absent, which have so many arguments each."""
    return args + [None] * (each * (3 - count))


def _prefers_cublas(narrow: Tensor, wide: Tensor, projections: Sequence[Projection]) -> bool:
    """Each program reads all of an adapter, so at a high rank plain products take half the time."""
    return (
        max([each.lora_a.shape[0] for each in projections]) > _MOST_RANK_OF_PLAIN
        and narrow.dtype is wide.dtype
        and all(each.mask is None and each.base is None for each in projections)
    )


class _Kernels(Products):
    def forward(
        self,
        narrow: Tensor,
        offset: int,
        results: Sequence[Tensor],
        x: Tensor,
        projections: Sequence[Projection],
    ) -> None:
        if _prefers_cublas(narrow, x, projections):
            return super().forward(narrow, offset, results, x, projections)
        device, rows, slots = x.device, x.shape[0], _slots(narrow, offset, projections)
        args: list[Any] = [narrow, _rows(x), rows]
        for at, each in enumerate(projections):
            out, addend = ((results[at],), _addend(each)) if results else (None, None)
            args += out, *_factors(each), addend
        T = plans.plan_rows(profile_of(device), slots)
        args = _for_three(args, 6, len(projections))
        forward.through_narrow(device, T.row_tiles(rows), args, T, *slots)

    def backward(
        self,
        grad_narrow: Tensor,
        offset: int,
        grad_x: Tensor | None,
        grads: Sequence[Tensor],
        projections: Sequence[Projection],
    ) -> None:
        if _prefers_cublas(grad_narrow, grads[0], projections):
            return super().backward(grad_narrow, offset, grad_x, grads, projections)
        device, rows = grad_narrow.device, grads[0].shape[0]
        args: list[Any] = [grad_narrow, _rows(grad_x), rows]
        for grad, each in zip(grads, projections, strict=True):
            args += _rows(grad), *_factors(each)
        slots = _slots(grad_narrow, offset, projections)
        T = plans.plan_rows(profile_of(device), slots)
        args = _for_three(args, 5, len(projections))
        backward.through_narrow(device, T.row_tiles(rows), args, T, *slots)

    def fill_adapter_grads(
        self,
        wanted: Sequence[Grads],
        xs: Sequence[Any],
        grads: Sequence[Any],
        narrow: Tensor,
        grad_narrow: Tensor,
        projections: Sequence[Projection],
    ) -> None:
        device, slots = narrow.device, _slots(narrow, 0, projections)
        T, tiles, args = plans.plan_columns(profile_of(device)), 0, list[Any]()
        for (a, b, _, _), x, grad, each, slot in zip(
            wanted, xs, grads, projections, slots, strict=False
        ):
            args += a, b, _rows(x), _rows(grad), float(each.scale), _rows(each.mask)
            tiles += 0 if a is None else ceil_div(slot.inputs, T.piece)
            tiles += 0 if b is None else ceil_div(slot.outputs, T.piece)
        rows = narrow.numel() // slots[0].narrow_width
        args = [narrow.contiguous(), grad_narrow, rows, tiles, *args]
        backward.adapters(device, tiles, _for_three(args, 6, len(projections)), T, *slots)

    def gated(
        self,
        product: Tensor | None,
        grads: Sequence[Tensor],
        bases: Sequence[Tensor],
        narrow: Tensor,
        projections: Sequence[Projection],
        activation: str,
    ) -> None:
        device, (rows, width) = narrow.device, bases[0].shape
        args: list[Any] = [
            *map(_rows, (product, *(grads or (None, None)))),
            narrow.contiguous(),
            rows,
        ]
        for base, each in zip(bases, projections, strict=True):
            args += _rows(base), each.lora_b.contiguous(), float(each.scale)
        slots = _slots(narrow, 0, projections)
        T = plans.plan_gated(profile_of(device), width, slots)
        tiles = ceil_div(T.row_tiles(rows), plans.GATED_STEPS) * T.pieces
        gated.with_terms(device, tiles, args, T, *slots[:2], plans.GATED_STEPS, activation)


_KERNELS = _Kernels()


def _products_for(x: Tensor, narrow: Tensor, projections: Sequence[Projection]) -> Products:
    rank, dtypes = max([each.lora_a.shape[0] for each in projections]), (x.dtype, narrow.dtype)
    if INTERPRETING:
        # It has no TF32 to lose digits to, but it multiplies bf16 as if that were an integer.
        serves = {*dtypes} <= {torch.float16, torch.float32}
        dtypes = (torch.float16, torch.float16) if serves else (torch.float64, torch.float64)
    return _KERNELS if has_lora_kernels(x.device, *dtypes, rank) and x.numel() else PORTABLE


@kernel_for(linear.lora_projections)
def project(results: Any, x: Tensor, rounds: bool, projections: list[Projection]) -> Any:
    products = _products_for(x, results[0], projections)
    return linear.forward(products, results, x, rounds, projections)


@kernel_for(linear.lora_projections_backward)
def project_backward(
    results: Any, upstream: linear.Upstream, x: Tensor, rounds: bool, projections: list[Projection]
) -> None:
    products = _products_for(x, upstream.narrow, projections)
    linear.backward(products, results, upstream, x, rounds, projections)


@kernel_for(mlp.lora_mlp)
def gated_mlp(results: Any, call: mlp.Mlp, projections: list[Projection]) -> Any:
    return mlp.forward(_products_for(call.x, results[1], projections), results, call, projections)


@kernel_for(split_mlp.lora_mlp_start)
def start_gated_mlp(results: Any, call: mlp.Mlp, projections: list[Projection]) -> None:
    mlp.start(_products_for(call.x, results[1], projections), results, call, projections)


@kernel_for(mlp.lora_mlp_backward)
def gated_mlp_backward(
    results: Any, upstream: mlp.Upstream, call: mlp.Mlp, projections: list[Projection]
) -> None:
    products = _products_for(call.x, upstream.narrow, projections)
    mlp.backward(products, results, upstream, call, projections)
