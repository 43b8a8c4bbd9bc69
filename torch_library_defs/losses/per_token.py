"""Autograd for losses with a value for each token, and the work that forward can do for it early.

Such a loss has a `rows` op and a backward op, which builds the logits again. Its `early` op returns
the same results, and spares backward that product in one of two ways:

- It finds the gradients of the sum of the values while it has the logits. A token's gradient of x
  is then its row of that one, times its upstream gradient. Those of the weight and the bias mix
  the tokens, so they serve only a loss that is a multiple of the sum.
- It keeps the logits, if they fit the memory budget.

A backward op takes its arguments by name: `grad_<result>`, `needs`, results, and forward arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import gradients
from ..core.axes import Axes
from ..core.op import Op, as_tuple
from ..core.signature import Arguments
from ..core.torch_internals import in_func_transform
from .linear import LINEAR
from .rescale import rescaled
from .sweep import Block, LinearGrads, Sweep, ToGradient, empty_logits
from .tokens import Tokens

BUILT_LOGITS = "Tensor? built_logits=None"
_ONLY_X = gradients.as_needs([True])


class Early(NamedTuple):
    """The results that an early op has after those of its rows op."""

    # The sum of the first result, where the gradient of the weight or the bias was found.
    total: Tensor | None = None
    # From `empty_logits`.
    built_logits: Tensor | None = None
    grad_x: Tensor | None = None
    grad_weight: Tensor | None = None
    grad_bias: Tensor | None = None

    @property
    def grads(self) -> LinearGrads:
        return LinearGrads(self.grad_x, self.grad_weight, self.grad_bias)


NOTHING_EARLY = Early()


def has_total(needs: int) -> bool:
    return bool(needs & ~_ONLY_X)


def is_trained(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def early_needs(
    x: Tensor, weight: Tensor, bias: Tensor | None, is_summed: bool, first_only: bool = True
) -> int | None:
    """The gradients to find in forward: 0 to keep the logits instead, None if none is wanted.

    Args:
        is_summed: the loss is a multiple of the sum of the first result.
        first_only: no other result is expected to get a gradient.
    """
    needs = gradients.as_needs([is_trained(x), is_trained(weight), is_trained(bias)])
    # Under vmap, requires_grad does not tell whether gradients are wanted.
    if not needs or in_func_transform():
        return None
    # fp16 gradients would underflow, since the loss scale is known only in backward.
    usable = first_only and x.dtype is not torch.float16 and (is_summed or needs == _ONLY_X)
    return needs if usable else 0


def _times_rows(direction: Tensor, factors: Tensor) -> Tensor:
    # An ignored token's gradient stays 0 even if its factor is not finite.
    product = (direction * factors.unsqueeze(-1)).to(direction.dtype)
    return torch.where(direction == 0, direction, product)


def _from_early(early: Early, needs: int, grad: Any, grad_total: Any) -> gradients.Gradients | None:
    """The gradients from those that forward found, or None if those do not serve."""
    found = early.grads
    if needs & ~gradients.as_needs([each is not None for each in found]):
        return None
    if grad is None and grad_total is not None:
        wanted = zip(found, gradients.as_flags(needs, len(found)), strict=True)
        return tuple(rescaled(each, grad_total) if asked else None for each, asked in wanted)
    if grad is not None and grad_total is None and needs == _ONLY_X and early.grad_x is not None:
        return _times_rows(early.grad_x, grad), None, None
    return None


def register_formula(forward: Op, backward: Op, results: Sequence[str], wrt: Sequence[str]) -> None:
    """`results` names the op's results. Those for which `backward` takes no gradient have none."""
    positions, taken = forward.positions(wrt), backward.argument_names
    differentiable = [name for name in results if f"grad_{name}" in taken]
    saved_results = [name for name in results if name in (*taken, *Early._fields[1:])]
    passed_on = [name for name in forward.argument_names if name in taken and name != "needs"]
    passed_at, defaults = forward.positions(passed_on), backward.by_name(())

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        named = dict(zip(results, output, strict=True))
        ctx.set_materialize_grads(False)
        constant = (named[name] for name in results if name not in (*differentiable, "total"))
        ctx.mark_non_differentiable(*(part for part in constant if part is not None))
        saved = (*(named[name] for name in saved_results), *(inputs[at] for at in passed_at))
        gradients.save_arguments(ctx, saved)
        ctx.shape = output[0].shape

    def formula(ctx: Any, *given: Any) -> gradients.Gradients:
        upstream = dict(zip(results, given, strict=True))
        saved = gradients.saved_arguments(ctx)
        named = dict(zip((*saved_results, *passed_on), saved, strict=True))
        grad, *others = (upstream[name] for name in differentiable)
        grad_total, needs = upstream.get("total"), gradients.needs_of(ctx, positions)
        if "total" in results and not torch.is_grad_enabled() and all(g is None for g in others):
            early = Early(None, *(named[name] for name in Early._fields[1:]))
            if found := _from_early(early, needs, grad, grad_total):
                return gradients.in_positions(ctx, positions[: len(found)], found)
        if grad_total is not None:
            grad = grad_total.expand(ctx.shape) if grad is None else grad + grad_total
        if grad is None:
            if all(other is None for other in others):
                return gradients.in_positions(ctx, (), ())
            grad = torch.zeros_like(next(other for other in others if other is not None))
        grads = zip((f"grad_{name}" for name in differentiable), (grad, *others), strict=True)
        args = backward.in_order({**defaults, **named, **dict(grads), "needs": needs})
        return gradients.in_positions(
            ctx, positions, as_tuple(gradients.call_backward(backward, *args))
        )

    forward.register_autograd(formula, setup_context=setup_context)


def sweep_forward(
    sweep: Sweep,
    tokens: Tokens,
    early: Early,
    visit: Callable[[Block, Tensor | None], Tensor | None],
    to_gradient: ToGradient,
) -> None:
    """Fills `early`, while `visit` finds each block's values.

    Where it is given a place for the gradient of their sum, it writes that too. `to_gradient`
    writes the same for a block that it has visited.
    """
    grads = early.grads._replace(x=tokens.result(early.grad_x))
    if any(grad is not None for grad in grads):
        sweep.backpropagate(grads, to_gradient, lambda b: visit(b, b.gradient), tokens.kept())
    else:
        for block in sweep.blocks(into=early.built_logits):
            visit(block, None)


def early_kernel(fill: Callable[..., None]) -> Callable[..., None]:
    """The kernel of an early op, from `fill(results of the rows op, call, early)`."""

    def kernel(results: tuple[Any, ...], needs: int, call: Any) -> None:
        own, early = results[: -len(Early._fields)], Early(*results[-len(Early._fields) :])
        fill(own, call, early)
        if early.total is not None:
            torch.sum(own[0], dim=None, out=early.total)

    return kernel


def define_early(
    rows: Op, backward: Op, call_type: type, results: Sequence[str], wrt: Sequence[str]
) -> Op:
    """Defines the early op of `<loss>_rows`, and the autograd formulas of both.

    It takes `needs` from `early_needs`, and then the arguments of the rows op, whose portable
    kernel must take an `Early` after them.
    """
    keeps_logits = "built_logits" in backward.argument_names

    def allocate(needs: int, call: Any) -> tuple[Any, ...]:
        own = rows.allocate(call)
        total = own[0].new_empty(()) if has_total(needs) else None
        keeps = keeps_logits and not needs
        logits = empty_logits(call.x, call.weight, call.bias, call.memory_budget) if keeps else None
        grads = gradients.allocate_needed(needs, call.x, call.weight, call.bias)
        return *own, *Early(total, logits, *grads)

    def reference(needs: int, call: Any) -> tuple[Any, ...]:
        own = rows.reference(call)
        return *own, *Early(own[0].sum() if has_total(needs) else None)

    def axes(arguments: Arguments) -> Axes:
        of_rows = rows.axes_of(arguments)
        assert of_rows is not None
        return of_rows._replace(results=(*of_rows.results, (), (None,)), gradients=LINEAR)

    check_values = rows.check_values
    arguments, returns = rows.schema.removeprefix(f"{rows.name}(").split(") -> ")
    early = Op(
        f"{rows.name.removesuffix('rows')}early(int needs, {arguments}) -> "
        f"{returns.removesuffix(')')}{', Tensor?' * len(Early._fields)})",
        bind=("needs", call_type),
        check=lambda needs, call: rows.check(call),
        check_values=None if check_values is None else lambda needs, call: check_values(call),
        allocate=allocate,
        reference=reference,
        kernel=early_kernel(rows.portable_kernel),
        axes=axes,
        public_name=rows.public_name,
    )
    register_formula(rows, backward, results, wrt)
    register_formula(early, backward, (*results, *Early._fields), wrt)
    return early


def evaluate(rows: Op, early: Op, call: Any, needs: int | None) -> tuple[Any, ...]:
    """The results of the rows op, and then the sum of the first if forward found its gradients."""
    named = call._asdict()
    if needs is None:
        return *rows(*rows.in_order(named)), None
    results = early(*early.in_order({**named, "needs": needs}))
    return *results[: -len(Early._fields)], Early(*results[-len(Early._fields) :]).total
