"""Carries a loss head's logits, unbuilt, from the head to `self.loss_function`."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_library_defs.core.sharded import is_sharded

from .. import functional
from . import guards

MARK = "_liger_head"


class Unbuilt(NamedTuple):
    """`scale * head(x)`, or `outer * tanh(scale * head(x))` once `outer` is set."""

    head: nn.Module
    x: Tensor
    scale: float = 1.0
    outer: float | None = None

    def build(self) -> Tensor:
        logits = self.head(self.x) * self.scale
        return logits if self.outer is None else torch.tanh(logits) * self.outer


def head_members(stock: Any) -> dict[str, Any]:
    def forward(self: nn.Linear, input: Tensor, liger_loss: Any = None) -> Tensor:
        """The loss runs in here so that FSDP's and accelerate's hooks have the weight in place."""
        if liger_loss is None:
            return stock.forward(self, input)
        return liger_loss(input, self.weight, self.bias)

    return {"forward": forward, MARK: True}


def only_places_weights(head: nn.Module) -> bool:
    """Whether every hook on the head is one that does not read the logits."""
    return guards.only_hooked_by(head, ("torch.distributed.fsdp",))


def _can_wait(head: Any) -> bool:
    if hasattr(type(head), MARK):
        return only_places_weights(head)
    # A head that came after the patch, as `resize_token_embeddings` makes one.
    return type(head) is nn.Linear and guards.unobserved(head)


def shifts_labels(loss_function: Any) -> bool | None:
    """Whether one of transformers' own token losses shifts its labels; None for any other loss."""
    from transformers.loss import loss_utils

    if loss_function is loss_utils.ForCausalLMLoss:
        return True
    return False if loss_function is loss_utils.ForMaskedLMLoss else None


def can_fuse(model: nn.Module, head: Any, for_loss: bool) -> bool:
    if not (for_loss and model.training and _can_wait(head)):
        return False
    return shifts_labels(model.loss_function) is not None


def project(model: nn.Module, head: Any, x: Any, for_loss: bool) -> Any:
    if can_fuse(model, head, for_loss) and (
        guards.ordinary(x) or guards.alike_sharded((x,), (head.weight, head.bias), 1)
    ):
        return Unbuilt(head, x)
    return head(x)


def multiplied(logits: Any, factor: Any, divide: bool) -> Any:
    if isinstance(logits, Unbuilt):
        if isinstance(factor, (int, float)) and factor > 0:
            factor = 1 / factor if divide else factor
            if logits.outer is None:
                return Unbuilt(logits.head, logits.x, logits.scale * factor, None)
            return Unbuilt(logits.head, logits.x, logits.scale, logits.outer * factor)
        logits = logits.build()
    return logits / factor if divide else logits * factor


def squashed(logits: Any) -> Any:
    if isinstance(logits, Unbuilt):
        if logits.outer is None:
            return Unbuilt(logits.head, logits.x, logits.scale, 1.0)
        logits = logits.build()
    return torch.tanh(logits)


def widened(logits: Any) -> Any:
    return logits if isinstance(logits, Unbuilt) else logits.float()


def returned(logits: Any) -> Any:
    return None if isinstance(logits, Unbuilt) else logits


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
    labels = targets(shifts, labels, ignore_index, shift_labels)
    reduction: Any = "mean" if num_items_in_batch is None else "sum"

    def target_for(rows: Tensor) -> Tensor:
        if labels.numel() != rows.numel() // rows.shape[-1]:
            raise ValueError(
                f"labels must hold one for each of the tokens {tuple(rows.shape[:-1])}, "
                f"got shape {tuple(labels.shape)}"
            )
        return labels.to(rows.device).reshape(rows.shape[:-1])

    def of_logits(built: Tensor) -> Tensor:
        return functional.cross_entropy(built, target_for(built), None, ignore_index, reduction)

    def of_head(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        softcap, scale = logits.outer, logits.scale
        if not (guards.ordinary(weight, bias) or is_sharded(x)):
            built = F.linear(x, weight, bias) * scale
            return of_logits(built if softcap is None else torch.tanh(built) * softcap)
        return functional.fused_linear_cross_entropy(
            x,
            weight,
            target_for(x),
            bias,
            ignore_index=ignore_index,
            reduction=reduction,
            softcap=softcap,
            logit_scale=scale if softcap is None else scale * softcap,
            skip_ignored=True,
        )

    if not isinstance(logits, Unbuilt):
        loss: Any = of_logits(logits)
    elif hasattr(type(logits.head), MARK):
        loss = logits.head(logits.x, liger_loss=of_head)
    else:
        head: Any = logits.head
        loss = of_head(logits.x, head.weight, head.bias)
    if is_sharded(loss):
        loss = loss.full_tensor()
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def loss(loss_function: Any, /, *args: Any, **kwargs: Any) -> Any:
    logits, shifts = args[0] if args else kwargs["logits"], shifts_labels(loss_function)
    if shifts is not None and (isinstance(logits, Unbuilt) or guards.ordinary(logits)):
        return _token_loss(shifts, *args, **kwargs)
    return loss_function(*args, **kwargs)
