"""`compile=True`: compiles each layer for any number of tokens. Like layers share their graphs."""

import functools
import warnings
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import nn

from torch_library_defs.core.torch_internals import config_setter

from .. import guards
from ..engine.twin import unwrapped
from ..plan import Plan
from .batch import is_cache

# Otherwise Inductor would compile again on each side of its thresholds for this fusion.
_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction_non_strict_mode": True}
# Training and evaluation, kinds of mask and kinds of layer multiply. Each graph is small.
_MOST_GRAPHS = 32


def _outermost_lists(module: nn.Module) -> Iterator[nn.ModuleList]:
    for child in module.children():
        yield from [child] if isinstance(child, nn.ModuleList) else _outermost_lists(child)


def find_layers(model: nn.Module, plans: list[Plan]) -> set[nn.Module]:
    """Those of the decoders, or else the blocks in the model's outermost lists."""
    lists = [plan.layers for plan in plans if plan.layers is not None] or _outermost_lists(model)
    members = (unwrapped(layer) for found in lists for layer in found)
    return {layer for layer in members if type(layer).forward is not nn.Module.forward}


def _compile(stock: Callable[..., Any]) -> Callable[..., Any]:
    from torch._dynamo import config as dynamo
    from torch.fx.experimental import _config as shapes

    def layer(*args: Any, **kwargs: Any) -> Any:
        return stock(*args, **kwargs)

    # Dynamo keeps graphs, and counts them, by code object.
    own = FunctionType(layer.__code__.replace(), globals(), None, None, layer.__closure__)
    compiled = torch.compile(own, dynamic=True, options=_OPTIONS)

    # A count that happens to equal the hidden size must not be tied to it.
    set_shapes = config_setter(shapes, use_duck_shape=False)
    set_dynamo = config_setter(
        dynamo,
        # Otherwise tracing starts over for each float that it first takes for a variable.
        specialize_float=True,
        # A layer with a hook must not get the graph of a like layer without one.
        skip_nnmodule_hook_guards=False,
        recompile_limit=max(dynamo.recompile_limit, _MOST_GRAPHS),
    )

    def call(*args: Any, **kwargs: Any) -> Any:
        restore_shapes, restore_dynamo = set_shapes(), set_dynamo()
        try:
            return compiled(*args, **kwargs)
        finally:
            restore_shapes()
            restore_dynamo()

    return call


def _wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
    compiled = _compile(stock)

    @functools.wraps(stock)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if guards.compiling():
            return stock(self, *args, **kwargs)
        if not any(map(is_cache, (*args, *kwargs.values()))):
            return compiled(self, *args, **kwargs)
        # A cache would need a graph for each layer, and another for each step of generation.
        if self.training and torch.is_grad_enabled():
            message = "patch: layers that fill a cache run uncompiled; pass use_cache=False"
            warnings.warn(message, stacklevel=1)
        return stock(self, *args, **kwargs)

    return forward


def make_compiled(plan: Plan) -> None:
    plan.wrap_forward(_wrap)
    plan.replaced("compile", "torch.compile with dynamic shapes")
