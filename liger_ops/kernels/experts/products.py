"""Runs each grouped product as PyTorch's `grouped_mm` or as our kernel, whichever is faster."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...devices import has_grouped_mm, least_rows_of_grouped_mm, profile_of
from ..runtime.hand_over import hand_over
from ..runtime.rows import Operand, as_rows, block_tiles
from ..runtime.tiling import VECTOR_BYTES, Tiling, ceil_div
from . import grouped, pairs, plans
from .routing import Routing

# `grouped_mm` refuses more.
_MOST_NATIVE_EXPERTS = 1023


def spread(x: Tensor, routing: Routing, weights: Tensor | None = None) -> Tensor:
    """A row for each pair, from a row for each token. Weights apply their `early_scale`."""
    n_pairs, width = routing.rows.shape[0], x.shape[-1]
    out, n_tokens = x.new_empty((n_pairs, width)), n_pairs // routing.top_k
    T = plans.plan_pairs(profile_of(x.device), width, x.itemsize)
    args = ((out,), as_rows(x), routing.rows, weights, n_tokens)
    pairs.spread(x.device, block_tiles(n_tokens, T), args, T, routing.top_k)
    return out


class Tokens:
    """An operand that holds a row for each token, where a product wants one for each pair."""

    def __init__(self, values: Tensor, routing: Routing) -> None:
        self.values, self.routing = values, routing
        self._rows: Tensor | None = None

    def rows(self) -> Tensor:
        if self._rows is None:
            self._rows = spread(self.values, self.routing)
        return self._rows


Factor = Tensor | Tokens
# A narrow, and the factor of LoRA that widens it.
Adapter = tuple[Tensor, Tensor]


def _in_rows(x: Factor) -> Tensor:
    return x.rows() if isinstance(x, Tokens) else x


def _plan(
    x: Tensor,
    is_gradient: bool,
    size: int,
    width: int,
    routing: Routing,
    along_inputs: bool = False,
) -> tuple[Tiling, plans.Product]:
    profile, experts = profile_of(x.device), routing.ends.shape[0]
    tf32 = (
        x.dtype is torch.float32
        and profile.matrix_units
        and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )
    sizes = (size, width, experts, routing.top_k)
    return plans.plan_product(profile, x.itemsize, is_gradient, *sizes, tf32, along_inputs)


def is_native(weight: Tensor) -> bool:
    """Whether `grouped_mm` is one kernel for this weight's products. Elsewhere it synchronises."""
    (count, *sizes), (expert_stride, *strides) = weight.shape, weight.stride()
    if count > _MOST_NATIVE_EXPERTS or not has_grouped_mm(weight.device, weight.dtype):
        return False
    if min(strides) != 1 or max(strides) < sizes[strides.index(1)]:
        return False
    bits = (expert_stride | max(strides) | sizes[0] | sizes[1]) * weight.itemsize
    return (bits | weight.data_ptr()) % VECTOR_BYTES == 0


def _prefers_native(weight: Tensor, routing: Routing, has_adapter: bool) -> bool:
    experts, outputs, inputs = weight.shape
    if not is_native(weight):
        return False
    least_rows = least_rows_of_grouped_mm(weight.device, outputs * inputs, has_adapter)
    return len(routing.rows) > experts * least_rows


def _weight_operand(weight: Tensor, routing: Routing) -> tuple[Operand, Tiling, plans.Product]:
    if 1 not in weight.stride()[1:]:
        weight = weight.contiguous()
    _, outputs, inputs = weight.shape
    expert_stride, output_stride, input_stride = weight.stride()
    along_inputs = input_stride == 1
    operand = (weight, expert_stride, output_stride if along_inputs else input_stride, 0)
    return operand, *_plan(weight, False, inputs, outputs, routing, along_inputs)


def _launch(
    out: Tensor, terms: tuple[Any, ...], scale: float | None, routing: Routing, *plan: Any
) -> Tensor:
    T, experts = plan[0], len(routing.ends)
    n_slots = len(routing.rows) // T.rows + experts
    args = ((out,), *terms, routing.ends, scale, n_slots)
    grouped.project(out.device, n_slots * T.pieces, args, *plan, experts)
    return out


def _project_in_triton(
    x: Factor, weight: Tensor, routing: Routing, scale: float | None, adapter: Adapter | None
) -> Tensor:
    source = (as_rows(x.values), routing.pairs) if isinstance(x, Tokens) else ((x,), None)
    operand, T, P = _weight_operand(weight, routing)
    narrow = factor = of_narrow = None
    if adapter is not None:
        narrow, (factor, _, of_narrow) = (adapter[0],), _weight_operand(adapter[1], routing)
    out = weight.new_empty((len(routing.rows), weight.shape[1]))
    return _launch(out, (*source, operand, narrow, factor), scale, routing, T, P, of_narrow)


def narrow_of(x: Factor, factor: Tensor, scale: float, routing: Routing) -> Tensor:
    """`scale * x @ factor[expert].T` for each row."""
    return _project_in_triton(x, factor, routing, float(scale), None)


def project(x: Factor, weight: Tensor, routing: Routing, adapter: Adapter | None) -> Tensor:
    """`x @ weight[expert].T` for each row, plus the same product of the adapter's two tensors."""
    if not _prefers_native(weight, routing, adapter is not None):
        return _project_in_triton(x, weight, routing, None, adapter)
    out = F.grouped_mm(_in_rows(x), weight.mT, offs=routing.ends)
    if adapter is None:
        return out
    factor, T, P = _weight_operand(adapter[1], routing)
    return _launch(out, (None, None, None, (adapter[0],), factor), None, routing, T, P, P)


def fill_weight_gradient(
    out: Tensor, left: Factor, right: Factor, routing: Routing, native: bool = False
) -> None:
    """`out[expert] = left.T @ right` over the expert's rows, and 0 if it has none."""
    left_rows, right_rows = _in_rows(left), _in_rows(right)
    if native:
        hand_over(out, F.grouped_mm(left_rows.T, right_rows, offs=routing.ends))
        return
    experts, height, width = out.shape
    T, P = _plan(out, True, height, width, routing)
    args = (out, (left_rows,), (right_rows,), routing.ends)
    tiles = experts * ceil_div(height, T.rows) * T.pieces
    grouped.weight_gradient(out.device, tiles, args, T, P, experts)
