"""How far a step is from the stock one, and how far rounding may take it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .result import Distance
from .step import Step

# Norms are taken in pieces of this many elements, to bound their memory and their own rounding.
_PIECE = 2**22
# Kernels sum in other orders, which in fp32 and fp64 counts for more than one last digit.
_SUM_ORDER = 2**-17


class Norms(NamedTuple):
    """Of a step, or of the difference between two."""

    loss: float
    gradients: dict[str, float]

    def total(self) -> float:
        return math.hypot(*self.gradients.values())

    def is_finite(self) -> bool:
        return math.isfinite(self.loss + self.total())


def _distance(first: Tensor | None, second: Tensor | None, device: torch.device) -> float:
    """A missing gradient counts as zero."""
    sides = [side.reshape(-1).split(_PIECE) for side in (first, second) if side is not None]
    norms = []
    for pieces in zip(*sides, strict=True):
        wide = [p.to(device).to(torch.promote_types(p.dtype, torch.float32)) for p in pieces]
        norms.append(torch.linalg.vector_norm(wide[0] - wide[1] if wide[1:] else wide[0]).item())
    return math.hypot(*norms)


def _relative(distance: float, size: float) -> float:
    return distance / size if size else distance and distance * math.inf


class Comparison:
    """Holds the stock step, the patched step's distances from it, and the largest yardsticks."""

    def __init__(self, stock: Step, patched: Step, eps: float, device: torch.device) -> None:
        self._stock, self._eps, self._device = stock, eps, device
        either = patched.gradients | stock.gradients
        self._counts = {name: gradient.numel() for name, gradient in either.items()}
        self.missing = stock.gradients.keys() - patched.gradients.keys()
        self.stock_loss, self.patched_loss = stock.loss, patched.loss
        self.sizes = self.distances(Step(0.0, {}))
        self.measured = self.distances(patched)
        self._allowed = Norms(0.0, dict.fromkeys(self._counts, 0.0))
        # What is allowed to a gradient that is zero but for rounding, for each element.
        self._near_zero = eps * self.sizes.total() / math.sqrt(sum(self._counts.values()))

    def distances(self, step: Step) -> Norms:
        """From the stock step."""
        stock, other = self._stock.gradients, step.gradients
        return Norms(
            abs(step.loss - self._stock.loss),
            {n: _distance(stock.get(n), other.get(n), self._device) for n in self._counts},
        )

    def allow(self, yardstick: Norms, factor: float) -> None:
        """Takes `factor` times these distances as explained by rounding."""
        loss, gradients = self._allowed
        self._allowed = Norms(
            max(loss, factor * yardstick.loss),
            {name: max(gradients[name], factor * d) for name, d in yardstick.gradients.items()},
        )

    def _judged(self, measured: float, allowed: float, size: float) -> Distance:
        floor = max(self._eps / 2, _SUM_ORDER)
        return Distance(_relative(measured, size), _relative(allowed, size) + floor)

    def loss(self) -> Distance:
        return self._judged(self.measured.loss, self._allowed.loss, self.sizes.loss)

    def gradients(self) -> Distance:
        return self._judged(self.measured.total(), self._allowed.total(), self.sizes.total())

    def _gradient(self, name: str) -> Distance:
        size, allowed = self.sizes.gradients[name], self._allowed.gradients[name]
        if allowed >= size:
            # This one is all rounding, as a key's bias is, so only the others can give it a scale.
            near_zero = self._near_zero * math.sqrt(self._counts[name])
            size, allowed = max(size, near_zero), allowed + near_zero
        return self._judged(self.measured.gradients[name], allowed, size)

    def worst(self) -> tuple[str, Distance]:
        def excess(name: str) -> float:
            measured, rounding = self._gradient(name)
            return math.inf if math.isnan(measured / rounding) else measured / rounding

        name = max(self._counts, key=excess)
        return name, self._gradient(name)

    def is_explained(self) -> bool:
        return self.loss().is_explained and self.worst()[1].is_explained
