"""fused_linear_log_probs: a composite over the rows op and the early op of `per_token.py`.

The inner ops have the temperature folded into the scale and the soft cap. Given `first_class` and
`classes`, they serve one rank's shard of the vocabulary, inside the rule for DTensors.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core import checks, gradients
from ..core.axes import ELEMENTS, ROWS, Axes
from ..core.op import Composite, Op
from ..core.precision import compute_dtype
from . import log_probs_math, per_token
from .labels import check_target, kept_rows
from .linear import (
    DEFAULT_MEMORY_BUDGET,
    LINEAR,
    LINEAR_AXES,
    SKIP_IGNORED,
    check_budget,
    check_linear,
    in_one_dtype,
)
from .log_probs_math import LogProbMath, TokenGrads, TokenOptions, TokenStats
from .per_token import BUILT_LOGITS, NOTHING_EARLY, Early
from .scores import Scaling, check_divisor, check_softcap
from .sweep import Block, LinearGrads, Sweep, rows_of
from .tokens import Tokens

NAME = "fused_linear_log_probs"
_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor target, Tensor? bias, SymInt ignore_index, float logit_scale, "
    "float? softcap, SymInt memory_budget, bool skip_ignored, SymInt first_class, SymInt? classes"
)
_RESULTS = ("log_probs", "entropy", "predicted", "stats")
_PER_TOKEN = dict.fromkeys(("target", "grad_log_probs", "grad_entropy"), ELEMENTS)
_AXES = Axes({**LINEAR_AXES, **_PER_TOKEN, "stats": ROWS}, may_be_plain=("target",))


class LogProbCall(NamedTuple):
    """The arguments that the inner ops share."""

    x: Tensor
    weight: Tensor
    target: Tensor
    bias: Tensor | None = None
    ignore_index: int = -100
    logit_scale: float = 1.0
    softcap: float | None = None
    memory_budget: int = DEFAULT_MEMORY_BUDGET
    skip_ignored: bool = False
    first_class: int = 0
    classes: int | None = None
    # Whether to find the last two of `TokenStats` too.
    moments: int = 0
    built_logits: Tensor | None = None

    def options(self, first_class: int = 0) -> TokenOptions:
        """For a block whose first class is that row of the weight."""
        classes = self.weight.shape[0] if self.classes is None else self.classes
        scaling, first = Scaling(self.logit_scale, self.softcap), self.first_class + first_class
        return TokenOptions(first, classes, self.ignore_index, scaling, bool(self.moments))

    def tokens(self) -> Tokens:
        return Tokens(kept_rows(self.target, self.ignore_index), self.skip_ignored)

    def sweep(self, math: LogProbMath, tokens: Tokens) -> Sweep:
        layer = (tokens.input(self.x), self.weight, self.bias)
        return Sweep(*layer, self.memory_budget, math.temporaries, self.built_logits)


def fill_rows(
    math: LogProbMath, results: tuple[Tensor, ...], call: LogProbCall, early: Early = NOTHING_EARLY
) -> None:
    log_probs, entropy, all_predicted, all_stats = results
    with call.tokens() as tokens:
        target, sweep = tokens.input(call.target), call.sweep(math, tokens)
        stats, predicted = tokens.result(all_stats), tokens.result(all_predicted, fill=-1)
        may_scale_rows = sweep.can_scale_rows(early.grads)

        def visit(block: Block, grad_logits: Tensor | None) -> Tensor | None:
            own = (stats[block.tokens], predicted[block.tokens], block.logits, target[block.tokens])
            return math.statistics(*own, call.options(), grad_logits, may_scale_rows)

        def to_gradient(block: Block) -> None:
            own = stats[block.tokens]
            _write_gradient(
                math, block, target, TokenGrads(own.new_ones(len(own)), None, own), call
            )

        per_token.sweep_forward(sweep, tokens, early, visit, to_gradient)
    columns = TokenStats.of(all_stats)
    log_probs.copy_(columns.log_prob)
    entropy.copy_(columns.entropy)


def _write_gradient(
    math: LogProbMath, block: Block, target: Tensor, upstream: TokenGrads, call: LogProbCall
) -> None:
    options = call.options(block.first_class)
    math.gradient(block.gradient, block.logits, target[block.tokens], upstream, options)


def fill_gradients(
    math: LogProbMath,
    results: gradients.Gradients,
    needs: int,
    upstream: TokenGrads,
    call: LogProbCall,
) -> None:
    grad_x, grad_weight, grad_bias = results
    with call.tokens() as tokens:
        target, upstream = tokens.input(call.target), TokenGrads(*map(tokens.input, upstream))
        call.sweep(math, tokens).backpropagate(
            LinearGrads(tokens.result(grad_x), grad_weight, grad_bias),
            lambda block: _write_gradient(math, block, target, rows_of(block, upstream), call),
            kept=tokens.kept(),
        )


def _check(call: LogProbCall) -> None:
    check_linear(call.x, call.weight, call.bias)
    check_target(call.target, "x", call.x)
    check_softcap("softcap", call.softcap)
    check_budget(call.memory_budget)


def _check_values(call: LogProbCall) -> None:
    checks.indices_in_range("target", call.target, call.options().classes, call.ignore_index)


def _allocate(call: LogProbCall) -> tuple[Tensor, ...]:
    shape, wide = call.target.shape, compute_dtype(call.x)
    empty = partial(call.target.new_empty, dtype=wide)
    stats = empty((*shape, len(TokenStats._fields)))
    return empty(shape), empty(shape), empty(shape, dtype=torch.int64), stats


def _reference(call: LogProbCall) -> tuple[Tensor, ...]:
    # An ignored token's x may be NaN, which its zero gradient would not keep out of the weight's.
    x = torch.where(kept_rows(call.target, call.ignore_index)[..., None], call.x, 0)
    with torch.autocast(x.device.type, enabled=False):
        logits = F.linear(x, call.weight, call.bias)
    stats, predicted = log_probs_math.statistics(logits, call.target, call.options())
    columns = TokenStats.of(stats)
    return columns.log_prob.clone(), columns.entropy.clone(), predicted, stats.detach()


linear_log_probs_rows = Op(
    f"linear_log_probs_rows({_ARGUMENTS}, int moments) -> (Tensor, Tensor, Tensor, Tensor)",
    bind=(LogProbCall,),
    check=_check,
    check_values=_check_values,
    allocate=_allocate,
    reference=_reference,
    kernel=partial(fill_rows, LogProbMath()),
    axes=_AXES._replace(results=("target", "target", "target", ROWS)),
    public_name=NAME,
)


def _check_backward(needs: int, upstream: TokenGrads, call: LogProbCall) -> None:
    _check(call)
    shape = call.target.shape
    checks.gradient("grad_log_probs", upstream.grad_log_probs, shape, call.x)
    checks.gradient("grad_entropy", upstream.grad_entropy, shape, call.x)
    checks.gradient("stats", upstream.stats, (*shape, len(TokenStats._fields)), call.x)


def _reference_backward(needs: int, upstream: TokenGrads, call: LogProbCall) -> Any:
    given = (upstream.grad_log_probs, upstream.grad_entropy)
    return gradients.differentiate_fields(_reference, call, LINEAR, needs, given)


linear_log_probs_rows_backward = Op(
    "linear_log_probs_rows_backward(Tensor grad_log_probs, Tensor? grad_entropy, int needs, "
    f"Tensor stats, {_ARGUMENTS}, {BUILT_LOGITS}) -> (Tensor?, Tensor?, Tensor?)",
    bind=("needs", TokenGrads, LogProbCall),
    check=_check_backward,
    allocate=lambda needs, _, call: gradients.allocate_needed(
        needs, call.x, call.weight, call.bias
    ),
    reference=_reference_backward,
    kernel=partial(fill_gradients, LogProbMath()),
    axes=_AXES._replace(gradients=LINEAR),
)
linear_log_probs_early = per_token.define_early(
    linear_log_probs_rows, linear_log_probs_rows_backward, LogProbCall, _RESULTS, LINEAR
)


class LogProbResults(NamedTuple):
    log_probs: Tensor
    entropy: Tensor
    predicted: Tensor
    stats: Tensor
    # The sum of `log_probs`, if forward found its gradient for the weight or the bias.
    total: Tensor | None


def evaluate(
    call: LogProbCall, temperature: float, trains_entropy: bool, is_summed: bool = False
) -> LogProbResults:
    """The op with its by-products. With `is_summed`, a loss on `total` takes three products."""
    x, weight, bias = in_one_dtype(call.x, call.weight, call.bias)
    scaling = Scaling(call.logit_scale, call.softcap).at_temperature(temperature)
    call = call._replace(x=x, weight=weight, bias=bias, **scaling._asdict())
    needs = per_token.early_needs(x, weight, bias, is_summed, first_only=not trains_entropy)
    ops = (linear_log_probs_rows, linear_log_probs_early)
    return LogProbResults(*per_token.evaluate(*ops, call, needs))


def _check_options(call: LogProbCall, temperature: float, trains_entropy: bool) -> None:
    check_softcap("softcap", call.softcap)
    check_divisor("temperature", temperature)


fused_linear_log_probs = Composite(
    f"{NAME}(Tensor x, Tensor weight, Tensor target, Tensor? bias=None, SymInt ignore_index=-100, "
    "float logit_scale=1.0, float? softcap=None, float temperature=1.0, "
    f"SymInt memory_budget={DEFAULT_MEMORY_BUDGET}, {SKIP_IGNORED}, bool trains_entropy=False)"
    " -> (Tensor, Tensor, Tensor)",
    bind=(LogProbCall, "temperature", "trains_entropy"),
    # The inner ops check the rest, after the casts.
    check=_check_options,
    body=lambda *args: tuple(evaluate(*args)[:3]),
)
