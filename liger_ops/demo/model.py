"""A small Qwen3-style decoder over bytes, built from liger_ops."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import liger_ops
from liger_ops.nn import Embedding, FusedLinearCrossEntropyLoss, RMSNorm, SwiGLUMLP

VOCABULARY = 256
HIDDEN = 128
INTERMEDIATE = 384
HEAD_SIZE = 32
LAYERS = 2
CONTEXT = 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(HIDDEN)
        self.qkv = nn.Linear(HIDDEN, 3 * HIDDEN, bias=False)
        self.q_weight = nn.Parameter(torch.ones(HEAD_SIZE))
        self.k_weight = nn.Parameter(torch.ones(HEAD_SIZE))
        self.out = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.mlp_norm = RMSNorm(HIDDEN)
        self.mlp = SwiGLUMLP(HIDDEN, INTERMEDIATE)

    def forward(
        self, x: Tensor, residual: Tensor | None, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the MLP's output and the residual, which the next norm adds together."""
        if residual is None:
            x, residual = self.attention_norm(x), x
        else:
            x, residual = self.attention_norm(x, residual)
        q, k, v = self.qkv(x).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2).chunk(3, dim=1)
        q, k = liger_ops.qk_norm_rope(q, k, self.q_weight, self.k_weight, cos, sin)
        x = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x, residual = self.mlp_norm(self.out(x.transpose(1, 2).flatten(2)), residual)
        return self.mlp(x), residual


class Decoder(nn.Module):
    """Maps `[batch, CONTEXT]` bytes and their successors to the mean loss."""

    cos: Tensor
    sin: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.embedding = Embedding(VOCABULARY, HIDDEN)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = RMSNorm(HIDDEN)
        self.head = nn.Linear(HIDDEN, VOCABULARY, bias=False)
        self.loss = FusedLinearCrossEntropyLoss()
        frequencies = 10000.0 ** (-torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        angles = torch.outer(torch.arange(CONTEXT), frequencies).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x, residual = self.embedding(tokens), None
        for block in self.blocks:
            x, residual = block(x, residual, self.cos, self.sin)
        x, _ = self.norm(x, residual)
        return self.loss(x, self.head.weight, targets)
