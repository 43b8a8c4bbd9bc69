"""What a rotary function computes, and how the ops compute that."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """The dimensions of a call's tensors."""

    # 1 for [B, H, S, D], 2 for [B, S, H, D], and 0 for a vision tower's [S, H, D].
    heads_dim: int
    # 2 for [S, R], 3 for [1 or B, S, R], and 4 for the same with a dimension of 1 for the heads.
    table_rank: int
    # Whether a table of rank 2 may have more rows than S, of which the first count.
    allows_longer: bool = False


class Rotation(NamedTuple):
    """What is done to each head."""

    # "channel": cos and sin have a column for each channel. "pair": one for each pair of channels.
    # "first half": one for each pair, and then as many unused. "complex": one table holds both.
    table_layout: str
    # The channels that turn together: "halves", "adjacent", or "moved" from adjacent to halves.
    pairs: str
    sin_first: bool = False
    backwards: bool = False
    # Which channels turn if the tables are narrower than a head: "leading" or "trailing".
    partial: str | None = None


class RotaryForm(NamedTuple):
    """What a function computes from one or two tensors of heads and its tables."""

    function: Callable[..., Any]
    # The key of the bindings that its code had when it was probed.
    code: str
    # The position or keyword, in the call, of each tensor of heads and of each table.
    heads: tuple[int | str, ...]
    tables: tuple[int | str, ...]
    # Those of the variables that were None in the probe, and how many arguments there are in all.
    unset: tuple[int | str, ...]
    argument_count: int
    rotation: Rotation
    layouts: tuple[Layout, ...]
    # The dtype of the results: that of the "heads", the "promoted" one of heads and tables, or an
    # "other", which is known only to be fp32 if all of them are.
    result_dtype: str
    # Whether the results are contiguous whatever the heads' order in memory, which the ops keep.
    makes_contiguous: bool
    writes_to_input: bool


class RotaryOps(NamedTuple):
    """The ops, or in a probe their references."""

    rope: Callable[..., Any]
    rope_single: Callable[..., Any]
    llama4_rope: Callable[..., Any]


def rotary_dim(rotation: Rotation, table: Tensor) -> int:
    return table.shape[-1] * (2 if rotation.table_layout in ("pair", "complex") else 1)


def seq_dim(layout: Layout) -> int:
    return 0 if layout.heads_dim == 0 else 3 - layout.heads_dim


def by_token(layout: Layout, table: Tensor, x: Tensor) -> Tensor:
    """The table as `[S, R]` or `[1 or B, S, R]`."""
    if layout.table_rank == 4:
        return table.squeeze(layout.heads_dim)
    return table[: x.shape[seq_dim(layout)]] if layout.allows_longer else table


def _per_channel(rotation: Rotation, table: Tensor) -> Tensor:
    if rotation.table_layout == "channel":
        return table
    if rotation.table_layout == "first half":
        table = table[..., : table.shape[-1] // 2]
    if rotation.pairs == "adjacent":
        return torch.stack((table, table), -1).flatten(-2)
    return torch.cat((table, table), -1)


def cos_and_sin(rotation: Rotation, tables: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The tables with a column for each channel, as `rope` takes them."""
    cos, sin = (tables[0].real, tables[0].imag) if len(tables) == 1 else tables
    cos, sin = (sin, cos) if rotation.sin_first else (cos, sin)
    return _per_channel(rotation, cos), _per_channel(rotation, -sin if rotation.backwards else sin)


def _rotate_batch(
    rotation: Rotation, heads_dim: int, ops: RotaryOps, heads: list[Tensor], tables: list[Tensor]
) -> list[Tensor]:
    if rotation.table_layout == "complex" and len(heads) == 2:
        if heads_dim == 2:
            return list(ops.llama4_rope(*heads, *tables))
        turned = ops.llama4_rope(*[x.transpose(1, 2) for x in heads], *tables)
        return [x.transpose(1, 2) for x in turned]
    options = heads_dim, rotation.pairs == "adjacent", rotation.pairs == "moved"
    if len(heads) == 2:
        return list(ops.rope(*heads, *cos_and_sin(rotation, tables), *options))
    return [ops.rope_single(*heads, *cos_and_sin(rotation, tables), *options)]


def rotate_with(
    rotation: Rotation, layout: Layout, ops: RotaryOps, heads: list[Tensor], tables: list[Tensor]
) -> Any:
    """One tensor for one, and a tuple for two."""
    tables = [by_token(layout, table, heads[0]) for table in tables]
    passed = heads[0].shape[-1] - rotary_dim(rotation, tables[0])
    is_trailing = rotation.partial == "trailing" and passed > 0
    turned = [x[..., passed:] for x in heads] if is_trailing else heads
    if layout.heads_dim == 0:
        turned = [x[0] for x in _rotate_batch(rotation, 2, ops, [x[None] for x in turned], tables)]
    else:
        turned = _rotate_batch(rotation, layout.heads_dim, ops, turned, tables)
    if is_trailing:
        turned = [torch.cat((x[..., :passed], y), -1) for x, y in zip(heads, turned, strict=True)]
    return turned[0] if len(turned) == 1 else (turned[0], turned[1])
