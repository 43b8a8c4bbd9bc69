"""The modules that compute `F.linear(x, weight, bias)`, and how to get at their operands.

They are `nn.Linear`, peft's wrappers of it, and larger heads that end in one, for which `front`
gives x. `run(module, x, loss)` returns `loss(x, weight, bias)` in place of the module's result. The
loss runs inside the module's call, because FSDP, ZeRO-3 and accelerate have the weight in place
only then.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_library_defs.core.sharded import is_sharded
from torch_library_defs.core.torch_internals import (
    constant_while_tracing,
    own_parameter,
    unwrapped,
    wrapped,
)

from ...engine import bindings, class_swap, fallback, guards
from ...engine.source import Method
from ..lora.layers import active_names
from . import larger_heads

Loss = Callable[[Tensor, Tensor, Tensor | None], Tensor]

# Marks a module whose `forward` takes `liger_loss`.
TAKES_LOSS = "_liger_takes_loss"
# Matrix products are fastest on rows whose length is a multiple of this.
_ALIGNMENT = 64


class Product:
    """Stands for a head that a `forward` writes as `F.linear(x, weight, bias)`."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight, self.bias = weight, bias

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


def _linear(module: Any, x: Tensor, loss: Loss) -> Tensor:
    return loss(x, module.weight, module.bias)


def _active_copy(module: Any) -> list[nn.Module]:
    names = [] if module.disable_adapters else module.active_adapters
    if names and all(name in module.modules_to_save for name in names):
        return [module.modules_to_save[names[0]]]
    return [module.original_module]


def _base_layer(module: Any, x: Tensor, loss: Loss) -> Tensor:
    if module.disable_adapters and module.merged:
        module.unmerge()
    return run(module.base_layer, x, loss)


def _with_new_tokens(module: Any, x: Tensor, loss: Loss) -> Tensor:
    names = active_names(module, module.trainable_tokens_delta)
    if not names:
        return _base_layer(module, x, loss)
    module._check_overlapping_tokens(names)
    return loss(x, module.get_merged_weights(names), module.base_layer.bias)


def _with_low_rank(module: Any, name: str, narrow: Tensor, loss: Loss) -> Loss:
    """Adds one adapter, using `x @ W.T + u @ B.T == cat(x, u) @ cat(W, B).T`."""

    def of_base(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        def of_both(u: Tensor, up: Tensor, up_bias: Tensor | None) -> Tensor:
            scale, padding, total = module.scaling[name], (0, -up.shape[1] % _ALIGNMENT), bias
            if up_bias is not None:
                total = (up_bias * scale + (0 if bias is None else bias)).to(weight.dtype)
            wide_x = torch.cat([x, F.pad(u * scale, padding).to(x.dtype)], -1)
            return loss(wide_x, torch.cat([weight, F.pad(up, padding).to(weight.dtype)], 1), total)

        return run(module.lora_B[name], narrow, of_both)

    return of_base


def _lora(module: Any, x: Tensor, loss: Loss) -> Tensor:
    cast = x
    for name in active_names(module, module.lora_A):
        cast = module._cast_input_dtype(cast, module.lora_A[name].weight.dtype)
        narrow = module.lora_A[name](module.lora_dropout[name](cast))
        loss = _with_low_rank(module, name, narrow, loss)
    return _base_layer(module, x, loss)


def _lora_parts(module: Any) -> list[nn.Module]:
    ups = [module.lora_B[name] for name in active_names(module, module.lora_A)]
    return [module.base_layer, *ups]


def _ending(module: Any) -> Any:
    return larger_heads.ending_of(type(module))


def _last_child(module: Any) -> list[nn.Module]:
    return [larger_heads.follow(module, _ending(module)[0])]


def _larger_head(module: Any, x: Tensor, loss: Loss) -> Tensor:
    child, bias_names, _ = _ending(module)

    def with_bias(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        added = larger_heads.follow(module, bias_names).to(weight.device).expand(weight.shape[0])
        return loss(x, weight, (added if bias is None else bias + added).to(weight.dtype))

    return run(larger_heads.follow(module, child), x, with_bias if bias_names else loss)


def _last_item(module: Any) -> list[Any]:
    return list(module)[-1:] or [None]


class _Kind(NamedTuple):
    # The class, named by its module so that peft need not be imported.
    home: str
    name: str
    # The children that must be linear maps too.
    parts: Callable[[Any], list[nn.Module]]
    # Takes the place of the class's `forward`. None stands for running the only part.
    forward: Callable[[Any, Tensor, Loss], Tensor] | None = None


_LINEAR = _Kind("torch.nn", "Linear", lambda module: [], _linear)
_LORA = _Kind("peft.tuners.lora.layer", "Linear", _lora_parts, _lora)
_SEQUENTIAL = _Kind("torch.nn", "Sequential", _last_item)
# Any class whose source shows it to be one.
_LARGER = _Kind("", "", _last_child, _larger_head)
_KINDS = (
    _LARGER,
    _LINEAR,
    _LORA,
    _SEQUENTIAL,
    _Kind("peft.utils.other", "ModulesToSaveWrapper", _active_copy),
    _Kind("peft.utils.other", "TrainableTokensWrapper", lambda module: [module.token_adapter]),
    _Kind(
        "peft.tuners.trainable_tokens.layer",
        "TrainableTokensLayer",
        lambda module: [module.base_layer],
        _with_new_tokens,
    ),
)
# For each stock class that is of one of the kinds, its index and the key of its code's bindings.
_recognised: dict[type, tuple[int, str]] = {}


@constant_while_tracing
def _recognise(cls: type) -> tuple[int, str]:
    """An entry of `_recognised`, or -1 and the reason why there is none."""
    stock: Any = class_swap.without_patch(cls)
    if class_swap.has_foreign_forward(cls):
        return -1, bindings.replaced("the forward of the head", vars(cls).get("forward"))
    if stock in _recognised and not bindings.first_change(_recognised[stock][1]):
        return _recognised[stock]
    for index, kind in enumerate(_KINDS):
        known = getattr(sys.modules.get(kind.home), kind.name, None)
        if known is not None and issubclass(stock, known) and stock.forward is known.forward:
            code = bindings.reach(stock)
            if code.foreign:
                return -1, bindings.replaced(*code.foreign[0])
            _recognised[stock] = index, code.key
            return _recognised[stock]
    if larger_heads.ending_of(stock) is not None:
        # Only the last step of its `forward` is bypassed, and the class swap watches over that.
        return _KINDS.index(_LARGER), bindings.reach().key
    return -1, f"its head is a {stock.__module__}.{stock.__name__}; use an nn.Linear"


def _kind(module: Any) -> _Kind | None:
    index = _recognise(type(module))[0] if isinstance(module, nn.Module) else -1
    return None if index < 0 else _KINDS[index]


def taking_loss(without_loss: Callable[..., Any]) -> Callable[..., Any]:
    """The `forward` of a module in an lm_head."""

    def forward(self: nn.Module, *args: Any, liger_loss: Loss | None = None, **kwargs: Any) -> Any:
        if liger_loss is not None:
            return _forward(self, args[0], liger_loss)
        if larger_heads.FRONT_KEYWORD in kwargs and _kind(self) is not _LARGER:
            del kwargs[larger_heads.FRONT_KEYWORD]
            return _front(self, *args, **kwargs)
        return without_loss(self, *args, **kwargs)

    return forward


def _adopt(module: nn.Module) -> None:
    """Patches a module that joined the lm_head after `patch`, as by resizing or by peft."""
    stock = class_swap.stock_class(module)
    forward = stock.forward
    if _kind(module) is _LARGER:
        method = Method(forward, module)
        larger_heads.add_front(method, front)
        forward = method.build()
    members = {"forward": taking_loss(forward), TAKES_LOSS: True}
    edits = class_swap.shared_edits(stock, TAKES_LOSS, lambda: members)
    state = class_swap.state(is_in_lm_head=True)
    class_swap.set_class(module, class_swap.patched_class(stock), state, edits)


def why_not_linear(module: Any, is_patched: bool, is_wrapped: bool = False) -> str:
    """Why `run` cannot stand in for the module. `is_patched` is False while `patch` still plans."""
    if isinstance(module, Product):
        index, found = _recognise(nn.Linear)
        reason = found if index < 0 else bindings.changed(found)
        if module.bias is not None and module.bias.shape != module.weight.shape[:1]:
            reason = reason or "its head's bias is not a vector over the classes; flatten it"
        return reason or fallback.unsupported(module.weight, module.bias)
    if not isinstance(module, nn.Module):
        return f"its head is a {type(module).__name__}; use an nn.Linear"
    if not guards.only_hooked_by(module, guards.PLACING_HOOKS):
        return fallback.hooked("its head", module)
    if (inner := wrapped(module)) is not None:
        return why_not_linear(inner, is_patched, is_wrapped=True)
    index, found = _recognise(type(module))
    if index < 0:
        return found
    kind, weight = _KINDS[index], own_parameter(module, "weight")
    if reason := bindings.changed(found):
        return reason
    if kind is _LORA and module.lora_variant:
        return "its head has a variant of LoRA, such as DoRA; leave it out of target_modules"
    if not (guards.plain_floats(weight) or is_sharded(weight)):
        return f"its head's weight is a {type(weight).__name__} of {weight.dtype}; use plain floats"
    if kind is _LARGER and (names := _ending(module)[1]):
        bias = larger_heads.follow(module, names)
        if not isinstance(bias, Tensor) or bias.dim() != 1:
            return "its head adds something other than a bias to the logits; pass loss_head=False"
    must_be_called = is_wrapped or kind is _LARGER or not guards.can_bypass(module)
    if is_patched and must_be_called and not class_swap.member(module, TAKES_LOSS):
        if guards.compiling():
            return "its head has been replaced; call patch again before compiling"
        _adopt(module)
    for part in kind.parts(module):
        if reason := why_not_linear(part, is_patched):
            return reason
    return ""


def modules_of(module: Any) -> list[nn.Module]:
    """The modules of a kind that we know, among this one and its parts."""
    if (inner := wrapped(module)) is not None:
        return modules_of(inner)
    kind = _kind(module)
    parts = [modules_of(part) for part in kind.parts(module)] if kind else [[]]
    if (kind is _LARGER or kind is _SEQUENTIAL) and not all(parts):
        return []
    return [module, *(found for part in parts for found in part)] if kind else []


def _chain(module: Any) -> list[tuple[Any, _Kind | None]]:
    """The module, its first part, that one's first part and so on, each with its kind."""
    module = unwrapped(module) if isinstance(module, nn.Module) else module
    kind = _kind(module)
    parts = [] if kind is None else kind.parts(module)
    return [(module, kind), *(_chain(parts[0]) if parts else [])]


def has_front(module: Any) -> bool:
    """Whether it is or wraps a larger head."""
    return any([kind is _LARGER or kind is _SEQUENTIAL for _, kind in _chain(module)])  # noqa: C419


def is_linear_layer(module: Any) -> bool:
    """Whether it is one linear layer, be it quantised or wrapped."""
    return not has_front(module) and LinearMap(module).is_known()


def _front(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    kind = _KINDS[_recognise(type(module))[0]]
    for step in list(module)[:-1] if kind is _SEQUENTIAL else []:
        args, kwargs = (step(*args, **kwargs),), {}
    return front(kind.parts(module)[0], *args, **kwargs)


def front(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Runs a head up to its last linear map, and returns the input of that."""
    if not has_front(module):
        return args[0]
    if wrapped(module) is None and _kind(module) is not _LARGER and guards.can_bypass(module):
        return _front(module, *args, **kwargs)
    return module(*args, **kwargs, **{larger_heads.FRONT_KEYWORD: True})


def _forward(module: nn.Module, x: Tensor, loss: Loss) -> Tensor:
    kind = _KINDS[_recognise(type(module))[0]]
    if kind.forward is None:
        return run(kind.parts(module)[0], x, loss)
    return kind.forward(module, x, loss)


def run(module: Any, x: Tensor, loss: Loss) -> Tensor:
    """For a module against which `why_not_linear` has nothing."""
    if isinstance(module, Product):
        return _linear(module, x, loss)
    if wrapped(module) is None and guards.can_bypass(module):
        return _forward(module, x, loss)
    return module(x, liger_loss=loss)


class LinearMap:
    """A head from its last linear map on, and what can be told of its result without running it."""

    def __init__(self, module: Any) -> None:
        self.module, self._chain = module, _chain(module)
        self._linear = self._chain[-1][0]

    def is_known(self) -> bool:
        return isinstance(self._linear, (nn.Linear, Product))

    def run(self, x: Tensor, loss: Loss) -> Tensor:
        return run(self.module, x, loss)

    def _stored_weight(self) -> Tensor | None:
        # Reading a parametrized weight computes it, which takes a step of a spectral norm.
        is_computed = hasattr(self._linear, "parametrizations")
        return None if is_computed else getattr(self._linear, "weight", None)

    def classes(self) -> int:
        weight = self._stored_weight()
        # Between calls, FSDP1 and ZeRO-3 leave a flat weight or none.
        is_whole = weight is not None and weight.dim() == 2
        return weight.shape[0] if weight is not None and is_whole else self._linear.out_features

    def device(self, x: Tensor) -> torch.device:
        weight = self._stored_weight()
        # An offloaded weight comes to the input, whereas the input goes to one on another GPU.
        is_in_place = weight is not None and weight.device.type == x.device.type
        return weight.device if weight is not None and is_in_place else x.device

    def upcasts(self) -> bool:
        return any([kind is _LARGER and _ending(part)[2] for part, kind in self._chain])  # noqa: C419
