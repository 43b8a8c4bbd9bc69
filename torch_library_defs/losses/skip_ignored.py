"""`skip_ignored`: runs a kernel of the loss head on the tokens that have a target, and no others.

It happens inside the op, so the count, which depends on data, never reaches a compiled graph.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.op import Signature
from .labels import kept_rows

_PER_TOKEN = ("x", "target", "grad_losses", "grad_lse", "lse", "lse_low")


def _scored(named: dict[str, Any]) -> Tensor | None:
    """The flat indices of the tokens to work on, or None for all of them."""
    target = named["target"]
    # Predictions are made for ignored tokens too.
    if not named["skip_ignored"] or named.get("predict"):
        return None
    if target.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    scored = kept_rows(target.reshape(-1), named["ignore_index"]).nonzero()[:, 0]
    return None if scored.shape[0] == target.numel() else scored


def on_scored_tokens(
    kernel: Callable[..., None],
    op: Signature,
    results: tuple[Any, ...],
    args: tuple[Any, ...],
    per_token: tuple[int, ...],
) -> None:
    """Calls `kernel(results, *args)`. The results at `per_token` are 0 for a skipped token."""
    named = dict(zip(op.argument_names, args, strict=True))
    scored, target = _scored(named), named["target"]
    if scored is None:
        kernel(results, *args)
        return

    def flat(tensor: Tensor) -> Tensor:
        return tensor.reshape(target.numel(), *tensor.shape[target.dim() :])

    for name in _PER_TOKEN:
        if named.get(name) is not None:
            named[name] = flat(named[name]).index_select(0, scored)
    whole = {at: flat(results[at]) for at in per_token if results[at] is not None}
    compact = {at: rows.new_empty((len(scored), *rows.shape[1:])) for at, rows in whole.items()}
    kernel(tuple(compact.get(at, result) for at, result in enumerate(results)), *named.values())
    for at, rows in whole.items():
        rows.zero_().index_copy_(0, scored, compact[at])
