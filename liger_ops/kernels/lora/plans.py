"""Tiles for the LoRA kernels, and the sizes of each projection as they are compiled for.

Every product has under 64 rows or under four warps. Triton then emits the same instructions on
every card from Ampere on, and not Hopper's warp-group ones, which ptxas 12.9 can corrupt.
"""

from dataclasses import dataclass
from functools import cache

from ...devices import DeviceProfile
from ..runtime.tiling import Tiling, next_power_of_2, warps_for

_LEAST_DOT = 16
# A program of the gated activation keeps its piece of both `lora_b` for so many tiles of rows.
GATED_STEPS = 16


@dataclass(frozen=True, eq=False)
class Slot:
    """One projection. Slots are cached, so they compare by identity."""

    inputs: int
    outputs: int
    rank: int
    # Its first column in the narrow, and the width of that.
    offset: int
    narrow_width: int

    @property
    def padded_rank(self) -> int:
        return max(next_power_of_2(self.rank), _LEAST_DOT)


@cache
def slots(
    sizes: tuple[tuple[int, int, int], ...], offset: int, narrow_width: int
) -> tuple[Slot | None, ...]:
    """Three of them, from the inputs, the outputs and the rank of those that there are."""
    found: list[Slot | None] = [None] * 3
    for at, (inputs, outputs, rank) in enumerate(sizes):
        found[at] = Slot(inputs, outputs, rank, offset, narrow_width)
        offset += rank
    return tuple(found)


def _most_ranks(group: tuple[Slot | None, ...]) -> int:
    return max(slot.padded_rank for slot in group if slot is not None)


@cache
def plan_rows(profile: DeviceProfile, group: tuple[Slot | None, ...]) -> Tiling:
    """A program takes some tokens through their narrow. Each reads all of the adapters."""
    if _most_ranks(group) <= _LEAST_DOT:
        return Tiling(profile, 0, 128, 32, warps_for(128, profile), 4)
    return Tiling(profile, 0, 64, 32, warps_for(64, profile), 4)


@cache
def plan_columns(profile: DeviceProfile) -> Tiling:
    """A program sums a piece of one gradient over all the tokens, so no partial sums are needed."""
    return Tiling(profile, 0, 64, 32, warps_for(64, profile), 5)


@cache
def plan_gated(profile: DeviceProfile, width: int, group: tuple[Slot | None, ...]) -> Tiling:
    if _most_ranks(group) <= 2 * _LEAST_DOT:
        return Tiling(profile, width, 128, 16, warps_for(128, profile), 3)
    return Tiling(profile, width, 64, 32, warps_for(128, profile), 3)
