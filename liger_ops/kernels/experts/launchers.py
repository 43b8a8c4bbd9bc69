"""The steps of `moe_experts`, forward and backward."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_library_defs import experts
from torch_library_defs.core.gradients import Gradients
from torch_library_defs.core.precision import compute_dtype, promoted
from torch_library_defs.experts import Upstream
from torch_library_defs.experts_math import Experts, Gate, Projection

from ...backend import INTERPRETING, kernel_for
from ...devices import profile_of
from ..activation_math import operands_of
from ..runtime.hand_over import release
from ..runtime.launch import TRITON_DTYPES, dense
from ..runtime.rows import as_rows, block_tiles
from . import activation, pairs, plans, products
from .products import Factor, Tokens
from .routing import Routing, route


class _Grads(NamedTuple):
    """One projection's gradients: contiguous tensors to fill, or None if they are not wanted."""

    weight: Tensor | None
    bias: Tensor | None
    lora_a: Tensor | None
    lora_b: Tensor | None

    def need_inputs(self) -> bool:
        return not (self.weight is None and self.lora_a is None and self.lora_b is None)


def _has_kernels(call: Experts) -> bool:
    # The interpreter multiplies bf16 as if that were an integer.
    if INTERPRETING and call.x.dtype is torch.bfloat16:
        return False
    return bool(call.down.numel()) and not profile_of(call.x.device).buffer_bytes


def _wide(call: Experts) -> Any:
    tensors = (call.x, call.top_k_weights, call.gate_up_bias, call.down_bias)
    return TRITON_DTYPES[compute_dtype(*tensors)]


def _project(x: Factor, layer: Projection, routing: Routing) -> Tensor:
    """Without the bias, which the next kernel adds."""
    adapter = None
    if layer.lora_a is not None and layer.lora_b is not None:
        adapter = products.narrow_of(x, layer.lora_a, layer.lora_scale, routing), layer.lora_b
    return products.project(x, layer.weight, routing, adapter)


def _combine(out: Tensor, y: Tensor, routing: Routing, call: Experts, is_forward: bool) -> None:
    width, n_tokens = y.shape[1], y.shape[0] // routing.top_k
    T = plans.plan_pairs(profile_of(y.device), width, y.itemsize)
    terms = (dense(call.top_k_weights), as_rows(call.down_bias)) if is_forward else (None, None)
    args = ((out,), (y,), routing.rows, *terms, routing.experts, n_tokens)
    pairs.combine(y.device, block_tiles(n_tokens, T), args, T, _wide(call), routing.top_k)


@kernel_for(experts.moe_experts_forward)
def forward(results: tuple[Tensor, Tensor], call: Experts, gate: Gate) -> Any:
    (out, preactivation), x, n_pairs = results, call.x, call.top_k_index.numel()
    if n_pairs == 0:
        return out.zero_
    if not _has_kernels(call):
        return experts.moe_experts_forward.portable_kernel(results, call, gate)
    (first, second), routing = call.projections(), route(call.top_k_index, call.down.shape[0])
    product, width = _project(Tokens(x, routing), first, routing), second.weight.shape[2]
    hidden, (numbers, form) = x.new_empty((n_pairs, width)), operands_of(gate)
    T = plans.plan_pairs(profile_of(x.device), width, x.itemsize, gate.interleaved)
    tensors = ((hidden,), (preactivation,), (product,), as_rows(first.bias))
    args = (*tensors, routing.experts, routing.rows, *numbers, n_pairs)
    activation.forward(x.device, block_tiles(n_pairs, T), args, T, form, _wide(call))
    return lambda: _combine(out, _project(hidden, second, routing), routing, call, True)


class _Backward:
    """Carries the gradient of one projection's result back."""

    def __init__(self, layer: Projection, grad: Factor, routing: Routing) -> None:
        self.layer, self.grad, self.routing = layer, grad, routing
        self._grad_narrow: Tensor | None = None

    def grad_narrow(self) -> Tensor:
        if self._grad_narrow is None:
            assert self.layer.lora_b is not None
            lora_b, scale = self.layer.lora_b.mT, self.layer.lora_scale
            self._grad_narrow = products.narrow_of(self.grad, lora_b, scale, self.routing)
        return self._grad_narrow

    def grad_inputs(self) -> Tensor:
        layer = self.layer
        adapter = None if layer.lora_a is None else (self.grad_narrow(), layer.lora_a.mT)
        return products.project(self.grad, layer.weight.mT, self.routing, adapter)

    def fill_factor_grads(self, wanted: _Grads, x: Factor, transposed: bool) -> None:
        layer, routing = self.layer, self.routing
        if wanted.weight is not None:
            left, right = (x, self.grad) if transposed else (self.grad, x)
            native = products.is_native(layer.weight)
            products.fill_weight_gradient(wanted.weight, left, right, routing, native)
        if wanted.lora_a is not None:
            products.fill_weight_gradient(wanted.lora_a, self.grad_narrow(), x, routing)
        if wanted.lora_b is not None and layer.lora_a is not None:
            narrow = products.narrow_of(x, layer.lora_a, layer.lora_scale, routing)
            products.fill_weight_gradient(wanted.lora_b, self.grad, narrow, routing)


def _fill_bias_grad(
    out: Tensor | None, grad: Tensor, weights: Tensor | None, routing: Routing, call: Experts
) -> None:
    if out is not None:
        count, width = out.shape
        T = plans.plan_bias_gradient(profile_of(out.device), width)
        args = ((out,), as_rows(grad), weights, routing.pairs, routing.ends, count)
        pairs.bias_gradient(out.device, count * T.pieces, args, T, _wide(call), routing.top_k)


def _through_down(
    results: Gradients, upstream: Upstream, call: Experts, gate: Gate, routing: Routing
) -> Tensor | None:
    """Fills the gradients of the router's weights and of the down projection.

    Returns that of the first projection's rows, if anything needs it.
    """
    x, weights, n_pairs = call.x, call.top_k_weights.contiguous(), routing.rows.shape[0]
    grad_x, grad_weights, *of_layers = results
    of_first, wanted, layer = of_layers[:4], _Grads(*of_layers[4:]), call.projections()[1]
    grad, width = upstream.grad.to(x.dtype), layer.weight.shape[2]
    is_scaled = x.dtype is torch.float16
    grad_rows = products.spread(grad, routing, weights) if is_scaled else Tokens(grad, routing)
    down = _Backward(layer, grad_rows, routing)
    grad_product = grad_hidden = weighted_hidden = None
    if any(each is not None for each in (grad_x, *of_first)):
        grad_product = x.new_empty((n_pairs, upstream.preactivation.shape[-1]))
    if grad_product is not None or grad_weights is not None:
        grad_hidden = down.grad_inputs()
    if wanted.need_inputs():
        weighted_hidden = x.new_empty((n_pairs, width))
    if grad_hidden is not None or weighted_hidden is not None:
        numbers, form = operands_of(gate)
        T = plans.plan_pairs(profile_of(x.device), width, x.itemsize, gate.interleaved)
        filled = (as_rows(grad_product), as_rows(weighted_hidden), grad_weights)
        inputs = (as_rows(grad_hidden), as_rows(upstream.preactivation), weights)
        bias_terms = None
        if layer.bias is not None and grad_weights is not None:
            dtype = compute_dtype(layer.bias) if is_scaled else promoted(grad, layer.bias)
            bias_terms = F.linear(grad.to(dtype), layer.bias.to(dtype)).contiguous()
        args = (*filled, *inputs, bias_terms, routing.experts, routing.rows, *numbers, n_pairs)
        constants = (form, _wide(call), routing.top_k, layer.weight.shape[0], is_scaled)
        activation.backward(x.device, T.row_tiles(n_pairs), args, T, *constants)
    if weighted_hidden is not None:
        down.fill_factor_grads(wanted, weighted_hidden, call.transposed)
    _fill_bias_grad(wanted.bias, grad, weights, routing, call)
    return grad_product


@kernel_for(experts.moe_experts_backward)
def backward(results: Gradients, upstream: Upstream, call: Experts, gate: Gate) -> None:
    if call.top_k_index.numel() == 0:
        for result in results:
            if result is not None:
                result.zero_()
        return
    if not _has_kernels(call):
        experts.moe_experts_backward.portable_kernel(results, upstream, call, gate)
        return
    # Sorting again costs less than a hundredth of a layer, and lets backward take any split.
    routing = route(call.top_k_index, call.down.shape[0])
    grad_x, of_layers = results[0], (_Grads(*results[2:6]), _Grads(*results[6:]))
    for wanted, layer in zip(of_layers, call.projections(), strict=True):
        if wanted.weight is not None and products.is_native(layer.weight):
            release(wanted.weight)
    grad_product = _through_down(results, upstream, call, gate, routing)
    if grad_product is None:
        return
    gate_up = _Backward(call.projections()[0], grad_product, routing)
    # The rows of x's gradient are gone before the largest gradient comes.
    if grad_x is not None:
        _combine(grad_x, gate_up.grad_inputs(), routing, call, False)
    gate_up.fill_factor_grads(of_layers[0], Tokens(call.x, routing), call.transposed)
    _fill_bias_grad(of_layers[0].bias, grad_product, None, routing, call)
