"""Finds `nn.Embedding`, and its subclasses that call `super().forward`."""

from torch import nn

from ...engine import bindings
from ...engine.plan import Plan
from .runtime import CODE, Lookup, is_plain_lookup


def add_to(plan: Plan) -> None:
    if not isinstance(plan.module, nn.Embedding):
        return
    inherits, code = plan.stock.forward is nn.Embedding.forward, bindings.reach(nn.Embedding)
    if not is_plain_lookup(plan.module):
        plan.report_left("embeddings", "it sets max_norm, sparse or scale_grad_by_freq")
    elif code.foreign:
        plan.report_left("embeddings", bindings.replaced(*code.foreign[0]))
    elif inherits or {"super", "forward"} <= bindings.reach(plan.stock.forward).words:
        plan.mixin = Lookup
        forward = {"forward": Lookup.forward} if inherits else {}
        plan.add_members((Lookup, code.key), lambda: {CODE: code.key, **forward})
        plan.report_replaced("embeddings", "embedding")
    else:
        plan.report_left("embeddings", "its forward does not use nn.Embedding's")
