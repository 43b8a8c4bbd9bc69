"""The vmap rule of every op, derived from its axes. It keeps `torch.vmap` on the kernels.

If only arguments with independent rows are mapped, the mapped dimension joins those rows and the
op is called once. If a parameter is mapped too, as in an ensemble, it is called for each index.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .axes import BATCH, Axes
from .signature import Arguments, Signature


def rule_for(op: Signature) -> Callable[..., tuple[Any, Any]]:
    def rule(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        pairs = zip(op.argument_names, dims, strict=False)
        mapped = {name: dim for name, dim in pairs if isinstance(dim, int)}
        results = _call(op, op.by_name(args), mapped, info.batch_size)
        return results, _map_results(lambda _: 0, results)

    return rule


def _map_results(function: Callable[..., Any], *results: Any) -> Any:
    """Applies the function across corresponding results, which may be None or in tuples."""
    if isinstance(results[0], tuple):
        return tuple(_map_results(function, *same) for same in zip(*results, strict=True))
    return None if results[0] is None else function(*results)


def _call(op: Signature, arguments: Arguments, mapped: dict[str, int], size: int) -> Any:
    """The results, with the mapped dimension first. `mapped` gives its place in each argument."""
    sample = arguments | {name: _one_index(arguments[name], dim) for name, dim in mapped.items()}
    op.checked(op.in_order(sample))
    axes = op.axes_of(sample)

    def with_mapped_at(name: str, place: int) -> Tensor:
        if name in mapped:
            return arguments[name].movedim(mapped[name], place)
        return arguments[name].expand(size, *arguments[name].shape).movedim(0, place)

    if rows := _along(..., axes, arguments, mapped):
        return op(*op.in_order(arguments | {name: with_mapped_at(name, 0) for name in rows}))
    if batch := _along(BATCH, axes, arguments, mapped):
        joined = {name: with_mapped_at(name, at).flatten(at, at + 1) for name, at in batch.items()}
        name, at = next(iter(batch.items()))
        sizes = (size, sample[name].shape[at])
        return _map_results(lambda y: y.unflatten(0, sizes), op(*op.in_order(arguments | joined)))
    if size == 0:
        return _map_results(lambda y: y.expand(0, *y.shape), op(*op.in_order(sample)))
    slices = zip(*(arguments[name].unbind(dim) for name, dim in mapped.items()), strict=True)
    calls = [op(*op.in_order(arguments | dict(zip(mapped, one, strict=True)))) for one in slices]
    return _map_results(lambda *ys: torch.stack(ys), *calls)


def _one_index(value: Tensor, dim: int) -> Tensor:
    """The value at the first index of a mapped dimension, or zeros if it has none."""
    return value.select(dim, 0) if value.shape[dim] else value.sum(dim, dtype=value.dtype)


def _along(
    axis: Any, axes: Axes | None, arguments: Arguments, mapped: dict[str, int]
) -> dict[str, int]:
    """The axis's place in each argument that has it; empty if vmap cannot extend this axis.

    Every mapped argument must have the axis, and every result must begin with it.
    """
    if axes is None:
        return {}
    places = {
        name: pattern.index(axis)
        for name, pattern in axes.arguments.items()
        if axis in pattern and arguments.get(name) is not None
    }
    results = map(axes.pattern, (*axes.results, *axes.gradients))
    kept_apart = all(pattern[:1] == (axis,) for pattern in results)
    return places if kept_apart and mapped.keys() <= places.keys() else {}
