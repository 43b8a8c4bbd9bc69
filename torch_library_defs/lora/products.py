"""The narrow matrix products that LoRA is made of, in PyTorch. The kernels override some of them.

Each fills `out` with in-place or `out=` ops, which autocast leaves alone. All tensors are matrices.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import gradients
from ..core.matmul import has_widening_product
from ..core.precision import compute_dtype
from ..gated import gated_reference


class Deferred(NamedTuple):
    """A projection's result as `base + scale * narrow @ lora_b.T`, for its reader to add up."""

    base: Tensor
    narrow: Tensor
    lora_b: Tensor
    scale: float

    def total(self) -> Tensor:
        wide = compute_dtype(self.base, self.narrow)
        factors = self.narrow.to(wide), self.lora_b.to(wide).t()
        return self.base.to(wide, copy=True).addmm_(*factors, alpha=self.scale)


class Products:
    def multiply(self, out: Tensor, a: Tensor, b: Tensor, scale: float = 1.0) -> None:
        """`scale * a @ b`, in the wider of the operands' dtypes."""
        if a.dtype is not b.dtype:
            dtype = torch.promote_types(a.dtype, b.dtype)
            a, b = a.to(dtype), b.to(dtype)
        if out.dtype is a.dtype:
            out.addmm_(a, b, beta=0, alpha=scale)
        elif out.dtype is torch.float32 and a.itemsize == 2 and has_widening_product(a):
            torch.addmm(out, a, b, out_dtype=out.dtype, beta=0, alpha=scale, out=out)
        else:
            out.copy_(a.new_empty(out.shape).addmm_(a, b, beta=0, alpha=scale))

    def masked_narrow(self, out: Tensor, x: Tensor, mask: Tensor, lora_a: Tensor) -> None:
        """`(x * mask) @ lora_a.T`."""
        self.multiply(out, x * mask, lora_a.t())

    def masked_grad_a(self, out: Tensor, x: Tensor, mask: Tensor, grad_narrow: Tensor) -> None:
        """`grad_narrow.T @ (x * mask)`."""
        self.multiply(out, grad_narrow.t(), x * mask)

    def widen(
        self,
        out: Tensor,
        narrow: Tensor,
        factor: Tensor,
        scale: float = 1.0,
        addend: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> None:
        """`addend + mask * (scale * narrow @ factor)`. The addend may be a row, or `out` itself."""
        if addend is None and mask is None:
            self.multiply(out, narrow, factor, scale)
        elif addend is not None and mask is None and narrow.dtype is out.dtype:
            torch.addmm(addend, narrow, factor, alpha=scale, out=out)
        else:
            term = narrow.new_empty(out.shape).addmm_(narrow, factor, beta=0, alpha=scale)
            term = term if mask is None else term.mul_(mask)
            out.copy_(term if addend is None else term + addend)

    def gated(self, out: Tensor, gate: Deferred, up: Deferred, activation: str) -> None:
        """`activation(gate) * up`."""
        out.copy_(gated_reference(gate.total(), up.total(), activation))

    def gated_backward(
        self,
        results: Sequence[Tensor | None],
        grad: Tensor,
        gate: Deferred,
        up: Deferred,
        activation: str,
    ) -> None:
        """The gradients of gate and up, and the product again. The first may be `grad` itself."""
        args = (gate.total(), up.total(), activation)
        found = gradients.differentiate(gated_reference, args, (0, 1), 0b11, [grad.to(args[0])])
        for result, value in zip(results, (*found, gated_reference(*args)), strict=True):
            if result is not None and value is not None:
                result.copy_(value)


PORTABLE = Products()
