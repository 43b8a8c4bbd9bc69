"""What `verify` returns."""

from dataclasses import dataclass
from typing import NamedTuple


class Distance(NamedTuple):
    """Both are relative to the norm of the stock value."""

    measured: float
    """The norm of the patched value minus the stock one."""
    rounding: float
    """The largest distance that rounding explains."""

    @property
    def is_explained(self) -> bool:
        return self.measured <= self.rounding


@dataclass(frozen=True, repr=False)
class Verification:
    """True if rounding explains how far the patched step is from the stock one."""

    agrees: bool
    verdict: str
    stock_loss: float
    patched_loss: float
    loss: Distance
    gradients: Distance
    """Of all gradients together."""
    worst: Distance
    """Of the gradient that is farthest off, for what rounding explains in it."""
    worst_parameter: str
    ops: tuple[str, ...]
    """The ops that the patched step ran."""
    yardstick: str
    """How rounding was measured."""
    setup: str

    def __bool__(self) -> bool:
        return self.agrees

    def __repr__(self) -> str:
        def row(title: str, distance: Distance, note: str = "") -> str:
            return f"  {title:<16}{distance.measured:>9.1e}{distance.rounding:>10.1e}  {note}"

        losses = f"stock {self.stock_loss:.7g}, patched {self.patched_loss:.7g}"
        lines = (
            self.verdict,
            f"  {'':<16}{'distance':>9}{'rounding':>10}",
            row("loss", self.loss, losses),
            row("all gradients", self.gradients),
            row("worst gradient", self.worst, self.worst_parameter),
            f"  yardstick: {self.yardstick}",
            f"  ops: {', '.join(self.ops) or 'none'}",
            f"  setup: {self.setup}",
        )
        return "\n".join(map(str.rstrip, lines))
