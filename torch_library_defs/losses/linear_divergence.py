"""fused_linear_divergence: a composite over the rows op and the early op of `per_token.py`.

The student's logits come from a sweep. Within each of its blocks, a second sweep builds the
teacher's. Those go into no further product, so they take the smaller part of the budget.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core import checks, gradients
from ..core.axes import ELEMENTS, ROWS, Axes, Pattern
from ..core.op import Composite, Op
from ..core.signature import Arguments
from . import divergence, divergence_math, per_token
from .divergence import FIRST_OPTIONS, LATER_OPTIONS, ROW_GRADS, ROW_OPTIONS
from .divergence_math import DivergenceGrads, DivergenceMath, DivergenceStats
from .linear import (
    CLASSES,
    DEFAULT_MEMORY_BUDGET,
    LINEAR,
    LINEAR_AXES,
    SKIP_IGNORED,
    check_budget,
    check_linear,
    in_one_dtype,
)
from .per_token import NOTHING_EARLY, Early
from .sweep import Block, LinearGrads, Sweep, rows_of
from .tokens import Tokens

NAME = "fused_linear_divergence"
_HEADS = "Tensor x, Tensor weight, Tensor teacher_x, Tensor? teacher_weight"
_BIASES = "Tensor? bias, Tensor? teacher_bias"
_ARGUMENTS = f"{_HEADS}, {_BIASES}, {ROW_OPTIONS}, SymInt memory_budget, bool skip_ignored"
# The teacher's blocks take one part in so many of the budget.
_TEACHER_SHARE = 3


class DivergenceCall(NamedTuple):
    """The arguments that the inner ops share."""

    x: Tensor
    weight: Tensor
    # With no `teacher_weight`, these are the teacher's logits.
    teacher_x: Tensor
    teacher_weight: Tensor | None
    bias: Tensor | None = None
    teacher_bias: Tensor | None = None
    target: Tensor | None = None
    beta: float = 0.5
    ignore_index: int = -100
    logit_scale: float = 1.0
    teacher_logit_scale: float = 1.0
    softcap: float | None = None
    teacher_softcap: float | None = None
    memory_budget: int = DEFAULT_MEMORY_BUDGET
    skip_ignored: bool = False
    # For a shard of the vocabulary: statistics that hold the normalisers of all the classes.
    whole: Tensor | None = None


class _BothHeads:
    """One pass over the student's logits and the teacher's, for the tokens that count."""

    def __init__(self, math: DivergenceMath, call: DivergenceCall) -> None:
        self.math, self.call, self.options = math, call, divergence.options_of(call)
        kept = divergence.kept_tokens(call, call.x)
        self.tokens = Tokens(kept, call.skip_ignored and call.target is not None)
        self.kept, self._teacher_x = self.tokens.input(kept), self.tokens.input(call.teacher_x)
        self._teacher_budget = call.memory_budget // _TEACHER_SHARE
        layer = (self.tokens.input(call.x), call.weight, call.bias)
        # All the arithmetic is done on the teacher's blocks, which have to leave room for it.
        self.sweep = Sweep(*layer, call.memory_budget - self._teacher_budget, temporaries=0)

    def parts(self, block: Block) -> Iterator[tuple[Block, Tensor]]:
        """Parts of a block of the student's, each with the teacher's logits for it."""
        classes = slice(block.first_class, block.first_class + block.logits.shape[1])
        x, bias = self._teacher_x[block.tokens], self.call.teacher_bias
        if self.call.teacher_weight is None:
            row_bytes = block.logits.shape[1] * self.math.temporaries * self.sweep.wide.itemsize
            step = max(self._teacher_budget // row_bytes, 1) if row_bytes else len(x)
            rows = (slice(start, min(start + step, len(x))) for start in range(0, len(x), step))
            built = ((own, x[own, classes]) for own in rows)
        else:
            layer = (x, self.call.teacher_weight[classes], None if bias is None else bias[classes])
            teacher = Sweep(*layer, self._teacher_budget, self.math.temporaries)
            built = ((own.tokens, own.logits) for own in teacher.blocks())
        for own, teacher_logits in built:
            tokens = slice(block.tokens.start + own.start, block.tokens.start + own.stop)
            yield (
                Block(tokens, classes.start, block.logits[own], block.gradient[own]),
                teacher_logits,
            )

    def write_gradient(self, upstream: DivergenceGrads, block: Block) -> None:
        for part, teacher_logits in self.parts(block):
            both, kept = (part.logits, teacher_logits), self.kept[part.tokens]
            self.math.gradient(part.gradient, *both, kept, rows_of(part, upstream), self.options)


def fill_rows(
    math: DivergenceMath,
    results: tuple[Tensor, Tensor],
    call: DivergenceCall,
    early: Early = NOTHING_EARLY,
) -> None:
    divergences, all_stats = results
    heads = _BothHeads(math, call)
    with heads.tokens as tokens:
        stats, whole = tokens.result(all_stats), tokens.input(call.whole)

        def visit(block: Block, grad_logits: Tensor | None) -> None:
            for part, teacher_logits in heads.parts(block):
                math.statistics(
                    stats[part.tokens],
                    part.logits,
                    teacher_logits,
                    heads.kept[part.tokens],
                    heads.options,
                    None if whole is None else whole[part.tokens],
                    None if grad_logits is None else part.gradient,
                )

        def to_gradient(block: Block) -> None:
            heads.write_gradient(DivergenceGrads(stats.new_ones(len(stats)), stats), block)

        per_token.sweep_forward(heads.sweep, tokens, early, visit, to_gradient)
    divergences.copy_(DivergenceStats.of(all_stats).divergence)


def fill_gradients(
    math: DivergenceMath,
    results: gradients.Gradients,
    needs: int,
    upstream: DivergenceGrads,
    call: DivergenceCall,
) -> None:
    grad_x, grad_weight, grad_bias = results
    heads = _BothHeads(math, call)
    with heads.tokens as tokens:
        heads.sweep.backpropagate(
            LinearGrads(tokens.result(grad_x), grad_weight, grad_bias),
            partial(heads.write_gradient, DivergenceGrads(*map(tokens.input, upstream))),
            kept=tokens.kept(),
        )


def _check(call: DivergenceCall) -> None:
    x, teacher_x, teacher_weight = call.x, call.teacher_x, call.teacher_weight
    check_linear(x, call.weight, call.bias)
    checks.floating_on_device("teacher_x", teacher_x, x)
    classes = call.weight.shape[0]
    if teacher_weight is None:
        source = "x and the rows of weight, since with no teacher_weight it holds logits"
        checks.shape("teacher_x", teacher_x, (*x.shape[:-1], classes), source)
        if call.teacher_bias is not None:
            checks.reject("teacher_bias", "be None if teacher_weight is", "a tensor")
    else:
        check_linear(teacher_x, teacher_weight, call.teacher_bias, "teacher_")
        width = teacher_x.shape[-1]
        checks.shape("teacher_x", teacher_x, (*x.shape[:-1], width), "the leading dimensions of x")
        checks.shape("teacher_weight", teacher_weight, (classes, width), "the rows of weight")
    divergence.check_comparison(call, "x", x)
    check_budget(call.memory_budget)


def _reference(call: DivergenceCall) -> tuple[Tensor, Tensor]:
    kept, teacher_logits = divergence.kept_tokens(call, call.x), call.teacher_x
    with torch.autocast(call.x.device.type, enabled=False):
        # An ignored token's x may be NaN, which a zero gradient would not keep out of the weight's.
        logits = F.linear(torch.where(kept[..., None], call.x, 0), call.weight, call.bias)
        if call.teacher_weight is not None:
            teacher_logits = F.linear(call.teacher_x, call.teacher_weight, call.teacher_bias)
    options = divergence.options_of(call)
    return divergence.results_of(
        divergence_math.statistics(logits, teacher_logits, kept, options, call.whole)
    )


def _axes(arguments: Arguments) -> Axes:
    teacher: dict[str, Pattern] = {f"teacher_{name}": each for name, each in LINEAR_AXES.items()}
    if arguments["teacher_weight"] is None:
        teacher["teacher_x"] = (..., CLASSES)
    return Axes({**LINEAR_AXES, **teacher, **divergence.PER_TOKEN}, may_be_plain=("target",))


linear_divergence_rows = Op(
    f"linear_divergence_rows({_ARGUMENTS}, Tensor? whole) -> (Tensor, Tensor)",
    bind=(DivergenceCall,),
    check=_check,
    allocate=lambda call: divergence.allocate_rows(call.x, call.teacher_x),
    reference=_reference,
    kernel=partial(fill_rows, DivergenceMath()),
    axes=lambda arguments: _axes(arguments)._replace(results=(ELEMENTS, ROWS)),
    public_name=NAME,
)


def _check_backward(needs: int, upstream: DivergenceGrads, call: DivergenceCall) -> None:
    _check(call)
    divergence.check_upstream(upstream, call.x)


def _reference_backward(needs: int, upstream: DivergenceGrads, call: DivergenceCall) -> Any:
    given = (upstream.grad_divergences,)
    return gradients.differentiate_fields(_reference, call, LINEAR, needs, given)


linear_divergence_rows_backward = Op(
    f"linear_divergence_rows_backward({ROW_GRADS}, {_ARGUMENTS}) -> (Tensor?, Tensor?, Tensor?)",
    bind=("needs", DivergenceGrads, DivergenceCall),
    check=_check_backward,
    allocate=lambda needs, _, call: gradients.allocate_needed(
        needs, call.x, call.weight, call.bias
    ),
    reference=_reference_backward,
    kernel=partial(fill_gradients, DivergenceMath()),
    axes=lambda arguments: _axes(arguments)._replace(gradients=LINEAR),
)
linear_divergence_early = per_token.define_early(
    linear_divergence_rows,
    linear_divergence_rows_backward,
    DivergenceCall,
    divergence.RESULTS,
    LINEAR,
)


class DivergenceResults(NamedTuple):
    divergences: Tensor
    stats: Tensor
    # The sum of `divergences`, if forward found its gradient for the weight or the bias.
    total: Tensor | None


def evaluate(call: DivergenceCall, temperature: float, is_summed: bool) -> DivergenceResults:
    """Each token's divergence. With `is_summed`, a loss on `total` builds no logits again."""
    x, weight, bias = in_one_dtype(call.x, call.weight, call.bias)
    teacher = [call.teacher_x, call.teacher_weight, call.teacher_bias]
    teacher = [None if tensor is None else tensor.detach() for tensor in teacher]
    teacher_x, teacher_weight, teacher_bias = (
        teacher if call.teacher_weight is None else in_one_dtype(*teacher)
    )
    call = divergence.at_temperature(call, temperature)._replace(x=x, weight=weight, bias=bias)
    call = call._replace(
        teacher_x=teacher_x, teacher_weight=teacher_weight, teacher_bias=teacher_bias
    )
    # This op keeps no logits, so it has use for an early op only if that finds gradients.
    needs = per_token.early_needs(x, weight, bias, is_summed) or None
    ops = (linear_divergence_rows, linear_divergence_early)
    return DivergenceResults(*per_token.evaluate(*ops, call, needs))


def _reduced(call: DivergenceCall, temperature: float, reduction: str) -> Tensor:
    found = evaluate(call, temperature, is_summed=reduction != "none")
    return divergence.reduce(call, found.divergences, reduction, found.total)


fused_linear_divergence = Composite(
    f"{NAME}({_HEADS}, {FIRST_OPTIONS}, Tensor? bias=None, Tensor? teacher_bias=None, "
    f"{LATER_OPTIONS}, SymInt memory_budget={DEFAULT_MEMORY_BUDGET}, {SKIP_IGNORED}) -> Tensor",
    bind=(DivergenceCall, "temperature", "reduction"),
    check=divergence.check_options,
    body=_reduced,
)
