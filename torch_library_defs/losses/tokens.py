"""The tokens that a fused loss works on, as one flat list: all, or only those with a target.

Ignored tokens are dropped inside the op, so their count, which depends on data, never reaches a
compiled graph.
"""

from typing import Any

import torch
from torch import Tensor

from .labels import kept_rows


def _can_count(target: Tensor) -> bool:
    """Counting tokens waits for the device, which a CUDA graph cannot do."""
    return not (target.is_cuda and torch.cuda.is_current_stream_capturing())


def _scored_indices(target: Tensor, ignore_index: int) -> Tensor | None:
    """The flat indices of the tokens that have a target, or None if all have."""
    scored = kept_rows(target.reshape(-1), ignore_index).nonzero()[:, 0]
    return None if scored.shape[0] == target.numel() else scored


class Tokens:
    """A context for tensors that begin with the target's dimensions. None passes through.

    When it ends, results are written to their tokens' places, and are 0 for the skipped ones.
    """

    def __init__(self, target: Tensor, ignore_index: int, skip_ignored: bool) -> None:
        self._count, self._dims = target.numel(), target.dim()
        self._target, self._ignore_index = target, ignore_index
        self._skips = skip_ignored and _can_count(target)
        self._scored = _scored_indices(target, ignore_index) if self._skips else None
        self._pending: list[tuple[Tensor, Tensor]] = []

    def kept(self) -> Tensor | None:
        """Flags the tokens that have a target, or is None if the others were dropped."""
        return None if self._skips else kept_rows(self._target.reshape(-1), self._ignore_index)

    def input(self, tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        flat = tensor.reshape(self._count, *tensor.shape[self._dims :])
        return flat if self._scored is None else flat.index_select(0, self._scored)

    def result(self, tensor: Tensor | None) -> Any:
        """The tensor to fill in place of this contiguous result."""
        if tensor is None:
            return None
        flat = tensor.view(self._count, *tensor.shape[self._dims :])
        if self._scored is None:
            return flat
        compact = flat.new_empty((len(self._scored), *flat.shape[1:]))
        self._pending.append((flat, compact))
        return compact

    def __enter__(self) -> "Tokens":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None and self._scored is not None:
            for flat, compact in self._pending:
                flat.zero_().index_copy_(0, self._scored, compact)
