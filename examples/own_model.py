"""Times a plain PyTorch Llama on packed documents: as it is, patched, and written with the ops.

python examples/own_model.py

Each way runs under torch.compile(fullgraph=True). On a GPU the model has the shape of Llama-3.2-1B
and bf16 weights, and without one it is tiny. The weights and the tokens are random.
"""

import argparse
import gc
import statistics
import time
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import liger_ops


class Sizes(NamedTuple):
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    # The tokens in a batch, and the most in one document.
    tokens: int
    longest: int


LLAMA_1B = Sizes(128_256, 2048, 8192, 16, 32, 8, tokens=8192, longest=2048)
TINY = Sizes(96, 64, 128, 1, 4, 2, tokens=48, longest=16)
WAYS = ("plain", "patched", "ops")
IGNORED, MOST_DOCUMENTS = -100, 64


class Batch(NamedTuple):
    """Documents laid end to end. All but `cu_seqlens` are `[tokens]`."""

    tokens: Tensor
    targets: Tensor
    # They restart at each document.
    positions: Tensor
    # Where each document starts, and then the end.
    cu_seqlens: Tensor


def random_batch(sizes: Sizes, device: torch.device) -> Batch:
    """Documents that do not fit are empty, so that every batch has the same shapes."""
    lengths = torch.randint(max(sizes.longest // 16, 2), sizes.longest + 1, (MOST_DOCUMENTS,))
    cu_seqlens = F.pad(lengths.cumsum(0).clamp(max=sizes.tokens), (1, 0))
    positions = torch.cat([torch.arange(length) for length in cu_seqlens.diff().tolist()])
    tokens = torch.randint(sizes.vocabulary, positions.shape)
    # A document's last token predicts nothing.
    targets = tokens.masked_fill(positions == 0, IGNORED).roll(-1)
    return Batch(*(part.to(device) for part in (tokens, targets, positions, cu_seqlens.int())))


def document_mask(positions: Tensor) -> Any:
    """FlexAttention's block mask. It has no backward on the CPU, which gets a dense mask."""
    documents, count = (positions == 0).cumsum(0), len(positions)

    def is_visible(batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
        return (documents[query] == documents[key]) & (query >= key)

    if positions.device.type == "cpu":
        return is_visible(None, None, torch.arange(count)[:, None], torch.arange(count))
    return create_block_mask(is_visible, None, None, count, count, positions.device)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotated(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return rotated(q), rotated(k)


class Attention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head_size = sizes.width // sizes.heads
        self.q, self.k, self.v, self.out = (
            nn.Linear(sizes.width, heads * self.head_size, bias=False)
            for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads, sizes.heads)
        )

    def project(self, x: Tensor) -> list[Tensor]:
        """q, k and v, each `[1, tokens, heads, head_size]`."""
        return [part(x).unflatten(-1, (-1, self.head_size)) for part in (self.q, self.k, self.v)]

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Any) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.project(x))
        q, k = rotate(q, k, cos, sin)
        if isinstance(mask, Tensor):
            mixed = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        else:
            mixed = flex_attention(q, k, v, block_mask=mask, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(sizes.width, eps=1e-5)
        self.attention = Attention(sizes)
        self.mlp_norm = nn.RMSNorm(sizes.width, eps=1e-5)
        self.gate = nn.Linear(sizes.width, sizes.mlp_width, bias=False)
        self.up = nn.Linear(sizes.width, sizes.mlp_width, bias=False)
        self.down = nn.Linear(sizes.mlp_width, sizes.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Any) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin, mask)
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """Plain PyTorch. It returns the mean loss."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width)
        self.layers = nn.ModuleList(Layer(sizes) for _ in range(sizes.layers))
        self.norm = nn.RMSNorm(sizes.width, eps=1e-5)
        self.lm_head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)
        self.embedding.weight = self.lm_head.weight

    def rotary_tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin, each `[1, tokens, head_size]`."""
        half, dtype = self.sizes.width // self.sizes.heads // 2, self.norm.weight.dtype
        frequencies = 500_000.0 ** (-torch.arange(half, device=positions.device) / half)
        angles = (positions[None, :, None] * frequencies).repeat(1, 1, 2)
        return angles.cos().to(dtype), angles.sin().to(dtype)

    def forward(self, tokens: Tensor, targets: Tensor, positions: Tensor, mask: Any) -> Tensor:
        x, (cos, sin) = self.embedding(tokens[None]), self.rotary_tables(positions)
        for layer in self.layers:
            x = layer(x, cos, sin, mask)
        logits = self.lm_head(self.norm(x))
        return F.cross_entropy(logits.flatten(0, 1).float(), targets, ignore_index=IGNORED)


class OpsLlama(Llama):
    """The same parameters and the same loss, written with the ops."""

    def forward(
        self, tokens: Tensor, targets: Tensor, positions: Tensor, cu_seqlens: Tensor
    ) -> Tensor:
        def norm(module: Any, x: Tensor) -> Tensor:
            return liger_ops.rms_norm(x, module.weight, module.eps)

        x = liger_ops.embedding(self.embedding.weight, tokens[None])
        cos, sin = self.rotary_tables(positions)
        for layer in self.layers:
            q, k, v = layer.attention.project(norm(layer.attention_norm, x))
            q, k = liger_ops.rope(q, k, cos, sin, unsqueeze_dim=2)
            mixed = liger_ops.varlen_attention(q[0], k[0], v[0], cu_seqlens, self.sizes.longest)
            x = x + layer.attention.out(mixed.flatten(1))
            normed = norm(layer.mlp_norm, x)
            x = x + layer.down(liger_ops.swiglu(layer.gate(normed), layer.up(normed)))
        return liger_ops.fused_linear_cross_entropy(
            norm(self.norm, x)[0], self.lm_head.weight, targets, ignore_index=IGNORED
        )


def build(way: str, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """Every way gets the same weights."""
    torch.manual_seed(0)
    with device:
        model = (OpsLlama if way == "ops" else Llama)(sizes).to(dtype)
    if way == "patched":
        liger_ops.patch(model, strict=True)
    return model


def inputs_of(way: str, batch: Batch) -> tuple[Any, ...]:
    documents = batch.cu_seqlens if way == "ops" else document_mask(batch.positions)
    return batch.tokens, batch.targets, batch.positions, documents


class Trial:
    """One way's compiled model, and its batches. The first steps compile it."""

    def __init__(self, way: str, steps: int, device: torch.device, backend: str) -> None:
        sizes, dtype = (TINY, torch.float32) if device.type == "cpu" else (LLAMA_1B, torch.bfloat16)
        self.way, self.device, self.model = way, device, build(way, sizes, device, dtype)
        self.model.compile(fullgraph=True, backend=backend)
        torch.manual_seed(1)
        # A data loader could make the masks, so they are not timed.
        self.batches = [inputs_of(way, random_batch(sizes, device)) for _ in range(steps)]
        for inputs in self.batches[:3]:
            self.step(inputs)

    def step(self, inputs: tuple[Any, ...]) -> tuple[float, float]:
        """The milliseconds of a forward and a backward pass, and the loss."""
        self.model.zero_grad()
        torch.get_device_module(self.device).synchronize()
        start = time.perf_counter()
        loss = self.model(*inputs)
        loss.backward()
        torch.get_device_module(self.device).synchronize()
        return 1000 * (time.perf_counter() - start), loss.item()

    def row(self) -> str:
        """The median time, the peak memory and the mean loss, formatted as a row of the table."""
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        times, losses = zip(*map(self.step, self.batches), strict=True)
        peak = f"{torch.cuda.max_memory_allocated() / 2**30:.1f}" if on_gpu else "-"
        median, loss = statistics.median(times), statistics.mean(losses)
        return f"{self.way:<9}{median:>8.1f}{peak:>10}{loss:>11.4f}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20, help="timed steps (default: 20)")
    parser.add_argument("--backend", default="inductor", help="torch.compile's (default: inductor)")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"{'':<9}{'ms':>8}{'peak GiB':>10}{'mean loss':>11}")
    for way in WAYS:
        print(Trial(way, args.steps, device, args.backend).row(), flush=True)
        # The compiler's caches and reference cycles would keep this way's model on the device.
        torch.compiler.reset()
        gc.collect()


if __name__ == "__main__":
    main()
