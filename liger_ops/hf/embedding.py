"""Replaces the lookup of `nn.Embedding`, also under a subclass that calls `super().forward`."""

from torch import Tensor, nn

from .. import functional
from . import guards
from .plan import Plan


def _is_plain_lookup(module: nn.Embedding) -> bool:
    return module.max_norm is None and not module.sparse and not module.scale_grad_by_freq


class Lookup(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        if _is_plain_lookup(self) and guards.ordinary(self.weight) and type(input) is Tensor:
            return functional.embedding(self.weight, input, self.padding_idx)
        return super().forward(input)


def add_to(plan: Plan) -> None:
    if not isinstance(plan.module, nn.Embedding):
        return
    forward = plan.stock.forward
    if not _is_plain_lookup(plan.module):
        plan.left("embeddings", "it sets max_norm, sparse or scale_grad_by_freq")
    elif forward is nn.Embedding.forward or {"super", "forward"} <= set(forward.__code__.co_names):
        plan.mixin = Lookup
        plan.replaced("embeddings", "embedding")
    else:
        plan.left("embeddings", "its forward does not use nn.Embedding's")
