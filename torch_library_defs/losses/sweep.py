"""A sweep over the logits of a linear layer in bounded memory. It knows no particular loss.

The logits are built a block of tokens at a time, in one buffer. A loss reads each block, or
overwrites it with its gradient, which the sweep carries back to x, the weight and the bias.

The weight's gradient is a sum over the blocks, and each addition into a 16-bit sum rounds it
again. So it is summed in the first of these ways that applies:

1. in its own dtype, if that is fp32 or wider, or there are at most `MAX_ROUNDINGS` blocks;
2. in an fp32 copy, if that fits half the budget;
3. a slab of classes at a time, each slab's fp32 copy fitting half the budget. This builds the
   logits once more: one GEMM on top of three.

A backward pass knows each row's statistics, and so needs no whole rows. If an fp32 copy of x fits
half the budget, it takes all the tokens at once, for a slab of classes at a time. Each row of the
weight's gradient is then written once, and it is the gradient of x that is summed, in fp32.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.matmul import add_product, compact, has_widening_product
from ..core.precision import compute_dtype

# Eight roundings add up to under one unit in the last place (root mean square).
MAX_ROUNDINGS = 8
# GEMMs run best on whole tiles, and on rows that start on a cache line.
_TOKEN_TILE = 256
CLASS_TILE = 64
# On rows that do not start on a 16-byte vector, they are several times slower.
_ALIGNED_CLASSES = 8
# From these ratios on, scaling x and dx, or dx alone, costs clearly less than another pass over the
# logits.
_CLASSES_PER_CHANNEL = 48
_CLASSES_PER_FROZEN_CHANNEL = 16
# Kernels are compiled for a block's width, so slabs of all the tokens are powers of two up to this.
_WIDEST_SLAB = 2**15
# Beside logits that were kept, a block may take this part of their size, whatever the budget.
_LEAST_SPARE = 8
# Tracing would guard on a size that might be 0 or 1, so their buffer has this many more elements.
_SLACK = 2


class Block(NamedTuple):
    """The logits of some tokens, for the classes from `first_class` on. The next overwrites it."""

    tokens: slice
    first_class: int
    logits: Tensor
    # Where their gradient goes: over them, unless they were kept from the forward pass.
    gradient: Tensor


def rows_of(block: Block, rows: Any) -> Any:
    """The block's part of a record of tensors that each have a row for every token."""
    return type(rows)(*(None if part is None else part[block.tokens] for part in rows))


class LinearGrads(NamedTuple):
    """Contiguous tensors to fill, or None for a gradient that nobody wants."""

    x: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


# Writes the gradient of a block's logits. Where `Sweep.can_scale_rows` allows it, it may
# leave out a factor for each row, and return those factors instead.
ToGradient = Callable[[Block], Tensor | None]


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _row_length(classes: int, has_bias: bool) -> int:
    # On CUDA, only unpadded logits get their bias before they are rounded, as in `F.linear`.
    return (
        classes if has_bias and classes % _ALIGNED_CLASSES == 0 else _round_up(classes, CLASS_TILE)
    )


def empty_logits(x: Tensor, weight: Tensor, bias: Tensor | None, budget: int) -> Tensor:
    """A flat buffer with room for all the logits if they fit the budget, or else for none."""
    tokens, length = math.prod(x.shape[:-1]), _row_length(weight.shape[0], bias is not None)
    # This is arithmetic rather than a test, because the number of tokens may be symbolic.
    fit = torch.sym_min(budget // (length * x.itemsize) // torch.sym_max(tokens, 1), 1)
    return x.new_empty(tokens * fit * length + _SLACK)


def _weight_operand(
    x: Tensor, row_scales: Tensor | None, kept: Tensor | None, scratch: Tensor | None
) -> Tensor:
    """A block's x as the weight's gradient takes it: scaled, and 0 where it is not kept."""
    if row_scales is not None:
        x = torch.mul(x, row_scales[:, None], out=scratch)
    if kept is not None:
        # Those rows' gradients are 0, but 0 times NaN is not.
        x = torch.where(kept[:, None], x, x.new_zeros(()), out=scratch)
    return x


class Sweep:
    """Passes over `F.linear(x, weight, bias)` for x of shape `[N, H]`.

    Args:
        budget: the bytes that a block and the work on it may take.
        temporaries: how many values, in the dtype of arithmetic, that work holds for each logit.
        built: from `empty_logits`, after `blocks` has filled it. It is read, and never written.
    """

    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        budget: int,
        temporaries: int,
        built: Tensor | None = None,
    ) -> None:
        self.x, self.weight, self.bias, self.budget = compact(x), compact(weight), bias, budget
        self.tokens, self.classes = x.shape[0], weight.shape[0]
        self.wide = compute_dtype(x)
        self._bytes_per_logit = x.itemsize + temporaries * self.wide.itemsize
        self._wide_x_bytes = x.numel() * self.wide.itemsize
        self._built = self._rows_in(built)
        if self._built is not None:
            self.budget = self._budget_beside(self._built)

    def blocks(self, into: Tensor | None = None) -> Iterator[Block]:
        """Each token's whole row of logits, once. They stay in `into`, if it has room for them."""
        rows = self._rows_in(into)
        if into is not None:
            into[0 if rows is None else rows.numel() :].zero_()
        if rows is None:
            return self._blocks(slice(0, self.classes), self.budget)
        rows[:, self.classes :].zero_()
        needs_room = self._bytes_per_logit > self.x.itemsize
        # Work that needs no room takes one block, which counting in whole tiles must not split.
        budget = self._budget_beside(rows) if needs_room else 2 * self.budget
        return self._blocks(slice(0, self.classes), budget, rows[:, : self.classes])

    def can_scale_rows(self, grads: LinearGrads) -> bool:
        """Whether row factors can be taken, and are worth it. Rows are then whole class tiles."""
        least_ratio = _CLASSES_PER_FROZEN_CHANNEL if grads.weight is None else _CLASSES_PER_CHANNEL
        return (
            grads.x is not None
            and grads.bias is None
            and _row_length(self.classes, self.bias is not None) % CLASS_TILE == 0
            and self.classes >= least_ratio * self.x.shape[1]
        )

    def backpropagate(
        self,
        grads: LinearGrads,
        to_gradient: ToGradient,
        first_visit: ToGradient | None = None,
        kept: Tensor | None = None,
    ) -> None:
        """Fills the gradients.

        Args:
            to_gradient: may be given any slab of the classes, and a token more than once.
            first_visit: replaces it for one pass over whole rows, which comes before any other.
                A loss finds its value and its statistics there, from the same logits.
            kept: flags the tokens that count, unless all do. The loss must give the others a zero
                gradient, and their x may then hold anything.
        """
        if first_visit is None and all(grad is None for grad in grads):
            return
        if first_visit is None and (step := self._slab_of_all_tokens(grads)):
            self._pass_by_slabs(grads, step, to_gradient, kept)
            return
        in_slabs = grads.weight if self._needs_slabs(grads) else None
        if in_slabs is not None:
            grads = grads._replace(weight=None)
        if first_visit is not None or any(grad is not None for grad in grads):
            self._pass(grads, slice(0, self.classes), first_visit or to_gradient, kept)
        if in_slabs is not None:
            step = self._slab_classes()
            for start in range(0, self.classes, step):
                classes = slice(start, min(start + step, self.classes))
                self._pass(LinearGrads(weight=in_slabs[classes]), classes, to_gradient, kept)

    def _rows_in(self, buffer: Tensor | None) -> Tensor | None:
        """The padded rows of these tokens in a buffer from `empty_logits`, if it has room."""
        if buffer is None or len(buffer) == _SLACK:
            return None
        length = _row_length(self.classes, self.bias is not None)
        return buffer[: self.tokens * length].view(self.tokens, length)

    def _budget_beside(self, logits: Tensor) -> int:
        least = max(logits.nbytes // _LEAST_SPARE, self._wide_x_bytes) + self._wide_x_bytes
        return min(max(self.budget - logits.nbytes, least), self.budget)

    def _block_tokens(self, classes: int, budget: int) -> int:
        most = max(budget // (_round_up(classes, CLASS_TILE) * self._bytes_per_logit), 1)
        if self.tokens <= most:
            return max(self.tokens, 1)
        tile = _TOKEN_TILE if most >= _TOKEN_TILE else 1
        blocks = -(-self.tokens // (most // tile * tile))
        # The blocks are made even, so that the last GEMMs are not slivers.
        return _round_up(-(-self.tokens // blocks), tile)

    def _block(self, tokens: slice, classes: slice, buffer: Tensor) -> Block:
        if self._built is not None:
            return Block(tokens, classes.start, self._built[tokens, classes], buffer)
        if self.bias is None:
            torch.mm(self.x[tokens], self.weight[classes].t(), out=buffer)
        else:
            torch.addmm(self.bias[classes], self.x[tokens], self.weight[classes].t(), out=buffer)
        return Block(tokens, classes.start, buffer, buffer)

    def _blocks(self, classes: slice, budget: int, into: Tensor | None = None) -> Iterator[Block]:
        count = classes.stop - classes.start
        step = self._block_tokens(count, budget)
        if into is None:
            buffer = self.x.new_empty((step, _row_length(count, self.bias is not None)))[:, :count]
        for start in range(0, self.tokens, step):
            tokens = slice(start, min(start + step, self.tokens))
            place = buffer[: tokens.stop - start] if into is None else into[tokens]
            yield self._block(tokens, classes, place)

    def _slab_of_all_tokens(self, grads: LinearGrads) -> int:
        """How many classes a backward pass takes at a time, or 0 if it takes whole rows."""
        if self.tokens <= self._block_tokens(self.classes, self.budget):
            return 0
        sums_x = grads.x is not None and self.x.dtype is not self.wide
        if 2 * self._wide_x_bytes > self.budget or (sums_x and not has_widening_product(self.x)):
            return 0
        most = (self.budget - self._wide_x_bytes) // (self.tokens * self._bytes_per_logit)
        return min(1 << most.bit_length() - 1, _WIDEST_SLAB) if most >= CLASS_TILE else 0

    def _pass_by_slabs(
        self, grads: LinearGrads, step: int, to_gradient: ToGradient, kept: Tensor | None
    ) -> None:
        x_sum, scratch = grads.x, None
        if x_sum is not None and x_sum.dtype is not self.wide:
            x_sum, scratch = torch.empty_like(x_sum, dtype=self.wide), x_sum
        x = self.x if grads.weight is None else _weight_operand(self.x, None, kept, scratch)
        buffer = self.x.new_empty((self.tokens, step))
        for start in range(0, self.classes, step):
            classes = slice(start, min(start + step, self.classes))
            block = self._block(slice(0, self.tokens), classes, buffer[:, : classes.stop - start])
            row_scales = to_gradient(block)
            assert row_scales is None, "only a first visit may return row factors"
            if grads.weight is not None:
                torch.mm(block.gradient.t(), x, out=grads.weight[classes])
            if x_sum is not None:
                add_product(x_sum, block.gradient, self.weight[classes], first=start == 0)
            if grads.bias is not None:
                # On CUDA, a sum over so many rows would take more memory than the slab itself.
                torch.mv(block.gradient.t(), x.new_ones(self.tokens), out=grads.bias[classes])
        if scratch is not None and x_sum is not None:
            scratch.copy_(x_sum)

    def _rounds_too_often(self, classes: int) -> bool:
        step = self._block_tokens(classes, self.budget)
        return self.weight.dtype is not self.wide and self.tokens > MAX_ROUNDINGS * step

    def _slab_classes(self) -> int:
        most = max(self.budget // 2 // max(self.weight.shape[1] * self.wide.itemsize, 1), 1)
        whole_tiles = CLASS_TILE <= most < self.classes
        return most // CLASS_TILE * CLASS_TILE if whole_tiles else most

    def _needs_slabs(self, grads: LinearGrads) -> bool:
        too_often = grads.weight is not None and self._rounds_too_often(self.classes)
        return too_often and self._slab_classes() < self.classes

    def _pass(
        self, grads: LinearGrads, classes: slice, to_gradient: ToGradient, kept: Tensor | None
    ) -> None:
        weight_sum, budget = grads.weight, self.budget
        if weight_sum is not None and self._rounds_too_often(weight_sum.shape[0]):
            weight_sum = torch.empty_like(weight_sum, dtype=self.wide)
            budget -= weight_sum.nbytes
        if weight_sum is not None and self.tokens == 0:
            weight_sum.zero_()
        bias_sum = None if grads.bias is None else torch.zeros_like(grads.bias, dtype=self.wide)
        for block in self._blocks(classes, budget):
            row_scales, grad_logits = to_gradient(block), block.gradient
            assert row_scales is None or (row_scales.dim() == 1 and self.can_scale_rows(grads)), (
                "to_gradient may return only row factors, and only where can_scale_rows allows it"
            )
            grad_x = None if grads.x is None else grads.x[block.tokens]
            if weight_sum is not None:
                own_kept = None if kept is None else kept[block.tokens]
                # The gradient of x is not yet written, so it serves as scratch meanwhile.
                x = _weight_operand(self.x[block.tokens], row_scales, own_kept, grad_x)
                add_product(weight_sum, grad_logits.t(), x, first=block.tokens.start == 0)
            if grad_x is not None:
                torch.mm(grad_logits, self.weight, out=grad_x)
                if row_scales is not None:
                    grad_x.mul_(row_scales[:, None])
            if bias_sum is not None:
                bias_sum += grad_logits.sum(0, dtype=self.wide)
        for result, total in ((grads.weight, weight_sum), (grads.bias, bias_sum)):
            if result is not None and total is not None and total is not result:
                result.copy_(total)
