"""The tokens that a fused loss works on, as one flat list: all, or only those with a target.

Ignored tokens are dropped inside the op, so their count, which depends on data, never reaches a
compiled graph.
"""

from typing import Any

import torch
from torch import Tensor


def _can_count(kept: Tensor) -> bool:
    """Counting tokens waits for the device, which a CUDA graph cannot do."""
    return not (kept.is_cuda and torch.cuda.is_current_stream_capturing())


def _scored_indices(kept: Tensor) -> Tensor | None:
    """The indices of the tokens that are kept, or None if all are."""
    scored = kept.nonzero()[:, 0]
    return None if len(scored) == len(kept) else scored


class Tokens:
    """A context for tensors that begin with the dimensions of `kept`. None passes through.

    When it ends, results are written to their tokens' places, and their `fill` to the others.
    """

    def __init__(self, kept: Tensor, skip_ignored: bool) -> None:
        self._count, self._dims, self._kept = kept.numel(), kept.dim(), kept.reshape(-1)
        self._skips = skip_ignored and _can_count(kept)
        self._scored = _scored_indices(self._kept) if self._skips else None
        self._pending: list[tuple[Tensor, Tensor, int]] = []

    def kept(self) -> Tensor | None:
        """Flags the tokens that have a target, or is None if the others were dropped."""
        return None if self._skips else self._kept

    def input(self, tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        flat = tensor.reshape(self._count, *tensor.shape[self._dims :])
        return flat if self._scored is None else flat.index_select(0, self._scored)

    def result(self, tensor: Tensor | None, fill: int = 0) -> Any:
        """The tensor to fill in place of this contiguous result."""
        if tensor is None:
            return None
        flat = tensor.view(self._count, *tensor.shape[self._dims :])
        if self._scored is None:
            return flat
        compact = flat.new_empty((len(self._scored), *flat.shape[1:]))
        self._pending.append((flat, compact, fill))
        return compact

    def __enter__(self) -> "Tokens":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None and self._scored is not None:
            for flat, compact, fill in self._pending:
                flat.fill_(fill).index_copy_(0, self._scored, compact)
