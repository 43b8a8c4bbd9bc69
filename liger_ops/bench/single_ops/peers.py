"""The implementations to compare, each as a function of an op's benchmark inputs."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

import liger_ops
from liger_ops.bench.inductor import MAX_AUTOTUNE
from liger_ops.bench.results import LIGER_KERNEL, OURS
from liger_ops.bench.single_ops.ops import OPS
from liger_ops.bench.single_ops.record import Op

IMPLEMENTATIONS = (OURS, "eager", "aten", "inductor", "inductor-autotune", LIGER_KERNEL)
# Those that compile at their first call.
COMPILED = (OURS, "inductor", "inductor-autotune", LIGER_KERNEL)


def as_list(results: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def _compile(formula: Any, mode: str | None) -> Callable[..., Any]:
    # Dynamo stores and counts graphs by code object, so each case gets a copy of its own.
    code, defaults = formula.__code__.replace(), formula.__defaults__
    own = FunctionType(code, formula.__globals__, None, defaults, formula.__closure__)
    own.__kwdefaults__ = formula.__kwdefaults__
    return torch.compile(own, fullgraph=True, dynamic=False, mode=mode)


def _inductor(op: Op, mode: str | None) -> Callable[..., Any]:
    if not op.heads_first:
        is_function = isinstance(op.eager, FunctionType)
        return _compile(op.eager if is_function else lambda *args: op.eager(*args), mode)

    # A compiled backward first makes its upstream gradients contiguous. Inside a model it would
    # pay no such copy, so the graph returns contiguous results, which are transposed outside it.
    def in_memory_order(*args: Any) -> list[Tensor]:
        return [result.transpose(1, 2) for result in as_list(op.eager(*args))]

    compiled = _compile(in_memory_order, mode)
    return lambda *args: [result.transpose(1, 2) for result in compiled(*args)]


def offers(implementation: str, name: str) -> bool:
    op = OPS[name]
    return {"aten": op.aten, LIGER_KERNEL: op.liger_kernel}.get(implementation, op) is not None


def build(implementation: str, name: str) -> Callable[..., Any]:
    op = OPS[name]
    if implementation == OURS:
        return op.ours or getattr(liger_ops, name)
    if implementation == "eager":
        return op.eager
    if implementation == "aten" and op.aten is not None:
        return op.aten
    if implementation == "inductor":
        return _inductor(op, None)
    if implementation == "inductor-autotune":
        return _inductor(op, MAX_AUTOTUNE)
    if implementation == LIGER_KERNEL and op.liger_kernel is not None:
        return op.liger_kernel
    raise ValueError(f"{implementation} has no {name}")
