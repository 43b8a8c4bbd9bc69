"""The demo's decoder again, in eager PyTorch, calling nothing from liger_ops."""

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_ops.demo.model import HEAD_SIZE, LAYERS


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps=1e-6)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def twin_loss(state: dict[str, Tensor], tokens: Tensor, targets: Tensor) -> Tensor:
    """What `Decoder` computes, given its state dict."""
    x = F.embedding(tokens, state["embedding.weight"])
    for layer in range(LAYERS):
        prefix = f"blocks.{layer}."
        w = {name.removeprefix(prefix): value for name, value in state.items()}

        qkv = F.linear(_norm(x, w["attention_norm.weight"]), w["qkv.weight"])
        q, k, v = qkv.unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2).chunk(3, dim=1)
        q = _rotate(_norm(q, w["q_weight"]), w["cos"], w["sin"])
        k = _rotate(_norm(k, w["k_weight"]), w["cos"], w["sin"])
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + F.linear(attended.transpose(1, 2).flatten(2), w["out.weight"])

        h = _norm(x, w["mlp_norm.weight"])
        gate, up = F.linear(h, w["mlp.gate_proj.weight"]), F.linear(h, w["mlp.up_proj.weight"])
        x = x + F.linear(F.silu(gate) * up, w["mlp.down_proj.weight"])
    logits = F.linear(_norm(x, state["norm.weight"]), state["head.weight"])
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())
