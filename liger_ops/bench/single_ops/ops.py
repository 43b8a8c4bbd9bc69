"""One record per op: its inputs, its PyTorch forms, and the fewest bytes that it must move."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_ops.bench.single_ops import formulas

Shape = tuple[int, ...]


class Maker:
    """Makes random inputs directly on the device."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype).normal_(mean, std)

    def leaf(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return self.normal(*shape, mean=mean, std=std).requires_grad_()

    def norm_weight(self, width: int) -> Tensor:
        return self.leaf(width, mean=1.0, std=0.1)

    def labels(self, count: int, classes: int) -> Tensor:
        return torch.randint(classes, (count,), device=self.device)

    def angles(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device) * math.tau

    def rotary_tables(self, *shape: int) -> list[Tensor]:
        """cos and sin, with equal halves as in real models: some peers read only the first."""
        angles = self.angles(*shape[:-1], shape[-1] // 2).tile(2)
        return [angles.cos().to(self.dtype), angles.sin().to(self.dtype)]

    def q_and_k(self, shape: Shape) -> list[Tensor]:
        """q and k as attention makes them: `[B,H,S,D]` views of `[B,S,H,D]` projections."""
        batch, length, q_heads, k_heads, size = shape
        return [
            self.normal(batch, length, heads, size).transpose(1, 2).requires_grad_()
            for heads in (q_heads, k_heads)
        ]


def _rms_norm_inputs(make: Maker, shape: Shape) -> list[Any]:
    _, width = shape
    return [make.leaf(*shape), make.norm_weight(width)]


def _layer_norm_inputs(make: Maker, shape: Shape) -> list[Any]:
    _, width = shape
    return [make.leaf(*shape), make.norm_weight(width), make.leaf(width, std=0.1)]


def _poly_norm_inputs(make: Maker, shape: Shape) -> list[Any]:
    return [make.leaf(*shape), make.norm_weight(3), make.leaf(std=0.1)]


def _add_rms_norm_inputs(make: Maker, shape: Shape) -> list[Any]:
    _, width = shape
    return [make.leaf(*shape), make.leaf(*shape), make.norm_weight(width)]


def _gated_inputs(make: Maker, shape: Shape) -> list[Any]:
    return [make.leaf(*shape), make.leaf(*shape)]


def _rope_inputs(make: Maker, shape: Shape) -> list[Any]:
    _, length, _, _, size = shape
    return [*make.q_and_k(shape), *make.rotary_tables(1, length, size)]


def _qk_norm_rope_inputs(make: Maker, shape: Shape) -> list[Any]:
    _, length, _, _, size = shape
    q, k = make.q_and_k(shape)
    q_weight, k_weight = make.norm_weight(size), make.norm_weight(size)
    return [q, k, q_weight, k_weight, *make.rotary_tables(1, length, size)]


def _mrope_inputs(make: Maker, shape: Shape) -> list[Any]:
    batch, length, _, _, size = shape
    spatial = 3 * size // 16  # Qwen2-VL's proportions: 16, 24, 24 for heads of 128
    sections = [size // 2 - 2 * spatial, spatial, spatial]
    return [*make.q_and_k(shape), *make.rotary_tables(3, batch, length, size), sections]


def _llama4_inputs(make: Maker, shape: Shape) -> list[Any]:
    batch, length, q_heads, k_heads, size = shape
    angles = make.angles(1, length, size // 2)
    q, k = (make.leaf(batch, length, heads, size) for heads in (q_heads, k_heads))
    return [q, k, torch.view_as_complex(torch.stack((angles.cos(), angles.sin()), dim=-1))]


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


def _passes(forward: int, backward: int) -> Callable[[Shape], tuple[int, int]]:
    """Traffic of an op that reads or writes that many tensors of its main input's size."""

    def traffic(shape: Shape) -> tuple[int, int]:
        if len(shape) == 5:  # q and k count as one tensor
            batch, length, q_heads, k_heads, size = shape
            shape = (batch, length, q_heads + k_heads, size)
        return forward * math.prod(shape), backward * math.prod(shape)

    return traffic


def _embedding_traffic(shape: Shape) -> tuple[int, int]:
    """Forward copies a row for each token. Backward reads as many, and writes the whole table."""
    vocabulary, hidden, tokens = shape
    return 2 * tokens * hidden, (tokens + vocabulary) * hidden


@dataclass(frozen=True)
class Op:
    dims: str
    """What the numbers of a shape mean."""
    inputs: Callable[[Maker, Shape], list[Any]]
    """Arguments for `liger_ops.<name>`, which every peer takes too."""
    eager: Callable[..., Any]
    """The formula in plain PyTorch, which every implementation is checked against."""
    traffic: Callable[[Shape], tuple[int, int]] | None
    """Elements moved forward and backward, tables and norm weights aside. None if GEMM-bound."""
    aten: Callable[..., Any] | None = None
    """PyTorch's built-in op, where the formula does not already call it."""
    results: int = 1
    """How many tensors the op returns."""
    heads_first: bool = False
    """Whether the results are `[B,H,S,D]` views of `[B,S,H,D]` memory."""
    row_args: tuple[str, ...] = ()
    """For a loss that is a mean over rows, the arguments of `eager` that have those rows."""


_ROWS = "ROWSxWIDTH"
_HEADS = "BATCHxLENGTHxQ_HEADSxK_HEADSxHEAD_SIZE"

OPS = {
    "rms_norm": Op(
        _ROWS,
        _rms_norm_inputs,
        formulas.rms_norm,
        _passes(forward=2, backward=3),
        aten=formulas.aten_rms_norm,
    ),
    "layer_norm": Op(
        _ROWS,
        _layer_norm_inputs,
        formulas.layer_norm,
        _passes(forward=2, backward=3),
    ),
    "poly_norm": Op(
        _ROWS,
        _poly_norm_inputs,
        formulas.poly_norm,
        _passes(forward=2, backward=3),
    ),
    "fused_add_rms_norm": Op(
        _ROWS,
        _add_rms_norm_inputs,
        formulas.fused_add_rms_norm,
        # Backward reads the sum and two gradients, and writes one gradient for x and residual.
        _passes(forward=4, backward=4),
        aten=formulas.aten_fused_add_rms_norm,
        results=2,
    ),
    "swiglu": Op(_ROWS, _gated_inputs, formulas.swiglu, _passes(forward=3, backward=5)),
    "geglu": Op(_ROWS, _gated_inputs, formulas.geglu, _passes(forward=3, backward=5)),
    "rope": Op(
        _HEADS,
        _rope_inputs,
        formulas.rope,
        _passes(forward=2, backward=2),
        results=2,
        heads_first=True,
    ),
    "qwen2vl_mrope": Op(
        _HEADS,
        _mrope_inputs,
        formulas.qwen2vl_mrope,
        _passes(forward=2, backward=2),
        results=2,
        heads_first=True,
    ),
    "llama4_rope": Op(
        _HEADS, _llama4_inputs, formulas.llama4_rope, _passes(forward=2, backward=2), results=2
    ),
    "qk_norm_rope": Op(
        _HEADS,
        _qk_norm_rope_inputs,
        formulas.qk_norm_rope,
        _passes(forward=2, backward=3),
        results=2,
        heads_first=True,
    ),
    "embedding": Op(
        "VOCABULARYxHIDDENxTOKENS",
        _embedding_inputs,
        formulas.embedding,
        _embedding_traffic,
    ),
    "tvd": Op(
        "ROWSxVOCABULARY",
        _tvd_inputs,
        formulas.tvd,
        _passes(forward=2, backward=3),
        row_args=("p", "q"),
    ),
    "cross_entropy": Op(
        "ROWSxVOCABULARY",
        _cross_entropy_inputs,
        formulas.cross_entropy,
        _passes(forward=1, backward=2),
        aten=F.cross_entropy,
        row_args=("logits", "target"),
    ),
    "fused_linear_cross_entropy": Op(
        "TOKENSxHIDDENxVOCABULARY",
        _lm_head_inputs,
        formulas.fused_linear_cross_entropy,
        traffic=None,
        aten=formulas.aten_linear_cross_entropy if hasattr(F, "linear_cross_entropy") else None,
        row_args=("x", "target"),
    ),
}
