"""Where the rotary kernels find a tile, in tensors that are too large to rotate in a test."""

from dataclasses import replace

import pytest
import torch

tl = pytest.importorskip("triton.language")

from liger_ops.devices import profile_of  # noqa: E402
from liger_ops.kernels.rotary import head_rows, plans  # noqa: E402
from liger_ops.kernels.runtime.launch import kernel  # noqa: E402


@kernel
def _first_places(
    PLACES, first, n_rows, seq, reciprocal, shift, stream_bits, T: tl.constexpr, HEADS: tl.constexpr
):
    order, at = (seq, reciprocal, shift, stream_bits), tl.program_id(0)
    place, _live, _piece = head_rows.locate(first + at, n_rows, order, T, HEADS, 1)
    tl.store(PLACES + 2 * at, tl.max(place[0]))
    tl.store(PLACES + 2 * at + 1, tl.max(place[1]))


def places(device, batch, seq, first, count, shared_table=False):
    """The batch index and the position in some slots, with one token to a tile."""
    T = replace(plans.rope(profile_of(device), 2, 1, 2), rows=1)
    found = torch.zeros(count, 2, dtype=torch.int64, device=device)
    order = head_rows.token_order(batch, seq, 1, (None, 0 if shared_table else 1))
    (heads,) = head_rows.head_groups(T, (1,), ())
    _first_places(device, count, (found, first, batch * seq, *order), T, heads)
    return [tuple(place) for place in found.tolist()]


@pytest.mark.parametrize("tokens", [2**30 - 1, 2**31 - 1, 2**33])
@pytest.mark.parametrize("seq", [1, 7, 2**15 + 1, 2**20, 2**29 + 1])
def test_the_last_sequences_of_many_tokens(kernels, device, tokens, seq):
    batch = tokens // seq
    first = max((batch - 1) * seq - 1, 0)
    expected = [divmod(token, seq) for token in (first, first + 1)]
    assert places(device, batch, seq, first, 2) == expected
    assert places(device, batch, seq, batch * seq - 1, 1) == [(batch - 1, seq - 1)]


def test_sequences_that_share_a_table_take_turns(kernels, device):
    batch, seq = 2, 2 * head_rows._TURN.value + 3
    found = places(device, batch, seq, 0, batch * seq, shared_table=True)
    assert found != sorted(found)
    assert sorted(found) == [divmod(token, seq) for token in range(batch * seq)]
