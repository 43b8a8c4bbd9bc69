"""Cross entropy on the sweep: how the inner ops of the fused cross entropy fill their results.

Each function takes the `BlockMath` to use, which is all that differs between devices.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..core.gradients import Gradients
from . import cross_entropy_math
from .cross_entropy_math import BlockMath, LossOptions, RowGrads, RowStats, TotalScales
from .sweep import Block, LinearGrads, Sweep
from .tokens import Tokens

_Rows = TypeVar("_Rows", RowStats, RowGrads)


class LMHeadCall(NamedTuple):
    """The arguments that the inner ops share."""

    x: Tensor
    weight: Tensor
    target: Tensor
    bias: Tensor | None
    ce_weight: Tensor | None
    ignore_index: int
    label_smoothing: float
    softcap: float | None
    logit_scale: float
    memory_budget: int
    # Whether to find each token's likeliest class too.
    predict: int = 0
    skip_ignored: bool = False
    # For a shard of the vocabulary: the class of the weight's first row, and the number of all.
    first_class: int = 0
    classes: int | None = None

    @property
    def options(self) -> LossOptions:
        return LossOptions(
            self.weight.shape[0] if self.classes is None else self.classes,
            self.ce_weight,
            self.ignore_index,
            self.label_smoothing,
            self.softcap,
            self.logit_scale,
        )

    def tokens(self) -> Tokens:
        # Predictions are made for ignored tokens too.
        return Tokens(self.target, self.ignore_index, self.skip_ignored and not self.predict)

    def flattened(self, tokens: Tokens) -> "LMHeadCall":
        """The call with x as `[N, H]` and the target as `[N]`."""
        return self._replace(x=tokens.input(self.x), target=tokens.input(self.target))

    def sweep(self, math: BlockMath) -> Sweep:
        return Sweep(self.x, self.weight, self.bias, self.memory_budget, math.temporaries)


def rows_of(block: Block, rows: _Rows) -> _Rows:
    return type(rows)._make(None if part is None else part[block.tokens] for part in rows)


def predict(predicted: Tensor | None, block: Block, logit_scale: float) -> None:
    if predicted is not None:
        likeliest = torch.argmax if logit_scale >= 0 else torch.argmin
        likeliest(block.logits, dim=1, out=predicted[block.tokens])


def fill_rows(math: BlockMath, results: tuple[Tensor | None, ...], call: LMHeadCall) -> None:
    """Finds each token's loss and statistics."""
    with call.tokens() as tokens:
        call, options = call.flattened(tokens), call.options
        losses, lse, lse_low, predicted = map(tokens.result, results)
        stats = RowStats(losses, lse, lse_low)
        for block in call.sweep(math).blocks():
            predict(predicted, block, call.logit_scale)
            math.statistics(rows_of(block, stats), block.logits, call.target[block.tokens], options)


def _class_weight_term(block: Block, upstream: RowGrads, call: LMHeadCall) -> Tensor:
    target = call.target[block.tokens]
    return cross_entropy_math.class_weight_gradient(block.logits, target, upstream, call.options)


def fill_gradients(
    math: BlockMath,
    results: Gradients,
    needs: int,
    upstream: RowGrads,
    call: LMHeadCall,
    class_weight_term: Callable[[Block, RowGrads, LMHeadCall], Tensor] = _class_weight_term,
) -> None:
    """Finds the gradients from each token's upstream gradient, building the logits again."""
    grad_x, grad_weight, grad_bias, grad_ce_weight = results
    with call.tokens() as tokens:
        call, options = call.flattened(tokens), call.options
        upstream = RowGrads(*map(tokens.input, upstream))

        def to_gradient(block: Block) -> None:
            target, first_class = call.target[block.tokens], call.first_class + block.first_class
            math.gradient_(block.logits, target, rows_of(block, upstream), options, first_class)

        grads = LinearGrads(tokens.result(grad_x), grad_weight, grad_bias)
        call.sweep(math).backpropagate(grads, to_gradient, kept=tokens.kept())
        if grad_ce_weight is not None:
            # Class weights are almost never trained, so PyTorch finds this on every device.
            sweep = call.sweep(BlockMath())
            total = torch.zeros_like(grad_ce_weight, dtype=sweep.wide)
            for block in sweep.blocks():
                total += class_weight_term(block, rows_of(block, upstream), call)
            grad_ce_weight.copy_(total)


def fill_total(
    math: BlockMath,
    results: tuple[Tensor | None, ...],
    needs: int,
    scales: TotalScales,
    call: LMHeadCall,
) -> None:
    """Finds a sum or a mean and its gradients, from one build of the logits where memory allows."""
    total, lse, predicted, grad_x, grad_weight, grad_bias = results
    assert total is not None
    with call.tokens() as tokens:
        call, options = call.flattened(tokens), call.options
        kept_lse, predicted = tokens.result(lse), tokens.result(predicted)
        stats = RowStats(torch.empty_like(kept_lse), kept_lse, torch.empty_like(kept_lse))
        sweep, grads = call.sweep(math), LinearGrads(tokens.result(grad_x), grad_weight, grad_bias)
        may_scale_rows = sweep.can_scale_rows(grads)

        def first_visit(block: Block) -> Tensor | None:
            predict(predicted, block, call.logit_scale)
            own, target = rows_of(block, stats), call.target[block.tokens]
            return math.statistics_and_gradient_(
                own, block.logits, target, options, scales, may_scale_rows
            )

        def to_gradient(block: Block) -> None:
            upstream, target = scales.row_grads(rows_of(block, stats)), call.target[block.tokens]
            math.gradient_(block.logits, target, upstream, options, block.first_class)

        sweep.backpropagate(grads, to_gradient, first_visit, tokens.kept())
        total.copy_(scales.total(stats.losses, stats.lse))
