"""Attention. Here `width` is the size of a head."""

import itertools

import torch

from tests.support.inputs import BF16, F16, F32
from tests.support.records.record import (
    Bad,
    OddShape,
    OpRecord,
    as_integers,
    narrower,
    upcast,
)


def varlen_attention(
    q, k, v, cu_seqlens, max_seqlen, causal=True, window=None, scale=None, sinks=None, padding=None
):
    """As model code writes eager attention, one document at a time."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    # An empty first piece gives every input a gradient, even when there is no document.
    results = [(q + k + v + (0 if sinks is None else sinks.sum()))[:0]]
    for start, end in itertools.pairwise(cu_seqlens.tolist()):
        positions = torch.arange(start, end, device=q.device)
        distance = positions[:, None] - positions
        visible = distance >= 0 if causal else distance == distance
        if window is not None:
            visible = visible & (distance.abs() < window)
        if padding is not None:
            visible = visible & ~(positions[:, None] == padding).any(1)
        scores = upcast(torch.einsum("ihd,jhd->hij", q[start:end], k[start:end]) * scale)
        scores = torch.where(visible, scores, -1e30)
        if sinks is not None:
            column = sinks.to(scores.dtype)[:, None, None].expand(-1, end - start, 1)
            scores = torch.cat([scores, column], -1)
        weights = (scores.softmax(-1)[..., : end - start] * visible).to(q.dtype)
        results.append(torch.einsum("hij,jhd->ihd", weights, v[start:end]))
    return torch.cat(results).to(q.dtype)


def _sample_varlen_attention(
    maker, batch, seq, width, heads, with_sinks, padded, longest=150, **options
):
    """Each row holds a short document, an empty one, and then documents of `longest` tokens."""
    tokens, longest = batch * seq, min(seq, longest)
    cuts = [0, longest // 3, *range(longest // 3, seq, longest or 1)]
    offsets = torch.tensor([row * seq + cut for row in range(batch) for cut in cuts] + [tokens])
    row_ends = torch.arange(1, batch + 1) * seq - 1
    padding = {"ends": row_ends, "anywhere": torch.arange(0, tokens, 3)}.get(padded)
    q, k, v = (maker.activation(tokens, count, width) for count in (*heads, heads[1]))
    if k.stride(0) == 0:  # With equal keys or values, the gradient of q is only rounding error.
        k, v = (x + maker.activation(x.numel()).view(x.shape) for x in (k, v))
    return dict(
        q=q,
        k=k,
        v=v,
        cu_seqlens=maker.place(offsets, torch.int32),
        max_seqlen=longest,
        sinks=maker.param(heads[0]) if with_sinks else None,
        padding=None if padding is None or not tokens else maker.place(padding, torch.int64),
        **options,
    )


def _is_log_sum_exp(tensor, arguments):
    tokens, heads, _ = arguments["q"].shape
    return tensor.shape == (heads, tokens)


VARLEN_ATTENTION = OpRecord(
    formula=varlen_attention,
    build=_sample_varlen_attention,
    options={
        "width": (16, 8, 64, 6),
        "heads": ((4, 2), (3, 3), (6, 2), (4, 2), (2, 2), (5, 1)),
        "causal": (True, True, True, False, False),
        "window": (None, 2, 3),
        "scale": (None, 0.3),
        "with_sinks": (True, False, True, False, False),
        "padded": (None, None, "ends", "anywhere", None, "ends"),
    },
    per_token=("q", "k", "v"),
    bad=(
        Bad("q", as_integers, TypeError),
        Bad("k", narrower),
        Bad("k", lambda k: k.double(), TypeError),
        Bad("v", lambda v: v[1:]),
        Bad("cu_seqlens", as_integers, TypeError),
        Bad("cu_seqlens", lambda offsets: offsets[:0]),
        Bad("max_seqlen", -1),
        Bad("scale", float("nan")),
        Bad("sinks", narrower),
        Bad("window", 0),
    ),
    schemas="""
        varlen_attention(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens, SymInt max_seqlen,
            bool causal=True, SymInt? window=None, float? scale=None, Tensor? sinks=None,
            Tensor? padding=None) -> Tensor
        varlen_attention_forward(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens, SymInt max_seqlen,
            bool causal=True, SymInt? window=None, float? scale=None, Tensor? sinks=None,
            Tensor? padding=None) -> (Tensor, Tensor)
        varlen_attention_backward(Tensor grad, int needs, Tensor out, Tensor lse, Tensor q,
            Tensor k, Tensor v, Tensor cu_seqlens, SymInt max_seqlen, bool causal=True,
            SymInt? window=None, float? scale=None, Tensor? sinks=None, Tensor? padding=None)
            -> (Tensor?, Tensor?, Tensor?, Tensor?)
    """,
    shardings={"heads": {"q": 1, "k": 1, "v": 1, "sinks": 0}},
    odd_shapes=(
        OddShape(BF16, "packed", 3, 211, width=72, window=37),
        OddShape(F16, "unaligned", 45, 7, width=8, padded="ends"),
        OddShape(F32, "shifted", 3, 7, width=6, padded="anywhere"),
    ),
    many_tiles=(dict(seq=1400, width=8, longest=2),),
    full_tiles=({},),
    rowwise=False,
    gemm=True,
    rounds_like="q",
    vmap_loops=True,  # Its rows attend to each other.
    saves_result=0,
    may_save=_is_log_sum_exp,
)
