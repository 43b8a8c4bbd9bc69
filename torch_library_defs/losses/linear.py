"""The linear layer of a fused loss: its checks, its dtypes and its axes."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ..core import checks
from ..core.axes import ROWS, Pattern
from ..core.precision import autocast

DEFAULT_MEMORY_BUDGET = 2**30
SKIP_IGNORED = "bool skip_ignored=False"
# The arguments that have gradients, in the order of `LinearGrads`.
LINEAR = ("x", "weight", "bias")
# The axis of the vocabulary. Ranks that split it have to exchange each token's statistics.
CLASSES = "classes"
# The weight comes first: if tokens and classes share a mesh dimension, x is what is gathered.
LINEAR_AXES: dict[str, Pattern] = {"weight": (CLASSES, None), "x": ROWS, "bias": (CLASSES,)}


def check_linear(x: Tensor, weight: Tensor, bias: Tensor | None, prefix: str = "") -> None:
    checks.rows(f"{prefix}x", x)
    checks.floating_on_device(f"{prefix}weight", weight, x)
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1] or weight.shape[0] == 0:
        checks.reject(f"{prefix}weight", f"have shape [V, {x.shape[-1]}] with V > 0", weight.shape)
    if bias is not None:
        checks.floating_on_device(f"{prefix}bias", bias, x)
        checks.shape(f"{prefix}bias", bias, weight.shape[:1], f"the rows of {prefix}weight")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype is not x.dtype:
            expected = f"be {x.dtype} like {prefix}x, outside autocast"
            checks.reject(prefix + name, expected, tensor.dtype, TypeError)


def check_budget(memory_budget: int) -> None:
    if memory_budget <= 0:
        checks.reject("memory_budget", "be a positive number of bytes", memory_budget)


def in_one_dtype(*operands: Tensor | None) -> list[Any]:
    """A layer's operands as autocast casts them, and then in the widest of their dtypes."""
    cast = [autocast(tensor) for tensor in operands]
    dtypes = [tensor.dtype for tensor in cast if tensor is not None]
    if len(set(dtypes)) == 1 or not checks.FLOATS.issuperset(dtypes):
        return cast
    dtype = reduce(torch.promote_types, dtypes)
    return [None if tensor is None else tensor.to(dtype) for tensor in cast]
