"""Backward ops and autograd formulas.

A backward op takes the results' gradients, then `needs`, then what the forward saved. Bit i of
`needs` asks for its i-th result; the others are None and cost nothing. It is an int because
DTensor's rule cache ignores bools.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import checks
from .axes import Axes
from .layout import empty_like
from .op import Op, as_tuple
from .signature import Arguments
from .torch_internals import autograd_restored, in_forward_ad, in_func_transform, is_legacy_batched

Gradients = tuple[Tensor | None, ...]

# Stands in `ctx.options` for an argument that is among the saved tensors.
_SAVED = object()


def as_needs(flags: Sequence[bool]) -> int:
    return sum([1 << bit for bit, flag in enumerate(flags) if flag])


def as_flags(needs: int, count: int) -> list[bool]:
    return [bool(needs >> bit & 1) for bit in range(count)]


def needs_of(ctx: Any, positions: Sequence[int]) -> int:
    """Which of the forward's arguments at these positions autograd wants a gradient for."""
    # needs_input_grad stops short when trailing arguments equal their defaults.
    asked = ctx.needs_input_grad
    return sum([1 << bit for bit, at in enumerate(positions) if at < len(asked) and asked[at]])


def allocate_needed(needs: int, *inputs: Tensor | None) -> Gradients:
    return tuple(
        empty_like(like) if needs >> bit & 1 and like is not None else None
        for bit, like in enumerate(inputs)
    )


def in_positions(ctx: Any, positions: Sequence[int], gradients: Sequence[Any]) -> Gradients:
    """What a formula returns: the gradients at their arguments' positions, and None elsewhere."""
    placed: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    for at, gradient in zip(positions, gradients, strict=True):
        if gradient is not None:
            placed[at] = gradient
    return tuple(placed)


def save_arguments(ctx: Any, args: Sequence[Any]) -> None:
    tensors, options = [], list(args)
    for at, value in enumerate(args):
        if isinstance(value, Tensor):
            tensors.append(value)
            options[at] = _SAVED
    ctx.save_for_backward(*tensors)
    ctx.options = options


def saved_arguments(ctx: Any) -> list[Any]:
    """Call once per backward: checkpointing hands each saved tensor out only once."""
    tensors = iter(ctx.saved_tensors)
    return [next(tensors) if option is _SAVED else option for option in ctx.options]


def call_backward(op: Op, *args: Any) -> Any:
    # Grad mode is on in a backward pass only when that pass is itself to be differentiated.
    return op.decomposed(*args) if torch.is_grad_enabled() else op(*args)


def differentiate(
    function: Callable[..., Any],
    args: Sequence[Any],
    positions: Sequence[int],
    needs: int,
    grads: Sequence[Tensor | None],
) -> Gradients:
    """The gradients of `function(*args)`, themselves differentiable where grad mode is on."""
    wanted = [at for bit, at in enumerate(positions) if needs >> bit & 1 and args[at] is not None]
    given = [index for index, grad in enumerate(grads) if grad is not None]
    if not wanted:
        return (None,) * len(positions)

    def of_wanted(*tensors: Tensor) -> tuple[Tensor, ...]:
        replaced = dict(zip(wanted, tensors, strict=True))
        results = as_tuple(function(*(replaced.get(at, value) for at, value in enumerate(args))))
        return tuple(results[index] for index in given)

    primals, cotangents = [args[at] for at in wanted], tuple(grads[index] for index in given)
    if in_func_transform() or in_forward_ad():
        found = torch.func.vjp(of_wanted, *primals)[1](cotangents)
    else:
        found = _autograd_vjp(of_wanted, primals, cotangents)
    by_position = dict(zip(wanted, found, strict=True))
    return tuple(by_position.get(at) for at in positions)


def differentiate_fields(
    function: Callable[[Any], Any],
    record: Any,
    wrt: Sequence[str],
    needs: int,
    grads: Sequence[Tensor | None],
) -> Gradients:
    """`differentiate` for a function of one NamedTuple, with respect to the named fields."""
    positions = [record._fields.index(name) for name in wrt]
    return differentiate(lambda *new: function(record._make(new)), record, positions, needs, grads)


def _autograd_vjp(
    function: Callable[..., tuple[Tensor, ...]], primals: list[Tensor], cotangents: Sequence[Any]
) -> tuple[Tensor, ...]:
    if torch.is_inference_mode_enabled():
        # In inference mode, even with grad enabled, autograd silently loses parts of the graph.
        with torch.inference_mode(False), torch.no_grad():
            primals = [tensor.clone() if tensor.is_inference() else tensor for tensor in primals]
            return _autograd_vjp(function, primals, cotangents)
    # Unlike torch.func.vjp, this works under the saved-tensor hooks of checkpointing.
    create_graph = torch.is_grad_enabled() and any(
        tensor.requires_grad for tensor in (*primals, *cotangents)
    )
    with autograd_restored(), torch.enable_grad():
        # Each gets a fresh alias. Otherwise an input computed from another is counted twice.
        inputs = [
            tensor.view_as(tensor)
            if create_graph and tensor.requires_grad
            else tensor.detach().requires_grad_()
            for tensor in primals
        ]
        pairs = zip(function(*inputs), cotangents, strict=True)
        results, grads = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        return torch.autograd.grad(
            results, inputs, grads, create_graph=create_graph, materialize_grads=True
        )


def _stand_in(grad: Tensor) -> Tensor:
    """Replaces a linear input that was not saved. Any tensor of its shape and dtype serves."""
    # A tensor of the older vmap cannot be differentiated.
    if is_legacy_batched(grad):
        return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    return grad


def define_backward(
    forward: Op,
    *,
    wrt: Sequence[str],
    grads: Sequence[str] = ("grad",),
    result_shape: Callable[..., Sequence[int]] | None = None,
    allocate: Callable[..., Gradients] = allocate_needed,
    linear: bool = False,
) -> Op:
    """Defines `<op>_backward` and the autograd formula for an op that saves only its inputs.

    Args:
        wrt: the inputs that have gradients.
        grads: a name for each result's gradient.
        result_shape: from the forward's arguments. By default result i has the shape of input i.
        allocate: `allocate(needs, *those inputs)` returns their gradients, uninitialised.
        linear: the first inputs, one for each result, enter linearly. Their gradients do not depend
            on their values, so they are saved only when another input needs a gradient.
    """
    positions, count = forward.positions(wrt), len(grads)
    # Where the backward's arguments hold the results' gradients, `needs`, and the forward's.
    grads_at, needs_at, inputs_at = slice(count), count, slice(count + 1, None)

    def check(*args: Any) -> None:
        given, inputs = args[grads_at], args[inputs_at]
        forward.check(*inputs)
        for index, name in enumerate(grads):
            shape = inputs[index].shape if result_shape is None else result_shape(*inputs)
            checks.gradient(name, given[index], shape, inputs[0])

    def allocate_gradients(*args: Any) -> Gradients:
        needs, inputs = args[needs_at], args[inputs_at]
        return allocate(needs, *[inputs[at] for at in positions])

    def reference(*args: Any) -> Gradients:
        given, needs, inputs = args[grads_at], args[needs_at], args[inputs_at]
        return differentiate(forward.reference, inputs, positions, needs, given)

    def axes(arguments: Arguments) -> Axes:
        of_forward = forward.axes_of(arguments)
        assert of_forward is not None
        return of_forward.of_backward(tuple(grads), tuple(wrt))

    arguments = forward.schema[len(forward.name) + 1 : forward.schema.rindex(") ->")]
    backward = Op(
        f"{forward.name}_backward({''.join(f'Tensor {name}, ' for name in grads)}int needs, "
        f"{arguments}) -> ({', '.join('Tensor?' for _ in wrt)})",
        check=check,
        allocate=allocate_gradients,
        reference=reference,
        axes=None if forward.axes is None else axes,
    )

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.stand_ins = count if linear and not needs_of(ctx, positions[count:]) else 0
        save_arguments(ctx, inputs[ctx.stand_ins :])

    def formula(ctx: Any, *given: Tensor) -> Gradients:
        args = (*map(_stand_in, given[: ctx.stand_ins]), *saved_arguments(ctx))
        found = call_backward(backward, *given, needs_of(ctx, positions), *args)
        found = as_tuple(found)  # A schema with one result returns it bare.
        return in_positions(ctx, positions, found)

    forward.register_autograd(formula, setup_context=setup_context)
    return backward


def register_with_saved_results(
    forward: Op, backward: Op, wrt: Sequence[str], saves_first: bool = False
) -> None:
    """The autograd formula of an op whose results after the first exist only for its backward.

    That takes the first result's gradient, `needs`, the saved results, and the forward's arguments.
    """
    positions = forward.positions(wrt)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[1:])
        save_arguments(ctx, (*(output if saves_first else output[1:]), *inputs))

    def formula(ctx: Any, grad: Tensor | None, *_: Any) -> Gradients:
        if grad is None:
            return in_positions(ctx, (), ())
        found = call_backward(backward, grad, needs_of(ctx, positions), *saved_arguments(ctx))
        return in_positions(ctx, positions, found)

    forward.register_autograd(formula, setup_context=setup_context)
