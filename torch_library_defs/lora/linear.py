"""lora_linear: a composite over `lora_projections`, which takes up to three layers of one input."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import checks, gradients
from ..core.axes import ROWS, Axes
from ..core.gradients import Gradients
from ..core.op import Composite, Op
from . import projection
from .products import (
    PORTABLE,
    Products,
    add_base_grad_x,
    add_base_products,
    as_matrix,
    fill_base_grads,
)
from .projection import NAME, SUFFIXES, WRT, Projection, bind_projections

_ARGUMENTS = f"Tensor x, bool rounds, {projection.SLOTS}"
_BY_TOKEN = [name + suffix for name in ("base", "mask", "grad") for suffix in SUFFIXES]
_AXES = Axes(dict.fromkeys(("x", "narrow", *_BY_TOKEN), ROWS))


def _check(x: Tensor, rounds: bool, projections: list[Projection]) -> None:
    checks.rows("x", x)
    for each, suffix in zip(projections, SUFFIXES, strict=False):
        projection.check_projection(each, suffix, x, x.shape)


def _for_all_slots(values: Sequence[Tensor]) -> list[Tensor | None]:
    return [*values, *[None] * (len(SUFFIXES) - len(values))]


def _allocate(x: Tensor, rounds: bool, projections: list[Projection]) -> tuple[Any, ...]:
    dtype = projection.adapter_dtype(x, rounds, projections)
    results = [projection.empty_result(x, each) for each in projections]
    return projection.empty_narrow(x, dtype, projections), *_for_all_slots(results)


def _reference(x: Tensor, rounds: bool, projections: list[Projection]) -> tuple[Any, ...]:
    dtype = projection.adapter_dtype(x, rounds, projections)
    narrows, _, results = zip(
        *(projection.reference(x, p, dtype) for p in projections), strict=True
    )
    return torch.cat(narrows, -1), *_for_all_slots(results)


def forward(
    products: Products, results: Any, x: Tensor, rounds: bool, projections: list[Projection]
) -> Callable[[], None]:
    x, outs = as_matrix(x), [as_matrix(out) for out in results[1 : 1 + len(projections)]]
    products.forward(results[0], 0, outs, x, projections)
    return partial(add_base_products, outs, x, projections)


lora_projections = Op(
    f"lora_projections({_ARGUMENTS}) -> (Tensor, Tensor, Tensor?, Tensor?)",
    bind=("x", "rounds", bind_projections),
    check=_check,
    allocate=_allocate,
    reference=_reference,
    kernel=partial(forward, PORTABLE),
    axes=_AXES._replace(results=(ROWS,) * 4),
    public_name=NAME,
    defers=True,
)


class Upstream(NamedTuple):
    """What the backward op takes beside the forward's arguments."""

    grad: Tensor
    grad_2: Tensor | None
    grad_3: Tensor | None
    needs: int
    narrow: Tensor

    def grads(self, projections: list[Projection]) -> tuple[Any, ...]:
        return (self.grad, self.grad_2, self.grad_3)[: len(projections)]


def _check_backward(
    upstream: Upstream, x: Tensor, rounds: bool, projections: list[Projection]
) -> None:
    _check(x, rounds, projections)
    projection.check_narrow(upstream.narrow, x, projections)
    for each, grad, suffix in zip(projections, upstream.grads(projections), SUFFIXES, strict=False):
        if grad is None:
            checks.reject(f"grad{suffix}", "be a tensor", None, TypeError)
        checks.gradient(f"grad{suffix}", grad, (*x.shape[:-1], each.lora_b.shape[0]), x)


def _allocate_backward(
    upstream: Upstream, x: Tensor, rounds: bool, projections: list[Projection]
) -> Gradients:
    return projection.allocate_gradients(upstream.needs, x, projections)


def _reference_backward(
    upstream: Upstream, x: Tensor, rounds: bool, projections: list[Projection]
) -> Gradients:
    grads = upstream.grads(projections)
    # A base that was not saved enters linearly, and only its dtype matters.
    projections = [
        each._replace(base=grad.detach()) if each.weight is None and each.bias is None else each
        for each, grad in zip(projections, grads, strict=True)
    ]
    return projection.differentiate(
        lambda x, slots: _reference(x, rounds, slots)[1:], x, projections, upstream.needs, grads
    )


def backward(
    products: Products,
    results: Gradients,
    upstream: Upstream,
    x: Tensor,
    rounds: bool,
    projections: list[Projection],
) -> None:
    x, grad_x, narrow = as_matrix(x), as_matrix(results[0]), upstream.narrow
    grads = [as_matrix(grad) for grad in upstream.grads(projections)]
    # A base layer with its own product may return another dtype than x's.
    grads = [grad if grad.dtype is x.dtype else grad.to(narrow.dtype) for grad in grads]
    wanted, xs = projection.by_projection(results)[: len(grads)], [x] * len(grads)
    grad_narrow = narrow.new_empty(narrow.shape)
    if grad_x is not None or any(found.lora_a is not None for found in wanted):
        products.backward(grad_narrow, 0, grad_x, grads, projections)
    products.fill_adapter_grads(wanted, xs, grads, narrow, grad_narrow, projections)
    fill_base_grads(wanted, xs, grads)
    if grad_x is not None:
        add_base_grad_x(grad_x, grads, projections)


lora_projections_backward = Op(
    "lora_projections_backward(Tensor grad, Tensor? grad_2, Tensor? grad_3, int needs, "
    f"Tensor narrow, {_ARGUMENTS}) -> {projection.GRADIENTS}",
    bind=(Upstream, "x", "rounds", bind_projections),
    check=_check_backward,
    allocate=_allocate_backward,
    reference=_reference_backward,
    kernel=partial(backward, PORTABLE),
    axes=_AXES._replace(gradients=WRT),
)
_POSITIONS = lora_projections.positions(WRT)
_BASES = lora_projections.positions([f"base{suffix}" for suffix in SUFFIXES])
_LORA_BS = lora_projections.positions([f"lora_b{suffix}" for suffix in SUFFIXES])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[0])
    saved = list(inputs)
    for at in _BASES:
        saved[at] = None
    gradients.save_arguments(ctx, (output[0], *saved))


def _formula(ctx: Any, _: Any, *given: Tensor | None) -> Gradients:
    if all(grad is None for grad in given):
        return gradients.in_positions(ctx, (), ())
    needs, (narrow, *args) = gradients.needs_of(ctx, _POSITIONS), gradients.saved_arguments(ctx)
    x, grads = args[0], list(given)
    for slot, at in enumerate(_LORA_BS):
        if grads[slot] is None and args[at] is not None:  # Its result was not used.
            grads[slot] = x.new_zeros((*x.shape[:-1], args[at].shape[0]))
            needs = projection.needs_without(needs, slot)
    found = gradients.call_backward(lora_projections_backward, *grads, needs, narrow, *args)
    wants_base = gradients.as_flags(gradients.needs_of(ctx, _BASES), len(_BASES))
    of_bases = [grad if wants else None for grad, wants in zip(given, wants_base, strict=True)]
    return gradients.in_positions(ctx, _POSITIONS + _BASES, (*found, *of_bases))


lora_projections.register_autograd(_formula, setup_context=_setup_context)


def project(x: Tensor, projections: Sequence[Projection]) -> list[Tensor]:
    """The results of up to three projections of x, under autocast if that is on."""
    results = lora_projections(*projection.autocast_operands(x, projections))
    return list(results[1 : 1 + len(projections)])


class Call(NamedTuple):
    x: Tensor
    weight: Tensor
    lora_a: Tensor
    lora_b: Tensor
    scale: float
    bias: Tensor | None
    dropout: float
    mask: Tensor | None


def _check_dropout(call: Call) -> None:
    if not 0 <= call.dropout <= 1:
        checks.reject("dropout", "lie in [0, 1]", call.dropout)
    # A mask is drawn from these before the inner op sees them.
    checks.rows("x", call.x)
    checks.floating("lora_a", call.lora_a)


def _lora_linear(call: Call) -> Tensor:
    layer = Projection(call.lora_a, call.lora_b, call.scale, call.weight, call.bias, mask=call.mask)
    layer = projection.with_dropout(layer, call.x, call.x.shape[-1], call.dropout)
    return project(call.x, [layer])[0]


lora_linear = Composite(
    f"{NAME}(Tensor x, Tensor weight, Tensor lora_a, Tensor lora_b, float scale, "
    "Tensor? bias=None, float dropout=0.0, Tensor? mask=None) -> Tensor",
    bind=(Call,),
    check=_check_dropout,
    body=_lora_linear,
)
