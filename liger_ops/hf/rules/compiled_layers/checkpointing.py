"""Moves a layer's gradient checkpoint inside its compiled graph.

Backward then recomputes within its own graph. A checkpoint round the graph would check the guards
twice, and run Python hooks for each saved tensor, which is much of the host's time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from ...engine import guards
from ...engine.class_swap import RUNTIME_STATE, member

# Marks a layer whose `forward` takes this keyword, which asks it to checkpoint itself.
CHECKPOINT_KEYWORD = "liger_checkpoint"
# The attribute through which transformers' layers call their checkpoint.
FUNCTION = "_gradient_checkpointing_func"


def _is_plain(function: Any) -> bool:
    """Reentrant, selective and offloading checkpoints, and a user's own, stay where they are."""
    return (
        type(function) is partial
        and function.func is checkpoint
        and function.keywords == {"use_reentrant": False}
    )


def _calls_whole(layer: Any, function: Any) -> bool:
    """Whether it is the layer's own `__call__` or `forward`, as transformers binds them."""
    if type(function) is not partial:
        return False
    if function.args:
        return function.args[0] is layer and getattr(function.func, "__name__", "") == "forward"
    return function.func == nn.Module.__call__.__get__(layer)


def _inside(layer: Any, stock: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not _calls_whole(layer, function):
        return stock(function, *args, **kwargs)
    return function(*args, **{CHECKPOINT_KEYWORD: True})


class CheckpointsInside:
    """A base of a compiled layer's class. The instance keeps the function that it was given."""

    __slots__ = ()

    @property
    def _gradient_checkpointing_func(self: Any) -> Any:
        # Dynamo 2.11 would answer a read of that entry of `__dict__` with this very property.
        if guards.compiling() and hasattr(self, RUNTIME_STATE):
            return getattr(self, RUNTIME_STATE)
        if FUNCTION not in self.__dict__:
            raise AttributeError(FUNCTION)
        function = self.__dict__[FUNCTION]
        if not (member(self, CHECKPOINT_KEYWORD) and _is_plain(function)):
            return function
        # A hook would see our keyword, and would no longer run again in backward.
        return partial(_inside, self, function) if guards.can_bypass(self) else function

    @_gradient_checkpointing_func.setter
    def _gradient_checkpointing_func(self: Any, function: Any) -> None:
        self.__dict__[FUNCTION] = self.__dict__[RUNTIME_STATE] = function

    @_gradient_checkpointing_func.deleter
    def _gradient_checkpointing_func(self: Any) -> None:
        del self.__dict__[FUNCTION]


def checkpointed(traced: Callable[..., Any], compiled: Callable[..., Any]) -> Callable[..., Any]:
    """A layer under a checkpoint, to be compiled. `compiled` is the layer without one."""

    def layer(*args: Any, **kwargs: Any) -> Any:
        # If the layer has a graph break, the checkpoint runs eagerly, round the compiled pieces.
        def inner(*args: Any) -> Any:
            return (traced if guards.compiling() else compiled)(*args, **kwargs)

        return checkpoint(inner, *args, use_reentrant=False)

    return layer
