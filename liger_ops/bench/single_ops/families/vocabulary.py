"""The ops that span a vocabulary: the embedding and the losses."""

from typing import Any

import torch
import torch.nn.functional as F

from liger_ops.bench.single_ops import formulas
from liger_ops.bench.single_ops.record import (
    Case,
    Maker,
    Op,
    Shape,
    passes,
    peer,
    scaled,
)


def _embedding_inputs(make: Maker, shape: Shape) -> list[Any]:
    vocabulary, hidden, tokens = shape
    # Zipf's law: as in text, a few ids take much of the gradient.
    frequency = 1.0 / (torch.randperm(vocabulary, device=make.device) + 1)
    return [make.leaf(vocabulary, hidden), torch.multinomial(frequency, tokens, replacement=True)]


def _tvd_inputs(make: Maker, shape: Shape) -> list[Any]:
    _, vocabulary = shape
    p, q = (make.normal(*shape).softmax(-1) for _ in range(2))
    # Break the ties, which are common in 16 bits, because peers pick different subgradients there.
    q.add_(p == q, alpha=1 / vocabulary)
    return [p.requires_grad_(), q]


def _cross_entropy_inputs(make: Maker, shape: Shape) -> list[Any]:
    rows, vocabulary = shape
    return [make.leaf(rows, vocabulary), make.labels(rows, vocabulary)]


def _lm_head_inputs(make: Maker, shape: Shape) -> list[Any]:
    tokens, hidden, vocabulary = shape
    weight = make.leaf(vocabulary, hidden, std=hidden**-0.5)
    return [make.leaf(tokens, hidden), weight, make.labels(tokens, vocabulary)]


def _embedding_traffic(shape: Shape) -> tuple[int, int]:
    """Forward copies a row for each token. Backward reads as many, and writes the whole table."""
    vocabulary, hidden, tokens = shape
    return 2 * tokens * hidden, (tokens + vocabulary) * hidden


def _embedded_shape(shape: Shape) -> Shape:
    _, hidden, tokens = shape
    return tokens, hidden


OPS = {
    "embedding": Op(
        "VOCABULARYxHIDDENxTOKENS",
        _embedding_inputs,
        formulas.embedding,
        _embedding_traffic,
        liger_kernel=peer("LigerEmbeddingFunction"),
        result_shape=_embedded_shape,
    ),
    "tvd": Op(
        "ROWSxVOCABULARY",
        _tvd_inputs,
        formulas.tvd,
        passes(forward=2, backward=3),
        row_args=("p", "q"),
        liger_kernel=peer("liger_tvd", reduction="batchmean"),
    ),
    "cross_entropy": Op(
        "ROWSxVOCABULARY",
        _cross_entropy_inputs,
        formulas.cross_entropy,
        passes(forward=1, backward=2),
        aten=F.cross_entropy,
        row_args=("logits", "target"),
        liger_kernel=peer("liger_cross_entropy"),
    ),
    "fused_linear_cross_entropy": Op(
        "TOKENSxHIDDENxVOCABULARY",
        _lm_head_inputs,
        formulas.fused_linear_cross_entropy,
        traffic=None,
        aten=formulas.aten_linear_cross_entropy if hasattr(F, "linear_cross_entropy") else None,
        row_args=("x", "target"),
        liger_kernel=peer("liger_fused_linear_cross_entropy"),
    ),
}

# Qwen2.5-0.5B, Gemma 3 1B, Llama 3.2 1B, Qwen3-4B, gpt-oss, Qwen2.5-7B and Llama 2 13B.
_EMBEDDINGS = (
    *((151936, 896, 8192), (262144, 1152, 16384), (128256, 2048, 8192), (151936, 2560, 12000)),
    *((201088, 2880, 8192), (152064, 3584, 16384), (32000, 5120, 16384)),
)

SUITES = {
    "ops": [
        Case("embedding", (128256, 4096, 16384)),
        Case("tvd", (4096, 128256)),
        Case("cross_entropy", (4096, 128256)),
    ],
    "head": [
        Case("fused_linear_cross_entropy", (8192, 2048, 128256)),
        Case("fused_linear_cross_entropy", (8192, 4096, 128256)),
        Case("fused_linear_cross_entropy", (8192, 1152, 262144)),
        Case("fused_linear_cross_entropy", (32768, 4096, 128256)),
    ],
    "sweep": [
        *(Case("embedding", shape) for shape in _EMBEDDINGS),
        *scaled("tvd", (2048, 32000)),
        *scaled("cross_entropy", (2048, 32000)),
    ],
}
