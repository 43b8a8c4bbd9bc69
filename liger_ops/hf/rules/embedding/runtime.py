"""The base class that a patched `nn.Embedding` gets, and the lookup that replaces indexing."""

from typing import Any

import torch
from torch import Tensor, nn

from liger_ops import functional

from ...engine import bindings, fallback
from ...engine.class_swap import EDITS, NO_EDITS

# The member of an embedding's edits that holds the key of the bindings of `nn.Embedding`'s code.
CODE = "_liger_lookup"


def is_plain_lookup(module: nn.Embedding) -> bool:
    return module.max_norm is None and not module.sparse and not module.scale_grad_by_freq


def _why_not(module: nn.Embedding, ids: Any, code: str) -> str:
    if not is_plain_lookup(module):
        return "max_norm, sparse or scale_grad_by_freq has been set; pass embeddings=False"
    if type(ids) is not Tensor:
        return f"it got a {type(ids).__name__}; the ops need ordinary tensors"
    return fallback.unsupported(module.weight) or bindings.changed(code)


class Lookup(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        code = getattr(self, EDITS, NO_EDITS).members.get(CODE)
        if code is not None:
            reason = _why_not(self, input, code)
            if not reason:
                return functional.embedding(self.weight, input, self.padding_idx)
            fallback.warn("embeddings", reason)
        return nn.Embedding.forward(self, input)


def take_rows(table: Any, index: Any) -> Any:
    """`table[index]`."""
    reason = fallback.unsupported(table)
    if type(index) is not Tensor or index.dtype not in (torch.int32, torch.int64):
        reason = "a table's index is not a tensor of integers; pass embeddings=False"
    elif index.device != table.device:
        reason = "a table's index is on another device; move it"
    if reason:
        fallback.warn("embeddings", reason)
        return table[index]
    return functional.embedding(table, torch.where(index < 0, index + table.shape[0], index))
