"""The activations of MLPs: swiglu, geglu, glu, clamped_swiglu and relu_squared."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .core import checks
from .core.axes import ELEMENTS, ROWS, Axes
from .core.gradients import define_backward
from .core.layout import empty_like
from .core.op import Op
from .core.precision import compute_dtype, promoted
from .experts_math import Gate, activate

# SiLU, and GELU under each value of its `approximate` argument.
ACTIVATIONS = ("silu", "tanh", "none")
AXES = Axes({"gate": ELEMENTS, "up": ELEMENTS}, results=("gate",))
RELU_SQUARED = Gate("relu_squared", gated=False)


def check(gate: Tensor, up: Tensor) -> None:
    checks.floating("gate", gate)
    checks.floating_like("up", up, "gate", gate)


def check_geglu(gate: Tensor, up: Tensor, approximate: str) -> None:
    check(gate, up)
    checks.one_of("approximate", approximate, ("tanh", "none"))


def allocate(gate: Tensor, up: Tensor, *_: Any) -> Tensor:
    return empty_like(gate, promoted(gate, up))


def swiglu_reference(gate: Tensor, up: Tensor) -> Tensor:
    wide = compute_dtype(gate, up)
    return (F.silu(gate.to(wide)) * up.to(wide)).to(promoted(gate, up))


def geglu_reference(gate: Tensor, up: Tensor, approximate: str) -> Tensor:
    wide = compute_dtype(gate, up)
    return (F.gelu(gate.to(wide), approximate=approximate) * up.to(wide)).to(promoted(gate, up))


def glu_reference(gate: Tensor, up: Tensor) -> Tensor:
    wide = compute_dtype(gate, up)
    return (gate.to(wide).sigmoid() * up.to(wide)).to(promoted(gate, up))


def gated_reference(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return swiglu_reference(gate, up)
    return geglu_reference(gate, up, activation)


swiglu = Op(
    "swiglu(Tensor gate, Tensor up) -> Tensor",
    check=check,
    allocate=allocate,
    reference=swiglu_reference,
    axes=AXES,
)
swiglu_backward = define_backward(swiglu, wrt=("gate", "up"))

geglu = Op(
    'geglu(Tensor gate, Tensor up, str approximate="tanh") -> Tensor',
    check=check_geglu,
    allocate=allocate,
    reference=geglu_reference,
    axes=AXES,
)
geglu_backward = define_backward(geglu, wrt=("gate", "up"))

glu = Op(
    "glu(Tensor gate, Tensor up) -> Tensor",
    check=check,
    allocate=allocate,
    reference=glu_reference,
    axes=AXES,
)
glu_backward = define_backward(glu, wrt=("gate", "up"))


def check_clamped(gate_up: Tensor, alpha: float, limit: float | None, *_: Any) -> None:
    checks.rows("gate_up", gate_up)
    if gate_up.shape[-1] % 2 != 0:
        checks.reject("gate_up", "have an even last dimension", gate_up.shape)
    if limit is not None:
        checks.not_negative("limit", limit)


def _halved(gate_up: Tensor, *_: Any) -> tuple[int, ...]:
    return *gate_up.shape[:-1], gate_up.shape[-1] // 2


def clamped_gate(alpha: float, limit: float | None, up_offset: float, interleaved: bool) -> Gate:
    return Gate("silu", True, interleaved, alpha, limit, up_offset)


def clamped_reference(
    gate_up: Tensor, alpha: float, limit: float | None, up_offset: float, interleaved: bool
) -> Tensor:
    return activate(gate_up, clamped_gate(alpha, limit, up_offset, interleaved))


clamped_swiglu = Op(
    "clamped_swiglu(Tensor gate_up, float alpha=1.702, float? limit=7.0, float up_offset=1.0, "
    "bool interleaved=True) -> Tensor",
    check=check_clamped,
    allocate=lambda gate_up, *_: gate_up.new_empty(_halved(gate_up)),
    reference=clamped_reference,
    axes=Axes({"gate_up": ROWS}, results=(ROWS,)),
)
clamped_swiglu_backward = define_backward(clamped_swiglu, wrt=("gate_up",), result_shape=_halved)


def relu_squared_reference(x: Tensor) -> Tensor:
    return activate(x, RELU_SQUARED)


relu_squared = Op(
    "relu_squared(Tensor x) -> Tensor",
    check=lambda x: checks.floating("x", x),
    allocate=empty_like,
    reference=relu_squared_reference,
    axes=Axes({"x": ELEMENTS}, results=("x",)),
)
relu_squared_backward = define_backward(relu_squared, wrt=("x",))
