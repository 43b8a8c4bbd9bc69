"""Where the rotary kernel finds a tile, in a tensor that is too large to rotate in a test."""

import pytest
import torch

tl = pytest.importorskip("triton.language")

from liger_ops.devices import profile_of  # noqa: E402
from liger_ops.kernels.rotary import plans, rotary_math  # noqa: E402
from liger_ops.kernels.runtime.launch import kernel  # noqa: E402


@kernel
def _batch_of_tile(BATCH, tile, n_rows, seq, T: tl.constexpr, HEADS: tl.constexpr):
    place, _ = rotary_math.locate_heads(tile, n_rows, seq, HEADS, T)
    tl.store(BATCH, tl.max(place[0]))


def test_rows_past_2_to_the_31(kernels, device):
    T = plans.rope(profile_of(device), 2, 1, 2)
    batch = torch.zeros(1, dtype=torch.int64, device=device)
    _batch_of_tile(device, 1, (batch, 2**32 // T.rows, 2**33, 2**20), T, plans.head_groups(1, T))
    assert batch.item() == 2**12
