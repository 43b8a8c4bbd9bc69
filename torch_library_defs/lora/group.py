"""Forward and backward of projections that share an input, as a sequence of `Products`.

The low-rank term is written first, and the base product adds itself to it as it is stored, so no
pass over the activations is spent on the sum. x is read once for all the narrows, and once for all
the gradients of `lora_a`; its own gradient is one buffer, to which each base product adds.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.matmul import compact
from ..core.torch_internals import copy_each
from .products import Deferred, Products
from .projection import Grads, Projection


def as_matrix(tensor: Any) -> Any:
    """A row for each token, with adjacent columns. A view if it can be, and None for None."""
    if tensor is None:
        return None
    matrix = tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]
    if matrix.is_contiguous():
        return matrix
    has_rows = matrix.stride(1) == 1 and matrix.stride(0) >= matrix.shape[1]
    return compact(matrix) if has_rows else matrix.contiguous()


class Casts:
    """Collects the copies of adapters into the dtype of their products, for one launch."""

    def __init__(self) -> None:
        self.targets: list[Tensor] = []
        self.sources: list[Tensor] = []

    def stacked(self, factors: list[Tensor], dtype: torch.dtype) -> Tensor:
        """Their rows as one contiguous matrix, which is filled by `run`."""
        first = factors[0]
        if len(factors) > 1:
            heights = [factor.shape[0] for factor in factors]
            stack = first.new_empty((sum(heights), first.shape[1]), dtype=dtype)
            self.targets += stack.split_with_sizes(heights)
        elif first.dtype is dtype and first.is_contiguous():
            return first
        else:
            stack = first.new_empty(first.shape, dtype=dtype)
            self.targets.append(stack)
        self.sources += factors
        return stack

    def run(self) -> None:
        if self.targets:
            copy_each(self.targets, self.sources)


class Group:
    """One pass, forward or backward. Call `casts.run()` before any of its methods."""

    def __init__(
        self, products: Products, projections: Sequence[Projection], narrow: Tensor, casts: Casts
    ) -> None:
        self.products, self.projections = products, projections
        self.ranks = [p.lora_a.shape[0] for p in projections]
        self.narrow = as_matrix(narrow)
        self.narrows = self._each(self.narrow, 1)
        self.a = casts.stacked([p.lora_a for p in projections], narrow.dtype)
        self.bs = [casts.stacked([p.lora_b], narrow.dtype) for p in projections]
        self.masks = [as_matrix(p.mask) for p in projections]
        self.is_masked = any(mask is not None for mask in self.masks)

    def _each(self, stack: Tensor, dim: int) -> Sequence[Tensor]:
        """Each projection's part of a tensor that has all their ranks."""
        return stack.split_with_sizes(self.ranks, dim) if len(self.ranks) > 1 else (stack,)

    def fill_narrow(self, x: Tensor) -> None:
        if not self.is_masked:
            self.products.multiply(self.narrow, x, self.a.t())
            return
        for narrow, a, mask in zip(self.narrows, self._each(self.a, 0), self.masks, strict=True):
            if mask is None:
                self.products.multiply(narrow, x, a.t())
            else:
                self.products.masked_narrow(narrow, x, mask, a)

    def project(self, results: Sequence[Tensor | None], x: Tensor) -> None:
        for p, result, narrow, b in zip(
            self.projections, results, self.narrows, self.bs, strict=False
        ):
            out, addend = as_matrix(result), p.bias if p.base is None else as_matrix(p.base)
            self.products.widen(out, narrow, b.t(), p.scale, addend)
            if p.weight is not None:
                out.addmm_(x, compact(p.weight).t())

    def deferred(self, bases: Sequence[Tensor]) -> list[Deferred]:
        """The results, given those of the base layers."""
        parts = zip(bases, self.narrows, self.bs, self.projections, strict=True)
        return [Deferred(as_matrix(base), narrow, b, p.scale) for base, narrow, b, p in parts]

    def grad_narrow(
        self, grads: Sequence[Tensor], wants_x: bool, wanted: Sequence[Grads]
    ) -> Tensor | None:
        """None if neither x nor any `lora_a` wants a gradient."""
        if not (wants_x or any(found.lora_a is not None for found in wanted)):
            return None
        stack = self.narrow.new_empty(self.narrow.shape)
        for p, part, grad, b in zip(
            self.projections, self._each(stack, 1), grads, self.bs, strict=True
        ):
            self.products.multiply(part, grad, b, p.scale)
        return stack

    def fill_grad_x(self, out: Tensor, grads: Sequence[Tensor], grad_narrow: Any) -> None:
        if self.is_masked:
            parts = zip(self._each(grad_narrow, 1), self._each(self.a, 0), self.masks, strict=True)
            for index, (part, a, mask) in enumerate(parts):
                self.products.widen(out, part, a, 1.0, out if index else None, mask)
        else:
            self.products.widen(out, grad_narrow, self.a)
        for p, grad in zip(self.projections, grads, strict=True):
            if p.weight is not None:
                out.addmm_(grad, compact(p.weight))

    def fill_grads(
        self, wanted: Sequence[Grads], x: Any, grads: Sequence[Tensor], grad_narrow: Any
    ) -> None:
        """x may be None if no `lora_a` and no weight wants a gradient."""
        multiply = self.products.multiply
        for p, found, grad, narrow in zip(
            self.projections, wanted, grads, self.narrows, strict=True
        ):
            if found.lora_b is not None:
                multiply(found.lora_b, grad.t(), narrow, p.scale)
            if found.weight is not None:
                multiply(found.weight, grad.t(), x)
            if found.bias is not None:
                torch.sum(grad, 0, out=found.bias)
        outs = [found.lora_a for found in wanted if found.lora_a is not None]
        if len(outs) == len(wanted) > 1 and not self.is_masked:
            widest = max((out.dtype for out in outs), key=lambda dtype: dtype.itemsize)
            stack = self.a.new_empty(self.a.shape, dtype=widest)
            multiply(stack, grad_narrow.t(), x)
            copy_each(outs, list(self._each(stack, 0)))
        elif outs:
            for found, part, mask in zip(
                wanted, self._each(grad_narrow, 1), self.masks, strict=True
            ):
                if found.lora_a is not None and mask is None:
                    multiply(found.lora_a, part.t(), x)
                elif found.lora_a is not None:
                    self.products.masked_grad_a(found.lora_a, x, mask, part)
