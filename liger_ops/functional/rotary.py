"""Rotary embeddings."""

from collections.abc import Sequence

from torch import Tensor

import torch_library_defs as defs

from .norms import CastingMode


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    unsqueeze_dim: int = 1,
    interleaved: bool = False,
    deinterleave: bool = False,
) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate(x) * sin` for q and for k, each keeping its dtype and order in memory.

    Args:
        q, k: `[B, H, S, D]` if `unsqueeze_dim` is 1, `[B, S, H, D]` if it is 2; H may differ.
        cos, sin: `[S, R]` or `[1 or B, S, R]`, R even and at most D. Later channels pass through.
        interleaved: `rotate` maps adjacent pairs `(a, b)` to `(-b, a)`, rather than halves.
        deinterleave: first moves the R channels from adjacent pairs to halves, as DeepSeek does.
    """
    return defs.rotary.rope(q, k, cos, sin, unsqueeze_dim, interleaved, deinterleave)


def rope_single(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    unsqueeze_dim: int = 1,
    interleaved: bool = False,
    deinterleave: bool = False,
) -> Tensor:
    """`rope` of one tensor."""
    return defs.rotary.rope_single(x, cos, sin, unsqueeze_dim, interleaved, deinterleave)


def llama4_rope(q: Tensor, k: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """Multiplies adjacent pairs of channels of q and k, as complex numbers, by `freqs_cis`.

    Args:
        q, k: `[B, S, H, D]`; H may differ.
        freqs_cis: complex `[S, D/2]` or `[1 or B, S, D/2]`, or real with a last dimension of D:
            the real parts, then the imaginary ones. A 2-D table may have more than S rows, and a
            single row serves every position.
    """
    return defs.rotary.llama4_rope(q, k, freqs_cis)


def qwen2vl_mrope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    mrope_section: Sequence[int],
    unsqueeze_dim: int = 1,
) -> tuple[Tensor, Tensor]:
    """`rope` with tables `[3, 1 or B, S, D]` for time, height and width.

    In each half of a head, `mrope_section` gives how many channels use each of the three, in that
    order. They sum to D/2.
    """
    return defs.rotary.qwen2vl_mrope(q, k, cos, sin, list(mrope_section), unsqueeze_dim)


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: CastingMode = "llama",
    unsqueeze_dim: int = 1,
) -> tuple[Tensor, Tensor]:
    """`rms_norm` over each head of q and k, with weights `[D]`, then `rope`, in one pass."""
    return defs.qk_norm_rope.qk_norm_rope(
        q, k, q_weight, k_weight, cos, sin, eps, offset, casting_mode, unsqueeze_dim
    )
