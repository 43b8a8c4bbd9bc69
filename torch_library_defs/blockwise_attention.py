"""Attention inside documents in plain PyTorch, a block of queries at a time.

A block meets only the keys that `max_seqlen` and the window let it reach. So memory does not grow
with the square of the batch, and nothing has to read `cu_seqlens` on the host.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .core.precision import compute_dtype

# The scores of one block, over all heads: 128 MiB in fp32.
_BLOCK_SCORES = 2**25
_FEWEST_QUERIES, _MOST_QUERIES = 16, 512


class Attention(NamedTuple):
    """The arguments of `varlen_attention`."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens: Tensor
    max_seqlen: int
    causal: bool
    window: int | None
    scale: float | None
    sinks: Tensor | None
    padding: Tensor | None

    @property
    def softmax_scale(self) -> float:
        return max(self.q.shape[-1], 1) ** -0.5 if self.scale is None else self.scale

    def is_key(self) -> Tensor:
        every = torch.ones(self.q.shape[0], dtype=torch.bool, device=self.q.device)
        return every if self.padding is None else every.index_fill(0, self.padding.long(), False)


class _Block(NamedTuple):
    queries: slice
    keys: slice
    visible: Tensor


def _blocks(call: Attention) -> Iterator[_Block]:
    tokens, heads = call.q.shape[:2]
    reach = max(min(call.max_seqlen, call.window or tokens, tokens) - 1, 0)
    ahead = 0 if call.causal else reach
    fitting = _BLOCK_SCORES // (max(heads, 1) * (reach + ahead + _MOST_QUERIES))
    step = min(max(fitting, _FEWEST_QUERIES), _MOST_QUERIES)
    positions = torch.arange(tokens, device=call.q.device, dtype=torch.int32)
    documents = torch.searchsorted(call.cu_seqlens.contiguous(), positions, right=True)
    key_documents = documents if call.padding is None else documents * call.is_key()
    # With no tokens, one empty block gives the results their shapes.
    for start in range(0, max(tokens, 1), step):
        queries = slice(start, min(start + step, tokens))
        keys = slice(max(start - reach, 0), min(queries.stop + ahead, tokens))
        distance = positions[queries, None] - positions[keys]
        near = (distance <= reach) & (distance >= -ahead)
        yield _Block(queries, keys, near & (documents[queries, None] == key_documents[keys]))


def _grouped(call: Attention, rows: Tensor) -> Tensor:
    """`[T, Hq, D]` as `[Hk, Hq / Hk, T, D]`, in the dtype of the arithmetic."""
    key_heads = call.k.shape[1]
    groups = (key_heads, rows.shape[1] // max(key_heads, 1))
    return rows.to(compute_dtype(rows)).transpose(0, 1).unflatten(0, groups)


def _ungrouped(groups: Tensor) -> Tensor:
    return groups.flatten(0, 1).transpose(0, 1)


def _probabilities(
    call: Attention, block: _Block, q: Tensor, k: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The softmax's weights on the keys and on the sink, and its log-sum-exp."""
    scores = (q @ k.mT * call.softmax_scale).masked_fill(~block.visible, -torch.inf)
    sink = scores.new_full((), -torch.inf)
    if call.sinks is not None:
        sink = call.sinks.to(scores.dtype).reshape(*q.shape[:2], 1, 1)
    # A query that sees nothing gives all of its weight to a stand-in sink, and so results in 0.
    sees_nothing = ~block.visible.any(-1, keepdim=True) & (sink == -torch.inf)
    sink = torch.where(sees_nothing, 0, sink).expand(*scores.shape[:-1], 1)
    logits = torch.cat((scores, sink), -1)
    weights = logits.softmax(-1)
    lse = logits.detach().amax(-1, True) - weights.detach().amax(-1, True).log()
    return weights[..., :-1], weights[..., -1:], lse.masked_fill(sees_nothing, torch.inf)


def forward(call: Attention) -> tuple[Tensor, Tensor]:
    """The result and `[Hq, T]` log-sum-exps, which are +inf where there is nothing to sum."""
    results, sums = [], []
    with torch.autocast(call.q.device.type, enabled=False):
        for block in _blocks(call):
            q = _grouped(call, call.q[block.queries])
            k, v = (_grouped(call, rows[block.keys]) for rows in (call.k, call.v))
            weights, _, lse = _probabilities(call, block, q, k)
            results.append(_ungrouped(weights @ v).to(call.q.dtype))
            sums.append(lse.squeeze(-1).flatten(0, 1))
    return torch.cat(results).contiguous(), torch.cat(sums, 1)


def backward(results: tuple[Tensor | None, ...], grad: Tensor, call: Attention) -> None:
    """Fills the gradients of q, k, v and the sinks. Autograd would keep every block's weights."""
    grad_q, *summed = results
    wide = compute_dtype(call.q)
    sums = [None if result is None else torch.zeros_like(result, dtype=wide) for result in summed]
    sum_k, sum_v, sum_sinks = sums
    with torch.autocast(call.q.device.type, enabled=False):
        for block in _blocks(call):
            q, upstream = (_grouped(call, rows[block.queries]) for rows in (call.q, grad))
            k, v = (_grouped(call, rows[block.keys]) for rows in (call.k, call.v))
            weights, sink_weights, _ = _probabilities(call, block, q, k)
            if sum_v is not None:
                sum_v[block.keys] += (weights.mT @ upstream).sum(1).transpose(0, 1)
            grad_weights = upstream @ v.mT
            mean = (weights * grad_weights).sum(-1, keepdim=True)
            grad_scores = grad_weights.sub_(mean).mul_(weights).mul_(call.softmax_scale)
            if grad_q is not None:
                grad_q[block.queries] = _ungrouped(grad_scores @ k)
            if sum_k is not None:
                sum_k[block.keys] += (grad_scores.mT @ q).sum(1).transpose(0, 1)
            if sum_sinks is not None:
                sum_sinks -= (sink_weights * mean).sum((2, 3)).flatten()
    for result, total in zip(summed, sums, strict=True):
        if result is not None and total is not None:
            result.copy_(total)
