"""Tiles for the grouped products, and for the kernels between them."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ...devices import DeviceProfile
from ..runtime.tiling import VECTOR_BYTES, Tiling, next_power_of_2, snug_piece, warps_for

_LEAST_DOT = 16
_KB = 1024


class Tile(NamedTuple):
    rows: int
    columns: int
    # The length of one step along the dimension that is summed.
    step: int
    threads: int
    stages: int


@dataclass(frozen=True, eq=False)
class Product:
    """What a grouped product is compiled for, beside its `Tiling`. Plans are cached."""

    # The number of inputs, or the height of a weight's gradient.
    size: int
    step: int
    # Whether a weight's inputs are adjacent in memory, rather than its outputs.
    along_inputs: bool
    top_k: int
    padded_experts: int
    tf32: bool


def _tile(profile: DeviceProfile, itemsize: int, is_gradient: bool, width: int) -> Tile:
    if itemsize == 8:
        return Tile(16, 16, 16, 128, 1)
    if itemsize == 4:
        return Tile(64, 64, 32, 128, 2 if profile.staging_bytes else 1)
    if profile.staging_bytes >= 200 * _KB:
        is_ragged = is_gradient and width % 256
        return Tile(128, 128, 64, 128, 3) if is_ragged else Tile(128, 256, 64, 256, 4)
    if profile.matrix_units and profile.staging_bytes:
        return Tile(128, 128, 32, 128, 4)
    return Tile(128, 128, 32, 256, 1)


def _fitted(most: int, size: int) -> int:
    return min(most, max(next_power_of_2(size), _LEAST_DOT))


@cache
def plan_product(
    profile: DeviceProfile,
    itemsize: int,
    is_gradient: bool,
    size: int,
    width: int,
    experts: int,
    top_k: int,
    tf32: bool,
    along_inputs: bool,
) -> tuple[Tiling, Product]:
    tile = _tile(profile, itemsize, is_gradient, width)
    rows = _fitted(tile.rows, size) if is_gradient else tile.rows
    step = tile.step if is_gradient else _fitted(tile.step, size)
    piece = _fitted(tile.columns, width)
    threads = tile.threads if (rows, piece) == tile[:2] else 128
    T = Tiling(profile, width, piece, rows, warps_for(threads, profile), tile.stages)
    return T, Product(size, step, along_inputs, top_k, next_power_of_2(experts), tf32)


@cache
def plan_pairs(
    profile: DeviceProfile, width: int, itemsize: int, interleaved: bool = False
) -> Tiling:
    """A tile is one piece of some pairs or tokens, with a vector for each thread.

    An interleaved vector holds half as many gates.
    """
    elements = 128 * VECTOR_BYTES // itemsize // (1 + interleaved)
    piece = snug_piece(width, elements)
    return Tiling(profile, width, piece, elements // piece, warps_for(128, profile))


@cache
def plan_bias_gradient(profile: DeviceProfile, width: int) -> Tiling:
    """A program sums a narrow piece over all of an expert's rows."""
    return Tiling(profile, width, 64, 64, warps_for(128, profile))
