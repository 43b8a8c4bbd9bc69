"""swiglu_linear and geglu_linear: an activation and the linear layer after it. They serve `patch`.

A linear layer saves its input for its weight's gradient. These ops save only gate and up, and
backward finds their product again in the pass that finds their gradients.

Only `out=` products are used, which autocast leaves alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import gated
from .core import checks, gradients
from .core.axes import ROWS, Axes
from .core.gradients import Gradients
from .core.layout import empty_like
from .core.matmul import compact
from .core.op import Op

_WRT = ("gate", "up", "weight", "bias")
_AXES = Axes({"gate": ROWS, "up": ROWS}, results=(ROWS,))
# `activate(product, grad_gate, grad_up, grad, gate, up, activation)` fills those of the first three
# that are not None. `grad` is the product's gradient, and may be one of the two before it.
Activate = Callable[..., None]


class Call(NamedTuple):
    gate: Tensor
    up: Tensor
    weight: Tensor
    bias: Tensor | None
    # One of `gated.ACTIVATIONS`.
    approximate: str = "silu"


def _check(call: Call) -> None:
    gate, up, weight, bias, _ = call
    checks.rows("gate", gate)
    checks.shape("up", up, gate.shape, "gate")
    if weight.dim() != 2 or weight.shape[1] != gate.shape[-1]:
        checks.reject("weight", f"have shape [N, {gate.shape[-1]}] to match gate", weight.shape)
    if bias is not None:
        checks.shape("bias", bias, weight.shape[:1], "weight")
    dtype, device = gate.dtype, gate.device
    for name, tensor in (("up", up), ("weight", weight), ("bias", bias)):
        if tensor is not None and (tensor.dtype is not dtype or tensor.device != device):
            checks.on_device(name, tensor, gate)
            checks.reject(name, f"be {dtype} like gate", tensor.dtype, TypeError)


def _check_geglu(call: Call) -> None:
    _check(call)
    checks.one_of("approximate", call.approximate, ("tanh", "none"))


def _result_shape(call: Call) -> tuple[int, ...]:
    return *call.gate.shape[:-1], call.weight.shape[0]


def _reference(call: Call) -> Tensor:
    product = gated.gated_reference(call.gate, call.up, call.approximate)
    return F.linear(product, call.weight, call.bias)


def _activate(
    product: Tensor | None,
    grad_gate: Tensor | None,
    grad_up: Tensor | None,
    grad: Tensor | None,
    *args: Any,
) -> None:
    if product is not None:
        product.copy_(gated.gated_reference(*args))
    needs = gradients.as_needs([grad_gate is not None, grad_up is not None])
    found: Any = gradients.differentiate(gated.gated_reference, args, (0, 1), needs, [grad])
    for out, value in zip((grad_gate, grad_up), found, strict=True):
        if out is not None:
            out.copy_(value)


def forward(activate: Activate, result: Tensor, call: Call) -> Callable[[], None]:
    """Backward saves no result, so all the work is deferred."""
    gate, up, weight, bias, activation = call
    rows, (outputs, width) = gate.shape[:-1].numel(), weight.shape
    out = result.view(rows, outputs)

    def fill() -> None:
        product = empty_like(gate)
        activate(product, None, None, None, gate, up, activation)
        if bias is None:
            torch.mm(product.view(rows, width), compact(weight).t(), out=out)
        else:
            torch.addmm(bias, product.view(rows, width), compact(weight).t(), out=out)

    return fill


def backward(activate: Activate, results: Gradients, grad: Tensor, needs: int, call: Call) -> None:
    (grad_gate, grad_up, grad_weight, grad_bias), (gate, up, weight, _, activation) = results, call
    rows, (outputs, width) = gate.shape[:-1].numel(), weight.shape
    grad = compact(grad.reshape(rows, outputs))
    # The product's gradient lies in a result until that result's own values take its place.
    grad_product = grad_up if grad_gate is None else grad_gate
    if grad_product is not None:
        torch.mm(grad, compact(weight), out=grad_product.view(rows, width))
    product = None if grad_weight is None else empty_like(gate)
    if product is not None or grad_product is not None:
        activate(product, grad_gate, grad_up, grad_product, gate, up, activation)
    if product is not None:
        torch.mm(grad.t(), product.view(rows, width), out=grad_weight)
    if grad_bias is not None:
        torch.sum(grad, 0, out=grad_bias)


def _define(activation: Op, check: Callable[[Call], None], options: str = "") -> tuple[Op, Op]:
    name = f"{activation.name}_linear"
    arguments = f"Tensor gate, Tensor up, Tensor weight, Tensor? bias{options}"

    def check_backward(grad: Tensor, needs: int, call: Call) -> None:
        check(call)
        checks.gradient("grad", grad, _result_shape(call), call.gate)

    def reference_backward(grad: Tensor, needs: int, call: Call) -> Gradients:
        return gradients.differentiate_fields(_reference, call, _WRT, needs, [grad])

    op = Op(
        f"{name}({arguments}) -> Tensor",
        bind=(Call,),
        check=check,
        allocate=lambda call: call.gate.new_empty(_result_shape(call)),
        reference=_reference,
        kernel=partial(forward, _activate),
        axes=_AXES,
        public_name=activation.name,
        defers=True,
    )
    backward_op = Op(
        f"{name}_backward(Tensor grad, int needs, {arguments}) "
        "-> (Tensor?, Tensor?, Tensor?, Tensor?)",
        bind=("grad", "needs", Call),
        check=check_backward,
        allocate=lambda grad, needs, call: gradients.allocate_needed(needs, *call[: len(_WRT)]),
        reference=reference_backward,
        kernel=partial(backward, _activate),
        axes=_AXES.of_backward(("grad",), _WRT),
    )
    positions = op.positions(_WRT)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        gradients.save_arguments(ctx, inputs)

    def formula(ctx: Any, grad: Tensor) -> Gradients:
        needs, args = gradients.needs_of(ctx, positions), gradients.saved_arguments(ctx)
        found = gradients.call_backward(backward_op, grad, needs, *args)
        return gradients.in_positions(ctx, positions, found)

    op.register_autograd(formula, setup_context=setup_context)
    return op, backward_op


swiglu_linear, swiglu_linear_backward = _define(gated.swiglu, _check)
geglu_linear, geglu_linear_backward = _define(gated.geglu, _check_geglu, ", str approximate")
