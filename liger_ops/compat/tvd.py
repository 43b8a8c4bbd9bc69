"""liger-kernel's total variation distance.

As there, `liger_tvd` reduces by "mean" by default, and the two classes by "batchmean".
"""

from typing import Literal

from torch import Tensor

from .. import functional as ops
from ..nn import TVDLoss


def liger_tvd(
    input: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    reduction: Literal["none", "sum", "batchmean", "mean"] = "mean",
    ignore_index: int = -100,
) -> Tensor:
    return ops.tvd(input, target, shift_labels, reduction, ignore_index)


class LigerTVDLossFunction:
    apply = staticmethod(ops.tvd)


class LigerTVDLoss(TVDLoss):
    pass
