"""Launches the norm kernels for the three forms of rms_norm, for layer_norm and for poly_norm."""

from typing import Any

import torch
from torch import Tensor

import torch_library_defs as defs
from torch_library_defs.core.gradients import Gradients
from torch_library_defs.core.precision import compute_dtype

from ...backend import kernel_for
from ...devices import DeviceProfile, profile_of
from ..runtime.launch import TRITON_DTYPES, dense
from ..runtime.partial_sums import PartialSums
from ..runtime.rows import Operand, as_rows
from ..runtime.tiling import Tiling
from . import backward as norm_backward
from . import board, gated_backward, plans, reread_backward, split_backward
from . import forward as norm_forward
from .gating import UNGATED, Gating


def backward_dtype(profile: DeviceProfile, width: int, *tensors: Tensor | None) -> torch.dtype:
    """In a row of a few elements the gradient's terms almost cancel, leaving fp32's rounding."""
    return torch.float64 if width < 8 and profile.float64 else compute_dtype(*tensors)


def _forward(
    kind: str,
    y: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    offset: float = 0.0,
    round_first: bool = False,
    residual: Tensor | None = None,
    h: Tensor | None = None,
) -> None:
    elements = x.numel()
    if elements == 0:
        return
    width, device, wide = x.shape[-1], x.device, compute_dtype(x, residual, weight, bias)
    rows = elements // width
    T = plans.forward(profile_of(device), width, x.itemsize)
    operands = ((y,), as_rows(h), as_rows(x), as_rows(residual), None, dense(weight), dense(bias))
    kernel = norm_forward.streamed if T.stream else norm_forward.held
    args = (*operands, rows, eps, offset or None)
    kernel(device, T.row_tiles(rows), args, T, kind, round_first, UNGATED, TRITON_DTYPES[wide])


def _backward(
    kind: str,
    results: Gradients,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float = 0.0,
    grad_h: Tensor | None = None,
) -> None:
    # rms_norm has no bias.
    grad_x, grad_weight, grad_bias = (*results, None)[:3]
    if x.numel() == 0:
        for result in (grad_weight, grad_bias):
            if result is not None:
                result.zero_()
        return
    if grad_x is None:
        grad_h = None
    width, device = x.shape[-1], x.device
    rows, profile = x.numel() // width, profile_of(device)
    wide = backward_dtype(profile, width, x, weight, grad_bias)
    inputs = 2 + (grad_h is not None)
    sums = 0 if kind == "poly" else (grad_weight is not None) + (grad_bias is not None)
    itemsize = 8 if wide.itemsize == 8 else max(x.itemsize, grad.itemsize)
    args = (as_rows(grad), as_rows(grad_h), as_rows(x), dense(weight), rows, eps, offset or None)
    splits = kind != "poly" and wide is torch.float32
    if splits and (T := plans.split_backward(profile, width, itemsize, inputs, sums)):
        _backward_in_teams(kind, (grad_x, grad_weight, grad_bias), args, rows, device, T)
        return
    T = plans.backward(profile, width, itemsize, inputs, sums)
    tiles = T.row_tiles(rows)
    partials = PartialSums(grad_weight, grad_bias, T, tiles, wide)
    unstreamed = reread_backward.two_passes if T.reread else norm_backward.held
    kernel = norm_backward.streamed if T.stream else unstreamed
    operands = (as_rows(grad_x), partials.scratch, *args)
    constants = (kind, TRITON_DTYPES[wide], *partials.columns)
    partials.add_up(kernel(device, tiles, operands, T, *constants))


def _backward_in_teams(
    kind: str, results: Gradients, args: tuple[Any, ...], rows: int, device: torch.device, T: Tiling
) -> None:
    grad_x, grad_weight, grad_bias = results
    size, words = plans.team_size(T), split_backward.SUMMARY_WORDS[kind]
    tiles, posts = rows * size, board.empty(rows, size * words, device)
    teams = T.programs(tiles) // size
    partials = PartialSums(grad_weight, grad_bias, T, tiles, torch.float32, teams)
    operands = (as_rows(grad_x), partials.scratch, *args, posts)
    constants = (kind, size, words, posts.shape[1], *partials.columns)
    programs = split_backward.in_teams(device, tiles, operands, T, *constants)
    partials.add_up(programs // size, few_rows=True)


@kernel_for(defs.rms_norm.rms_norm)
def rms_norm(
    y: Tensor, x: Tensor, weight: Tensor | None, eps: float, offset: float, casting_mode: str
) -> None:
    _forward("rms", y, x, weight, None, eps, offset, casting_mode == "llama")


@kernel_for(defs.rms_norm.rms_norm_backward)
def rms_norm_backward(
    results: Gradients,
    grad: Tensor,
    needs: int,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    casting_mode: str,
) -> None:
    _backward("rms", results, grad, x, weight, eps, offset)


@kernel_for(defs.rms_norm.fused_add_rms_norm)
def fused_add_rms_norm(
    results: tuple[Tensor, Tensor],
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    casting_mode: str,
) -> None:
    y, h = results
    _forward("rms", y, x, weight, None, eps, offset, casting_mode == "llama", residual, h)


@kernel_for(defs.rms_norm.fused_add_rms_norm_backward)
def fused_add_rms_norm_backward(
    results: Gradients,
    grad_y: Tensor,
    grad_h: Tensor | None,
    needs: int,
    h: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    casting_mode: str,
) -> None:
    _backward("rms", results, grad_y, h, weight, eps, offset, grad_h)


def _gating(x: Tensor, activation: str, gate_first: bool, group_size: int | None) -> Gating:
    groups = 1 if group_size is None else x.shape[-1] // group_size
    return Gating(gate_first, not gate_first, activation, groups)


def _as_groups(tensor: Tensor | None, gating: Gating) -> Operand | None:
    if tensor is None or gating.groups == 1 or tensor.is_contiguous():
        return as_rows(tensor)
    return as_rows(tensor.unflatten(-1, (gating.groups, -1)))


@kernel_for(defs.gated_rms_norm.gated_rms_norm)
def gated_rms_norm(
    y: Tensor,
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float,
    activation: str,
    gate_first: bool,
    group_size: int | None,
    casting_mode: str,
) -> None:
    if x.numel() == 0:
        return
    gating, width = _gating(x, activation, gate_first, group_size), group_size or x.shape[-1]
    rows, wide = x.numel() // width, TRITON_DTYPES[compute_dtype(x, gate, weight)]
    T = plans.gated_forward(profile_of(x.device), width, max(x.itemsize, gate.itemsize))
    operands = ((y,), None, _as_groups(x, gating), None, _as_groups(gate, gating), dense(weight))
    kernel = norm_forward.streamed if T.stream else norm_forward.held
    round_first = casting_mode == "llama" and weight is not None
    args = (*operands, None, rows, eps, None)
    kernel(x.device, T.row_tiles(rows), args, T, "rms", round_first, gating, wide)


@kernel_for(defs.gated_rms_norm.gated_rms_norm_backward)
def gated_rms_norm_backward(
    results: Gradients,
    grad: Tensor,
    needs: int,
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float,
    activation: str,
    gate_first: bool,
    group_size: int | None,
    casting_mode: str,
) -> None:
    grad_x, grad_gate, grad_weight = results
    if x.numel() == 0:
        if grad_weight is not None:
            grad_weight.zero_()
        return
    gating, width = _gating(x, activation, gate_first, group_size), group_size or x.shape[-1]
    rows, profile, groups = x.numel() // width, profile_of(x.device), gating.groups
    wide = backward_dtype(profile, width, x, gate, weight)
    T = plans.gated_backward(
        profile, width, wide.itemsize, grad.itemsize, x.itemsize, gate.itemsize
    )
    tiles = T.row_tiles(rows // groups) * groups
    most_shares = gated_backward.count_shares(T.programs(tiles), groups)
    partials = PartialSums(grad_weight, None, T, most_shares, wide)
    inputs = (_as_groups(tensor, gating) for tensor in (grad, x, gate))
    args = (
        as_rows(grad_x),
        as_rows(grad_gate),
        partials.scratch,
        *inputs,
        dense(weight),
        rows,
        eps,
    )
    kernel = gated_backward.streamed if T.stream else gated_backward.held
    programs = kernel(x.device, tiles, args, T, gating, TRITON_DTYPES[wide])
    partials.add_up(gated_backward.count_shares(programs, groups))


@kernel_for(defs.layer_norm.layer_norm)
def layer_norm(
    y: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> None:
    _forward("layer", y, x, weight, bias, eps)


@kernel_for(defs.layer_norm.layer_norm_backward)
def layer_norm_backward(
    results: Gradients,
    grad: Tensor,
    needs: int,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> None:
    _backward("layer", results, grad, x, weight, eps)


@kernel_for(defs.poly_norm.poly_norm)
def poly_norm(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> None:
    _forward("poly", y, x, weight, bias, eps)


@kernel_for(defs.poly_norm.poly_norm_backward)
def poly_norm_backward(
    results: Gradients,
    grad: Tensor,
    needs: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
) -> None:
    _backward("poly", results, grad, x, weight, eps)
