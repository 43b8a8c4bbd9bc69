"""The products of LoRA, in PyTorch. The kernels replace those that have a narrow factor.

The low-rank term is written first, and the base product adds itself to it as it is stored, so the
sum costs no pass over the activations. Likewise x's gradient is one buffer, however many
projections add to it. Only in-place and `out=` products are used, which autocast leaves alone.

Activations are matrices here. `narrow` has the narrows of all of an op's projections side by side,
and `offset` is the column of the first projection that is passed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import gradients
from ..core.matmul import compact, has_widening_product
from ..core.precision import compute_dtype
from ..gated import gated_reference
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


def _multiply(out: Tensor, a: Tensor, b: Tensor, scale: float = 1.0) -> None:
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


def add_base_products(
    results: Sequence[Tensor], x: Tensor, projections: Sequence[Projection]
) -> None:
    for out, each in zip(results, projections, strict=True):
        if each.weight is not None:
            out.addmm_(x, compact(each.weight).t())


def add_base_grad_x(
    out: Tensor, grads: Sequence[Tensor], projections: Sequence[Projection]
) -> None:
    for grad, each in zip(grads, projections, strict=True):
        if each.weight is not None:
            out.addmm_(grad, compact(each.weight))


def fill_base_grads(wanted: Sequence[Grads], xs: Sequence[Any], grads: Sequence[Any]) -> None:
    for found, x, grad in zip(wanted, xs, grads, strict=True):
        if found.weight is not None:
            _multiply(found.weight, grad.t(), x)
        if found.bias is not None:
            torch.sum(grad, 0, out=found.bias)


def _columns(
    narrow: Tensor, projections: Sequence[Projection], offset: int = 0
) -> tuple[Tensor, Sequence[Tensor]]:
    """The columns of these projections, together and for each."""
    ranks = [each.lora_a.shape[0] for each in projections]
    together = as_matrix(narrow).narrow(1, offset, sum(ranks))
    return together, together.split_with_sizes(ranks, 1)


def _stacked_a(projections: Sequence[Projection], dtype: torch.dtype) -> Tensor:
    factors = [compact(each.lora_a).to(dtype) for each in projections]
    return factors[0] if len(factors) == 1 else torch.cat(factors)


def _b(projection: Projection, dtype: torch.dtype) -> Tensor:
    return compact(projection.lora_b).to(dtype)


def _seen(x: Tensor, projection: Projection) -> Tensor:
    return x if projection.mask is None else x * as_matrix(projection.mask)


def _is_masked(projections: Sequence[Projection]) -> bool:
    return any(each.mask is not None for each in projections)


class Products:
    def forward(
        self,
        narrow: Tensor,
        offset: int,
        results: Sequence[Tensor],
        x: Tensor,
        projections: Sequence[Projection],
    ) -> None:
        """Fills the narrows, and the results, if there are any, with all but the base product."""
        (together, parts), dtype = _columns(narrow, projections, offset), narrow.dtype
        if _is_masked(projections):
            for part, each in zip(parts, projections, strict=True):
                _multiply(part, _seen(x, each), _stacked_a([each], dtype).t())
        else:
            _multiply(together, x, _stacked_a(projections, dtype).t())
        for out, part, each in zip(results, parts, projections, strict=False):
            addend, b = each.bias if each.base is None else as_matrix(each.base), _b(each, dtype)
            if addend is None:
                _multiply(out, part, b.t(), each.scale)
            elif out.dtype is dtype:
                torch.addmm(addend, part, b.t(), alpha=each.scale, out=out)
            else:
                term = part.new_empty(out.shape).addmm_(part, b.t(), beta=0, alpha=each.scale)
                out.copy_(term + addend)

    def backward(
        self,
        grad_narrow: Tensor,
        offset: int,
        grad_x: Tensor | None,
        grads: Sequence[Tensor],
        projections: Sequence[Projection],
    ) -> None:
        """Fills the narrows' gradients, and x's with what comes through them."""
        (together, parts), dtype = _columns(grad_narrow, projections, offset), grad_narrow.dtype
        for part, grad, each in zip(parts, grads, projections, strict=True):
            _multiply(part, grad, _b(each, dtype), each.scale)
        if grad_x is None:
            return
        if not _is_masked(projections):
            _multiply(grad_x, together, _stacked_a(projections, dtype))
            return
        for at, (part, each) in enumerate(zip(parts, projections, strict=True)):
            term = part.new_empty(grad_x.shape).addmm_(part, _stacked_a([each], dtype), beta=0)
            (grad_x.add_ if at else grad_x.copy_)(_seen(term, each))

    def fill_adapter_grads(
        self,
        wanted: Sequence[Grads],
        xs: Sequence[Any],
        grads: Sequence[Any],
        narrow: Tensor,
        grad_narrow: Tensor,
        projections: Sequence[Projection],
    ) -> None:
        """A projection's x and gradient may be None if nothing that is wanted needs them."""
        _, parts = _columns(narrow, projections)
        for found, grad, part, each in zip(wanted, grads, parts, projections, strict=True):
            if found.lora_b is not None:
                _multiply(found.lora_b, grad.t(), part, each.scale)
        together, parts = _columns(grad_narrow, projections)
        outs = [found.lora_a for found in wanted if found.lora_a is not None]
        shares_x = all(x is xs[0] for x in xs) and not _is_masked(projections)
        if shares_x and len(outs) == len(projections) > 1:
            stack = together.new_empty(
                (together.shape[1], xs[0].shape[1]), dtype=compute_dtype(*outs)
            )
            _multiply(stack, together.t(), xs[0])
            for out, rows in zip(outs, stack.split([len(out) for out in outs]), strict=True):
                out.copy_(rows)
            return
        for found, x, part, each in zip(wanted, xs, parts, projections, strict=True):
            if found.lora_a is not None:
                _multiply(found.lora_a, part.t(), _seen(x, each))

    def gated(
        self,
        product: Tensor | None,
        grads: Sequence[Tensor],
        bases: Sequence[Tensor],
        narrow: Tensor,
        projections: Sequence[Projection],
        activation: str,
    ) -> None:
        """`activation(gate) * up`, where each is its base result plus its low-rank term.

        If there are `grads`, the first holds the product's gradient, and they get gate's and up's.
        """
        wide, (_, parts) = compute_dtype(narrow), _columns(narrow, projections)
        gate, up = (
            base.to(wide, copy=True).addmm_(part.to(wide), _b(each, wide).t(), alpha=each.scale)
            for base, part, each in zip(bases, parts, projections, strict=True)
        )
        if product is not None:
            product.copy_(gated_reference(gate, up, activation))
        if grads:
            args, upstream = (gate, up, activation), [grads[0].to(wide)]
            found: Any = gradients.differentiate(gated_reference, args, (0, 1), 0b11, upstream)
            for out, value in zip(grads, found, strict=True):
                out.copy_(value)


PORTABLE = Products()
