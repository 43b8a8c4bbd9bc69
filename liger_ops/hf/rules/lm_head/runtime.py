"""Carries the logits from the lm_head to `self.loss_function` without building them.

The edited `forward` calls these functions in place of the lm_head, of each operation on its result,
and of the loss function. Each takes real logits too, and then does what the stock code does.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_ops import functional
from torch_library_defs.core.sharded import is_sharded

from ...engine import guards

# Marks the class of an lm_head whose `forward` takes `liger_loss`.
TAKES_LOSS = "_liger_takes_loss"


class LazyLogits(NamedTuple):
    """`scale * lm_head(x)`, or `softcap * tanh(scale * lm_head(x))` once `softcap` is set."""

    lm_head: nn.Module
    x: Tensor
    scale: float = 1.0
    softcap: float | None = None

    def build(self) -> Tensor:
        logits = self.lm_head(self.x) * self.scale
        return logits if self.softcap is None else torch.tanh(logits) * self.softcap


def lm_head_members(stock: Any) -> dict[str, Any]:
    """The members of an lm_head's patched class."""

    def forward(self: nn.Linear, input: Tensor, liger_loss: Any = None) -> Tensor:
        """The loss runs in here so that FSDP's and accelerate's hooks have the weight in place."""
        if liger_loss is None:
            return stock.forward(self, input)
        return liger_loss(input, self.weight, self.bias)

    return {"forward": forward, TAKES_LOSS: True}


def hooks_only_place_weights(lm_head: nn.Module) -> bool:
    """Whether every hook on the lm_head is one that does not read the logits."""
    return guards.only_hooked_by(lm_head, ("torch.distributed.fsdp",))


def _can_defer(lm_head: Any) -> bool:
    if hasattr(type(lm_head), TAKES_LOSS):
        return hooks_only_place_weights(lm_head)
    # This lm_head was installed after the patch, as by `resize_token_embeddings`.
    return type(lm_head) is nn.Linear and guards.can_bypass(lm_head)


def shifts_labels(loss_function: Any) -> bool | None:
    """Whether one of transformers' own token losses shifts its labels; None for any other loss."""
    from transformers.loss import loss_utils

    if loss_function is loss_utils.ForCausalLMLoss:
        return True
    return False if loss_function is loss_utils.ForMaskedLMLoss else None


def can_fuse(model: nn.Module, lm_head: Any, computes_loss: bool) -> bool:
    if not (computes_loss and model.training and _can_defer(lm_head)):
        return False
    return shifts_labels(model.loss_function) is not None


def call_lm_head(model: nn.Module, lm_head: Any, x: Any, computes_loss: bool) -> Any:
    if can_fuse(model, lm_head, computes_loss) and (
        guards.plain_floats(x) or guards.sharded_alike((x,), (lm_head.weight, lm_head.bias), 1)
    ):
        return LazyLogits(lm_head, x)
    return lm_head(x)


def scale_logits(logits: Any, factor: Any, divide: bool) -> Any:
    if isinstance(logits, LazyLogits):
        if isinstance(factor, (int, float)) and factor > 0:
            factor = 1 / factor if divide else factor
            if logits.softcap is None:
                return LazyLogits(logits.lm_head, logits.x, logits.scale * factor, None)
            return LazyLogits(logits.lm_head, logits.x, logits.scale, logits.softcap * factor)
        logits = logits.build()
    return logits / factor if divide else logits * factor


def tanh_logits(logits: Any) -> Any:
    if isinstance(logits, LazyLogits):
        if logits.softcap is None:
            return LazyLogits(logits.lm_head, logits.x, logits.scale, 1.0)
        logits = logits.build()
    return torch.tanh(logits)


def upcast_logits(logits: Any) -> Any:
    return logits if isinstance(logits, LazyLogits) else logits.float()


def logits_to_return(logits: Any) -> Any:
    return None if isinstance(logits, LazyLogits) else logits


def targets(shifts: bool, labels: Tensor, ignore_index: int, shift_labels: Any) -> Tensor:
    """Each position's target, as transformers' token losses find it."""
    if not shifts:
        return labels
    if shift_labels is not None:
        return shift_labels
    return F.pad(labels, (0, 1), value=ignore_index)[..., 1:]


def _token_loss(
    shifts: bool,
    /,
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **ignored: Any,
) -> Tensor:
    """transformers' causal or masked loss, whose arguments it takes, computed by the ops."""
    labels = targets(shifts, labels, ignore_index, shift_labels)
    reduction: Any = "mean" if num_items_in_batch is None else "sum"

    def target_for(rows: Tensor) -> Tensor:
        if labels.numel() != rows.numel() // rows.shape[-1]:
            raise ValueError(
                f"labels must hold one for each of the tokens {tuple(rows.shape[:-1])}, "
                f"got shape {tuple(labels.shape)}"
            )
        return labels.to(rows.device).reshape(rows.shape[:-1])

    def loss_of_logits(built: Tensor) -> Tensor:
        return functional.cross_entropy(built, target_for(built), None, ignore_index, reduction)

    def fused_loss(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        softcap, scale = logits.softcap, logits.scale
        if not (guards.plain_floats(weight, bias) or is_sharded(x)):
            built = F.linear(x, weight, bias) * scale
            return loss_of_logits(built if softcap is None else torch.tanh(built) * softcap)
        return functional.fused_linear_cross_entropy(
            x,
            weight,
            target_for(x),
            bias,
            ignore_index=ignore_index,
            reduction=reduction,
            softcap=softcap,
            # The op divides by the softcap before the tanh, which `scale` has already done.
            logit_scale=scale if softcap is None else scale * softcap,
            skip_ignored=True,
        )

    if not isinstance(logits, LazyLogits):
        loss: Any = loss_of_logits(logits)
    elif hasattr(type(logits.lm_head), TAKES_LOSS):
        loss = logits.lm_head(logits.x, liger_loss=fused_loss)
    else:
        lm_head: Any = logits.lm_head
        loss = fused_loss(logits.x, lm_head.weight, lm_head.bias)
    if is_sharded(loss):
        loss = loss.full_tensor()
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def call_loss_function(loss_function: Any, /, *args: Any, **kwargs: Any) -> Any:
    logits, shifts = args[0] if args else kwargs["logits"], shifts_labels(loss_function)
    if shifts is not None and (isinstance(logits, LazyLogits) or guards.plain_floats(logits)):
        return _token_loss(shifts, *args, **kwargs)
    return loss_function(*args, **kwargs)
