"""Launches the kernels of group_norm. Both passes go the same way; backward has a gradient."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import torch_library_defs as defs
from torch_library_defs.core.gradients import Gradients
from torch_library_defs.core.precision import compute_dtype
from torch_library_defs.group_norm import is_channels_last

from ...backend import kernel_for
from ...devices import profile_of
from ..norms.launchers import backward_dtype
from ..runtime import exchange
from ..runtime.launch import TRITON_DTYPES, dense
from ..runtime.partial_sums import PartialSums, zero_all
from ..runtime.rows import Operand
from ..runtime.tiling import ceil_div, check_width, vector_in
from . import channels_first, channels_last, plans


class Call(NamedTuple):
    """One pass. `result` is y, or else the gradient of x if that is wanted."""

    result: Tensor | None
    x: Tensor
    groups: int
    weight: Tensor | None
    eps: float
    wide: torch.dtype
    bias: Tensor | None = None
    grad: Tensor | None = None
    grad_weight: Tensor | None = None
    grad_bias: Tensor | None = None


def _as_samples(tensor: Tensor | None, last: bool) -> Operand | None:
    """Copies unless each sample is dense. A slice of a concatenation's channels is."""
    if tensor is None:
        return None
    ordered = tensor.movedim(1, -1) if last else tensor
    if not (ordered.is_contiguous() or ordered[0].is_contiguous()):
        ordered = ordered.contiguous()
    # The stride of a single sample may be anything, and would only spoil the alignment.
    return ordered, ordered.stride(0) if len(ordered) > 1 else ordered.numel()


def _launch_channels_first(call: Call, positions: int, itemsize: int) -> None:
    samples, channels = call.x.shape[:2]
    result, grad, x = (_as_samples(tensor, False) for tensor in (call.result, call.grad, call.x))
    device, per_group, inputs = call.x.device, channels // call.groups, 1 + (grad is not None)
    shape = (per_group, positions, vector_in(positions, call.x.itemsize))
    T, steps, count = plans.channels_first(profile_of(device), *shape, itemsize * inputs)
    n_groups, rows = samples * call.groups, samples * ceil_div(positions, T.width)
    partials = PartialSums(call.grad_weight, call.grad_bias, T, n_groups, call.wide, rows)
    operands = (result, partials.scratch, grad, x, dense(call.weight), dense(call.bias))
    args = (*operands, n_groups * count, positions // T.vector, steps, count, call.eps)
    kernel = channels_first.either_pass
    constants = (TRITON_DTYPES[call.wide], call.groups, per_group, *partials.columns)
    if T.peers:
        board = (n_groups, count, 3 if grad is None else 5)
        exchange.launch(kernel, device, board, call.wide, args, T, *constants)
    else:
        kernel(device, n_groups, (*args, None, 0, n_groups, None), T, *constants)
    partials.add_up(rows)


def _launch_channels_last(call: Call, positions: int, itemsize: int) -> None:
    samples, channels = call.x.shape[:2]
    result, grad, x = (_as_samples(tensor, True) for tensor in (call.result, call.grad, call.x))
    device, per_group, inputs = call.x.device, channels // call.groups, 1 + (grad is not None)
    T = plans.channels_last(profile_of(device), channels, itemsize, inputs)
    span = plans.span(T, samples * T.pieces, positions)
    n_groups, rows = samples * call.groups, samples * ceil_div(positions, span)
    tasks, weight, words = rows * T.pieces, dense(call.weight), 2 * inputs
    sums = call.x.new_empty((rows, words, channels), dtype=call.wide)
    stats = call.x.new_empty((n_groups, words), dtype=call.wide)
    partials = PartialSums(call.grad_weight, call.grad_bias, T, tasks, call.wide, rows)

    channels_last.summarize(device, tasks, (sums, grad, x, tasks, positions, span), T)
    args = (stats, partials.scratch, sums, weight, n_groups, positions, span, call.eps)
    constants = (words, call.groups, per_group, *partials.columns)
    channels_last.merge(device, n_groups, args, plans.merge(T.profile), *constants)
    if result is not None:
        operands = (result, stats, grad, x, weight, dense(call.bias))
        channels_last.apply(device, tasks, (*operands, tasks, positions, span), T, per_group)
    partials.add_up(rows)


def _launch(call: Call) -> None:
    positions = math.prod(call.x.shape[2:])
    check_width(positions)
    launch = _launch_channels_last if is_channels_last(call.x) else _launch_channels_first
    launch(call, positions, 8 if call.wide.itemsize == 8 else call.x.itemsize)


@kernel_for(defs.group_norm.group_norm)
def forward(
    y: Tensor, x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> None:
    if x.numel():
        _launch(Call(y, x, num_groups, weight, eps, compute_dtype(x, weight, bias), bias))


@kernel_for(defs.group_norm.group_norm_backward)
def backward(
    results: Gradients,
    grad: Tensor,
    needs: int,
    x: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> None:
    if x.numel() == 0:
        return zero_all(results)
    grad_x, grad_weight, grad_bias = results
    size = x.numel() // (len(x) * num_groups)
    wide = backward_dtype(profile_of(x.device), size, x, weight, bias)
    return _launch(
        Call(grad_x, x, num_groups, weight, eps, wide, None, grad, grad_weight, grad_bias)
    )
