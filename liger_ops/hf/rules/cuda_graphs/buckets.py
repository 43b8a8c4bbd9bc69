"""Rounds a batch's sizes up, so that a few CUDA graphs serve batches of any shape.

The tokens that this adds are called filler. They form a document of their own, and no loss reads
them, so their gradients are zero.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch.nn.functional as F

from ..attention.runtime import VarlenLayout

# Counts are rounded up to so many binary digits. Four give eight buckets in each doubling.
_TOKEN_DIGITS, _DOCUMENT_DIGITS = 4, 2
# Matrix products work on tiles of about this many tokens anyway.
_LEAST_STEP = 128


def _step(count: int, digits: int) -> int:
    return 1 << max(count.bit_length() - digits, 0)


class Batch(NamedTuple):
    """What the layers get. It has no layout if attention takes a dense mask, or none."""

    rows: int
    length: int
    layout: VarlenLayout | None

    @property
    def tokens(self) -> int:
        return self.rows * self.length

    def shape(self) -> Hashable:
        """All that a graph is specialised on."""
        if self.layout is None:
            return self.rows, self.length
        offsets, longest, _, fully_masked = self.layout
        return self.rows, self.length, offsets.shape[0], longest, fully_masked is None

    def is_uniform(self) -> bool:
        """Whether all documents have one length, for which attention has a faster kernel."""
        layout = self.layout
        return layout is None or (layout.cu_seqlens.shape[0] - 1) * layout.max_seqlen == self.tokens

    def in_bucket(self, at_least: int = 0) -> "Batch":
        """For one row with a layout."""
        assert self.layout is not None
        offsets, longest, _, masked = self.layout
        wanted = max(self.length, at_least)
        step = max(_step(wanted - 1, _TOKEN_DIGITS), _LEAST_STEP)
        filler = wanted + -wanted % step - self.length
        # The first added document is the filler, and any others are empty.
        documents = offsets.shape[0]
        added = 1 + -documents % _step(documents, _DOCUMENT_DIGITS)
        layout = VarlenLayout(
            F.pad(offsets, (0, added), value=self.length + filler),
            1 << (max(longest, step, filler) - 1).bit_length(),
            fully_masked=None if masked is None else F.pad(masked, (0, filler)),
        )
        return Batch(1, self.length + filler, layout)
