"""Keeps a checkpoint's second forward on the path that its first one took.

A fused op saves other tensors than the stock code does, so a hook that comes or goes between
forward and backward must not change which of the two runs.
"""

from bisect import bisect_right
from weakref import WeakKeyDictionary

import torch
from torch import nn

from torch_library_defs.core.torch_internals import (
    in_recomputation,
    next_node_number,
    running_node_number,
)

# For each module, the numbers of the autograd nodes at which hooks came and went, in turn.
_changes: WeakKeyDictionary[nn.Module, list[int]] = WeakKeyDictionary()
_ever_hooked = False
# Even, so that dropping older changes leaves the first one an arrival.
_KEPT_CHANGES = 256


def counts_as_hooked(module: nn.Module, is_hooked: bool) -> bool:
    """`is_hooked`, or in a recomputation whether the module was hooked the first time."""
    global _ever_hooked
    if torch.compiler.is_dynamo_compiling() or not (is_hooked or _ever_hooked):
        return is_hooked
    changes, node = _changes.get(module, []), running_node_number()
    if node is not None:
        # A reentrant checkpoint builds a new graph, and may take either path.
        return bisect_right(changes, node) % 2 == 1 if in_recomputation() else is_hooked
    if is_hooked != (len(changes) % 2 == 1):
        older = changes[-_KEPT_CHANGES:] if is_hooked else changes
        _changes[module], _ever_hooked = [*older, next_node_number()], True
    return is_hooked
