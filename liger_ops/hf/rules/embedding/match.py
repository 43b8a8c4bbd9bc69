"""Finds `nn.Embedding`, and its subclasses that call `super().forward`."""

from torch import nn

from ...engine.plan import Plan
from .runtime import Lookup, is_plain_lookup


def add_to(plan: Plan) -> None:
    if not isinstance(plan.module, nn.Embedding):
        return
    forward = plan.stock.forward
    if not is_plain_lookup(plan.module):
        plan.report_left("embeddings", "it sets max_norm, sparse or scale_grad_by_freq")
    elif forward is nn.Embedding.forward or {"super", "forward"} <= set(forward.__code__.co_names):
        plan.mixin = Lookup
        plan.report_replaced("embeddings", "embedding")
    else:
        plan.report_left("embeddings", "its forward does not use nn.Embedding's")
