"""Checks made on every call, since hooks, adapters and sharding can arrive after the patch."""

import sys
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from torch_library_defs.core.checks import FLOATS
from torch_library_defs.core.sharded import is_sharded

# Hooks that place weights or record outputs, and take tensors of any shape.
HARMLESS_HOOKS = (
    "torch.distributed.fsdp",
    "torch.distributed._composable",
    "deepspeed.runtime.zero",
    "transformers.utils.output_capturing",
)


def ordinary(*tensors: Any) -> bool:
    """Plain floating tensors, or None. Subclasses, such as quantised weights, run stock code."""
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in (Tensor, nn.Parameter) or tensor.dtype not in FLOATS
        ):
            return False
    return True


def load_sharding_rules() -> None:
    """If DTensor may be in use. A process that has not imported it is spared the import."""
    if "torch.distributed.tensor" in sys.modules:
        from .. import distributed  # noqa: F401


def alike_sharded(activations: tuple[Any, ...], parameters: tuple[Any, ...], whole: int) -> bool:
    """Whether these are DTensors on which an op keeps the layout that the stock code would.

    The activations' last `whole` dimensions must not be split.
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
        if placement.is_shard() and placement.dim >= first.dim() - whole:
            return False
    if any(tensor.placements != first.placements for tensor in activations):
        return False
    if not compiling():
        load_sharding_rules()
    return "liger_ops.distributed" in sys.modules


def has_global_or_backward_hooks(module: nn.Module) -> bool:
    return bool(
        module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def forward_is_replaced(module: nn.Module) -> bool:
    """Removing an accelerate hook leaves the class's own forward on the instance, which is fine."""
    if "forward" not in module.__dict__:
        return False
    own = module.__dict__["forward"]
    return not (isinstance(own, MethodType) and own.__func__ is type(module).forward)


def unobserved(module: nn.Module) -> bool:
    """Whether nothing would notice if the module's work were done without calling it."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or forward_is_replaced(module)
        or has_global_or_backward_hooks(module)
    )


def only_hooked_by(module: nn.Module, packages: tuple[str, ...]) -> bool:
    """Whether every hook on the module is from these packages, or accelerate's for devices."""
    if has_global_or_backward_hooks(module):
        return False
    if module._forward_pre_hooks or module._forward_hooks:
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            # Modules that FSDP shards as a group have functions for hooks, not methods.
            owner = type(hook.__self__) if isinstance(hook, MethodType) else hook
            if not (getattr(owner, "__module__", None) or "").startswith(packages):
                return False
    if not forward_is_replaced(module):
        return True
    return type(module.__dict__.get("_hf_hook")).__name__ == "AlignDevicesHook"


def compiling() -> bool:
    return torch.compiler.is_dynamo_compiling()
