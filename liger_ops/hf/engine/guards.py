"""Checks made on every call, since hooks, adapters and sharding can arrive after the patch."""

import sys
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from torch_library_defs.core.checks import FLOATS
from torch_library_defs.core.sharded import has_rules, is_sharded
from torch_library_defs.core.torch_internals import COMPOSABLE_PACKAGE, has_hooks, own_forward_hooks

from .recomputation import counts_as_hooked

# The names and values of some of a module's attributes.
Settings = tuple[tuple[str, Any], ...]
# The value of a setting that is a method, which the instance must not override.
INHERITED = "<the class's method>"

# The packages whose hooks only put weights in place. DeepSpeed wraps some of its hooks in `nvtx`.
PLACING_HOOKS = (
    *("torch.distributed.fsdp", COMPOSABLE_PACKAGE),
    *("deepspeed.runtime.zero", "deepspeed.runtime.engine", "deepspeed.utils.nvtx"),
)
# These also take tensors of any shape, but need the module to be called.
HARMLESS_HOOKS = (*PLACING_HOOKS, "transformers.utils.output_capturing")


def plain_floats(*tensors: Any) -> bool:
    """Whether each is a floating tensor or None, and no subclass such as a quantised weight."""
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in (Tensor, nn.Parameter) or tensor.dtype not in FLOATS
        ):
            return False
    return True


def load_sharding_rules() -> None:
    """Registers the ops' DTensor rules, unless the process has not even imported DTensor."""
    if "torch.distributed.tensor" in sys.modules:
        from liger_ops import distributed  # noqa: F401


def sharded_alike(
    activations: tuple[Any, ...], parameters: tuple[Any, ...], unsplit_dims: int
) -> bool:
    """Whether these are DTensors on which an op keeps the layout that the stock code would.

    The activations' last `unsplit_dims` dimensions must not be sharded.
    """
    first = activations[0]
    if not is_sharded(first):
        return False
    for tensor in (*activations, *parameters):
        if tensor is not None and not (is_sharded(tensor) and tensor.dtype in FLOATS):
            return False
    for placement in first.placements:
        if not (placement.is_replicate() or placement.is_shard()):
            return False
        if placement.is_shard() and placement.dim >= first.dim() - unsplit_dims:
            return False
    if any(tensor.placements != first.placements for tensor in activations):
        return False
    if not compiling():
        load_sharding_rules()
    return has_rules()


def changed_setting(module: nn.Module, probed: Settings) -> str:
    """Says which attribute no longer has the value that it was probed with. Empty if none."""
    for name, value in probed:
        if value == INHERITED:
            is_same = name not in module.__dict__
        else:
            now = getattr(module, name, None)
            is_same = not isinstance(now, Tensor) and now == value
        if not is_same:
            return f"{type(module).__name__}.{name} has changed; call patch again"
    return ""


def _is_class_forward(module: nn.Module, forward: Any) -> bool:
    return isinstance(forward, MethodType) and forward.__func__ is type(module).forward


def forward_is_replaced(module: nn.Module) -> bool:
    """Whether the instance has a `forward` of its own that is not simply its class's."""
    # Removing an accelerate hook leaves the class's forward bound on the instance.
    return "forward" in module.__dict__ and not _is_class_forward(
        module, module.__dict__["forward"]
    )


def can_bypass(module: nn.Module) -> bool:
    """Whether nothing would notice if the module's work were done without calling it."""
    return not counts_as_hooked(module, has_hooks(module) or forward_is_replaced(module))


def only_hooked_by(module: nn.Module, packages: tuple[str, ...]) -> bool:
    """Whether every hook on the module is from these packages, or is accelerate's device hook."""
    hooks = own_forward_hooks(module)
    if hooks is None:
        return False
    for hook in hooks:
        # Modules that FSDP shards as a group have functions for hooks, not methods.
        owner = type(hook.__self__) if isinstance(hook, MethodType) else hook
        if not (getattr(owner, "__module__", None) or "").startswith(packages):
            return False
    if not forward_is_replaced(module):
        return True
    attributes = module.__dict__
    return (
        type(attributes.get("_hf_hook")).__name__ == "AlignDevicesHook"
        and isinstance(attributes["forward"], partial)
        and _is_class_forward(module, attributes.get("_old_forward"))
    )


def compiling() -> bool:
    return torch.compiler.is_dynamo_compiling()
