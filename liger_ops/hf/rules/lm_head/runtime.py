"""Carries the logits from the head to the loss without building them.

The edited `forward` calls these functions in place of the head and of the loss. Each does what the
stock code does if the logits are needed. `is_listed` says that the report has the head as replaced,
so that the stock code earns a warning.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from liger_ops import functional
from torch_library_defs.core.precision import product_dtype
from torch_library_defs.core.sharded import is_sharded
from torch_library_defs.losses.linear import DEFAULT_MEMORY_BUDGET

from ...engine import fallback, guards
from . import linear_maps, token_loss, torch_loss
from .lazy_logits import LOGITS_KEYWORDS, LazyLogits
from .token_loss import LossArguments

# The marker of a model whose edited `forward` has gained that argument.
TAKES_SKIP_LOGITS = "_liger_takes_skip_logits"
READS_LOGITS = "its forward reads the logits for more than the loss; switch that branch off"
_IN_EVALUATION = "is trained in evaluation mode; call its train()"
_NO_LABELS = "is trained without labels; give it them and use its loss, or patch with keep_logits"


class HeadSite(NamedTuple):
    """What is known of a call of a head when the model is patched."""

    is_listed: bool
    # Whether logits that the model returns stay in training too.
    keeps_logits: bool
    is_token_loss: bool
    # Whether the `forward` may overwrite the head's input afterwards.
    copies_input: bool
    is_only_head: bool = True


def skips_logits(model: nn.Module, keeps_logits: bool, is_returned: Any, skip_logits: Any) -> bool:
    """Whether the caller wants the loss without the logits."""
    if skip_logits is not None:
        return bool(skip_logits)
    return not is_returned or (model.training and not keeps_logits)


def why_not_fused(model: Any, lm_head: Any, is_token_loss: bool, is_patched: bool = True) -> str:
    if is_token_loss:
        reason = token_loss.why_not_token_loss(model.loss_function)
    else:
        reason = torch_loss.why_not_intact()
    return reason or linear_maps.why_not_linear(lm_head, is_patched)


def _why_not_input(lm_head: Any, x: Any, is_token_loss: bool) -> str:
    is_parallel = is_token_loss and is_sharded(x) and isinstance(lm_head, nn.Linear)
    if is_parallel and guards.sharded_alike((x,), (lm_head.weight, lm_head.bias), 1):
        return ""
    return fallback.unsupported(x)


def _lazy_logits(lm_head: Any, x: Tensor, site: HeadSite) -> LazyLogits:
    x = x.clone() if site.copies_input else x
    head = linear_maps.LinearMap(lm_head)
    dtype = torch.float32 if head.upcasts() else product_dtype(x)
    return LazyLogits(head, x, head.classes(), dtype, head.device(x))


def call_lm_head(
    model: nn.Module,
    site: HeadSite,
    computes_loss: Any,
    returns_logits: Any,
    reads_logits: Any,
    skip_logits: Any,
    lm_head: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if skip_logits and not computes_loss and site.is_only_head:
        raise ValueError("skip_logits=True needs labels, since there would be nothing to return")
    if computes_loss and skips_logits(model, site.keeps_logits, returns_logits, skip_logits):
        reason = READS_LOGITS if reads_logits else why_not_fused(model, lm_head, site.is_token_loss)
        if not reason and linear_maps.has_front(lm_head):
            logits = _lazy_logits(lm_head, linear_maps.front(lm_head, *args, **kwargs), site)
            reason = fallback.unsupported(logits.x)
            return logits.build(reason) if reason else logits
        if not reason and (kwargs or len(args) != 1):
            reason = "its head gets more than one argument; pass loss_head=False"
        reason = reason or _why_not_input(lm_head, args[0], site.is_token_loss)
        if not reason:
            return _lazy_logits(lm_head, args[0], site)
        # A branch that reads the logits in evaluation, as for an accuracy, is no surprise.
        if skip_logits or (site.is_listed and (model.training or not reads_logits)):
            fallback.warn("loss_head", reason)
        return lm_head(*args, **kwargs)
    logits = lm_head(*args, **kwargs)
    if site.is_listed and skip_logits is None and not site.keeps_logits:
        reason = _IN_EVALUATION if computes_loss else _NO_LABELS
        fallback.warn_if_trained(logits, "loss_head", f"{type(model).__name__} {reason}")
    return logits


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


def _options(arguments: LossArguments, rows: Tensor) -> tuple[Tensor | None, int, Any, float]:
    """The arguments that both ops take, from the class weights on."""
    weight = None if arguments.weight is None else arguments.weight.to(rows.device)
    return weight, arguments.ignore_index, arguments.reduction, arguments.label_smoothing


def _loss_of_logits(logits: Tensor, arguments: LossArguments) -> Tensor:
    targets = _targets_for(logits, arguments.targets)
    loss = functional.cross_entropy(logits, targets, *_options(arguments, logits))
    return _normalised(loss, arguments.num_items_in_batch)


def _fused_loss(logits: LazyLogits, arguments: LossArguments) -> Tensor:
    softcap, scale, computed = logits.softcap, logits.scale, []

    def loss(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight, bias = logits.operands(weight, bias)
        if not is_sharded(x) and (reason := fallback.unsupported(weight, bias)):
            fallback.warn("loss_head", reason)
            return _loss_of_logits(logits.of_operands(x, weight, bias), arguments)
        total = functional.fused_linear_cross_entropy(
            x,
            weight,
            _targets_for(x, arguments.targets),
            bias,
            *_options(arguments, x),
            softcap=softcap,
            # The op divides by the softcap before the tanh, which `scale` has already done.
            logit_scale=scale if softcap is None else scale * softcap,
            # A frozen head sums no gradient over the blocks, so more of them cost little.
            memory_budget=DEFAULT_MEMORY_BUDGET // (1 if weight.requires_grad else 2),
            skip_ignored=True,
        )
        computed.append(_normalised(total, arguments.num_items_in_batch))
        return computed[-1]

    result = logits.head.run(logits.rows(), loss)
    if computed and result.dtype != computed[0].dtype:
        # FSDP2's `output_dtype` was meant for the logits, and has rounded the loss.
        result = computed[0].detach() + (result - result.detach())
    return result.to(logits.device) if logits.is_moved else result


def _in_torch_dtype(loss: Tensor, logits: Any) -> Tensor:
    """torch's cross entropy has the dtype of its logits, or under autocast at least fp32."""
    dtype = logits.dtype
    if torch.is_autocast_enabled(loss.device.type):
        dtype = torch.promote_types(dtype, torch.float32)
    return loss.to(dtype)


def logits_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get(LOGITS_KEYWORDS[0], kwargs.get(LOGITS_KEYWORDS[1]))


def bind_loss(is_torch: bool, function: Any, /, *args: Any, **kwargs: Any) -> LossArguments | str:
    """What `function(*args, **kwargs)` is the cross entropy of, or why that is not known."""
    logits = logits_in(args, kwargs)
    arguments = (torch_loss if is_torch else token_loss).bind(function, *args, **kwargs)
    if isinstance(arguments, str) or not isinstance(logits, LazyLogits):
        return arguments
    if logits.class_dim != (1 - logits.ndim if is_torch else -1):
        return "its loss is not over the head's classes; pass loss_head=False"
    return arguments


def call_loss(is_listed: bool, is_torch: bool, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    logits = logits_in(args, kwargs)
    if is_torch and guards.compiling() and not isinstance(logits, LazyLogits):
        # Inductor's code needs no copy of the logits, and takes in a cast or a softcap.
        return function(*args, **kwargs)
    arguments = bind_loss(is_torch, function, *args, **kwargs)
    if isinstance(logits, LazyLogits):
        if not isinstance(arguments, str):
            loss = _fused_loss(logits, arguments)
            return _in_torch_dtype(loss, logits) if is_torch else loss
        built = logits.build(arguments)
        kwargs = {name: built if value is logits else value for name, value in kwargs.items()}
        args = (built, *args[1:]) if args else ()
    elif isinstance(arguments, str):
        if is_listed:
            fallback.warn("loss_head", arguments)
    elif guards.plain_floats(logits):
        rows = logits.movedim(1, -1) if is_torch else logits
        # The op saves its input, and the caller is free to overwrite the logits that it gets.
        loss = _loss_of_logits(rows.clone() if rows.requires_grad else rows, arguments)
        return _in_torch_dtype(loss, logits) if is_torch else loss
    return function(*args, **kwargs)


def call_helper(stock: Any, edited: Any, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the edited copy of a function, method or module that the model gives its logits to."""
    if isinstance(callee, MethodType):  # It comes first, since to Dynamo a method is its function.
        if callee.__func__ is stock:
            return edited(callee.__self__, *args, **kwargs)
    elif callee is stock:
        return edited(*args, **kwargs)
    reason = "a function that takes the logits has been replaced; call patch again, or undo that"
    if isinstance(callee, nn.Module) and type(callee).forward is stock:
        if guards.can_bypass(callee):
            return edited(callee, *args, **kwargs)
        reason = fallback.hooked("a module that takes the logits", callee)

    def built(value: Any) -> Any:
        return value.build(reason) if isinstance(value, LazyLogits) else value

    return callee(*[built(value) for value in args], **{k: built(v) for k, v in kwargs.items()})


def wrap_unfused_model(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a model whose head was left take `skip_logits` too."""

    @functools.wraps(stock)
    def forward(self: nn.Module, *args: Any, skip_logits: Any = None, **kwargs: Any) -> Any:
        if skip_logits:
            reason = "skip_logits needs a fused head; see why the report has this one as left"
            fallback.warn("loss_head", reason)
        return stock(self, *args, **kwargs)

    return forward
