"""Tells whether a layer computes LoRA, by running its class's code on small parts of our own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from torch_library_defs.core.torch_internals import (
    own_modules,
    own_parameters,
    without_dispatch_modes,
)

from ...engine import bindings, probe

_PARTS = ("base_layer", "lora_A", "lora_B", "lora_dropout")
_INPUTS, _OUTPUTS, _EXPERTS = 6, 5, 3
# The rank and the scaling of each adapter of the stand-in.
_ADAPTERS = {"first": (2, 0.75), "second": (3, 1.5), "inactive": (2, 2.0)}
_ACTIVE = ["second", "absent", "first"]
# The op does the work of these in place of calling them.
_BYPASSED = (nn.Linear, nn.Dropout, nn.Identity)


def has_adapters(module: Any) -> bool:
    """Whether it is built as peft's LoRA layers are, whatever it computes."""
    return isinstance(module, nn.Module) and all(name in own_modules(module) for name in _PARTS)


def adapts_a_parameter(module: Any) -> bool:
    """Whether it is built as the wrappers of peft's `target_parameters` are."""
    return has_adapters(module) and "parameter_name" in vars(module)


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


def _agree(twin: Any, adapters: Sequence[str], stock_run: Any, formula: Any, x: Tensor) -> bool:
    """Whether two functions of the twin and x match, in the adapters' gradients too."""
    factors = [part[name] for part in (twin.lora_A, twin.lora_B) for name in adapters]

    def with_weights(function: Any) -> Any:
        def run(x: Tensor, *weights: Tensor) -> Tensor:
            for factor, weight in zip(factors, weights, strict=True):
                own_parameters(factor)["weight"] = weight
            return function(twin, x)

        return run

    inputs = (x, *(probe.sample(*factor.weight.shape) for factor in factors))
    sides = with_weights(stock_run), with_weights(formula)
    return all(twin.train(mode) and probe.agree(*sides, *inputs) for mode in (True, False))


def _computes_lora(twin: Any, stock: Any) -> bool:
    def formula(twin: Any, x: Tensor) -> Tensor:
        result = twin.base_layer(x)
        for name in ("second", "first"):
            result = result + twin.lora_B[name](twin.lora_A[name](x.tanh())) * twin.scaling[name]
        return result

    return _agree(twin, ("first", "second"), stock.forward, formula, probe.sample(2, 3, _INPUTS))


class _Stack(nn.Module):
    """Stands in for a layer's experts. Its result shows the weight that it ran with."""

    def __init__(self) -> None:
        super().__init__()
        self.weight: Tensor
        own_parameters(self)["weight"] = nn.Parameter(probe.sample(_EXPERTS, _OUTPUTS, _INPUTS))

    def forward(self, x: Tensor, other: Tensor) -> Tensor:
        return (x * self.weight).sin() * other


def _adds_its_factors(twin: Any, stock: Any) -> bool:
    """Whether it runs its base layer with the products of `get_delta_factors` added to a weight."""
    twin.base_layer, twin.parameter_name, twin.num_experts = _Stack(), "weight", _EXPERTS
    twin._did_swap_in_out_features = True
    for name, (rank, _) in _ADAPTERS.items():
        twin.lora_A[name] = _linear(_INPUTS, rank * _EXPERTS)
        twin.lora_B[name] = _linear(rank * _EXPERTS, _OUTPUTS)

    def formula(twin: Any, x: Tensor) -> Tensor:
        factors = (
            twin.get_delta_factors(name) for name in twin.active_adapters if name != "absent"
        )
        weight = twin.base_layer.weight + sum(scale * a @ b for a, b, scale in factors)
        return (x * weight).sin() * x

    def stock_run(twin: Any, x: Tensor) -> Any:
        return stock.forward(twin, x, x)

    # peft has one way for a single adapter, and another for several.
    for twin._active_adapter in (["first"], _ACTIVE):
        used = [name for name in twin._active_adapter if name in _ADAPTERS]
        if not _agree(twin, used, stock_run, formula, probe.sample(_OUTPUTS, _INPUTS)):
            return False
    return True


def recognise(layer: nn.Module, stock: Any) -> bindings.Reach | str:
    """The code that the op stands in for, or the reason why it cannot."""
    code = bindings.reach(stock, *_BYPASSED)
    # One probe cannot speak for code that may read or store anything.
    if code.foreign:
        return bindings.replaced(*code.foreign[0])
    computes, reason = _computes_lora, "it does not add scale * B(A(dropout(x))) to its base layer"
    if adapts_a_parameter(layer):
        computes, reason = _adds_its_factors, "it does not add its get_delta_factors to a weight"
    with without_dispatch_modes(), probe.probing():
        try:
            twin = _stand_in(layer, stock)
        except Exception:
            return reason
        return code if computes(twin, stock) else reason
