"""What runs in place of the `forward` of a layer's experts."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from liger_ops import functional
from torch_library_defs.core.precision import autocasting
from torch_library_defs.experts_math import Gate

from ...engine import bindings, fallback, guards
from ..gated.runtime import ActivationForm, why_called

# The member of a module's edits that holds its `ExpertsForm`.
FORM = "_liger_experts"


class Names(NamedTuple):
    """The attributes that hold the op's arguments of these names."""

    gate_up: str
    down: str
    gate_up_bias: str | None
    down_bias: str | None


class ExpertsForm(NamedTuple):
    names: Names
    transposed: bool
    gate: Gate
    # The parameters of its forward: the tokens, their experts and their weights.
    parameters: tuple[str, ...]
    # The `get` of transformers' registry, and what that gave for each name that was probed.
    lookup: Any
    implementations: tuple[tuple[str | None, Any], ...]
    # The key of the bindings that its code had then. The registry's functions call `apply_gate`.
    code: str
    apply_gate: Any
    settings: guards.Settings
    # The modules and functions that it holds, by attribute.
    parts: tuple[tuple[str, ActivationForm], ...]


def _why_other_implementation(form: ExpertsForm, module: Any) -> str:
    if form.lookup is None:
        return ""
    chosen = module.config._experts_implementation
    for name, function in form.implementations:
        if name == chosen:
            if form.lookup(name) is function:
                return ""
            return f"another {name} has been registered for experts; call patch again"
    return f"the experts' implementation is now {chosen}; pass experts=False"


def _why_other_code(form: ExpertsForm, module: nn.Module, stock: type) -> str:
    if getattr(stock, "_apply_gate", None) is not form.apply_gate:
        return f"{stock.__name__}._apply_gate has been replaced; call patch again, or undo that"
    for name, part in form.parts:
        if reason := why_called(part, getattr(module, name, None)):
            return reason
    return (
        _why_other_implementation(form, module)
        or guards.changed_setting(module, form.settings)
        or bindings.changed(form.code)
    )


def _in_order(form: ExpertsForm, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Empty unless the call has just the three arguments."""
    if len(args) + len(kwargs) != len(form.parameters):
        return []
    values = [*args, *[kwargs.get(name) for name in form.parameters[len(args) :]]]
    return [] if any(value is None for value in values) else values


def operands(
    form: ExpertsForm, module: nn.Module, stock: type, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any] | str:
    """The op's tensors by name, or the reason why the stock code has to run."""
    if reason := _why_other_code(form, module, stock):
        return reason
    given = _in_order(form, args, kwargs)
    if not given:
        return "the experts are not given just tokens, indices and weights; pass experts=False"
    x, index, weights = given
    gate_up, down = getattr(module, form.names.gate_up), getattr(module, form.names.down)
    biases = [None if name is None else getattr(module, name) for name in form.names[2:]]
    if reason := fallback.unsupported(x, weights, gate_up, down, *biases):
        return reason
    if type(index) is not Tensor:
        return f"it got a {type(index).__name__}; the ops need ordinary tensors"
    if (x.dim(), index.dim()) != (2, 2) or index.shape != weights.shape:
        return "the routing does not have the shape [tokens, top_k]; pass experts=False"
    if gate_up.dtype != down.dtype or getattr(module, "num_experts", len(down)) != len(down):
        return "the experts' weights differ in dtype, or from num_experts; pass experts=False"
    return {
        "x": x,
        "gate_up": gate_up,
        "down": down,
        "top_k_index": index,
        "top_k_weights": weights,
        "gate_up_bias": biases[0],
        "down_bias": biases[1],
    }


def run(form: ExpertsForm, x: Tensor, **arguments: Any) -> Tensor:
    """As transformers does, it computes in the weights' dtype and returns x's."""
    tokens = x if autocasting(x) else x.to(arguments["down"].dtype)
    activation, gated, interleaved, alpha, limit, up_offset = form.gate
    return functional.moe_experts(
        tokens,
        **arguments,
        activation=activation,  # type: ignore[arg-type]
        gated=gated,
        transposed=form.transposed,
        interleaved=interleaved,
        alpha=alpha,
        limit=limit,
        up_offset=up_offset,
    ).to(x.dtype)


def members(stock: Any, form: ExpertsForm) -> dict[str, Any]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        found = operands(form, self, stock, args, kwargs)
        if isinstance(found, str):
            fallback.warn("experts", found)
            return stock.forward(self, *args, **kwargs)
        return run(form, **found)

    return {"forward": forward, FORM: (form, stock)}
