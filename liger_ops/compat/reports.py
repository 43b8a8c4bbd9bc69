"""What liger-kernel's cross entropies return beside the loss."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_library_defs.losses.labels import kept_rows

# The loss, the z-loss, the token accuracy and the predicted tokens; None where not asked for.
Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


@dataclass
class CrossEntropyOutput:
    """Only `loss` has a gradient, and it includes `z_loss`."""

    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


def loss_or_output(results: Results) -> Tensor | CrossEntropyOutput:
    """The loss alone, unless more was asked for."""
    plain = all(result is None for result in results[1:])
    return results[0] if plain else CrossEntropyOutput(*results)


class Request(NamedTuple):
    z_loss: bool
    token_accuracy: bool
    predicted_tokens: bool

    @property
    def predictions(self) -> bool:
        return self.token_accuracy or self.predicted_tokens


def reports(
    request: Request,
    lse: Tensor,
    predicted: Tensor | None,
    target: Tensor,
    ignore_index: int,
    reduction: str,
    lse_square_scale: float,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """From each row's log-sum-exp, which is 0 where it is ignored, and its likeliest class."""
    kept = kept_rows(target, ignore_index)
    count = kept.sum().clamp(min=1)
    z_loss = accuracy = None
    if request.z_loss:
        z_loss = lse_square_scale * lse.detach().square()
        if reduction != "none":
            z_loss = z_loss.sum() / (count if reduction == "mean" else 1)
    if predicted is None:
        return z_loss, None, None
    if request.token_accuracy:
        accuracy = (kept & (predicted == target)).float()
        if reduction != "none":
            accuracy = accuracy.sum() / count
    return z_loss, accuracy, torch.where(kept, predicted, -1) if request.predicted_tokens else None
