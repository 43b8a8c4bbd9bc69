"""Results whose sizes depend on data, and which never break a compiled graph.

Dynamo traces `torch.nonzero` only under `fullgraph=True`. These ops' fakes make such sizes for
themselves, so they are traced either way. All of them wait for the device.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import compile_cache
from .op import NAMESPACE
from .torch_internals import data_dependent_size

_OPTIONS: dict[str, Any] = {"mutates_args": (), "tags": (torch.Tag.cudagraph_unsafe,)}


def _fake_vector(like: Tensor, at_least: int, dtype: torch.dtype) -> Tensor:
    compile_cache.apply_tags()
    return like.new_empty(data_dependent_size(like, at_least), dtype=dtype)


@torch.library.custom_op(f"{NAMESPACE}::true_indices", **_OPTIONS)
def _true_indices(flags: Tensor, at_least: int) -> Tensor:
    return true_indices(flags)


_true_indices.register_fake(lambda flags, at_least: _fake_vector(flags, at_least, torch.int64))


def true_indices(flags: Tensor, at_least: int = 0) -> Tensor:
    """`nonzero` of a vector. Tracing relies on the caller's promise of `at_least` so many."""
    if torch.compiler.is_dynamo_compiling():
        return _true_indices(flags, at_least)
    return flags.nonzero().view(-1)


@torch.library.custom_op(f"{NAMESPACE}::find_runs", **_OPTIONS)
def _find_runs(values: Tensor) -> tuple[Tensor, Tensor]:
    offsets, longest = find_runs(values)
    # Only the size of a tensor can carry a count through the graph.
    return offsets, values.new_empty(longest, dtype=torch.bool)


_find_runs.register_fake(
    lambda values: (_fake_vector(values, 2, torch.int32), _fake_vector(values, 1, torch.bool))
)


def find_runs(values: Tensor) -> tuple[Tensor, int]:
    """The int32 offsets of the runs of equal values in a vector, and the longest run's length."""
    if torch.compiler.is_dynamo_compiling():
        offsets, sized_like_longest = _find_runs(values)
        return offsets, sized_like_longest.shape[0]
    # The device is idle from the wait on, so few launches follow it.
    offsets = true_indices(F.pad(values[1:] != values[:-1], (1, 1), value=True).cpu()).int()
    return offsets.to(values.device), int(offsets.diff().max())
