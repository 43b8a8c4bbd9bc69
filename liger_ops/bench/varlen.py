"""The `varlen` suite: attention over documents, and the loss head with labels ignored."""

import itertools
import random
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import liger_ops
from liger_ops.bench import inductor
from liger_ops.bench.finetune.setups import flash_varlen
from liger_ops.bench.finetune.workloads import packed_lengths
from liger_ops.bench.probe import REPEATS, Probe
from liger_ops.bench.results import OURS, Record, Rows, describe

TOKENS = 8192
LM_HEAD = (2048, 151936)  # hidden size and vocabulary
_TOLERANCE = 0.02
_HOST_US = 2000.0  # a generous guess at the time that the host takes to launch a run


class AttentionCase(NamedTuple):
    packed: bool
    heads: tuple[int, int, int]  # query heads, key heads and head size
    window: int | None = None


ATTENTION = (
    AttentionCase(True, (32, 8, 128)),
    AttentionCase(True, (32, 8, 64)),
    AttentionCase(True, (4, 1, 256), window=512),
    AttentionCase(False, (32, 8, 128)),
)


def _attention_functions(
    lengths: list[int], window: int | None, device: torch.device, max_autotune: bool
) -> dict[str, Callable[..., Tensor]]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    positions = torch.arange(sum(lengths), device=device)
    documents = torch.bucketize(positions, offsets, right=True)

    def visible(batch: object, head: object, query: Tensor, key: Tensor) -> Tensor:
        near = (key <= query) & (documents[query] == documents[key])
        return near if window is None else near & (query - key < window)

    def batched(function: Callable[..., Tensor], *qkv: Tensor) -> Tensor:
        """Call a function of `[B,H,S,D]` tensors on `[S,H,D]` ones."""
        return function(*(part.transpose(0, 1)[None] for part in qkv))[0].transpose(0, 1)

    def dense(q: Tensor, *kv: Tensor) -> Tensor:
        # transformers repeats the key heads when there is a mask.
        repeated = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in kv)
        return batched(partial(F.scaled_dot_product_attention, attn_mask=mask), q, *repeated)

    def each_document(*qkv: Tensor) -> Tensor:
        causal = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        if len(lengths) == 1:
            return batched(causal, *qkv)
        parts = zip(*(part.split(lengths) for part in qkv), strict=True)
        return torch.cat([batched(causal, *part) for part in parts])

    mask = visible(None, None, positions[:, None], positions)
    blocks = create_block_mask(visible, None, None, len(positions), len(positions), device)
    flex = inductor.compiled("FlexAttention", flex_attention, max_autotune)
    return {
        OURS: partial(
            liger_ops.varlen_attention, cu_seqlens=offsets, max_seqlen=max(lengths), window=window
        ),
        "SDPA, dense mask": dense,
        "FlashAttention-2": partial(
            flash_varlen, offsets=offsets, longest=max(lengths), window=window
        ),
        **{
            name: partial(batched, partial(function, block_mask=blocks, enable_gqa=True))
            for name, function in flex.items()
        },
        **({"SDPA on each document": each_document} if window is None else {}),
    }


def _time_each(
    functions: dict[str, Callable[..., Tensor]],
    inputs: list[Tensor],
    upstream: Tensor,
    probe: Probe,
) -> Record:
    """Time forward plus backward. A function whose results differ from the first one's fails."""
    timings: Record = {}
    expected = None
    for name, function in functions.items():

        def work(function: Callable[..., Tensor] = function) -> list[Tensor]:
            result = function(*inputs)
            return [result.detach(), *torch.autograd.grad(result, inputs, upstream)]

        try:
            found = work()
            expected = expected or found
            errors = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
            if not torch.stack(errors).max() <= _TOLERANCE:
                raise ValueError("its results differ from ours")
            timings[name] = {"us": median(probe.device_us(work, _HOST_US) for _ in range(REPEATS))}
        except Exception as error:
            timings[name] = {"failed": describe(error)}
    return timings


def measure(probe: Probe, max_autotune: bool = False) -> Iterator[Record]:
    randn = partial(torch.randn, device=probe.device, dtype=torch.bfloat16)
    torch.manual_seed(0)
    for packed, (query_heads, key_heads, size), window in ATTENTION:
        lengths = packed_lengths(random.Random(2), TOKENS, TOKENS // 4) if packed else [TOKENS]
        counts = (query_heads, key_heads, key_heads)
        q, k, v = (randn(TOKENS, count, size, requires_grad=True) for count in counts)
        functions = _attention_functions(lengths, window, probe.device, max_autotune)
        name = f"{len(lengths)} documents" if packed else "1 document"
        name += f", window {window}" if window else ""
        yield {
            "op": "varlen_attention",
            "case": f"{name}; {query_heads}+{key_heads} x {size}",
            "implementations": _time_each(functions, [q, k, v], randn(q.shape), probe),
        }

    hidden, vocabulary = LM_HEAD
    inputs = [randn(TOKENS, hidden), randn(vocabulary, hidden) * hidden**-0.5]
    target = torch.randint(vocabulary, (TOKENS,), device=probe.device)
    target[torch.randperm(TOKENS)[: TOKENS // 2]] = -100
    loss = partial(liger_ops.fused_linear_cross_entropy, target=target)
    functions = {OURS: partial(loss, skip_ignored=True), "skip_ignored=False": loss}
    one = torch.ones((), device=probe.device)
    yield {
        "op": "fused_linear_cross_entropy",
        "case": f"half the labels ignored; {hidden} x {vocabulary}",
        "implementations": _time_each(functions, [x.requires_grad_() for x in inputs], one, probe),
    }


def rows(cases: list[Record]) -> Rows:
    names = list(dict.fromkeys(name for case in cases for name in case["implementations"]))
    table = [["Case", *names, "ours / fastest other"]]
    for case in cases:
        timings = case["implementations"]
        times = {name: timing["us"] for name, timing in timings.items() if "us" in timing}
        cells = [
            f"{times[n]:,.0f}" if n in times else "failed" if n in timings else "-" for n in names
        ]
        ours = times.pop(OURS, None)
        ratio = f"{ours / min(times.values()):.2f}" if ours and times else "-"
        table.append([case["case"], *cells, ratio])
    return table


def notes(cases: list[Record]) -> Iterator[str]:
    for case in cases:
        for name, timing in case["implementations"].items():
            if "failed" in timing:
                yield f"Failed: {name} on {case['case']}: {timing['failed']}"
