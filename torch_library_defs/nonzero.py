"""`true_indices`: `nonzero` of a vector, which never breaks a compiled graph.

Dynamo traces `torch.nonzero` only under `fullgraph=True`. This op's fake makes the size that
depends on data for itself, so it is traced either way.
"""

import torch
from torch import Tensor

from . import compile_cache, torch_internals
from .op import NAMESPACE


@torch.library.custom_op(
    f"{NAMESPACE}::true_indices", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _true_indices(flags: Tensor, at_least: int) -> Tensor:
    return flags.nonzero().view(-1)


@_true_indices.register_fake
def _(flags: Tensor, at_least: int) -> Tensor:
    compile_cache.apply_tags()
    count = torch_internals.data_dependent_size(flags, at_least)
    return flags.new_empty(count, dtype=torch.int64)


def true_indices(flags: Tensor, at_least: int = 0) -> Tensor:
    """Waits for the device. The caller promises `at_least` so many, which tracing relies on."""
    if torch.compiler.is_dynamo_compiling():
        return _true_indices(flags, at_least)
    return flags.nonzero().view(-1)
