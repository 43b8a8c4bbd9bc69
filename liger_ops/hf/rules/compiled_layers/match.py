"""Finds the layers to compile."""

from collections.abc import Iterator

from torch import nn

from torch_library_defs.core.torch_internals import unwrapped

from ...engine.plan import Plan
from ..decoder.match import layers_of
from .checkpointing import CHECKPOINT_KEYWORD, FUNCTION, CheckpointsInside
from .runtime import wrap_layer


def _outermost_lists(module: nn.Module) -> Iterator[nn.ModuleList]:
    for child in module.children():
        yield from [child] if isinstance(child, nn.ModuleList) else _outermost_lists(child)


def find_layers(model: nn.Module, plans: list[Plan]) -> set[nn.Module]:
    """The layers of the decoders, or if there are none, the blocks in the outermost lists."""
    of_decoders = [layers for layers in map(layers_of, plans) if layers is not None]
    members = (unwrapped(x) for layers in of_decoders or _outermost_lists(model) for x in layers)
    return {layer for layer in members if type(layer).forward is not nn.Module.forward}


def add_to(plan: Plan) -> None:
    """Plans to compile a module that `find_layers` found."""
    plan.wrap_forward(wrap_layer)
    is_free = plan.mixin is None and plan.runtime_state is None
    if is_free and hasattr(plan.stock, "gradient_checkpointing"):
        plan.mixin, plan.runtime_state = CheckpointsInside, vars(plan.module).get(FUNCTION)
        plan.add_marker(CHECKPOINT_KEYWORD)
    plan.report_replaced("compile", "torch.compile with dynamic shapes")
