"""The loss head in bounded memory: logits are built, used and overwritten a block at a time.

dW is a sum over blocks of tokens, and each addition into a 16-bit dW rounds it again. So it is
summed in the first of these ways that applies:

1. in its own dtype, if that is fp32 or wider, or there are at most `MAX_ROUNDINGS` blocks;
2. in an fp32 copy, if that fits half the budget;
3. a slab of classes at a time, each slab's fp32 copy fitting half the budget. This builds the
   logits once more: one GEMM on top of three.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..core.precision import compute_dtype
from .softmax_rows import LossOptions, RowGrads, RowMath, RowStats, class_weight_gradient

# Eight roundings add up to under one unit in the last place (root mean square).
MAX_ROUNDINGS = 8
# GEMMs run best on whole tiles, and on rows that start on a cache line.
_TOKEN_TILE = 256
CLASS_TILE = 64
# On rows that do not start on a 16-byte vector, they are several times slower.
_ALIGNED_CLASSES = 8
# From this ratio on, scaling x and dx costs clearly less than another pass over the logits.
_CLASSES_PER_CHANNEL = 48

_Rows = TypeVar("_Rows", RowStats, RowGrads)
# Given the tokens, their logits and the first class, turns the logits into their gradient, or into
# that but for a scale on each row, which it then returns.
_ToGradient = Callable[[slice, Tensor, int], Tensor | None]


class HeadGrads(NamedTuple):
    """Contiguous tensors to fill, or None for a gradient that nobody wants."""

    x: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def flat_rows(rows: _Rows, tokens: slice = slice(None)) -> _Rows:
    parts = (None if part is None else part.reshape(-1)[tokens] for part in rows)
    return type(rows)._make(parts)


def _compact(matrix: Tensor) -> Tensor:
    """cuBLAS faults on a small matrix whose strides reach past 32-bit offsets."""
    reach = max(size * stride for size, stride in zip(matrix.shape, matrix.stride(), strict=True))
    return matrix.contiguous() if reach >= 2**31 else matrix


def _add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """`total += a @ b`, or `=` when first; total may be wider than a and b."""
    if total.dtype is a.dtype:
        total.addmm_(a, b, beta=0 if first else 1)
    elif total.is_cuda and torch.version.hip is None:
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=0 if first else 1, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=0 if first else 1)


class ChunkedHead:
    """One call's inputs, as `[N, H]` tokens, and the passes over them."""

    def __init__(
        self,
        math: RowMath,
        x: Tensor,
        weight: Tensor,
        target: Tensor,
        bias: Tensor | None,
        options: LossOptions,
        budget: int,
    ) -> None:
        self.math, self.weight, self.bias, self.options = math, _compact(weight), bias, options
        self.budget = budget
        self.target = target.reshape(-1)
        self.tokens = self.target.shape[0]
        self.x = _compact(x.reshape(self.tokens, x.shape[-1]))
        self.wide = compute_dtype(x)
        self.all_classes = slice(0, options.classes)

    def statistics(self, stats: RowStats, predicted: Tensor | None) -> None:
        for tokens, logits in self._blocks(self.all_classes, self.budget, self.math):
            self._predict(predicted, tokens, logits)
            self.math.forward(flat_rows(stats, tokens), logits, self.target[tokens], self.options)

    def statistics_and_gradients(
        self,
        stats: RowStats,
        predicted: Tensor | None,
        grads: HeadGrads,
        scales: tuple[Tensor, Tensor],
        lse_square_scale: float,
    ) -> None:
        """Both from one build of the logits, for a total whose scales are known beforehand."""

        may_scale_rows = (
            grads.x is not None
            and grads.bias is None
            # The kernel for this may read and write whole tiles of classes.
            and self._row_length(self.options.classes) % CLASS_TILE == 0
            and self.options.classes >= _CLASSES_PER_CHANNEL * self.x.shape[1]
        )

        def to_gradient(tokens: slice, logits: Tensor, first_class: int) -> Tensor | None:
            self._predict(predicted, tokens, logits)
            block, target = flat_rows(stats, tokens), self.target[tokens]
            return self.math.forward_backward_(
                block, logits, target, self.options, scales, lse_square_scale, may_scale_rows
            )

        if not self._needs_slabs(grads):
            self._sweep(grads, self.all_classes, to_gradient)
            return
        self._sweep(grads._replace(weight=None), self.all_classes, to_gradient)
        self._sweep_slabs(grads, RowGrads.of_total(stats, scales, lse_square_scale))

    def gradients(self, results: tuple[Tensor | None, ...], rows: RowGrads) -> None:
        """Of x, weight, bias and the class weights, building the logits again."""
        grads = HeadGrads(*results[:3])
        if self._needs_slabs(grads):
            self._sweep_slabs(grads, rows)
            grads = grads._replace(weight=None)
        if any(grad is not None for grad in grads):
            self._sweep(grads, self.all_classes, self._from_rows(rows))
        if results[3] is not None:
            self.class_weight_gradient(results[3], rows)

    def class_weight_gradient(self, result: Tensor, rows: RowGrads) -> None:
        total = result.new_zeros(result.shape, dtype=self.wide)
        for tokens, logits in self._blocks(self.all_classes, self.budget, RowMath()):
            block = flat_rows(rows, tokens)
            total += class_weight_gradient(logits, self.target[tokens], block, self.options)
        result.copy_(total)

    def _from_rows(self, rows: RowGrads) -> _ToGradient:
        rows = flat_rows(rows)

        def to_gradient(tokens: slice, logits: Tensor, first_class: int) -> None:
            block, target = flat_rows(rows, tokens), self.target[tokens]
            self.math.backward_(logits, target, block, self.options, first_class)

        return to_gradient

    def _predict(self, predicted: Tensor | None, tokens: slice, logits: Tensor) -> None:
        if predicted is not None:
            best = torch.argmax if self.options.logit_scale >= 0 else torch.argmin
            best(logits, dim=1, out=predicted.view(-1)[tokens])

    def _row_length(self, classes: int) -> int:
        # On CUDA, only unpadded logits get their bias before they are rounded, as in `F.linear`.
        unpadded = self.bias is not None and classes % _ALIGNED_CLASSES == 0
        return classes if unpadded else _round_up(classes, CLASS_TILE)

    def _block_tokens(self, classes: int, budget: int, math: RowMath) -> int:
        per_logit = self.x.element_size() + math.temporaries * self.wide.itemsize
        most = max(budget // (_round_up(classes, CLASS_TILE) * per_logit), 1)
        if self.tokens <= most:
            return max(self.tokens, 1)
        tile = _TOKEN_TILE if most >= _TOKEN_TILE else 1
        blocks = -(-self.tokens // (most // tile * tile))
        # Even blocks, so that the last GEMMs are not slivers.
        return _round_up(-(-self.tokens // blocks), tile)

    def _blocks(self, classes: slice, budget: int, math: RowMath) -> Iterator[tuple[slice, Tensor]]:
        count = classes.stop - classes.start
        step = self._block_tokens(count, budget, math)
        buffer = self.x.new_empty((step, self._row_length(count)))[:, :count]
        transposed = self.weight[classes].t()
        for start in range(0, self.tokens, step):
            tokens = slice(start, min(start + step, self.tokens))
            logits = buffer[: tokens.stop - start]
            if self.bias is None:
                torch.mm(self.x[tokens], transposed, out=logits)
            else:
                torch.addmm(self.bias[classes], self.x[tokens], transposed, out=logits)
            yield tokens, logits

    def _rounds_too_often(self, classes: int) -> bool:
        step = self._block_tokens(classes, self.budget, self.math)
        return self.weight.dtype is not self.wide and self.tokens > MAX_ROUNDINGS * step

    def _slab_classes(self) -> int:
        most = max(self.budget // 2 // max(self.weight.shape[1] * self.wide.itemsize, 1), 1)
        whole_tiles = CLASS_TILE <= most < self.options.classes
        return most // CLASS_TILE * CLASS_TILE if whole_tiles else most

    def _needs_slabs(self, grads: HeadGrads) -> bool:
        classes = self.options.classes
        too_often = grads.weight is not None and self._rounds_too_often(classes)
        return too_often and self._slab_classes() < classes

    def _sweep_slabs(self, grads: HeadGrads, rows: RowGrads) -> None:
        assert grads.weight is not None
        step, to_gradient = self._slab_classes(), self._from_rows(rows)
        for start in range(0, self.options.classes, step):
            classes = slice(start, min(start + step, self.options.classes))
            self._sweep(HeadGrads(weight=grads.weight[classes]), classes, to_gradient)

    def _sweep(self, grads: HeadGrads, classes: slice, to_gradient: _ToGradient) -> None:
        grad_x = None if grads.x is None else grads.x.view(self.x.shape)
        weight_sum, budget = grads.weight, self.budget
        if weight_sum is not None and self._rounds_too_often(weight_sum.shape[0]):
            weight_sum = torch.empty_like(weight_sum, dtype=self.wide)
            budget -= weight_sum.nbytes
        if weight_sum is not None and self.tokens == 0:
            weight_sum.zero_()
        bias_sum = None if grads.bias is None else torch.zeros_like(grads.bias, dtype=self.wide)
        for tokens, logits in self._blocks(classes, budget, self.math):
            row_scales, x = to_gradient(tokens, logits, classes.start), self.x[tokens]
            if weight_sum is not None:
                if row_scales is not None and grad_x is not None:
                    # dx is not yet written, so its rows hold the scaled x meanwhile.
                    x = torch.mul(x, row_scales[:, None], out=grad_x[tokens])
                _add_product(weight_sum, logits.t(), x, first=tokens.start == 0)
            if grad_x is not None:
                torch.mm(logits, self.weight, out=grad_x[tokens])
                if row_scales is not None:
                    grad_x[tokens].mul_(row_scales[:, None])
            if bias_sum is not None:
                bias_sum += logits.sum(0, dtype=self.wide)
        for result, total in ((grads.weight, weight_sum), (grads.bias, bias_sum)):
            if result is not None and total is not None and total is not result:
                result.copy_(total)
