"""What a family's module is made of: a record for each op, its inputs, and its cases."""

import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from liger_ops.bench.results import label

Shape = tuple[int, ...]
ROWS = "ROWSxWIDTH"
HEADS = "BATCHxLENGTHxQ_HEADSxK_HEADSxHEAD_SIZE"


class Maker:
    """Makes random inputs directly on the device."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype).normal_(mean, std)

    def leaf(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return self.normal(*shape, mean=mean, std=std).requires_grad_()

    def norm_weight(self, width: int) -> Tensor:
        return self.leaf(width, mean=1.0, std=0.1)

    def labels(self, count: int, classes: int) -> Tensor:
        return torch.randint(classes, (count,), device=self.device)

    def angles(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device) * math.tau

    def rotary_tables(self, *shape: int) -> list[Tensor]:
        """cos and sin, with equal halves as in real models: some peers read only the first."""
        angles = self.angles(*shape[:-1], shape[-1] // 2).tile(2)
        return [angles.cos().to(self.dtype), angles.sin().to(self.dtype)]

    def q_and_k(self, shape: Shape) -> list[Tensor]:
        """q and k as attention makes them: `[B,H,S,D]` views of `[B,S,H,D]` projections."""
        batch, length, q_heads, k_heads, size = shape
        return [
            self.normal(batch, length, heads, size).transpose(1, 2).requires_grad_()
            for heads in (q_heads, k_heads)
        ]


@dataclass(frozen=True)
class Op:
    dims: str
    """What the numbers of a shape mean."""
    inputs: Callable[[Maker, Shape], list[Any]]
    """The arguments, which every implementation takes."""
    eager: Callable[..., Any]
    """The formula in plain PyTorch, which every implementation is checked against."""
    traffic: Callable[[Shape], tuple[int, int]] | None
    """Elements moved forward and backward, tables and norm weights aside. None if GEMM-bound."""
    aten: Callable[..., Any] | None = None
    """PyTorch's built-in op, where the formula does not already call it."""
    results: int = 1
    """How many tensors the op returns."""
    heads_first: bool = False
    """Whether the results are `[B,H,S,D]` views of `[B,S,H,D]` memory."""
    row_args: tuple[str, ...] = ()
    """For a loss that is a mean over rows, the arguments of `eager` that have those rows."""
    ours: Callable[..., Any] | None = None
    """Our form, if that is not `liger_ops.<name>` on the arguments as they are."""
    liger_kernel: Callable[..., Any] | None = None
    """liger-kernel's form, if it has one, with its in-place defaults left on."""
    result_shape: Callable[[Shape], Shape] | None = None
    """The shape of the one result, if that is not the first argument's."""


@dataclass(frozen=True)
class Case:
    op: str
    shape: Shape
    dtype: str = "bf16"
    host: bool = False
    """Time the host rather than the device."""

    def __str__(self) -> str:
        return label(self.op, self.shape, self.dtype)


def passes(
    forward: int, backward: int, elements: Callable[[Shape], int] = math.prod
) -> Callable[[Shape], tuple[int, int]]:
    """Traffic of an op that reads or writes that many tensors of its main input's size."""
    return lambda shape: (forward * elements(shape), backward * elements(shape))


def q_and_k_elements(shape: Shape) -> int:
    batch, length, q_heads, k_heads, size = shape
    return batch * length * (q_heads + k_heads) * size


def scaled(op: str, shape: Shape) -> list[Case]:
    """One shape, to compare fp16 with bf16 and with ten times the rows."""
    rows, *rest = shape
    return [Case(op, shape, "fp16"), Case(op, shape), Case(op, (10 * rows, *rest))]


def peer(name: str, *extra: Any, **options: Any) -> Callable[..., Any]:
    """A function or autograd Function of liger-kernel, which is imported at the first call."""

    @functools.cache
    def find() -> Callable[..., Any]:
        if name.endswith("Function"):
            return getattr(importlib.import_module("liger_kernel.ops"), name).apply
        return getattr(importlib.import_module("liger_kernel.transformers.functional"), name)

    return lambda *args: find()(*args, *extra, **options)
