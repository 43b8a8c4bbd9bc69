"""divergence: a composite that reduces the results of the inner op `divergence_rows`.

The fused divergence shares this op's options and its reduction. The inner ops have the temperature
folded into the scales and the soft caps.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import checks, gradients
from ..core.axes import ELEMENTS, ROWS, Axes
from ..core.op import Composite, Op
from ..core.precision import compute_dtype
from ..core.sharded import is_sharded, replicated
from . import divergence_math, per_token
from .divergence_math import DivergenceGrads, DivergenceMath, DivergenceOptions, DivergenceStats
from .labels import check_target, kept_rows
from .reduction import REDUCTIONS, Reduction, total_scales
from .scores import Scaling, check_divisor, check_softcap

ROW_OPTIONS = (
    "Tensor? target, float beta, SymInt ignore_index, float logit_scale, "
    "float teacher_logit_scale, float? softcap, float? teacher_softcap"
)
ROW_GRADS = "Tensor grad_divergences, int needs, Tensor stats"
FIRST_OPTIONS = 'Tensor? target=None, float beta=0.5, float temperature=1.0, str reduction="mean"'
LATER_OPTIONS = (
    "SymInt ignore_index=-100, float logit_scale=1.0, float teacher_logit_scale=1.0, "
    "float? softcap=None, float? teacher_softcap=None"
)
_MEAN = Reduction("mean", 0.0)
RESULTS = ("divergences", "stats")
PER_TOKEN = {"target": ELEMENTS, "grad_divergences": ELEMENTS, "stats": ROWS}


class LogitsCall(NamedTuple):
    """The arguments of `divergence_rows`."""

    logits: Tensor
    teacher_logits: Tensor
    target: Tensor | None = None
    beta: float = 0.5
    ignore_index: int = -100
    logit_scale: float = 1.0
    teacher_logit_scale: float = 1.0
    softcap: float | None = None
    teacher_softcap: float | None = None
    # With 0, the inputs are log-probabilities, and their gradient passes through no softmax.
    normalize: int = 1


# The functions that take any call serve the fused op too, whose record has the same options.
def options_of(call: Any, normalize: int = 1) -> DivergenceOptions:
    student = Scaling(call.logit_scale, call.softcap)
    teacher = Scaling(call.teacher_logit_scale, call.teacher_softcap)
    return DivergenceOptions(call.beta, student, teacher, bool(normalize))


def at_temperature(call: Any, temperature: float) -> Any:
    options = options_of(call)
    logit_scale, softcap = options.student.at_temperature(temperature)
    teacher_logit_scale, teacher_softcap = options.teacher.at_temperature(temperature)
    return call._replace(
        logit_scale=logit_scale,
        softcap=softcap,
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_softcap,
    )


def check_comparison(call: Any, rows_name: str, rows: Tensor) -> None:
    if call.target is not None:
        check_target(call.target, rows_name, rows)
    if not 0 <= call.beta <= 1:
        checks.reject("beta", "lie in [0, 1]", call.beta)
    checks.no_underflow("beta", call.beta)
    check_softcap("softcap", call.softcap)
    check_softcap("teacher_softcap", call.teacher_softcap)


def check_options(call: Any, temperature: float, reduction: str) -> None:
    """For a composite. Its inner op checks the rest."""
    check_softcap("softcap", call.softcap)
    check_softcap("teacher_softcap", call.teacher_softcap)
    check_divisor("temperature", temperature)
    checks.one_of("reduction", reduction, REDUCTIONS)


def check_upstream(upstream: DivergenceGrads, rows: Tensor) -> None:
    shape = rows.shape[:-1]
    checks.gradient("grad_divergences", upstream.grad_divergences, shape, rows)
    checks.gradient("stats", upstream.stats, (*shape, len(DivergenceStats._fields)), rows)


def allocate_rows(rows: Tensor, teacher_rows: Tensor) -> tuple[Tensor, Tensor]:
    empty = partial(rows.new_empty, dtype=compute_dtype(rows, teacher_rows))
    return empty(rows.shape[:-1]), empty((*rows.shape[:-1], len(DivergenceStats._fields)))


def kept_tokens(call: Any, rows: Tensor) -> Tensor:
    if call.target is None:
        return torch.ones(rows.shape[:-1], dtype=torch.bool, device=rows.device)
    return kept_rows(call.target, call.ignore_index)


def results_of(stats: Tensor) -> tuple[Tensor, Tensor]:
    return DivergenceStats.of(stats).divergence.clone(), stats.detach()


def reduce(call: Any, divergences: Tensor, reduction: str, total: Tensor | None = None) -> Tensor:
    """`total` is their sum, if an early op has made it. A mean over no kept token is 0."""
    if reduction == "none":
        return divergences
    loss: Any = divergences.sum() if total is None else total
    if reduction == "mean" and call.target is None:
        loss = loss / torch.sym_max(divergences.numel(), 1)
    elif reduction == "mean":
        loss = loss * total_scales(_MEAN, call.target, None, call.ignore_index, loss.dtype)[0]
    return replicated(loss) if is_sharded(loss) else loss


def _check(call: LogitsCall) -> None:
    checks.rows("logits", call.logits)
    if call.logits.shape[-1] == 0:
        checks.reject("logits", "have at least one class", call.logits.shape)
    checks.floating_like("teacher_logits", call.teacher_logits, "logits", call.logits)
    check_comparison(call, "logits", call.logits)


def _reference(call: LogitsCall) -> tuple[Tensor, Tensor]:
    both, kept = (call.logits, call.teacher_logits), kept_tokens(call, call.logits)
    return results_of(divergence_math.statistics(*both, kept, options_of(call, call.normalize)))


def fill_rows(math: DivergenceMath, results: tuple[Tensor, Tensor], call: LogitsCall) -> None:
    divergences, stats = results
    kept, options = kept_tokens(call, call.logits), options_of(call, call.normalize)
    math.statistics(stats, call.logits, call.teacher_logits, kept, options)
    divergences.copy_(DivergenceStats.of(stats).divergence)


def fill_gradient(
    math: DivergenceMath,
    results: gradients.Gradients,
    needs: int,
    upstream: DivergenceGrads,
    call: LogitsCall,
) -> None:
    if results[0] is not None:
        kept, options = kept_tokens(call, call.logits), options_of(call, call.normalize)
        math.gradient(results[0], call.logits, call.teacher_logits, kept, upstream, options)


_ARGUMENTS = f"Tensor logits, Tensor teacher_logits, {ROW_OPTIONS}, int normalize"
_WRT = ("logits",)
_AXES = Axes({"logits": ROWS, "teacher_logits": ROWS, **PER_TOKEN}, may_be_plain=("target",))

divergence_rows = Op(
    f"divergence_rows({_ARGUMENTS}) -> (Tensor, Tensor)",
    bind=(LogitsCall,),
    check=_check,
    allocate=lambda call: allocate_rows(call.logits, call.teacher_logits),
    reference=_reference,
    kernel=partial(fill_rows, DivergenceMath()),
    axes=_AXES._replace(results=(ELEMENTS, ROWS)),
    public_name="divergence",
)


def _check_backward(needs: int, upstream: DivergenceGrads, call: LogitsCall) -> None:
    _check(call)
    check_upstream(upstream, call.logits)


def _reference_backward(needs: int, upstream: DivergenceGrads, call: LogitsCall) -> Any:
    given = (upstream.grad_divergences,)
    return gradients.differentiate_fields(_reference, call, _WRT, needs, given)


divergence_rows_backward = Op(
    f"divergence_rows_backward({ROW_GRADS}, {_ARGUMENTS}) -> Tensor?",
    bind=("needs", DivergenceGrads, LogitsCall),
    check=_check_backward,
    allocate=lambda needs, _, call: gradients.allocate_needed(needs, call.logits),
    reference=_reference_backward,
    kernel=partial(fill_gradient, DivergenceMath()),
    axes=_AXES._replace(gradients=_WRT),
)
per_token.register_formula(divergence_rows, divergence_rows_backward, RESULTS, _WRT)


def evaluate(call: LogitsCall, temperature: float, reduction: str) -> Tensor:
    call = at_temperature(call, temperature)._replace(teacher_logits=call.teacher_logits.detach())
    return reduce(call, divergence_rows(*call)[0], reduction)


divergence = Composite(
    f"divergence(Tensor logits, Tensor teacher_logits, {FIRST_OPTIONS}, {LATER_OPTIONS}) -> Tensor",
    bind=(LogitsCall, "temperature", "reduction"),
    check=check_options,
    body=evaluate,
)
