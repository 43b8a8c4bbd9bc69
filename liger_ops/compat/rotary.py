"""liger-kernel's rotary embeddings, which accept more shapes of cos and sin than the ops do."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_library_defs.rotary import Pair

from .. import functional as ops


def _check_rotary_dim(rotary_dim: int, q: Tensor) -> None:
    if rotary_dim % 2 or not 0 < rotary_dim <= q.shape[-1]:
        raise ValueError(
            f"rope: rotary_dim must be even and lie in [2, {q.shape[-1]}], got {rotary_dim}"
        )


def _from_pairs(table: Tensor, rotary_dim: int) -> Tensor:
    """`rotary_dim` columns, from a table that starts with an angle for each pair."""
    if 2 * table.shape[-1] < rotary_dim:
        raise ValueError(
            f"rope: rotary_dim={rotary_dim} needs tables of at least {rotary_dim // 2} columns, "
            f"got {table.shape[-1]}"
        )
    return table[..., : rotary_dim // 2].tile(2)


def liger_rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> Pair:
    """Position s of q and k is rotated by row s of the tables; `position_ids` is not read."""
    if rotary_dim is not None:
        _check_rotary_dim(rotary_dim, q)
        cos, sin = (
            table if table.shape[-1] == rotary_dim else _from_pairs(table, rotary_dim)
            for table in (cos, sin)
        )
    if cos.dim() == 4:
        cos, sin = cos.squeeze(unsqueeze_dim), sin.squeeze(unsqueeze_dim)
    # Other ranks are left for the op to refuse.
    seq = q.shape[1 if unsqueeze_dim == 2 else 2] if q.dim() == 4 else None
    if seq is not None and cos.dim() >= 2 and cos.shape[-2] > seq:
        if position_ids is not None:
            raise NotImplementedError(
                "liger_ops.compat: position_ids does not pick rows of longer tables; "
                "index cos and sin with it first"
            )
        cos, sin = cos[..., :seq, :], sin[..., :seq, :]
    return ops.rope(q, k, cos, sin, unsqueeze_dim)


liger_rotary_pos_emb = liger_rope


def liger_rotary_pos_emb_gpt_oss(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    """For tables that are half as wide as a head."""
    return liger_rope(q, k, cos, sin, rotary_dim=q.shape[-1])


def liger_rotary_pos_emb_vision(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    """For q and k `[S, H, D]`, with tables `[S, D]`."""
    q, k = ops.rope(q[None], k[None], cos, sin, unsqueeze_dim=2)
    return q[0], k[0]


def liger_qwen2vl_mrope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    mrope_section: Sequence[int],
    unsqueeze_dim: int = 1,
) -> Pair:
    if cos.dim() == 3:
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return ops.qwen2vl_mrope(q, k, cos, sin, mrope_section, unsqueeze_dim)


liger_multimodal_rotary_pos_emb = liger_qwen2vl_mrope


def liger_llama4_text_rotary_pos_emb(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Pair:
    """A real table holds each real part beside its imaginary one, as `torch.view_as_real` gives."""
    table, seq = freqs_cis, xq.shape[1]
    if not table.is_complex():
        if table.dim() > 2 and table.shape[-2:] == (xq.shape[-1] // 2, 2):
            table = table.flatten(-2)
        table = torch.cat((table[..., 0::2], table[..., 1::2]), dim=-1)
    has_heads_axis = table.dim() == 4 or (table.dim() == 3 and table.shape[0] == seq)
    if has_heads_axis and table.shape[-2] == 1:
        table = table.squeeze(-2)
    return ops.llama4_rope(xq, xk, table[:, :seq] if table.dim() == 3 else table)


def liger_llama4_vision_rotary_pos_emb(query: Tensor, key: Tensor, freqs_ci: Tensor) -> Pair:
    # The model does not register this table as a buffer, so `model.to` leaves it on the CPU.
    return liger_llama4_text_rotary_pos_emb(query, key, freqs_ci.to(query.device))


class LigerRopeFunction:
    apply = staticmethod(liger_rope)


class LigerStridedRopeFunction:
    @staticmethod
    def apply(
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        rotary_dim: int | None = None,
        seq_dim: int = 0,
    ) -> Pair:
        """For `[S, B, H, D]`, or `[B, S, H, D]` if `seq_dim` is 1, with tables `[S, R]`."""
        if seq_dim not in (0, 1):
            raise ValueError(f"rope: seq_dim must be 0 or 1, got {seq_dim}")
        if rotary_dim is None:
            rotary_dim = min(2 * cos.shape[-1], q.shape[-1])
        _check_rotary_dim(rotary_dim, q)
        cos, sin = _from_pairs(cos, rotary_dim), _from_pairs(sin, rotary_dim)
        q, k = ops.rope(q.transpose(seq_dim, 1), k.transpose(seq_dim, 1), cos, sin, 2)
        # Callers may take views of the results. This copies only if q or k came permuted.
        return q.transpose(seq_dim, 1).contiguous(), k.transpose(seq_dim, 1).contiguous()


class LigerQwen2VLMRopeFunction:
    apply = staticmethod(liger_qwen2vl_mrope)


class LigerLlama4RopeFunction:
    @staticmethod
    def apply(q: Tensor, k: Tensor, freqs_cis: Tensor, BLOCK_SIZE: int | None = None) -> Pair:
        return liger_llama4_text_rotary_pos_emb(q, k, freqs_cis)
