"""cross_entropy: a composite that reduces the results of the inner op `cross_entropy_rows`.

The fused cross entropy shares this op's options, and the form of its backward.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..core import checks, gradients
from ..core.axes import ELEMENTS, ROWS, Axes
from ..core.op import Composite, Op
from ..core.precision import compute_dtype
from . import cross_entropy_math, per_token
from .cross_entropy_math import LossOptions, RowGrads, RowStats
from .labels import check_target
from .reduction import Reduction, check_reduction, reduce_rows, widened_class_weight
from .scores import check_softcap

ROW_OPTIONS = "SymInt ignore_index, float label_smoothing, float? softcap"
ROW_GRADS = "Tensor grad_losses, Tensor? grad_lse, int needs, Tensor lse, Tensor lse_low"
# The patterns of the arguments that hold one value for each token.
PER_TOKEN = dict.fromkeys(("target", *RowGrads._fields), ELEMENTS)


class LogitsCall(NamedTuple):
    """The arguments of `cross_entropy_rows`."""

    logits: Tensor
    target: Tensor
    weight: Tensor | None
    ignore_index: int
    label_smoothing: float
    softcap: float | None

    @property
    def options(self) -> LossOptions:
        classes = self.logits.shape[-1]
        return LossOptions(
            classes, self.weight, self.ignore_index, self.label_smoothing, self.softcap
        )


def check_labels(
    target: Tensor, rows_name: str, rows: Tensor, label_smoothing: float, softcap: float | None
) -> None:
    check_target(target, rows_name, rows)
    if not 0 <= label_smoothing <= 1:
        checks.reject("label_smoothing", "lie in [0, 1]", label_smoothing)
    check_softcap("softcap", softcap)


def check_row_gradients(upstream: RowGrads, rows: Tensor) -> None:
    for name, tensor in zip(RowGrads._fields, upstream, strict=True):
        checks.gradient(name, tensor, rows.shape[:-1], rows)


def differentiate_rows(
    reference: Callable[[Any], Any], wrt: tuple[str, ...]
) -> Callable[[int, RowGrads, Any], gradients.Gradients]:
    """The reference of a backward op, from that of a forward whose results begin as `RowStats`."""

    def backward(needs: int, upstream: RowGrads, call: Any) -> gradients.Gradients:
        given = (upstream.grad_losses, upstream.grad_lse)
        return gradients.differentiate_fields(reference, call, wrt, needs, given)

    return backward


def _check(call: LogitsCall) -> None:
    checks.rows("logits", call.logits)
    if call.logits.shape[-1] == 0:
        checks.reject("logits", "have at least one class", call.logits.shape)
    checks.per_channel("weight", call.weight, "logits", call.logits)
    check_labels(call.target, "logits", call.logits, call.label_smoothing, call.softcap)


def _check_values(call: LogitsCall) -> None:
    checks.indices_in_range("target", call.target, call.logits.shape[-1], call.ignore_index)


def _allocate(call: LogitsCall) -> tuple[Tensor, ...]:
    return tuple(RowStats.empty(call.target, compute_dtype(call.logits)))


def _reference(call: LogitsCall) -> tuple[Tensor, ...]:
    return tuple(cross_entropy_math.statistics(call.logits, call.target, call.options))


_ARGUMENTS = f"Tensor logits, Tensor target, Tensor? weight, {ROW_OPTIONS}"
_WRT = ("logits", "weight")
_AXES = Axes({"logits": ROWS, **PER_TOKEN}, may_be_plain=("target", "weight"))

# Returns `RowStats`.
cross_entropy_rows = Op(
    f"cross_entropy_rows({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    bind=(LogitsCall,),
    check=_check,
    check_values=_check_values,
    allocate=_allocate,
    reference=_reference,
    axes=_AXES._replace(results=("target",) * 3),
    public_name="cross_entropy",
)


def _check_backward(needs: int, upstream: RowGrads, call: LogitsCall) -> None:
    _check(call)
    check_row_gradients(upstream, call.logits)


cross_entropy_rows_backward = Op(
    f"cross_entropy_rows_backward({ROW_GRADS}, {_ARGUMENTS}) -> (Tensor?, Tensor?)",
    bind=("needs", RowGrads, LogitsCall),
    check=_check_backward,
    allocate=lambda needs, _, call: gradients.allocate_needed(needs, call.logits, call.weight),
    reference=differentiate_rows(_reference, _WRT),
    axes=_AXES._replace(gradients=_WRT),
)
per_token.register_formula(cross_entropy_rows, cross_entropy_rows_backward, RowStats._fields, _WRT)


def _loss_and_lse(call: LogitsCall, reduce_args: Reduction) -> tuple[Tensor, Tensor]:
    if call.weight is not None:
        call = call._replace(weight=widened_class_weight(call.weight, call.logits))
    losses, lse, _ = cross_entropy_rows(*call)
    return reduce_rows(losses, lse, call.target, call.weight, call.ignore_index, *reduce_args), lse


cross_entropy = Composite(
    "cross_entropy(Tensor logits, Tensor target, Tensor? weight=None, SymInt ignore_index=-100, "
    'str reduction="mean", float label_smoothing=0.0, float? softcap=None, '
    "float lse_square_scale=0.0) -> Tensor",
    bind=(LogitsCall, Reduction),
    check=lambda call, reduce_args: check_reduction(reduce_args),
    body=lambda call, reduce_args: _loss_and_lse(call, reduce_args)[0],
)


def loss_and_lse(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    lse_square_scale: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`cross_entropy`, and each row's log-sum-exp, which is 0 where the row is ignored."""
    options = (ignore_index, reduction, label_smoothing, softcap, lse_square_scale)
    return _loss_and_lse(*cross_entropy.checked((logits, target, weight, *options)))
