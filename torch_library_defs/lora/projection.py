"""One adapted projection as the LoRA ops take it: its arguments, checks, formula and gradients.

A schema has a slot of arguments for each of up to three projections, since the eager shortcut
takes no lists of tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core import checks, gradients
from ..core.precision import autocast, autocasting

NAME = "lora_linear"
# What follows the name of each argument of a slot.
SUFFIXES = ("", "_2", "_3")


class Projection(NamedTuple):
    """`F.linear(x, weight, bias) + scale * ((x * mask) @ lora_a.T) @ lora_b.T`."""

    lora_a: Tensor
    lora_b: Tensor
    scale: float
    weight: Tensor | None = None
    bias: Tensor | None = None
    # In place of those two, the result of a base layer that has its own product. It is not saved.
    base: Tensor | None = None
    mask: Tensor | None = None


class Grads(NamedTuple):
    """One projection's gradients: contiguous tensors to fill, or None if they are not wanted."""

    lora_a: Tensor | None
    lora_b: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def _optional_slot(suffix: str) -> str:
    return ", ".join(
        f"float scale{suffix}=1.0" if field == "scale" else f"Tensor? {field}{suffix}=None"
        for field in Projection._fields
    )


SLOTS = (
    "Tensor lora_a, Tensor lora_b, float scale, Tensor? weight=None, Tensor? bias=None, "
    f"Tensor? base=None, Tensor? mask=None, {', '.join(map(_optional_slot, SUFFIXES[1:]))}"
)
# The arguments whose gradients a backward op returns, in order.
WRT = ("x", *(field + suffix for suffix in SUFFIXES for field in Grads._fields))
GRADIENTS = f"({', '.join('Tensor?' for _ in WRT)})"
_SLOT_SIZE, _GRADS_SIZE = len(Projection._fields), len(Grads._fields)
_EMPTY_SLOT = tuple(1.0 if field == "scale" else None for field in Projection._fields)


def flat(projections: Sequence[Projection]) -> list[Any]:
    """The arguments of all three slots."""
    empty = [_EMPTY_SLOT] * (len(SUFFIXES) - len(projections))
    return [value for slot in (*projections, *empty) for value in slot]


def from_flat(args: Sequence[Any]) -> list[Projection]:
    """The slots, up to the last one that is used."""
    slots = [Projection(*args[at : at + _SLOT_SIZE]) for at in range(0, len(args), _SLOT_SIZE)]
    while slots[-1].lora_a is None:
        slots.pop()
    return slots


def bind_projections(names: tuple[str, ...]) -> Callable[[tuple[Any, ...]], list[Projection]]:
    start = names.index(Projection._fields[0])
    return lambda args: from_flat(args[start:])


def _is_sound(a: Any, b: Any, weight: Tensor | None, x: Tensor, width: int) -> bool:
    """The usual call, in a fraction of the host time that finding a fault takes."""
    if a is None or b is None or weight is None or b.dim() != 2:
        return False
    (outputs, rank), device = b.shape, x.device
    return (
        (a.shape, weight.shape) == ((rank, width), (outputs, width))
        and rank > 0
        and (a.device, b.device, weight.device, weight.dtype) == (device, device, device, x.dtype)
        and a.dtype in checks.FLOATS
        and b.dtype in checks.FLOATS
    )


def check_projection(
    projection: Projection, suffix: str, x: Tensor, shape: tuple[int, ...]
) -> None:
    """For an input of that shape, with x's dtype and device."""
    a, b, _, weight, bias, base, mask = projection
    if bias is None and base is None and mask is None and _is_sound(a, b, weight, x, shape[-1]):
        return
    for name, tensor in (("lora_a", a), ("lora_b", b)):
        if tensor is None:
            checks.reject(name + suffix, "be a tensor", None, TypeError)
        checks.floating_on_device(name + suffix, tensor, x)
    width = shape[-1]
    if a.dim() != 2 or a.shape[1] != width or a.shape[0] == 0:
        checks.reject(f"lora_a{suffix}", f"have shape [r, {width}] with r > 0", a.shape)
    if b.dim() != 2 or b.shape[1] != a.shape[0]:
        checks.reject(f"lora_b{suffix}", f"have shape [N, {a.shape[0]}] to match lora_a", b.shape)
    outputs = b.shape[0]
    for name, given, expected in (("weight", weight, (outputs, width)), ("bias", bias, (outputs,))):
        if given is not None:
            checks.on_device(name + suffix, given, x)
            if given.dtype is not x.dtype:
                like_x = f"be {x.dtype} like x, outside autocast"
                checks.reject(name + suffix, like_x, given.dtype, TypeError)
            checks.shape(name + suffix, given, expected, "lora_b and x")
    if base is not None:
        if weight is not None or bias is not None:
            checks.reject(f"base{suffix}", "be None beside a weight or a bias", "a tensor")
        checks.floating_on_device(f"base{suffix}", base, x)
        checks.shape(f"base{suffix}", base, (*shape[:-1], outputs), "x and lora_b")
    if mask is not None:
        if mask.dtype is not torch.bool:
            checks.reject(f"mask{suffix}", "be bool", mask.dtype, TypeError)
        checks.on_device(f"mask{suffix}", mask, x)
        checks.shape(f"mask{suffix}", mask, shape, "x")


def adapter_dtype(x: Tensor, rounds: bool, projections: Sequence[Projection]) -> torch.dtype:
    """The dtype of the narrow and of the adapters' products. With `rounds` it is x's."""
    dtype = x.dtype
    if not rounds:
        for projection in projections:
            for factor in (projection.lora_a, projection.lora_b):
                if factor.dtype is not dtype:
                    dtype = torch.promote_types(dtype, factor.dtype)
    return dtype


def empty_narrow(x: Tensor, dtype: torch.dtype, projections: Sequence[Projection]) -> Tensor:
    """Room for the projections' narrows, side by side."""
    return x.new_empty((*x.shape[:-1], sum([p.lora_a.shape[0] for p in projections])), dtype=dtype)


def check_narrow(narrow: Tensor, x: Tensor, projections: Sequence[Projection]) -> None:
    ranks = sum([each.lora_a.shape[0] for each in projections])
    checks.gradient("narrow", narrow, (*x.shape[:-1], ranks), x)


def empty_result(x: Tensor, projection: Projection) -> Tensor:
    like = x if projection.base is None else projection.base
    return x.new_empty((*x.shape[:-1], projection.lora_b.shape[0]), dtype=like.dtype)


def base_reference(x: Tensor, projection: Projection) -> Tensor:
    if projection.weight is not None:
        return F.linear(x, projection.weight, projection.bias)
    if projection.base is not None:
        return projection.base
    zeros = x.new_zeros((*x.shape[:-1], projection.lora_b.shape[0]))
    return zeros if projection.bias is None else zeros + projection.bias


def reference(x: Tensor, projection: Projection, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The narrow, the base layer's result, and the whole result."""
    seen = x if projection.mask is None else x * projection.mask
    narrow = F.linear(seen.to(dtype), projection.lora_a.to(dtype))
    base = base_reference(x, projection)
    term = F.linear(narrow, projection.lora_b.to(dtype)) * projection.scale
    return narrow, base, (base + term).to(base.dtype)


def _with_gradients(x: Tensor, projections: Sequence[Projection]) -> list[Tensor | None]:
    """The arguments of `WRT`."""
    found = [x, *[t for p in projections for t in (p.lora_a, p.lora_b, p.weight, p.bias)]]
    return found + [None] * (len(WRT) - len(found))


def allocate_gradients(
    needs: int, x: Tensor, projections: Sequence[Projection]
) -> gradients.Gradients:
    return gradients.allocate_needed(needs, *_with_gradients(x, projections))


def by_projection(found: gradients.Gradients) -> list[Grads]:
    """A backward op's results after the first, which is x's gradient."""
    return [Grads(*found[at : at + _GRADS_SIZE]) for at in range(1, len(found), _GRADS_SIZE)]


def needs_without(needs: int, slot: int) -> int:
    """`needs`, less the gradients of one projection."""
    return needs & ~((1 << _GRADS_SIZE) - 1 << 1 + slot * _GRADS_SIZE)


def differentiate(
    function: Callable[[Tensor, list[Projection]], Any],
    x: Tensor,
    projections: Sequence[Projection],
    needs: int,
    grads: Sequence[Tensor | None],
) -> gradients.Gradients:
    """The gradients of `function(x, projections)` with respect to `WRT`."""
    names = ["x", *(field + suffix for suffix in SUFFIXES for field in Projection._fields)]
    args, positions = [x, *flat(projections)], [names.index(name) for name in WRT]
    return gradients.differentiate(
        lambda x, *slots: function(x, from_flat(slots)), args, positions, needs, grads
    )


def with_dropout(projection: Projection, x: Tensor, width: int, probability: float) -> Projection:
    """Adds `F.dropout` on an input of that width, with a mask that is drawn unless there is one."""
    if probability == 0:
        return projection
    mask = projection.mask
    if mask is None:
        # peft drops a copy of x in the adapter's dtype, and on a GPU the draws depend on the dtype.
        like = x.new_empty((*x.shape[:-1], width), dtype=projection.lora_a.dtype)
        mask = torch.native_dropout(like, probability, True)[1]
    scale = 0.0 if probability == 1 else projection.scale / (1 - probability)
    return projection._replace(mask=mask, scale=scale)


def autocast_operands(x: Tensor, projections: Sequence[Projection]) -> tuple[Any, ...]:
    """x, `rounds` and the slots, as the ops take them.

    The adapters are cast inside the ops, where that takes one launch and saves no copy.
    """
    rounds = autocasting(x)
    if rounds:
        x = autocast(x)
        projections = [
            Projection(a, b, scale, autocast(weight), autocast(bias), base, mask)
            for a, b, scale, weight, bias, base, mask in projections
        ]
    return x, rounds, *[value for slot in projections for value in slot]
