"""The implementations to compare, each as a function of an op's benchmark inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import liger_ops
from liger_ops.bench.results import LIGER_KERNEL, OURS
from liger_ops.bench.single_ops.formulas import EPS, Pair
from liger_ops.bench.single_ops.ops import OPS, Op

DEFAULT_IMPLEMENTATIONS = (OURS, "eager", "aten", "inductor", LIGER_KERNEL)
IMPLEMENTATIONS = (*DEFAULT_IMPLEMENTATIONS, "inductor-autotune")


def _inductor(op: Op, mode: str | None) -> Callable[..., Any]:
    # Without a reset, the ninth shape of a formula would exceed Dynamo's recompile limit.
    torch.compiler.reset()
    if not op.heads_first:
        return torch.compile(op.eager, fullgraph=True, dynamic=False, mode=mode)

    # A compiled backward first makes its upstream gradients contiguous. Inside a model it would
    # pay no such copy, so the graph returns contiguous results, which are transposed outside it.
    def in_memory_order(*args: Any) -> list[Tensor]:
        return [result.transpose(1, 2) for result in op.eager(*args)]

    compiled = torch.compile(in_memory_order, fullgraph=True, dynamic=False, mode=mode)
    return lambda *args: [result.transpose(1, 2) for result in compiled(*args)]


def _liger_kernel(name: str) -> Callable[..., Any]:
    """liger-kernel's own functions, with its in-place defaults left on."""
    from liger_kernel import ops
    from liger_kernel.transformers import functional as peer

    def qk_norm_rope(
        q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, *tables: Tensor
    ) -> Pair:
        # It has no such op; this is what its patched Qwen3 runs.
        q = peer.liger_rms_norm(q.transpose(1, 2), q_weight, EPS).transpose(1, 2)
        k = peer.liger_rms_norm(k.transpose(1, 2), k_weight, EPS).transpose(1, 2)
        return peer.liger_rope(q, k, *tables)

    functions: dict[str, Callable[..., Any]] = {
        "rms_norm": lambda *args: peer.liger_rms_norm(*args, EPS),
        "layer_norm": lambda *args: peer.liger_layer_norm(*args, 1e-5),
        "poly_norm": peer.liger_poly_norm,
        "fused_add_rms_norm": lambda *args: peer.liger_fused_add_rms_norm(*args, EPS),
        "swiglu": peer.liger_swiglu,
        "geglu": peer.liger_geglu,
        "rope": peer.liger_rope,
        "qwen2vl_mrope": peer.liger_qwen2vl_mrope,
        "llama4_rope": lambda *args: ops.LigerLlama4RopeFunction.apply(*args),
        "qk_norm_rope": qk_norm_rope,
        "embedding": lambda *args: ops.LigerEmbeddingFunction.apply(*args),
        "tvd": lambda *args: peer.liger_tvd(*args, reduction="batchmean"),
        "cross_entropy": peer.liger_cross_entropy,
        "fused_linear_cross_entropy": peer.liger_fused_linear_cross_entropy,
    }
    return functions[name]


def offers(implementation: str, name: str) -> bool:
    return implementation != "aten" or OPS[name].aten is not None


def build(implementation: str, name: str) -> Callable[..., Any]:
    op = OPS[name]
    if implementation == OURS:
        return getattr(liger_ops, name)
    if implementation == "eager":
        return op.eager
    if implementation == "aten" and op.aten is not None:
        return op.aten
    if implementation == "inductor":
        return _inductor(op, None)
    if implementation == "inductor-autotune":
        return _inductor(op, "max-autotune-no-cudagraphs")
    if implementation == LIGER_KERNEL:
        return _liger_kernel(name)
    raise ValueError(f"{implementation} has no {name}")
