"""What a layer of experts computes, in differentiable PyTorch."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .core.precision import compute_dtype
from .core.torch_internals import has_readable_values

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu_squared")


class Gate(NamedTuple):
    """The step between an expert's two projections."""

    activation: str = "silu"
    gated: bool = True
    interleaved: bool = False
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0


class Projection(NamedTuple):
    """One linear map for each expert. The weight is `[E, outputs, inputs]`, often as a view."""

    weight: Tensor
    bias: Tensor | None
    lora_a: Tensor | None
    lora_b: Tensor | None
    lora_scale: float


class Experts(NamedTuple):
    """The arguments of `moe_experts`, less those of its `Gate`."""

    x: Tensor
    gate_up: Tensor
    down: Tensor
    top_k_index: Tensor
    top_k_weights: Tensor
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    transposed: bool = False
    gate_up_lora_a: Tensor | None = None
    gate_up_lora_b: Tensor | None = None
    gate_up_lora_scale: float = 1.0
    down_lora_a: Tensor | None = None
    down_lora_b: Tensor | None = None
    down_lora_scale: float = 1.0

    def projections(self) -> tuple[Projection, Projection]:
        first, second = self.gate_up, self.down
        if self.transposed:
            first, second = first.mT, second.mT
        first_lora = self.gate_up_lora_a, self.gate_up_lora_b, self.gate_up_lora_scale
        second_lora = self.down_lora_a, self.down_lora_b, self.down_lora_scale
        return (
            Projection(first, self.gate_up_bias, *first_lora),
            Projection(second, self.down_bias, *second_lora),
        )


def _activation(x: Tensor, gate: Gate) -> Tensor:
    if gate.activation == "silu":
        return F.silu(x) if gate.alpha == 1 else x * torch.sigmoid(gate.alpha * x)
    if gate.activation == "relu_squared":
        return F.relu(x).square()
    return F.gelu(x, approximate="tanh" if gate.activation == "gelu_tanh" else "none")


def activate(preactivation: Tensor, gate: Gate) -> Tensor:
    wide = preactivation.to(compute_dtype(preactivation))
    if not gate.gated:
        return _activation(wide, gate).to(preactivation.dtype)
    half = wide.shape[-1] // 2
    if gate.interleaved:
        gates, ups = wide[..., ::2], wide[..., 1::2]
    else:
        gates, ups = wide[..., :half], wide[..., half:]
    if gate.limit is not None:
        gates, ups = gates.clamp(max=gate.limit), ups.clamp(-gate.limit, gate.limit)
    return (_activation(gates, gate) * (ups + gate.up_offset)).to(preactivation.dtype)


def _by_expert(projection: Projection) -> Iterator[Projection]:
    """Unbinding builds each gradient once, where indexing would build it for every expert."""
    count = projection.weight.shape[0]
    parts = [part.unbind() if isinstance(part, Tensor) else [part] * count for part in projection]
    return map(Projection._make, zip(*parts, strict=True))


def _project(x: Tensor, projection: Projection) -> Tensor:
    """One expert's map, with the sum of its terms left in fp32 or wider."""
    weight, bias, lora_a, lora_b, lora_scale = projection
    total = F.linear(x, weight).to(compute_dtype(x, bias))
    if lora_a is not None and lora_b is not None:
        total = total + F.linear(F.linear(x, lora_a), lora_b).to(total.dtype) * lora_scale
    return total if bias is None else total + bias


def forward(call: Experts, gate: Gate) -> tuple[Tensor, Tensor]:
    """The result, and the preactivation of each pair of a token and one of its experts."""
    *leading, top_k = call.top_k_index.shape
    index, x = call.top_k_index.flatten(), call.x
    tokens = x.unsqueeze(0).flatten(0, -2)
    # Where the routing cannot be read, every expert takes every pair and keeps its own.
    is_readable = has_readable_values(index)
    all_pairs = torch.arange(index.shape[0], device=x.device)
    pairs, preactivations, outputs = [], [], []
    for expert, (first, second) in enumerate(
        zip(*map(_by_expert, call.projections()), strict=True)
    ):
        own = all_pairs[index == expert] if is_readable else all_pairs
        inputs = tokens.index_select(0, own // max(top_k, 1))
        preactivation = _project(inputs, first).to(x.dtype)
        output = _project(activate(preactivation, gate), second)
        if not is_readable:
            is_own = (index == expert)[:, None]
            preactivation, output = preactivation.where(is_own, 0), output.where(is_own, 0)
        pairs.append(own)
        preactivations.append(preactivation)
        outputs.append(output)

    def by_pair(parts: list[Tensor]) -> Tensor:
        rows = torch.cat(parts)
        placed = rows.new_zeros(index.shape[0], rows.shape[1]).index_add(0, torch.cat(pairs), rows)
        return placed.reshape(*leading, top_k, rows.shape[1])

    weights = call.top_k_weights.where(call.top_k_index < len(pairs), 0)
    result = (by_pair(outputs) * weights.unsqueeze(-1)).sum(-2)
    return result.to(x.dtype), by_pair(preactivations)
