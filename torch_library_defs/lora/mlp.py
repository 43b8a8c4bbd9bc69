"""lora_mlp: a gated MLP whose three projections are adapted. It serves `patch`.

The slots are gate, up and down. The activation adds the low-rank terms of the first two as it reads
their base results, and backward finds its product again rather than saving it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import checks, gradients
from ..core.gradients import Gradients
from ..core.matmul import compact
from ..core.op import Op
from ..gated import ACTIVATIONS, gated_reference
from . import projection
from .group import Casts, Group, as_matrix
from .products import PORTABLE, Products
from .projection import SUFFIXES, Projection, bind_projections

_ARGUMENTS = f"str activation, Tensor x, bool rounds, {projection.SLOTS}"


class Mlp(NamedTuple):
    activation: str
    x: Tensor
    # Whether the adapters are rounded to x's dtype, as autocast would round them.
    rounds: bool


class Saved(NamedTuple):
    """The forward's results after the MLP's own."""

    narrow: Tensor
    down_narrow: Tensor
    # The results of the base layers alone.
    gate: Tensor
    up: Tensor


def _check(call: Mlp, projections: list[Projection]) -> None:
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


def _allocate(call: Mlp, projections: list[Projection]) -> tuple[Tensor, ...]:
    x, (gate, up, down) = call.x, projections
    dtype = projection.adapter_dtype(x, call.rounds, projections)
    narrows = [projection.empty_narrow(x, dtype, group) for group in ((gate, up), (down,))]
    out, *bases = [projection.empty_result(x, each) for each in (down, gate, up)]
    return out, *narrows, *bases


def _reference(call: Mlp, projections: list[Projection]) -> tuple[Tensor, ...]:
    dtype = projection.adapter_dtype(call.x, call.rounds, projections)
    of_both = (projection.reference(call.x, each, dtype) for each in projections[:2])
    narrows, bases, (gate, up) = zip(*of_both, strict=True)
    hidden = gated_reference(gate, up, call.activation)
    down_narrow, _, out = projection.reference(hidden, projections[2], dtype)
    return out, torch.cat(narrows, -1), down_narrow, *bases


def _groups(products: Products, saved: Saved, projections: list[Projection]) -> tuple[Group, Group]:
    casts = Casts()
    gate_up = Group(products, projections[:2], saved.narrow, casts)
    down = Group(products, projections[2:], saved.down_narrow, casts)
    casts.run()
    return gate_up, down


def forward(
    products: Products, results: Sequence[Tensor], call: Mlp, projections: list[Projection]
) -> Callable[[], None]:
    saved, x = Saved(*results[1:]), as_matrix(call.x)
    gate_up, down = _groups(products, saved, projections)
    gate_up.fill_narrow(x)
    gate, up = gate_up.deferred((saved.gate, saved.up))
    for base, each in ((gate.base, projections[0]), (up.base, projections[1])):
        assert each.weight is not None
        if each.bias is None:
            torch.mm(x, compact(each.weight).t(), out=base)
        else:
            torch.addmm(each.bias, x, compact(each.weight).t(), out=base)
    hidden = torch.empty_like(gate.base)
    products.gated(hidden, gate, up, call.activation)
    down.fill_narrow(hidden)
    return partial(down.project, results[:1], hidden)


lora_mlp = Op(
    f"lora_mlp({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    bind=(Mlp, bind_projections),
    check=_check,
    allocate=_allocate,
    reference=_reference,
    kernel=partial(forward, PORTABLE),
    public_name=projection.NAME,
    defers=True,
)


class Upstream(NamedTuple):
    grad: Tensor
    needs: int


def _check_backward(
    upstream: Upstream, saved: Saved, call: Mlp, projections: list[Projection]
) -> None:
    _check(call, projections)
    x, (gate, up, down) = call.x, projections
    projection.check_narrow("narrow", saved.narrow, x, (gate, up))
    projection.check_narrow("down_narrow", saved.down_narrow, x, (down,))
    results = (("grad", upstream.grad, down), ("gate", saved.gate, gate), ("up", saved.up, up))
    for name, tensor, each in results:
        checks.gradient(name, tensor, (*x.shape[:-1], each.lora_b.shape[0]), x)


def _allocate_backward(
    upstream: Upstream, saved: Saved, call: Mlp, projections: list[Projection]
) -> Gradients:
    return projection.allocate_gradients(upstream.needs, call.x, projections)


def _reference_backward(
    upstream: Upstream, saved: Saved, call: Mlp, projections: list[Projection]
) -> Gradients:
    def mlp(x: Tensor, slots: list[Projection]) -> Tensor:
        return _reference(call._replace(x=x), slots)[0]

    return projection.differentiate(mlp, call.x, projections, upstream.needs, [upstream.grad])


def backward(
    products: Products,
    results: Gradients,
    upstream: Upstream,
    saved: Saved,
    call: Mlp,
    projections: list[Projection],
) -> None:
    gate_up, down = _groups(products, saved, projections)
    gate, up = gate_up.deferred((saved.gate, saved.up))
    grad_x, (*of_gate_up, of_down) = as_matrix(results[0]), projection.by_projection(results)
    goes_on = grad_x is not None or any(each is not None for found in of_gate_up for each in found)

    grad = [as_matrix(upstream.grad)]
    grad_narrow, hidden = down.grad_narrow(grad, goes_on, [of_down]), None
    if of_down.lora_a is not None or of_down.weight is not None:
        hidden = gate.base.new_empty(gate.base.shape)
    if goes_on:
        # The product's gradient is overwritten by the gate's.
        grads = [gate.base.new_empty(gate.base.shape) for _ in (gate, up)]
        down.fill_grad_x(grads[0], grad, grad_narrow)
        products.gated_backward((*grads, hidden), grads[0], gate, up, call.activation)
    elif hidden is not None:
        products.gated(hidden, gate, up, call.activation)
    down.fill_grads([of_down], hidden, grad, grad_narrow)
    if goes_on:
        grad_narrow = gate_up.grad_narrow(grads, grad_x is not None, of_gate_up)
        gate_up.fill_grads(of_gate_up, as_matrix(call.x), grads, grad_narrow)
        if grad_x is not None:
            gate_up.fill_grad_x(grad_x, grads, grad_narrow)


lora_mlp_backward = Op(
    "lora_mlp_backward(Tensor grad, int needs, Tensor narrow, Tensor down_narrow, Tensor gate, "
    f"Tensor up, {_ARGUMENTS}) -> {projection.GRADIENTS}",
    bind=(Upstream, Saved, Mlp, bind_projections),
    check=_check_backward,
    allocate=_allocate_backward,
    reference=_reference_backward,
    kernel=partial(backward, PORTABLE),
)
_POSITIONS = lora_mlp.positions(projection.WRT)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    gradients.save_arguments(ctx, (*output[1:], *inputs))


def _formula(ctx: Any, grad: Tensor | None, *_: Any) -> Gradients:
    if grad is None:
        return gradients.in_positions(ctx, (), ())
    needs, saved = gradients.needs_of(ctx, _POSITIONS), gradients.saved_arguments(ctx)
    found = gradients.call_backward(lora_mlp_backward, grad, needs, *saved)
    return gradients.in_positions(ctx, _POSITIONS, found)


lora_mlp.register_autograd(_formula, setup_context=_setup_context)


def gated_mlp(x: Tensor, projections: Sequence[Projection], activation: str) -> Tensor:
    """`down(activation(gate(x)) * up(x))`, under autocast if that is on."""
    return lora_mlp(activation, *projection.autocast_operands(x, projections))[0]
