"""Tells whether a layer computes LoRA, by running its class's code on small parts of our own."""

from typing import Any

from torch import Tensor, nn

from torch_library_defs.core.torch_internals import (
    own_modules,
    own_parameters,
    without_dispatch_modes,
)

from ...engine import bindings, probe

_PARTS = ("base_layer", "lora_A", "lora_B", "lora_dropout")
_INPUTS, _OUTPUTS = 6, 5
# The rank and the scaling of each adapter of the stand-in.
_ADAPTERS = {"first": (2, 0.75), "second": (3, 1.5), "inactive": (2, 2.0)}
_ACTIVE = ["second", "absent", "first"]
# The op does the work of these in place of calling them.
_BYPASSED = (nn.Linear, nn.Dropout, nn.Identity)


def has_adapters(module: Any) -> bool:
    """Whether it is built as peft's LoRA layers are, whatever it computes."""
    return isinstance(module, nn.Module) and all(name in own_modules(module) for name in _PARTS)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    """Its weight is real even while peft is making parameters on the meta device."""
    linear = nn.Linear(inputs, outputs, bias=False, device="meta")
    own_parameters(linear)["weight"] = probe.sample(outputs, inputs)
    return linear


def _stand_in(layer: nn.Module, stock: Any) -> Any:
    """A layer of the same class and settings. Functions that show where they act are its parts."""
    twin = object.__new__(stock)
    nn.Module.__init__(twin)
    for name, value in probe.own_attributes(layer).items():
        # peft keeps a dict for each setting of its adapters.
        if type(value) is dict or bindings.is_immutable(value):
            vars(twin)[name] = {} if type(value) is dict else value
    own_modules(twin).update({name: nn.ModuleDict() for name in own_modules(layer)})
    twin.base_layer = nn.Sequential(_linear(_INPUTS, _OUTPUTS), nn.Softsign())
    for name, (rank, scale) in _ADAPTERS.items():
        twin.lora_A[name] = _linear(_INPUTS, rank)
        twin.lora_B[name] = _linear(rank, _OUTPUTS)
        twin.lora_dropout[name], twin.scaling[name] = nn.Tanh(), scale
    twin._active_adapter, twin._disable_adapters, twin.merged_adapters = _ACTIVE, False, []
    return twin


def _computes_lora(layer: nn.Module, stock: Any) -> bool:
    try:
        twin = _stand_in(layer, stock)
    except Exception:
        return False
    factors = [part[name] for part in (twin.lora_A, twin.lora_B) for name in ("first", "second")]

    def with_weights(function: Any) -> Any:
        def run(x: Tensor, *weights: Tensor) -> Tensor:
            for factor, weight in zip(factors, weights, strict=True):
                own_parameters(factor)["weight"] = weight
            return function(twin, x)

        return run

    def formula(twin: Any, x: Tensor) -> Tensor:
        result = twin.base_layer(x)
        for name in ("second", "first"):
            result = result + twin.lora_B[name](twin.lora_A[name](x.tanh())) * twin.scaling[name]
        return result

    inputs = (probe.sample(2, 3, _INPUTS), *(probe.sample(*f.weight.shape) for f in factors))
    stock_run, ours = with_weights(stock.forward), with_weights(formula)
    return all(twin.train(mode) and probe.agree(stock_run, ours, *inputs) for mode in (True, False))


def recognise(layer: nn.Module, stock: Any) -> bindings.Reach | str:
    """The code that the op stands in for, or the reason why it cannot."""
    code = bindings.reach(stock, *_BYPASSED)
    # One probe cannot speak for code that may read or store anything.
    if code.foreign:
        return bindings.replaced(*code.foreign[0])
    with without_dispatch_modes(), probe.probing():
        is_lora = _computes_lora(layer, stock)
    return code if is_lora else "it does not add scale * B(A(dropout(x))) to its base layer"
