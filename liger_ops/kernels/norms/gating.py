"""What gated_rms_norm adds to rms_norm. To the kernels, each group of channels is a row."""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl


@cache
@dataclass(frozen=True, eq=False)
class Gating:
    """The kernels' GATING. Cached, so it compares by identity."""

    # Whether the gate multiplies the norm's input, or its result. Neither holds for other norms.
    before: bool = False
    after: bool = False
    activation: str = ""
    # How many successive rows share the weight, each with its own part of it.
    groups: int = 1


UNGATED = Gating()


@triton.jit
def group_weight(W: tl.tensor, group: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return W + tl.cast(group, tl.int64) * T.width
