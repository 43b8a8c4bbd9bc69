"""Tiles for the LoRA kernels. `width` is that of the activations."""

from functools import cache

from ...devices import DeviceProfile
from ..runtime.tiling import Tiling, next_power_of_2, warps_for

# A sum over the tokens is shared among this many programs for each piece of the columns.
TOKEN_SPLITS = 8
# The ranks that a tile takes at once. `tl.dot` needs at least the first.
_LEAST_RANKS, _MOST_RANKS = 16, 64


def rank_step(rank: int) -> int:
    return min(max(next_power_of_2(rank), _LEAST_RANKS), _MOST_RANKS)


def _stages(profile: DeviceProfile, stages: int) -> int:
    return stages if profile.staging_bytes else 1


@cache
def plan_wide(profile: DeviceProfile, width: int) -> Tiling:
    """For kernels that add a low-rank term to each tile of the activations."""
    return Tiling(profile, width, 64, 64, warps_for(128, profile))


@cache
def plan_narrow(profile: DeviceProfile, width: int, itemsize: int) -> Tiling:
    """For sums over the columns. Few programs run, so a deep pipeline keeps memory busy."""
    return Tiling(profile, width, 256 // itemsize, 64, warps_for(128, profile), _stages(profile, 4))


@cache
def plan_over_tokens(profile: DeviceProfile, width: int, itemsize: int) -> Tiling:
    return Tiling(profile, width, 256 // itemsize, 64, warps_for(128, profile), _stages(profile, 3))
