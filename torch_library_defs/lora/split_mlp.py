"""`lora_mlp` as two ops, for a checkpoint under compile.

The compiler recomputes whole ops. Backward needs nothing from the base product of down, so that is
an op of its own, which the compiler can leave out.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import checks, gradients
from ..core.gradients import Gradients
from ..core.matmul import compact
from ..core.op import Op
from . import mlp, projection
from .mlp import Mlp
from .products import PORTABLE, as_matrix
from .projection import Projection, bind_projections


class Started(NamedTuple):
    """What `lora_mlp_start` returns."""

    # The result, less the base product of down.
    addend: Tensor
    narrow: Tensor
    gate: Tensor
    up: Tensor
    hidden: Tensor


def _allocate_start(call: Mlp, projections: list[Projection]) -> tuple[Tensor, ...]:
    return *mlp.allocate(call, projections), projection.empty_result(call.x, projections[0])


def _reference_start(call: Mlp, projections: list[Projection]) -> tuple[Tensor, ...]:
    gate, up, down = projections
    return mlp.reference_with_hidden(call, [gate, up, down._replace(weight=None)])


# It has no gradients. Those of the whole MLP come from the next op.
lora_mlp_start = Op(
    f"lora_mlp_start({mlp.ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    bind=(Mlp, bind_projections),
    check=mlp.check,
    allocate=_allocate_start,
    reference=_reference_start,
    kernel=partial(mlp.start, PORTABLE),
    public_name=projection.NAME,
)


def _check_finish(started: Started, call: Mlp, projections: list[Projection]) -> None:
    mlp.check(call, projections)
    for name, each in (("addend", projections[2]), ("hidden", projections[0])):
        shape = (*call.x.shape[:-1], each.lora_b.shape[0])
        checks.gradient(name, getattr(started, name), shape, call.x)


def _finish(result: Tensor, started: Started, call: Mlp, projections: list[Projection]) -> None:
    weight = projections[2].weight
    assert weight is not None
    addend, hidden, out = map(as_matrix, (started.addend, started.hidden, result))
    torch.addmm(addend, hidden, compact(weight).t(), out=out)


# As a function it is the whole MLP. Its first arguments only spare it most of the work.
lora_mlp_finish = Op(
    f"lora_mlp_finish({''.join(f'Tensor {name}, ' for name in Started._fields)}{mlp.ARGUMENTS}) "
    "-> Tensor",
    bind=(Started, Mlp, bind_projections),
    check=_check_finish,
    allocate=lambda _, call, projections: projection.empty_result(call.x, projections[2]),
    reference=lambda _, call, projections: mlp.reference_with_hidden(call, projections)[0],
    kernel=_finish,
    public_name=projection.NAME,
)
_POSITIONS = lora_mlp_finish.positions(projection.WRT)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, narrow, gate, up, _, *args = inputs
    gradients.save_arguments(ctx, (narrow, gate, up, *args))


def _formula(ctx: Any, grad: Tensor) -> Gradients:
    needs, saved = gradients.needs_of(ctx, _POSITIONS), gradients.saved_arguments(ctx)
    found = gradients.call_backward(mlp.lora_mlp_backward, grad, needs, *saved)
    return gradients.in_positions(ctx, _POSITIONS, found)


lora_mlp_finish.register_autograd(_formula, setup_context=_setup_context)


def gated_mlp(x: Tensor, projections: Sequence[Projection], activation: str) -> Tensor:
    """As `mlp.gated_mlp`."""
    args = activation, *projection.autocast_operands(x, projections)
    started = lora_mlp_start(*[arg.detach() if isinstance(arg, Tensor) else arg for arg in args])
    return lora_mlp_finish(*started, *args)
