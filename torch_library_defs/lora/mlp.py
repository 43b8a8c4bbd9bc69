"""lora_mlp: a gated MLP whose three projections are adapted. It serves `patch`.

The slots are gate, up and down. The activation adds the low-rank terms of the first two as it reads
their base results, and backward finds its product again rather than saving it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import checks, gradients
from ..core.gradients import Gradients
from ..core.matmul import compact
from ..core.op import Op
from ..gated import ACTIVATIONS, gated_reference
from . import projection
from .products import (
    PORTABLE,
    Products,
    add_base_grad_x,
    add_base_products,
    as_matrix,
    fill_base_grads,
)
from .projection import SUFFIXES, Projection, bind_projections

ARGUMENTS = f"str activation, Tensor x, bool rounds, {projection.SLOTS}"


class Mlp(NamedTuple):
    activation: str
    x: Tensor
    # Whether the adapters are rounded to x's dtype, as autocast would round them.
    rounds: bool


def check(call: Mlp, projections: list[Projection]) -> None:
    x = call.x
    checks.one_of("activation", call.activation, ACTIVATIONS)
    checks.rows("x", x)
    if len(projections) != len(SUFFIXES) or any(each.weight is None for each in projections):
        checks.reject("weight", "be given for gate, up and down", None, TypeError)
    gate, up, down = projections
    projection.check_projection(gate, SUFFIXES[0], x, x.shape)
    projection.check_projection(up, SUFFIXES[1], x, x.shape)
    if up.lora_b.shape[0] != gate.lora_b.shape[0]:
        checks.reject("lora_b_2", f"have {gate.lora_b.shape[0]} rows like lora_b", up.lora_b.shape)
    projection.check_projection(down, SUFFIXES[2], x, (*x.shape[:-1], gate.lora_b.shape[0]))


def allocate(call: Mlp, projections: list[Projection]) -> tuple[Tensor, ...]:
    """The result, the three narrows, and the results of the base layers of gate and up."""
    x, (gate, up, down) = call.x, projections
    dtype = projection.adapter_dtype(x, call.rounds, projections)
    out, *bases = [projection.empty_result(x, each) for each in (down, gate, up)]
    return out, projection.empty_narrow(x, dtype, projections), *bases


def reference_with_hidden(call: Mlp, projections: list[Projection]) -> tuple[Tensor, ...]:
    """The op's results, and then the activation's."""
    dtype = projection.adapter_dtype(call.x, call.rounds, projections)
    of_both = (projection.reference(call.x, each, dtype) for each in projections[:2])
    narrows, bases, (gate, up) = zip(*of_both, strict=True)
    hidden = gated_reference(gate, up, call.activation)
    down_narrow, _, out = projection.reference(hidden, projections[2], dtype)
    return out, torch.cat((*narrows, down_narrow), -1), *bases, hidden


def _down_offset(projections: list[Projection]) -> int:
    return projections[0].lora_a.shape[0] + projections[1].lora_a.shape[0]


def start(
    products: Products, results: Sequence[Tensor], call: Mlp, projections: list[Projection]
) -> None:
    """Fills the op's results, and then the activation's, with all but the base product of down."""
    x, narrow, gate_up, down = as_matrix(call.x), results[1], projections[:2], projections[2:]
    out, *bases, hidden = map(as_matrix, (results[0], *results[2:]))
    for base, each in zip(bases, gate_up, strict=True):
        assert each.weight is not None
        if each.bias is None:
            torch.mm(x, compact(each.weight).t(), out=base)
        else:
            torch.addmm(each.bias, x, compact(each.weight).t(), out=base)
    products.forward(narrow, 0, (), x, gate_up)
    products.gated(hidden, (), bases, narrow, gate_up, call.activation)
    products.forward(narrow, _down_offset(projections), [out], hidden, down)


def forward(
    products: Products, results: Sequence[Tensor], call: Mlp, projections: list[Projection]
) -> Callable[[], None]:
    hidden = torch.empty_like(results[2])
    start(products, (*results, hidden), call, projections)
    return partial(add_base_products, [as_matrix(results[0])], as_matrix(hidden), projections[2:])


lora_mlp = Op(
    f"lora_mlp({ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    bind=(Mlp, bind_projections),
    check=check,
    allocate=allocate,
    reference=lambda call, projections: reference_with_hidden(call, projections)[:-1],
    kernel=partial(forward, PORTABLE),
    public_name=projection.NAME,
    defers=True,
)


class Upstream(NamedTuple):
    grad: Tensor
    needs: int
    narrow: Tensor
    gate: Tensor
    up: Tensor


def _check_backward(upstream: Upstream, call: Mlp, projections: list[Projection]) -> None:
    check(call, projections)
    x, (gate, up, down) = call.x, projections
    projection.check_narrow(upstream.narrow, x, projections)
    results = ("grad", upstream.grad, down), ("gate", upstream.gate, gate), ("up", upstream.up, up)
    for name, tensor, each in results:
        checks.gradient(name, tensor, (*x.shape[:-1], each.lora_b.shape[0]), x)


def _allocate_backward(upstream: Upstream, call: Mlp, projections: list[Projection]) -> Gradients:
    return projection.allocate_gradients(upstream.needs, call.x, projections)


def _reference_backward(upstream: Upstream, call: Mlp, projections: list[Projection]) -> Gradients:
    def mlp(x: Tensor, slots: list[Projection]) -> Tensor:
        return reference_with_hidden(call._replace(x=x), slots)[0]

    return projection.differentiate(mlp, call.x, projections, upstream.needs, [upstream.grad])


def backward(
    products: Products,
    results: Gradients,
    upstream: Upstream,
    call: Mlp,
    projections: list[Projection],
) -> None:
    narrow, gate_up, down = upstream.narrow, projections[:2], projections[2:]
    x, grad_x, grad, *bases = map(as_matrix, (call.x, results[0], upstream.grad, *upstream[3:]))
    wanted, grad_narrow = projection.by_projection(results), narrow.new_empty(narrow.shape)
    goes_on = grad_x is not None or any(each is not None for each in (*wanted[0], *wanted[1]))
    needs_hidden = wanted[2].lora_a is not None or wanted[2].weight is not None

    hidden = bases[0].new_empty(bases[0].shape) if needs_hidden else None
    # The first holds the gradient of the product until the gate's takes its place.
    grads = [base.new_empty(base.shape) for base in bases] if goes_on else []
    if goes_on or wanted[2].lora_a is not None:
        grad_hidden = grads[0] if goes_on else None
        products.backward(grad_narrow, _down_offset(projections), grad_hidden, [grad], down)
    if goes_on:
        add_base_grad_x(grads[0], [grad], down)
    if goes_on or needs_hidden:
        products.gated(hidden, grads, bases, narrow, gate_up, call.activation)
    if goes_on:
        products.backward(grad_narrow, 0, grad_x, grads, gate_up)
    if grad_x is not None:
        add_base_grad_x(grad_x, grads, gate_up)
    xs, of_results = (x, x, hidden), [*(grads or (None, None)), grad]
    products.fill_adapter_grads(wanted, xs, of_results, narrow, grad_narrow, projections)
    fill_base_grads(wanted, xs, of_results)


lora_mlp_backward = Op(
    "lora_mlp_backward(Tensor grad, int needs, Tensor narrow, Tensor gate, Tensor up, "
    f"{ARGUMENTS}) -> {projection.GRADIENTS}",
    bind=(Upstream, Mlp, bind_projections),
    check=_check_backward,
    allocate=_allocate_backward,
    reference=_reference_backward,
    kernel=partial(backward, PORTABLE),
)
gradients.register_with_saved_results(lora_mlp, lora_mlp_backward, projection.WRT)


def gated_mlp(x: Tensor, projections: Sequence[Projection], activation: str) -> Tensor:
    """`down(activation(gate(x)) * up(x))`, under autocast if that is on."""
    return lora_mlp(activation, *projection.autocast_operands(x, projections))[0]
