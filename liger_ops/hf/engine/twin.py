"""A twin of a module that runs the stock code on the CPU, with random weights that take no memory.

It lets a whole decoder be probed in a moment, however large it is and wherever its weights are.
"""

import copy
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import guards, probe
from ..classes import stock_class

# What a twin's sliding window and chunks shrink to, so that a few tokens show them.
SPAN = 3
# A product with a large weight sums its input's channels into so many first.
_FOLDED = 16
_LARGEST_DENSE = 2**15
# FSDP1, checkpoint wrappers and torch.compile keep the module that they wrap under these names.
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
_NOT_COPIED = ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl", "_liger")
_SWITCHED_OFF = ("gradient_checkpointing", "_output_capturing_hooks_installed")


def unwrapped(module: nn.Module) -> nn.Module:
    for name in _WRAPPED:
        if (inner := module._modules.get(name)) is not None:
            return unwrapped(inner)
    return module


def _random(shape: Any) -> Tensor:
    shape = torch.Size(shape)
    if len(shape) < 2:
        return 1 + 0.3 * probe.sample(*shape)
    if shape.numel() <= _LARGEST_DENSE:
        return probe.sample(*shape) * shape[-1] ** -0.5
    # Every stride is 1, so the rows differ and yet share their memory.
    return (probe.sample(sum(shape)) * _FOLDED**-0.5).as_strided(shape, [1] * len(shape))


def _stand_in(tensor: Tensor) -> Tensor:
    # ZeRO-3 empties a parameter and notes its shape.
    shape = getattr(tensor, "ds_shape", tensor.shape)
    if tensor.is_floating_point():
        return _random(shape)
    if type(tensor) is Tensor and not tensor.is_meta:
        return tensor.to("cpu", copy=True)
    return torch.zeros(shape, dtype=tensor.dtype)


def _small_config(config: Any) -> Any:
    config = copy.deepcopy(config)
    if getattr(config, "sliding_window", None) is not None:
        config.sliding_window = SPAN
    config._experts_implementation = "eager"
    return config


class Twins:
    """`of(module)` makes a twin. `pairs` then holds each module beside its own."""

    def __init__(self) -> None:
        self.pairs: dict[nn.Module, nn.Module] = {}
        self._configs: dict[int, Any] = {}

    def of(self, module: nn.Module) -> nn.Module:
        module = unwrapped(module)
        if module not in self.pairs:
            self._build(module)
        return self.pairs[module]

    def _build(self, module: Any) -> None:
        is_linear = isinstance(module, nn.Linear)
        if is_linear and not (guards.ordinary(module.weight) and module.weight.dim() == 2):
            # Quantised or sharded, it is a linear map all the same.
            twin = nn.Linear(module.in_features, module.out_features, False, device="meta")
            twin._parameters["weight"] = _random(twin.weight.shape)  # type: ignore[assignment]
            self.pairs[module] = twin
            return
        twin = self.pairs[module] = object.__new__(stock_class(module))
        nn.Module.__init__(twin)
        for name in ("_parameters", "_buffers", "_modules"):
            vars(twin)[name] = {key: self._copy(x) for key, x in vars(module)[name].items()}
        for name, value in vars(module).items():
            if name not in vars(twin) and not name.startswith(_NOT_COPIED):
                vars(twin)[name] = False if name in _SWITCHED_OFF else self._copy(value)
        if type(vars(twin).get("chunk_size")) is int:
            vars(twin)["chunk_size"] = SPAN

    def _copy(self, value: Any) -> Any:
        from transformers import PreTrainedConfig

        if isinstance(value, nn.Module):
            return self.of(value)
        if isinstance(value, Tensor):
            return _stand_in(value)
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            return MethodType(value.__func__, self.of(value.__self__))
        if isinstance(value, PreTrainedConfig):
            if id(value) not in self._configs:
                self._configs[id(value)] = _small_config(value)
            return self._configs[id(value)]
        if type(value) is dict:
            return {key: self._copy(item) for key, item in value.items()}
        return type(value)(map(self._copy, value)) if type(value) in (list, tuple) else value


def repeated_layers(layers: list[nn.Module], kinds: Any) -> Iterator[nn.Module]:
    """Those that are like two earlier ones, apart from the last. A probe can pass over them."""
    seen: list[Any] = []
    for at, layer in enumerate(layers[:-1]):
        parts = [(type(part), probe.settings(part, "layer_idx")) for part in layer.modules()]
        outline = (kinds[at] if kinds and at < len(kinds) else None, parts)
        if seen.count(outline) >= 2:
            yield layer
        else:
            seen.append(outline)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """In float64, so that a token's result does not depend on how many others there are."""
    wide, channels = x.double(), x.shape[-1]
    if weight.dim() > 1 and weight.stride()[-2:] == (1, 1) and channels > _FOLDED:
        groups = F.pad(wide, (0, -channels % _FOLDED)).unflatten(-1, (-1, _FOLDED))
        wide, weight = groups.sum(-2) * groups.shape[-2] ** -0.5, weight[..., :_FOLDED, :]
    return (wide @ weight.double()).to(x.dtype)


class Running(TorchFunctionMode):
    """The mode that a twin runs in: large products are cheap, with no dropout or jitter."""

    def __init__(self) -> None:
        super().__init__()
        self.embeddings: list[Tensor] = []
        self.ranges: list[int] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout:
            return args[0]
        if func is Tensor.uniform_:  # The jitter of a router.
            return args[0].fill_(sum(args[1:] or (0, 1)) / 2)
        if func is F.scaled_dot_product_attention:
            kwargs = {**kwargs, "dropout_p": 0.0}
        if func is F.linear and len(args) > 1:
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            return _product(args[0], args[1].t()) + (0 if bias is None else bias)
        if func in (torch.matmul, torch.bmm, torch.mm, Tensor.matmul) and not kwargs:
            return _product(*args)
        if func is torch.addmm and not kwargs:
            return args[0] + _product(*args[1:])
        if func is F.embedding:
            indices, table = args[:2]  # The table may have fewer rows than the probe has tokens.
            self.embeddings.append(table[indices % len(table)].detach().requires_grad_())
            return self.embeddings[-1].clone()
        result = func(*args, **kwargs)
        if func is torch.arange:
            self.ranges.append(len(result))
        return result
