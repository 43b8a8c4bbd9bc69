"""Two other ways to take the stock step. How far they land from it is the effect of rounding."""

import contextlib
import weakref
from collections import UserDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_library_defs.core.torch_internals import own_buffers, own_parameters, set_own_parameters

from . import state
from .step import Batch, Step, run_stock, without_autocast

_LOG_SOFTMAXES = (F.cross_entropy, F.log_softmax, torch.log_softmax, Tensor.log_softmax)


def working_dtype(model: nn.Module) -> torch.dtype:
    """The coarsest type that the step computes in."""
    dtypes = {p.dtype for p in model.parameters() if p.is_floating_point() and p.element_size() > 1}
    for device in state.devices_of(model):
        if torch.is_autocast_enabled(device.type):
            dtypes.add(torch.get_autocast_dtype(device.type))
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def uses_tf32(model: nn.Module) -> bool:
    on_cuda = any(device.type == "cuda" for device in state.devices_of(model))
    allowed = on_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return allowed and working_dtype(model) == torch.float32


def working_eps(model: nn.Module) -> float:
    # TF32 has as many digits as fp16, and even a float64 model computes its norms in fp32.
    dtype = torch.float16 if uses_tf32(model) else working_dtype(model)
    return max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)


class _Float64Loss(TorchFunctionMode):
    """Computes in float64 the loss that transformers casts to fp32, whatever the model's dtype.

    An fp32 softmax over a large vocabulary drops the smallest terms of its sum, above all on a CPU.
    That is most of a trained model's rounding, and a yardstick that shared it would not see it.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _LOG_SOFTMAXES or not (args and _is_fp32(args[0])):
            return func(*args, **(kwargs or {}))
        options = {name: _widened(value) for name, value in (kwargs or {}).items()}
        return func(*map(_widened, args), **options).to(options.get("dtype") or torch.float32)


def _is_fp32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32


def _widened(value: Any) -> Any:
    return value.double() if _is_fp32(value) else value


class _UpcastOnRead(UserDict[str, Any]):
    """Takes the place of a module's dict of parameters."""

    def __init__(self, parameters: dict[str, Any], upcast: Callable[[Tensor], Tensor]) -> None:
        super().__init__(parameters)
        self.upcast = upcast

    def __getitem__(self, name: str) -> Any:
        parameter = self.data[name]
        return None if parameter is None else self.upcast(parameter)


@contextlib.contextmanager
def _upcast_weights(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Each weight is upcast when it is read, and again in backward, so few copies live at once."""
    sources: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()

    def upcast(parameter: Tensor) -> Tensor:
        wide = parameter.to(dtype)
        if wide is not parameter:
            sources[wide.untyped_storage()] = parameter.detach()
        return wide

    def pack(tensor: Tensor) -> Any:
        source = sources.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None
        if source is None:
            return tensor.detach()
        return source, (tensor.shape, tensor.stride(), tensor.storage_offset())

    def unpack(saved: Any) -> Tensor:
        return saved if isinstance(saved, Tensor) else saved[0].to(dtype).as_strided(*saved[1])

    with without_autocast(state.devices_of(model)):
        for module in model.modules():
            if own_parameters(module):
                lazy: Any = _UpcastOnRead(own_parameters(module), upcast)
                set_own_parameters(module, lazy)
        loss = _Float64Loss if dtype == torch.float64 else contextlib.nullcontext
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack), loss():
            yield


def precise_step(model: nn.Module, batch: Batch, dtype: torch.dtype) -> Step:
    """The stock step in `dtype`. A parameter's gradient is rounded to its own type at the end."""
    return run_stock(model, batch, partial(_upcast_weights, model, dtype), dtype)


def _perturb(eps: float, seed: int, module: nn.Module, args: Any, output: Any) -> Any:
    if not (isinstance(output, Tensor) and output.is_floating_point()):
        return None
    # Seeding each call makes a checkpoint's second pass draw the same numbers.
    generator = torch.Generator(output.device).manual_seed(seed)
    noise = torch.empty_like(output).uniform_(-eps / 2, eps / 2, generator=generator)
    return output + noise.mul_(output.detach()).nan_to_num_(0, 0, 0)


def perturbed_step(model: nn.Module, batch: Batch, trial: int) -> Step:
    """The stock step, with the outputs of modules that have weights moved in their last digits."""
    # Later trials move them further, to reach any near tie of a router that the patch has flipped.
    eps, modules = working_eps(model) * (1 + trial / 4), list(model.modules())
    with state.restored(model):
        for seed, module in enumerate(modules, trial * len(modules)):
            if own_parameters(module) or own_buffers(module):
                module.register_forward_hook(partial(_perturb, eps, seed))
        # A GPU sums more exactly, and may have no room for a float64 loss.
        on_cpu = all(device.type == "cpu" for device in state.devices_of(model))
        return run_stock(model, batch, _Float64Loss if on_cpu else contextlib.nullcontext)
