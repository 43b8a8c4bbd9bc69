"""Which rows of a loss count."""

import torch
from torch import Tensor

from ..core import checks


def check_target(target: Tensor, rows_name: str, rows: Tensor) -> None:
    checks.indices("target", target, rows)
    checks.shape("target", target, rows.shape[:-1], f"the leading dimensions of {rows_name}")


def kept_rows(labels: Tensor, ignore_index: int) -> Tensor:
    # Compared with int32 labels, an ignore_index past 32 bits would wrap round onto a real class.
    return (labels if labels.dtype is torch.int64 else labels.long()) != ignore_index
