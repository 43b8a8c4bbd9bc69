"""Carries the logits from the lm_head to `self.loss_function` without building them.

The edited `forward` calls these functions in place of the lm_head, of each operation on its result,
and of the loss function. Each takes real logits too, and then does what the stock code does.
`is_listed` says that the report has the head as replaced, so that the stock code earns a warning.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_ops import functional
from torch_library_defs.core.sharded import is_sharded
from torch_library_defs.losses.linear import DEFAULT_MEMORY_BUDGET

from ...engine import fallback, guards
from . import linear_maps, token_loss
from .token_loss import LossArguments

# The marker of a model whose edited `forward` has gained that argument.
TAKES_SKIP_LOGITS = "_liger_takes_skip_logits"
_IN_EVALUATION = "is trained in evaluation mode; call its train()"
_NO_LABELS = "is trained without labels; give it them and use its loss, or patch with keep_logits"


class LazyLogits(NamedTuple):
    """`scale * lm_head(x)`, or `softcap * tanh(scale * lm_head(x))` once `softcap` is set."""

    lm_head: nn.Module
    x: Tensor
    scale: float = 1.0
    softcap: float | None = None

    def finish(self, product: Tensor) -> Tensor:
        logits = product * self.scale
        return logits if self.softcap is None else torch.tanh(logits) * self.softcap

    def build(self, reason: str) -> Tensor:
        fallback.warn("loss_head", reason)
        return self.finish(self.lm_head(self.x))


def skips_logits(model: nn.Module, keep_logits: bool, skip_logits: Any) -> bool:
    """Whether the caller wants the loss without the logits."""
    return model.training and not keep_logits if skip_logits is None else bool(skip_logits)


def why_not_fused(model: Any, lm_head: Any, is_patched: bool = True) -> str:
    return token_loss.why_not_token_loss(model.loss_function) or linear_maps.why_not_linear(
        lm_head, is_patched
    )


def _why_not_input(lm_head: Any, x: Any) -> str:
    is_parallel = is_sharded(x) and isinstance(lm_head, nn.Linear)
    if is_parallel and guards.sharded_alike((x,), (lm_head.weight, lm_head.bias), 1):
        return ""
    return fallback.unsupported(x)


def call_lm_head(
    model: nn.Module,
    lm_head: Any,
    x: Any,
    computes_loss: bool,
    keep_logits: bool,
    skip_logits: Any,
    is_listed: bool,
) -> Any:
    if skip_logits and not computes_loss:
        raise ValueError("skip_logits=True needs labels, since there would be nothing to return")
    if computes_loss and skips_logits(model, keep_logits, skip_logits):
        reason = why_not_fused(model, lm_head) or _why_not_input(lm_head, x)
        if not reason:
            return LazyLogits(lm_head, x)
        if is_listed or skip_logits:
            fallback.warn("loss_head", reason)
        return lm_head(x)
    logits = lm_head(x)
    if is_listed and skip_logits is None and not keep_logits:
        reason = _IN_EVALUATION if computes_loss else _NO_LABELS
        fallback.warn_if_trained(logits, "loss_head", f"{type(model).__name__} {reason}")
    return logits


def scale_logits(logits: Any, factor: Any, divide: bool) -> Any:
    if isinstance(logits, LazyLogits):
        if isinstance(factor, (int, float)) and factor > 0:
            factor = 1 / factor if divide else factor
            if logits.softcap is None:
                return LazyLogits(logits.lm_head, logits.x, logits.scale * factor, None)
            return LazyLogits(logits.lm_head, logits.x, logits.scale, logits.softcap * factor)
        logits = logits.build("the logits are scaled by no positive number; pass loss_head=False")
    return logits / factor if divide else logits * factor


def tanh_logits(logits: Any) -> Any:
    if isinstance(logits, LazyLogits):
        if logits.softcap is None:
            return LazyLogits(logits.lm_head, logits.x, logits.scale, 1.0)
        logits = logits.build("the logits are capped twice; pass loss_head=False")
    return torch.tanh(logits)


def upcast_logits(logits: Any) -> Any:
    return logits if isinstance(logits, LazyLogits) else logits.float()


def logits_to_return(logits: Any) -> Any:
    return None if isinstance(logits, LazyLogits) else logits


def _targets_for(rows: Tensor, targets: Tensor) -> Tensor:
    if targets.numel() != rows.numel() // rows.shape[-1]:
        raise ValueError(
            f"labels must hold one for each of the tokens {tuple(rows.shape[:-1])}, "
            f"got shape {tuple(targets.shape)}"
        )
    return targets.to(rows.device).reshape(rows.shape[:-1])


def _normalised(loss: Any, count: Any) -> Tensor:
    loss = loss.full_tensor() if is_sharded(loss) else loss
    if isinstance(count, Tensor):
        count = count.to(loss.device)
    return loss if count is None else loss / count


def _loss_of_logits(logits: Tensor, arguments: LossArguments) -> Tensor:
    targets, ignore_index, count = arguments
    reduction: Any = "mean" if count is None else "sum"
    targets = _targets_for(logits, targets)
    return _normalised(
        functional.cross_entropy(logits, targets, None, ignore_index, reduction), count
    )


def _fused_loss(logits: LazyLogits, arguments: LossArguments) -> Tensor:
    targets, ignore_index, count = arguments
    softcap, scale, computed = logits.softcap, logits.scale, []

    def loss(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not is_sharded(x) and (reason := fallback.unsupported(weight, bias)):
            fallback.warn("loss_head", reason)
            return _loss_of_logits(logits.finish(F.linear(x, weight, bias)), arguments)
        total = functional.fused_linear_cross_entropy(
            x,
            weight,
            _targets_for(x, targets),
            bias,
            ignore_index=ignore_index,
            reduction="mean" if count is None else "sum",
            softcap=softcap,
            # The op divides by the softcap before the tanh, which `scale` has already done.
            logit_scale=scale if softcap is None else scale * softcap,
            # A frozen head sums no gradient over the blocks, so more of them cost little.
            memory_budget=DEFAULT_MEMORY_BUDGET // (1 if weight.requires_grad else 2),
            skip_ignored=True,
        )
        computed.append(_normalised(total, count))
        return computed[-1]

    result = linear_maps.run(logits.lm_head, logits.x, loss)
    if computed and result.dtype != computed[0].dtype:
        # FSDP2's `output_dtype` was meant for the logits, and has rounded the loss.
        return computed[0].detach() + (result - result.detach())
    return result


def call_loss(is_listed: bool, loss_function: Any, /, *args: Any, **kwargs: Any) -> Any:
    logits = args[0] if args else kwargs["logits"]
    arguments = token_loss.bind(loss_function, *args, **kwargs)
    if isinstance(logits, LazyLogits):
        if not isinstance(arguments, str):
            return _fused_loss(logits, arguments)
        logits = logits.build(arguments)
        args, kwargs = ((logits, *args[1:]), kwargs) if args else ((), {**kwargs, "logits": logits})
    elif isinstance(arguments, str):
        if is_listed:
            fallback.warn("loss_head", arguments)
    elif guards.plain_floats(logits):
        # The op saves its input, and the caller is free to overwrite the logits that it gets.
        return _loss_of_logits(logits.clone() if logits.requires_grad else logits, arguments)
    return loss_function(*args, **kwargs)


def wrap_unfused_model(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a model whose head was left take `skip_logits` too."""

    @functools.wraps(stock)
    def forward(self: nn.Module, *args: Any, skip_logits: Any = None, **kwargs: Any) -> Any:
        if skip_logits:
            reason = "skip_logits needs a fused head; see why the report has this one as left"
            fallback.warn("loss_head", reason)
        return stock(self, *args, **kwargs)

    return forward
