"""The ops as model code writes them in PyTorch: the eager peer, and what Inductor compiles."""

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-6
Pair = tuple[Tensor, Tensor]


def _normalize(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return weight * _normalize(x.float()).to(x.dtype)


def aten_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Pair:
    h = x + residual
    return rms_norm(h, weight), h


def aten_fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Pair:
    h = x + residual
    return aten_rms_norm(h, weight), h


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def poly_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    z = x.float()
    y = weight[0] * _normalize(z**3) + weight[1] * _normalize(z**2) + weight[2] * _normalize(z)
    return (y + bias).to(x.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh") * up


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos[:, None] + torch.cat((-second, first), dim=-1) * sin[:, None]

    return rotate(q), rotate(k)


def qwen2vl_mrope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sections: list[int]) -> Pair:
    def merge(table: Tensor) -> Tensor:
        pieces = table.split(sections * 2, dim=-1)
        return torch.cat([piece[index % 3] for index, piece in enumerate(pieces)], dim=-1)

    return rope(q, k, merge(cos), merge(sin))


def llama4_rope(q: Tensor, k: Tensor, freqs_cis: Tensor) -> Pair:
    def rotate(x: Tensor) -> Tensor:
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * freqs_cis[:, :, None]).flatten(-2).to(x.dtype)

    return rotate(q), rotate(k)


def qk_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor
) -> Pair:
    # Models normalise before they transpose the heads.
    q = rms_norm(q.transpose(1, 2), q_weight).transpose(1, 2)
    k = rms_norm(k.transpose(1, 2), k_weight).transpose(1, 2)
    return rope(q, k, cos, sin)


def embedding(weight: Tensor, indices: Tensor) -> Tensor:
    return F.embedding(indices, weight)


def tvd(p: Tensor, q: Tensor) -> Tensor:
    return (p - q).abs().sum(dtype=torch.float32) * (0.5 / p.shape[0])


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


def fused_linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return cross_entropy(F.linear(x, weight), target)


def aten_linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    # Without options it does not chunk, and would be the same as the eager peer.
    options = getattr(torch.nn, "LinearCrossEntropyOptions")()  # noqa: B009 (newer torch only)
    return getattr(F, "linear_cross_entropy")(x, weight, target, options=options)  # noqa: B009
