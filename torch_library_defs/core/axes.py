"""The axes along which an op's work is independent. Its vmap and DTensor rules follow from them.

A pattern gives each dimension of a tensor the name of an axis, or None if the op needs that
dimension whole. A leading `...` stands for any number of dimensions of independent rows. So a
norm's input is `(..., None)`, and an elementwise op's is `(...,)`.
"""

from collections.abc import Mapping
from types import EllipsisType
from typing import NamedTuple

Pattern = tuple[str | EllipsisType | None, ...]

ELEMENTS: Pattern = (...,)
ROWS: Pattern = (..., None)
# An op whose tensors have a fixed rank names this axis, so that vmap can extend it.
BATCH = "batch"


class Axes(NamedTuple):
    """An op's declaration. A result that lacks one of its inputs' axes is a sum over that axis.

    Attributes:
        arguments: the pattern of each tensor that can be split; the others are needed whole. Where
            two are sharded along different axes, the earlier one decides.
        results: for each result, the name of the argument whose shape it has, or a pattern. In a
            pattern, an axis has the size that it has in the first argument with it.
        gradients: the arguments whose gradients the op returns, after those results.
        may_be_plain: arguments that every rank usually builds alike, such as targets. Beside
            DTensors they may be plain tensors, and then count as replicated.
    """

    arguments: Mapping[str, Pattern]
    results: tuple[str | Pattern, ...] = ()
    gradients: tuple[str, ...] = ()
    may_be_plain: tuple[str, ...] = ()

    def pattern(self, result: str | Pattern) -> Pattern:
        return self.arguments.get(result, ()) if isinstance(result, str) else result

    def of_backward(self, grads: tuple[str, ...], wrt: tuple[str, ...]) -> "Axes":
        """For the op that takes the results' gradients as `grads`, and returns those of `wrt`."""
        given = dict(zip(grads, map(self.pattern, self.results), strict=True))
        # Autograd fills in plain zeros for a result that was not used.
        unused = grads if len(grads) > 1 else ()
        return Axes({**self.arguments, **given}, (), wrt, (*self.may_be_plain, *unused))
