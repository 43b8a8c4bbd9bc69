"""The embedding lookup."""

import torch
import torch.nn.functional as F

from tests.support.inputs import BF16, F32
from tests.support.records.record import (
    WIDTHS,
    Bad,
    OddShape,
    OpRecord,
    as_floats,
    by_token,
    upcast,
)


def embedding(weight, indices, padding_idx=None):
    if weight.shape[1] == 0:  # F.embedding's backward faults on a GPU
        return weight[indices]
    # Upcast, because eager sums 16-bit gradients in 16 bits on a CPU, which would excuse anything.
    return F.embedding(indices, upcast(weight), padding_idx).to(weight.dtype)


def _sample_embedding(maker, batch, seq, width, rows, index_dtype, **options):
    weight = maker.activation(rows, width)
    return dict(
        weight=weight, indices=maker.indices(batch, seq, size=rows, dtype=index_dtype), **options
    )


EMBEDDING = OpRecord(
    formula=embedding,
    build=_sample_embedding,
    options={
        "width": WIDTHS,
        "rows": (11, 3),
        "index_dtype": (torch.int64, torch.int64, torch.int32),
        "padding_idx": (None, 1, -1),
    },
    per_token=("indices",),
    bad=(
        Bad("weight", lambda w: w[0]),
        Bad("indices", as_floats, TypeError),
        Bad("padding_idx", 11),
    ),
    schemas="""
        embedding(Tensor weight, Tensor indices, SymInt? padding_idx=None) -> Tensor
        embedding_backward(Tensor grad, Tensor indices, SymInt num_embeddings,
            SymInt? padding_idx=None) -> Tensor
    """,
    shardings={**by_token("indices"), "columns": {"weight": 1}},
    odd_shapes=(
        OddShape(BF16, "contiguous", 3, 67, width=7, rows=3, padding_idx=1),
        OddShape(F32, "unaligned", 3, 7, width=5121, rows=37, index_dtype=torch.int32),
    ),
    many_tiles=(dict(seq=67, width=4100, rows=3),),
    indices="indices",
    may_be_plain=("indices",),
)
