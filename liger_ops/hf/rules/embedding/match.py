"""Finds `nn.Embedding`, and its subclasses that call `super().forward` or index the table."""

import ast

from torch import nn

from ...engine import bindings
from ...engine.plan import Plan
from .runtime import CODE, Lookup, is_plain_lookup, take_rows


def _rewrite_indexing(plan: Plan) -> bool:
    """Edits each `self.weight[ids]`, and returns whether there was any."""
    method, found = plan.method("forward"), False
    for node in method.nodes(ast.Subscript) if method else ():
        match node:
            case ast.Subscript(ast.Attribute(owner, "weight"), ast.Name(), ast.Load()):
                if method and method.resolve(owner) is plan.module:
                    method.replace(node, method.call(take_rows, node.value, node.slice))
                    found = True
    return found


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
    elif _rewrite_indexing(plan):
        plan.report_replaced("embeddings", "embedding")
    else:
        plan.report_left("embeddings", "its forward does not use nn.Embedding's")
