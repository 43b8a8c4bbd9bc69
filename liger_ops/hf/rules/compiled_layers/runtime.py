"""The wrapper round a layer's `forward`, which runs it compiled."""

import functools
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn

from torch_library_defs.core.torch_internals import config_setter, dynamo_and_shape_configs

from ...engine import guards
from ..cuda_graphs.backend import compile_graph
from ..decoder.mask_arguments import is_cache
from .checkpointing import CHECKPOINT_KEYWORD, checkpointed

# Without this, Inductor compiles again whenever a size crosses a threshold for that fusion.
_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction_non_strict_mode": True}
# A layer needs a graph for each combination of training mode, kind of mask and kind of layer.
_RECOMPILE_LIMIT = 32


def _compile(uncompiled: Callable[..., Any]) -> Callable[..., Any]:
    def layer(*args: Any, **kwargs: Any) -> Any:
        return uncompiled(*args, **kwargs)

    # Dynamo stores and counts graphs by code object, so each class of layer gets a copy of its own.
    own = FunctionType(layer.__code__.replace(), globals(), None, None, layer.__closure__)
    compiled = torch.compile(own, backend=compile_graph, dynamic=True, options=_OPTIONS)

    dynamo, shapes = dynamo_and_shape_configs()
    # A token count that happens to equal the hidden size must not share its symbol.
    set_shapes = config_setter(shapes, use_duck_shape=False)
    set_dynamo = config_setter(
        dynamo,
        # Without this, tracing starts over for each float that it first takes for a variable.
        specialize_float=True,
        # A layer with a hook must not get the graph of a like layer without one.
        skip_nnmodule_hook_guards=False,
        # transformers sets a global while a layer runs, and a recomputation has no need of it.
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
        # DDP gets each layer's gradients as they are ready, so splitting a layer gains nothing.
        optimize_ddp=False,
        recompile_limit=max(dynamo.recompile_limit, _RECOMPILE_LIMIT),
    )

    def call(*args: Any, **kwargs: Any) -> Any:
        restore_shapes, restore_dynamo = set_shapes(), set_dynamo()
        try:
            return compiled(*args, **kwargs)
        finally:
            restore_shapes()
            restore_dynamo()

    return call


def wrap_layer(uncompiled: Callable[..., Any]) -> Callable[..., Any]:
    compiled = _compile(uncompiled)
    with_checkpoint = _compile(checkpointed(uncompiled, compiled))

    @functools.wraps(uncompiled)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        checkpoints = kwargs.pop(CHECKPOINT_KEYWORD, False)
        if not guards.compiling():
            if not any(map(is_cache, (*args, *kwargs.values()))):
                return (with_checkpoint if checkpoints else compiled)(self, *args, **kwargs)
            # A cache would need a graph for each layer, and another for each step of generation.
            if self.training and torch.is_grad_enabled():
                message = "patch: layers that fill a cache run uncompiled; pass use_cache=False"
                warnings.warn(message, stacklevel=1)
        layer = checkpointed(uncompiled, uncompiled) if checkpoints else uncompiled
        return layer(self, *args, **kwargs)

    return forward
