"""moe_experts: a composite over `moe_experts_forward`, which keeps the preactivations.

They are kept in the order of the tokens, so any split of the tokens serves backward.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from . import experts_math
from .core import checks, gradients
from .core.axes import ROWS, Axes
from .core.gradients import Gradients
from .core.layout import empty_like
from .core.op import Composite, Op
from .core.precision import autocast, product_dtype
from .core.torch_internals import assert_on_device
from .experts_math import ACTIVATIONS, Experts, Gate, Projection

NAME = "moe_experts"
OUT_OF_RANGE = f"{NAME}: an index in top_k_index is out of range"

_ARGUMENTS = (
    "Tensor x, Tensor gate_up, Tensor down, Tensor top_k_index, Tensor top_k_weights, "
    'str activation="silu", Tensor? gate_up_bias=None, Tensor? down_bias=None, bool gated=True, '
    "bool transposed=False, bool interleaved=False, float alpha=1.0, float? limit=None, "
    "float up_offset=0.0, Tensor? gate_up_lora_a=None, Tensor? gate_up_lora_b=None, "
    "float gate_up_lora_scale=1.0, Tensor? down_lora_a=None, Tensor? down_lora_b=None, "
    "float down_lora_scale=1.0"
)
_PROJECTIONS = ("gate_up", "down")
_ADAPTERS = tuple(f"{name}_lora_{factor}" for name in _PROJECTIONS for factor in "ab")
# The arguments whose gradients the backward op returns, in order.
_WRT = (
    *("x", "top_k_weights"),
    *(name + part for name in _PROJECTIONS for part in ("", "_bias", "_lora_a", "_lora_b")),
)
_BY_PAIR = (..., None, None)
_AXES = Axes(
    {
        **dict.fromkeys(("x", "top_k_index", "top_k_weights", "grad"), ROWS),
        "preactivation": _BY_PAIR,
    }
)


def _check_gate(gate: Gate) -> None:
    checks.one_of("activation", gate.activation, ACTIVATIONS)
    if gate.activation != "silu" and gate.alpha != 1:
        checks.reject("alpha", 'be 1 unless activation is "silu"', gate.alpha)
    if gate.limit is not None:
        checks.not_negative("limit", gate.limit)
    if not gate.gated:
        for name in ("interleaved", "limit", "up_offset"):
            if getattr(gate, name) != (default := Gate._field_defaults[name]):
                checks.reject(name, f"be {default} unless gated", getattr(gate, name))


def _check_routing(call: Experts) -> None:
    x, index = call.x, call.top_k_index
    checks.indices("top_k_index", index, x)
    if index.dim() != x.dim() or index.shape[:-1] != x.shape[:-1]:
        sizes = "".join(f"{size}, " for size in x.shape[:-1])
        checks.reject("top_k_index", f"have shape [{sizes}K] to match x", index.shape)
    checks.floating_like("top_k_weights", call.top_k_weights, "top_k_index", index)


def _check_factor(name: str, factor: Tensor, x: Tensor, layout: str) -> None:
    checks.floating_on_device(name, factor, x)
    if factor.dtype is not x.dtype:
        checks.reject(name, f"be {x.dtype} like x, outside autocast", factor.dtype, TypeError)
    checks.rank(name, factor, 3, layout)


def _check_weights(call: Experts, gate: Gate) -> None:
    x, width = call.x, "2I" if gate.gated else "I"
    layouts = (f"[E, {width}, H]", "[E, H, I]")
    if call.transposed:
        layouts = (f"[E, H, {width}]", "[E, I, H]")
    _check_factor("gate_up", call.gate_up, x, layouts[0])
    _check_factor("down", call.down, x, layouts[1])
    count, hidden = call.down.shape[0], x.shape[-1]
    inner = call.down.shape[1 if call.transposed else 2]
    if count == 0:
        checks.reject("down", "hold at least one expert", call.down.shape)
    order = -1 if call.transposed else 1
    checks.shape("down", call.down, (count, *(hidden, inner)[::order]), f"x, as {layouts[1]}")
    sizes = (inner * (1 + gate.gated), hidden)[::order]
    checks.shape("gate_up", call.gate_up, (count, *sizes), f"x and down, as {layouts[0]}")


def _check_additions(name: str, projection: Projection, x: Tensor) -> None:
    weight, bias, a, b, _ = projection
    count, outputs, inputs = weight.shape
    if bias is not None:
        checks.floating_on_device(f"{name}_bias", bias, x)
        checks.shape(f"{name}_bias", bias, (count, outputs), name)
    if a is None and b is None:
        return
    if a is None or b is None:
        missing = f"{name}_lora_{'a' if a is None else 'b'}"
        checks.reject(missing, "be a tensor, since the other factor is", None, TypeError)
    _check_factor(f"{name}_lora_a", a, x, "[E, r, inputs]")
    _check_factor(f"{name}_lora_b", b, x, "[E, outputs, r]")
    if a.shape[1] == 0:
        checks.reject(f"{name}_lora_a", "have shape [E, r, inputs] with r > 0", a.shape)
    checks.shape(f"{name}_lora_a", a, (count, a.shape[1], inputs), name)
    checks.shape(f"{name}_lora_b", b, (count, outputs, a.shape[1]), f"{name} and {name}_lora_a")


def _check(call: Experts, gate: Gate) -> None:
    checks.rows("x", call.x)
    _check_gate(gate)
    _check_weights(call, gate)
    _check_routing(call)
    for name, projection in zip(_PROJECTIONS, call.projections(), strict=True):
        _check_additions(name, projection, call.x)


def _check_values(call: Experts, gate: Gate) -> None:
    # The index after the last expert's marks one that another rank holds.
    checks.indices_in_range("top_k_index", call.top_k_index, call.down.shape[0] + 1)


def _preactivation_shape(call: Experts) -> tuple[int, ...]:
    return (*call.top_k_index.shape, call.gate_up.shape[2 if call.transposed else 1])


def _allocate(call: Experts, gate: Gate) -> tuple[Tensor, Tensor]:
    return empty_like(call.x), call.x.new_empty(_preactivation_shape(call))


def _portable_forward(
    results: tuple[Tensor, Tensor], call: Experts, gate: Gate
) -> Callable[[], Any]:
    index = call.top_k_index
    assert_on_device(((index >= 0) & (index <= call.down.shape[0])).all(), OUT_OF_RANGE)
    result, preactivation = experts_math.forward(call, gate)
    results[1].copy_(preactivation)
    return partial(results[0].copy_, result)


moe_experts_forward = Op(
    f"{NAME}_forward({_ARGUMENTS}) -> (Tensor, Tensor)",
    bind=(Experts, Gate),
    check=_check,
    check_values=_check_values,
    allocate=_allocate,
    reference=experts_math.forward,
    kernel=_portable_forward,
    axes=_AXES._replace(results=("x", _BY_PAIR)),
    public_name=NAME,
    defers=True,
)


class Upstream(NamedTuple):
    """What the backward op takes beside the forward's arguments."""

    grad: Tensor
    needs: int
    preactivation: Tensor


def _check_backward(upstream: Upstream, call: Experts, gate: Gate) -> None:
    _check(call, gate)
    checks.gradient("grad", upstream.grad, call.x.shape, call.x)
    checks.gradient("preactivation", upstream.preactivation, _preactivation_shape(call), call.x)


def _allocate_backward(upstream: Upstream, call: Experts, gate: Gate) -> Gradients:
    return gradients.allocate_needed(upstream.needs, *[getattr(call, name) for name in _WRT])


def _reference_backward(upstream: Upstream, call: Experts, gate: Gate) -> Gradients:
    forward = partial(experts_math.forward, gate=gate)
    return gradients.differentiate_fields(forward, call, _WRT, upstream.needs, (upstream.grad,))


moe_experts_backward = Op(
    f"{NAME}_backward(Tensor grad, int needs, Tensor preactivation, {_ARGUMENTS})"
    f" -> ({', '.join('Tensor?' for _ in _WRT)})",
    bind=(Upstream, Experts, Gate),
    check=_check_backward,
    check_values=lambda upstream, call, gate: _check_values(call, gate),
    allocate=_allocate_backward,
    reference=_reference_backward,
    axes=_AXES._replace(gradients=_WRT),
)
gradients.register_with_saved_results(moe_experts_forward, moe_experts_backward, _WRT)
_FACTORS = moe_experts_forward.positions(("x", *_PROJECTIONS))
_ADAPTER_FACTORS = moe_experts_forward.positions(_ADAPTERS)


def _mix_experts(*given: Any) -> Tensor:
    args, dtype = list(given), product_dtype(given[0])
    for at in _FACTORS:
        args[at] = autocast(args[at])
    for at in _ADAPTER_FACTORS:
        # peft too applies an expert's adapter in the dtype of its weight.
        if args[at] is not None and args[at].is_floating_point() and dtype.is_floating_point:
            args[at] = args[at].to(dtype)
    result, _preactivation = moe_experts_forward(*args)
    return result


moe_experts = Composite(f"{NAME}({_ARGUMENTS}) -> Tensor", body=_mix_experts)
