"""What trainers put round a model: the wrappers that `verify` sees through, or refuses."""

import inspect
from types import MethodType
from typing import Any

import torch
from torch import nn

from torch_library_defs.core.sharded import is_sharded
from torch_library_defs.core.torch_internals import COMPOSABLE_PACKAGE, unwrapped

# The packages of the classes that spread a model over processes or devices.
_PARALLEL_PACKAGES = (
    "torch.nn.parallel",
    "torch.distributed.fsdp",
    f"{COMPOSABLE_PACKAGE}.replicate",
    "deepspeed.runtime",
)


def _why_not(module: nn.Module) -> str | None:
    for cls in type(module).__mro__:
        if cls.__module__.startswith(_PARALLEL_PACKAGES):
            return f"is wrapped by {cls.__name__}; verify the model before wrapping it"
    for parameter in module.parameters(recurse=False):
        # FSDP1 and ZeRO-3 mark the parameters that they manage.
        if is_sharded(parameter) or {"_fsdp_flattened", "ds_id"} & vars(parameter).keys():
            return "has sharded weights; verify a copy that is loaded whole, in one process"
        if parameter.is_meta:
            return "has weights that are offloaded or not loaded; load it without offloading"
    return None


def local_model(model: nn.Module) -> nn.Module:
    """The model that this process can step by itself. Raises if there is none."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"verify: model must be a torch.nn.Module, got {type(model).__name__}")
    inner = unwrapped(model)
    # DDP's hooks are on the real parameters, which a step leaves alone, so no rank waits.
    if isinstance(inner, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        model = inner.module
    for path, module in model.named_modules():
        if reason := _why_not(module):
            raise ValueError(f"verify: {path or 'the model'} {reason}")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("verify: no parameter requires a gradient, so there is no step to check")
    return model


def _autocast_function(module: nn.Module) -> Any:
    """The function by which `Accelerator.prepare` runs the module's forward in autocast, if any."""
    converter: Any = getattr(vars(module).get("forward"), "__wrapped__", None)
    return converter.model_forward if type(converter).__name__ == "ConvertOutputsToFp32" else None


def accelerate_autocasts(model: nn.Module) -> list[torch.autocast]:
    """Blocks like those that accelerate enters. Its own cannot be entered twice at once."""
    functions = filter(inspect.isfunction, map(_autocast_function, model.modules()))
    held = (cell.cell_contents for function in functions for cell in function.__closure__ or ())
    blocks = (block for block in held if isinstance(block, torch.autocast))
    return [torch.autocast(block.device, block.fast_dtype, block._enabled) for block in blocks]


def remove_autocast(module: nn.Module) -> None:
    """Takes accelerate's autocast off, since the precise step must run without it."""
    attributes = vars(module)
    while (function := _autocast_function(module)) is not None:
        inner, is_method = function.__wrapped__, isinstance(attributes["forward"], MethodType)
        attributes["forward"] = MethodType(inner, module) if is_method else inner
