"""Scores: logits as a softmax sees them, after their scale and their soft cap."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core import checks
from ..core.precision import compute_dtype


class Scaling(NamedTuple):
    logit_scale: float = 1.0
    softcap: float | None = None

    def at_temperature(self, temperature: float) -> "Scaling":
        """The scaling whose scores are these divided by the temperature."""
        softcap = None if self.softcap is None else self.softcap / temperature
        return Scaling(self.logit_scale / temperature, softcap)

    def scores(self, logits: Tensor, kept: Tensor) -> Tensor:
        """The logits of ignored rows are dropped, even if they are NaN."""
        z = torch.where(kept[..., None], logits, 0).to(compute_dtype(logits))
        if self.logit_scale != 1:
            z = z * self.logit_scale
        if self.softcap is not None:
            z = self.softcap * torch.tanh(z / self.softcap)
        return z

    def backward_(self, grad: Tensor, logits: Tensor, kept: Tensor) -> Tensor:
        """Turns the gradient of the scores into that of the logits, in place."""
        if self.softcap is not None:
            # The slope of tanh is 1 / cosh^2. As 1 - tanh^2, it would cancel where tanh saturates.
            uncapped = Scaling(self.logit_scale).scores(logits, kept)
            grad /= uncapped.div_(self.softcap).cosh_().square_()
        return grad.mul_(self.logit_scale).masked_fill_(~kept[..., None], 0)


def check_divisor(name: str, value: float | None, otherwise: str = "") -> None:
    """For a soft cap or a temperature."""
    if value is not None:
        if value <= 0:
            checks.reject(name, f"be positive and finite{otherwise}", value)
        checks.no_underflow(name, value)


def check_softcap(name: str, softcap: float | None) -> None:
    check_divisor(name, softcap, ", or None")


def at_least(values: Tensor, bound: float) -> Tensor:
    """In torch 2.14, `clamp` would drop the gradient of a value that equals the bound."""
    return torch.where(values < bound, bound, values)


def entropy(log_probs: Tensor) -> Tensor:
    probs = log_probs.exp()
    return -(probs * torch.where(probs == 0, 0, log_probs)).sum(-1)
