"""liger-kernel's fused mixture of experts."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import functional as ops
from .gated import require_silu

# What the configs of different families call each size, in the order in which they are tried.
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_INNER_SIZES = ("moe_intermediate_size", "intermediate_size")


class LigerFusedMoEFunction:
    @staticmethod
    def apply(
        x: Tensor,
        gate_up_proj: Tensor,
        down_proj: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
    ) -> Tensor:
        return ops.moe_experts(x, gate_up_proj, down_proj, top_k_index, top_k_weights).to(x.dtype)


def _size(config: Any, fields: tuple[str, ...]) -> int:
    for field in fields:
        if getattr(config, field, None) is not None:
            return getattr(config, field)
    raise AttributeError(f"LigerExperts: the config has none of {', '.join(fields)}")


class LigerExperts(nn.Module):
    """Its weights start uninitialised, as those of transformers' experts do."""

    def __init__(self, config: Any) -> None:
        require_silu(config)
        super().__init__()
        count, inner = _size(config, _EXPERT_COUNTS), _size(config, _INNER_SIZES)
        self.num_experts, self.intermediate_dim, self.hidden_dim = count, inner, config.hidden_size
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * inner, self.hidden_dim))
        self.down_proj = nn.Parameter(torch.empty(count, self.hidden_dim, inner))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        # The routing may be flat where the tokens are not, or the other way round.
        x, index, weights = (t.flatten(0, -2) for t in (hidden_states, top_k_index, top_k_weights))
        result = LigerFusedMoEFunction.apply(x, self.gate_up_proj, self.down_proj, index, weights)
        return result.view(hidden_states.shape)
