"""Cross entropy on the sweep: how the inner ops of the fused cross entropy fill their results.

Each function takes the `BlockMath` to use, which is all that differs between devices.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.gradients import Gradients
from . import cross_entropy_math, per_token
from .cross_entropy_math import BlockMath, LossOptions, RowGrads, RowStats, TotalScales
from .labels import kept_rows
from .per_token import NOTHING_EARLY, Early
from .sweep import Block, LinearGrads, Sweep, rows_of
from .tokens import Tokens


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
    built_logits: Tensor | None = None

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
        skips = self.skip_ignored and not self.predict
        return Tokens(kept_rows(self.target, self.ignore_index), skips)

    def flattened(self, tokens: Tokens) -> "LMHeadCall":
        """The call with x as `[N, H]` and the target as `[N]`."""
        return self._replace(x=tokens.input(self.x), target=tokens.input(self.target))

    def sweep(self, math: BlockMath) -> Sweep:
        layer = (self.x, self.weight, self.bias)
        return Sweep(*layer, self.memory_budget, math.temporaries, self.built_logits)


def predict(predicted: Tensor | None, block: Block, logit_scale: float) -> None:
    if predicted is not None:
        likeliest = torch.argmax if logit_scale >= 0 else torch.argmin
        likeliest(block.logits, dim=1, out=predicted[block.tokens])


def _find_rows(
    math: BlockMath,
    results: tuple[Tensor | None, ...],
    call: LMHeadCall,
    early: Early,
    scales: TotalScales | None,
) -> None:
    """The gradients in `early` are those of the total with these scales."""
    with call.tokens() as tokens:
        call, options = call.flattened(tokens), call.options
        losses, lse, lse_low, predicted = map(tokens.result, results)
        stats, sweep = RowStats(losses, lse, lse_low), call.sweep(math)
        may_scale_rows = sweep.can_scale_rows(early.grads)

        def visit(block: Block, grad_logits: Tensor | None) -> Tensor | None:
            predict(predicted, block, call.logit_scale)
            rows = (rows_of(block, stats), block.logits, call.target[block.tokens], options)
            if scales is not None and grad_logits is not None:
                return math.statistics_and_gradient_(*rows, scales, may_scale_rows)
            math.statistics(*rows)
            return None

        def to_gradient(block: Block) -> None:
            assert scales is not None
            _write_gradient(math, block, scales.row_grads(rows_of(block, stats)), call)

        per_token.sweep_forward(sweep, tokens, early, visit, to_gradient)


def _write_gradient(math: BlockMath, block: Block, upstream: RowGrads, call: LMHeadCall) -> None:
    target, first_class = call.target[block.tokens], call.first_class + block.first_class
    math.gradient(block.gradient, block.logits, target, upstream, call.options, first_class)


def fill_rows(
    math: BlockMath, results: tuple[Any, ...], call: LMHeadCall, early: Early = NOTHING_EARLY
) -> None:
    """Finds each token's loss and statistics."""
    one = results[0].new_ones(()) if any(grad is not None for grad in early.grads) else None
    _find_rows(math, results, call, early, None if one is None else TotalScales(one, one, 0.0))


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
    """Finds the gradients from each token's upstream gradient."""
    grad_x, grad_weight, grad_bias, grad_ce_weight = results
    with call.tokens() as tokens:
        call, upstream = call.flattened(tokens), RowGrads(*map(tokens.input, upstream))
        call.sweep(math).backpropagate(
            LinearGrads(tokens.result(grad_x), grad_weight, grad_bias),
            lambda block: _write_gradient(math, block, rows_of(block, upstream), call),
            kept=tokens.kept(),
        )
        if grad_ce_weight is not None:
            # Class weights are almost never trained, so PyTorch finds this on every device.
            sweep = call.sweep(BlockMath())
            total = torch.zeros_like(grad_ce_weight, dtype=sweep.wide)
            for block in sweep.blocks():
                total += class_weight_term(block, rows_of(block, upstream), call)
            grad_ce_weight.copy_(total)


def fill_total(
    math: BlockMath,
    results: tuple[Any, ...],
    needs: int,
    scales: TotalScales,
    call: LMHeadCall,
) -> None:
    """Finds a sum or a mean and its gradients, from one build of the logits where memory allows."""
    total, lse, predicted, *grads = results
    stats = RowStats(torch.empty_like(lse), lse, torch.empty_like(lse))
    _find_rows(math, (*stats, predicted), call, Early(None, None, *grads), scales)
    total.copy_(scales.total(stats.losses, stats.lse))
