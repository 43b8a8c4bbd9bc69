"""What trainers put round a model: the wrappers that `verify` sees through, or refuses."""

import contextlib
import functools
import inspect
import operator
from types import CellType, FunctionType, MethodType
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


def _replaced(value: Any, old: Any, new: Any, outer: tuple[Any, ...] = ()) -> Any:
    """`value`, or a copy of it and of its closures that holds the method `new` for `old`."""
    if isinstance(value, MethodType) and value.__self__ is old.__self__:
        if value == old:
            return new
        return MethodType(_replaced(value.__func__, old, new, outer), value.__self__)
    if not isinstance(value, FunctionType) or value in outer:
        return value
    cells = list(value.__closure__ or ())
    for index, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # The cell is empty.
            held = _replaced(cell.cell_contents, old, new, (*outer, value))
            if held is not cell.cell_contents:
                cells[index] = CellType(held)
    if all(map(operator.is_, cells, value.__closure__ or ())):
        return value
    copy = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, tuple(cells))
    copy.__kwdefaults__ = value.__kwdefaults__
    return functools.update_wrapper(copy, value)


def make_forward_stock(module: nn.Module, patched_forward: Any) -> None:
    """Makes a forward on the instance, such as accelerate's or TRL's, follow the stock class.

    Accelerate's autocast is taken off, since the precise step must run without it.
    """
    attributes = vars(module)
    while (function := _autocast_function(module)) is not None:
        inner, is_method = function.__wrapped__, isinstance(attributes["forward"], MethodType)
        attributes["forward"] = MethodType(inner, module) if is_method else inner
    for name in attributes.keys() & {"_old_forward", "forward"}:
        old, new = MethodType(patched_forward, module), MethodType(type(module).forward, module)
        attributes[name] = _replaced(attributes[name], old, new)
