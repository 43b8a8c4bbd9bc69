"""Whether a module between a decoder and the loss treats each token by itself."""

from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn

from torch_library_defs.core.torch_internals import (
    constant_while_tracing,
    without_dispatch_modes,
    wrapped,
)

from ...engine import bindings, fallback, guards, probe
from ...engine.class_swap import stock_class
from ...engine.twin import TwinMode, Twins
from ...engine.weights import own_weights
from ..lm_head.linear_maps import is_linear_layer

_MIXES_TOKENS = "its head may read one token for another; patch with unpad=False"
_SHAPE = (2, 5)
# For each module, how it was built when it was probed, the key of its bindings, and the verdict.
_probed: WeakKeyDictionary[nn.Module, tuple[Any, str, str]] = WeakKeyDictionary()
# Those modules by their id, since torch 2.11 cannot pass a module to a constant function.
_by_id: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()


def _outline(module: nn.Module) -> list[Any]:
    def functions(part: nn.Module) -> list[Any]:
        return [value for value in probe.own_attributes(part).values() if callable(value)]

    parts = (part for part in module.modules() if wrapped(part) is None)
    return [(stock_class(part), probe.plain_attributes(part), functions(part)) for part in parts]


def _ignores_other_tokens(twin: nn.Module, x: Tensor, row: int, column: int) -> bool:
    """The others become zeros, as padding does, which must not make any gradient NaN either."""
    mask = torch.zeros(*_SHAPE, 1)
    mask[row, column] = 1
    return probe.agree(lambda x: twin(x)[row, column], lambda x: twin(x * mask)[row, column], x)


def _is_token_wise(module: nn.Module) -> bool:
    twin = Twins().of(module)
    # The input is as wide as a dimension of some weight, if there is one.
    weights = (weight for part in twin.modules() for weight in own_weights(part).values())
    widths = dict.fromkeys(size for weight in weights for size in weight.shape[::-1])
    with TwinMode():
        for width in widths or [8]:
            x = probe.sample(*_SHAPE, width)
            if results := probe.attempt(twin, x):
                tokens = [(0, 0), (0, 2), (1, 4)]
                is_same_shape = results[0].shape[:-1] == _SHAPE
                return is_same_shape and all(_ignores_other_tokens(twin, x, *at) for at in tokens)
    return False


def _probe(module: nn.Module) -> None:
    outline = _outline(module)
    code = bindings.reach(*(root for cls, _, functions in outline for root in (cls, *functions)))
    with without_dispatch_modes(), probe.probing():
        is_token_wise = code.is_pure and _is_token_wise(module)
    _probed[module] = outline, code.key, "" if is_token_wise else _MIXES_TOKENS


@constant_while_tracing
def _verdict(identity: int) -> tuple[str, str]:
    if (module := _by_id.get(identity)) is None:
        return "", "its head has been replaced; call patch again before compiling"
    outline, key, _ = _probed.get(module, (None, "", ""))
    if outline != _outline(module) or bindings.first_change(key):
        torch.compiler.disable(_probe)(module)
    return _probed[module][1:]


def why_not_token_wise(module: Any) -> str:
    if is_linear_layer(module):
        return ""
    if not isinstance(module, nn.Module):
        return _MIXES_TOKENS
    if not guards.compiling():
        _by_id[id(module)] = module
    key, reason = _verdict(id(module))
    return reason or bindings.changed(key)


def why_padding_would_show(module: Any) -> str:
    """`why_not_token_wise`, or else a hook that would see what became of the padding."""
    if isinstance(module, nn.Module):
        for part in module.modules():
            if not guards.only_hooked_by(part, guards.HARMLESS_HOOKS):
                return fallback.hooked("its head", part)
    return why_not_token_wise(module)
