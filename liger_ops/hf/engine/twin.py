"""Twins: copies of modules that run the stock code on the CPU, with random weights.

A twin's large weights take almost no memory, and its products with them almost no time. That lets a
whole decoder be probed in a moment, however large it is and wherever its real weights are.
"""

import copy
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_library_defs.core.torch_internals import (
    COMPILED_CALL,
    FLAT_PARAMETER,
    own_buffers,
    own_modules,
    own_parameters,
    unwrapped,
)

from . import bindings, guards, probe
from .class_swap import stock_class
from .weights import full_shape, own_weights

# A twin's sliding window and attention chunks shrink to this, so that a few tokens show them.
TWIN_WINDOW = 3
# A weight with more elements than this is large, and its rows share memory.
_LARGEST_DENSE = 2**15
# Before a product with a large weight, the input's channels are summed down to this many.
_FOLDED_CHANNELS = 16
# Instance attributes that start like this belong to wrappers and patches, which a twin lacks.
_NOT_COPIED = (
    *("forward", "_old_forward", "_original_forward", "_hf_hook", "_liger"),
    *(COMPILED_CALL, FLAT_PARAMETER),
)
# The last is peft's. An adapter that is disabled now may be enabled for any later call.
_SWITCHED_OFF = ("gradient_checkpointing", "_output_capturing_hooks_installed", "_disable_adapters")


def _random_weight(shape: Any) -> Tensor:
    shape = torch.Size(shape)
    if len(shape) < 2:
        return 1 + 0.3 * probe.sample(*shape)
    if shape.numel() <= _LARGEST_DENSE:
        return probe.sample(*shape) * shape[-1] ** -0.5
    # Every stride is 1, so the rows differ and yet share their memory.
    return (probe.sample(sum(shape)) * _FOLDED_CHANNELS**-0.5).as_strided(shape, [1] * len(shape))


def _stand_in(tensor: Tensor, shape: torch.Size) -> Tensor:
    if tensor.is_floating_point():
        return _random_weight(shape)
    if type(tensor) is Tensor and not tensor.is_meta:
        return tensor.to("cpu", copy=True)
    return torch.zeros(shape, dtype=tensor.dtype)


def small_config(config: Any) -> Any:
    config = copy.deepcopy(config)
    if getattr(config, "sliding_window", None) is not None:
        config.sliding_window = TWIN_WINDOW
    config._experts_implementation = "eager"
    return config


class Twins:
    """Makes twins with `of(module)`. `pairs` maps the module and all in it to their twins."""

    def __init__(self) -> None:
        self.pairs: dict[nn.Module, nn.Module] = {}
        self._configs: dict[int, Any] = {}

    def of(self, module: nn.Module) -> nn.Module:
        module = unwrapped(module)
        if module not in self.pairs:
            self._build(module)
        return self.pairs[module]

    def _build(self, module: Any) -> None:
        weights = own_weights(module)
        if isinstance(module, nn.Linear) and not guards.plain_floats(module.weight):
            # A quantised or sharded layer is still a linear map, so a plain one stands in.
            twin = nn.Linear(module.in_features, module.out_features, False, device="meta")
            own_parameters(twin)["weight"] = _random_weight(twin.weight.shape)
            self.pairs[module] = twin
            return
        twin = self.pairs[module] = object.__new__(stock_class(module))
        nn.Module.__init__(twin)
        own_parameters(twin).update(
            {k: None for k, x in own_parameters(module).items() if x is None}
        )
        for name, tensor in weights.items():
            place = own_parameters(twin) if name in own_parameters(module) else vars(twin)
            place[name] = _stand_in(tensor, full_shape(module, name, tensor))
        for members in (own_buffers, own_modules):
            members(twin).update({key: self._copy(x) for key, x in members(module).items()})
        for name, value in vars(module).items():
            if name not in vars(twin) and name not in weights and not name.startswith(_NOT_COPIED):
                vars(twin)[name] = False if name in _SWITCHED_OFF else self._copy(value)
        if "parameter_name" in vars(twin) and "merged_adapters" in vars(twin):
            # peft would add this adapter to a whole weight, which would then take its full memory.
            vars(twin).update(_disable_adapters=True, merged_adapters=[])
        if type(vars(twin).get("chunk_size")) is int:
            vars(twin)["chunk_size"] = TWIN_WINDOW

    def _copy(self, value: Any) -> Any:
        from transformers import PreTrainedConfig

        if isinstance(value, nn.Module):
            return self.of(value)
        if isinstance(value, Tensor):
            return _stand_in(value, value.shape)
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            return MethodType(value.__func__, self.of(value.__self__))
        if isinstance(value, PreTrainedConfig):
            if id(value) not in self._configs:
                self._configs[id(value)] = small_config(value)
            return self._configs[id(value)]
        if type(value) is dict:
            return {key: self._copy(item) for key, item in value.items()}
        return type(value)(map(self._copy, value)) if type(value) in (list, tuple) else value


def _outline(module: nn.Module) -> tuple[Any, ...]:
    switches = bindings.is_foreign(type(module)) and probe.switches(module)
    return type(module), probe.plain_attributes(module, "layer_idx"), switches


def is_large(weight: Tensor) -> bool:
    """Whether it is one of a twin's weights whose rows share memory."""
    return weight.dim() > 1 and weight.stride()[-2:] == (1, 1)


def repeated_layers(layers: list[nn.Module], layer_types: Any) -> Iterator[nn.Module]:
    """The layers that a probe can skip: all but the last that are built like two earlier ones."""
    seen: list[Any] = []
    for index, layer in enumerate(layers[:-1]):
        parts = list(map(_outline, layer.modules()))
        outline = (layer_types[index] if layer_types and index < len(layer_types) else None, parts)
        if seen.count(outline) >= 2:
            yield layer
        else:
            seen.append(outline)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight`, in float64 so that a token's rounding does not depend on the token count."""
    wide, channels = x.double(), x.shape[-1]
    if is_large(weight) and channels > _FOLDED_CHANNELS:
        groups = F.pad(wide, (0, -channels % _FOLDED_CHANNELS)).unflatten(
            -1, (-1, _FOLDED_CHANNELS)
        )
        wide, weight = groups.sum(-2) * groups.shape[-2] ** -0.5, weight[..., :_FOLDED_CHANNELS, :]
    return (wide @ weight.double()).to(x.dtype)


class TwinMode(TorchFunctionMode):
    """The mode that a twin runs in: large products are cheap, with no dropout or jitter."""

    def __init__(self) -> None:
        super().__init__()
        # The result of each embedding lookup, as a leaf whose gradient a probe can ask for.
        self.embeddings: list[Tensor] = []
        # The length of each `torch.arange` that was called.
        self.arange_lengths: list[int] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout:
            return args[0]
        if func is Tensor.uniform_:  # A router's jitter becomes the middle of its range.
            noise, *bounds = args
            return noise.fill_(sum(bounds or (0, 1)) / 2)
        if func is F.scaled_dot_product_attention:
            kwargs = {**kwargs, "dropout_p": 0.0}
        if func is F.linear and len(args) > 1:
            x, weight, *rest = args
            bias = rest[0] if rest else kwargs.get("bias")
            return _product(x, weight.t()) + (0 if bias is None else bias)
        if func in (torch.matmul, torch.bmm, torch.mm, Tensor.matmul) and not kwargs:
            return _product(*args)
        if func is torch.addmm and not kwargs:
            bias, *factors = args
            return bias + _product(*factors)
        if func is F.embedding:
            indices, table, *_ = args  # The table may have fewer rows than the probe has tokens.
            self.embeddings.append(table[indices % len(table)].detach().requires_grad_())
            return self.embeddings[-1].clone()
        result = func(*args, **kwargs)
        if func is torch.arange:
            self.arange_lengths.append(len(result))
        return result
