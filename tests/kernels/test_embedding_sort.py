"""Embedding's backward where its keys span several chunks, and its runs several spans."""

import pytest
import torch

pytest.importorskip("triton")

from liger_ops.kernels.embedding import plans, sort
from liger_ops.kernels.embedding.backward import SPAN, backward


def test_the_sort_is_stable_across_chunks(kernels, device):
    generator = torch.Generator().manual_seed(0)
    indices = torch.randint(50, (2 * plans.CHUNK + 7,), generator=generator).to(device)
    keys, order, marks = sort.sort_indices(indices, 1500)
    expected = indices.sort(stable=True)
    assert torch.equal(keys.long(), expected.values)
    assert torch.equal(order.long(), expected.indices)
    assert marks.tolist() == [0] * 1500


@pytest.mark.parametrize("most_merged", [0, 1000], ids=["radix", "merged"])
def test_runs_begin_and_end_anywhere_in_a_span(kernels, device, monkeypatch, most_merged):
    monkeypatch.setattr(sort, "_MOST_MERGED", most_merged)
    span, padding_row = SPAN.value, 5
    # The last run is out of range, which only the forward pass asserts on.
    lengths = torch.tensor([span, 0, span - 1, 2, 2 * span - 1, span + 3, 1, 0, span, 2])
    indices = torch.repeat_interleave(lengths).flip(0).to(device)
    grad = torch.arange(len(indices) * 3.0, device=device).reshape(-1, 3)
    grad[indices == padding_row] = torch.nan
    expected = grad.new_zeros(10, 3).index_add_(0, indices, grad)
    expected[padding_row], expected[9] = 0, -1
    table = torch.full_like(expected, -1)
    backward(table[:9], grad, indices, 9, padding_row)
    assert torch.equal(table, expected)
