"""Finds the form that computes what a rotary function does at one call, if any does."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_library_defs import rotary as definitions

from ...engine import bindings, probe
from .form import Layout, RotaryForm, RotaryOps, Rotation, rotate_with

_REFERENCES = RotaryOps(
    definitions.rope_reference, definitions.rotate, definitions.llama4_reference
)
# transformers' own come first.
_LAYOUTS = [
    *(Layout(1, 3), Layout(2, 3), Layout(0, 2)),
    *(Layout(1, 2), Layout(2, 2), Layout(1, 4), Layout(2, 4)),
]
_BATCH, _TOKENS, _HEAD_SIZE = 2, 5, 12

Place = int | str


class Call(NamedTuple):
    """A call's arguments, each by its position or keyword."""

    heads: tuple[Place, ...]
    tables: tuple[Place, ...]
    # Variables that have the default None, and are probed with it.
    unset: tuple[Place, ...]
    constants: tuple[tuple[Place, Any], ...]


class _Trial:
    def __init__(self, function: Any, call: Call) -> None:
        self.function, self.call = function, call

    def stock(self, *tensors: Tensor) -> Any:
        call = self.call
        given: dict[Any, Any] = dict(zip(call.heads + call.tables, tensors, strict=True))
        given |= {**dict.fromkeys(call.unset), **dict(call.constants)}
        args = [given.pop(at) for at in range(len(given)) if at in given]
        result = self.function(*args, **given)
        return result if isinstance(result, Tensor) == (len(call.heads) == 1) else None

    def sample(
        self,
        rotation: Rotation,
        layout: Layout,
        head_size: int = _HEAD_SIZE,
        rotary_dim: int | None = None,
        counts: tuple[int, int] = (4, 3),
    ) -> list[Tensor]:
        tokens = (_TOKENS,) if layout.heads_dim == 0 else (_BATCH, _TOKENS)
        heads = [probe.sample(*tokens, n, head_size) * 100 for n in counts[: len(self.call.heads)]]
        if layout.heads_dim == 1:
            heads = [x.transpose(1, 2) for x in heads]
        width = rotary_dim or head_size
        width //= 2 if rotation.table_layout in ("pair", "complex") else 1
        shape = [_TOKENS + 2 * layout.allows_longer, width]
        if layout.table_rank > 2:
            shape.insert(0, _BATCH)
        if layout.table_rank == 4:
            shape.insert(layout.heads_dim, 1)
        dtype = torch.complex64 if rotation.table_layout == "complex" else torch.float32
        return [*heads, *(probe.sample(*shape, dtype=dtype) for _ in self.call.tables)]

    def ours(self, rotation: Rotation, layout: Layout) -> Any:
        count = len(self.call.heads)
        return lambda *x: rotate_with(rotation, layout, _REFERENCES, [*x[:count]], [*x[count:]])

    def agrees(self, rotation: Rotation, layout: Layout, *sizes: Any) -> bool:
        tensors = self.sample(rotation, layout, *sizes)
        return probe.agree(self.stock, self.ours(rotation, layout), *tensors)


def _rotations(table_layout: str) -> Iterator[Rotation]:
    if table_layout == "complex":
        yield Rotation(table_layout, "adjacent")
        return
    options = itertools.product((False, True), (False, True), ("halves", "adjacent", "moved"))
    for sin_first, backwards, pairs in options:
        yield Rotation(table_layout, pairs, sin_first, backwards)


def _find_rotation(trial: _Trial) -> tuple[Rotation, Layout] | None:
    """The stock code runs once for each shape of its arguments, and most shapes make it raise."""
    kinds = ("complex",) if len(trial.call.tables) == 1 else ("channel", "pair", "first half")
    for layout, kind in itertools.product(_LAYOUTS, kinds):
        rotations = list(_rotations(kind))
        tensors = trial.sample(rotations[0], layout)
        expected = probe.attempt(trial.stock, *(tensor.clone() for tensor in tensors))
        for rotation in rotations if expected else ():
            found = probe.attempt(trial.ours(rotation, layout), *tensors)
            if probe.same_results(expected, found) and all(
                trial.agrees(rotation, layout, size) for size in (_HEAD_SIZE, 128)
            ):
                return rotation, layout
    return None


def _layouts(trial: _Trial, rotation: Rotation) -> Iterator[Layout]:
    """Broadcasting lets most functions take several."""
    sizes = (20, 8) if rotation.partial else (_HEAD_SIZE, _HEAD_SIZE)
    for layout in _LAYOUTS:
        if trial.agrees(rotation, layout, *sizes):
            longer = layout._replace(allows_longer=True)
            yield longer if layout.table_rank == 2 and trial.agrees(rotation, longer) else layout


def _loses_ties(trial: _Trial, rotation: Rotation, layout: Layout) -> bool:
    """Whether the function takes a call otherwise if it has as many heads as tokens."""
    exact = layout._replace(allows_longer=False)
    tensors = trial.sample(rotation, exact, counts=(_TOKENS, _TOKENS))
    return not probe.agree(trial.stock, trial.ours(rotation, exact), *tensors)


def _result_dtype(trial: _Trial, heads: list[Tensor], tables: list[Tensor]) -> str:
    def dtypes(of_heads: torch.dtype, of_tables: torch.dtype) -> set[torch.dtype]:
        cast = (table if table.is_complex() else table.to(of_tables) for table in tables)
        results = probe.attempt(trial.stock, *(x.to(of_heads) for x in heads), *cast)
        return {result.dtype for result in results or ()}

    narrow, wide = torch.bfloat16, torch.float32
    if dtypes(narrow, narrow) != {narrow} or dtypes(wide, narrow) == {narrow}:
        return "other"
    return "heads" if dtypes(narrow, wide) == {narrow} else "promoted"


def _makes_contiguous(trial: _Trial, heads: list[Tensor], tables: list[Tensor]) -> bool:
    permuted = (x.transpose(-2, -3).contiguous().transpose(-2, -3) for x in heads)
    return any(x.is_contiguous() for x in probe.attempt(trial.stock, *permuted, *tables) or ())


def find_form(function: Any, call: Call) -> RotaryForm | None:
    code, trial = bindings.reach(function), _Trial(function, call)
    if not code.is_pure:
        return None
    with probe.probing():
        found = _find_rotation(trial)
        if found is None:
            return None
        rotation, layout = found
        partials = (rotation._replace(partial=side) for side in ("leading", "trailing"))
        if rotation.table_layout != "complex":
            rotation = next((r for r in partials if trial.agrees(r, layout, 20, 8)), rotation)
        tensors, count = trial.sample(rotation, layout), len(call.heads)
        writes_to_input = probe.writes_to_input(trial.stock, *tensors)
        # A call takes the first layout that it fits.
        layouts = sorted(_layouts(trial, rotation), key=lambda x: _loses_ties(trial, rotation, x))
        return RotaryForm(
            *(function, code.key, call.heads, call.tables, call.unset),
            argument_count=sum(map(len, call)),
            rotation=rotation,
            layouts=tuple(layouts),
            result_dtype=_result_dtype(trial, tensors[:count], tensors[count:]),
            makes_contiguous=_makes_contiguous(trial, tensors[:count], tensors[count:]),
            writes_to_input=writes_to_input,
        )
