"""The gated activations: swiglu and geglu."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .core import checks
from .core.axes import ELEMENTS, Axes
from .core.gradients import define_backward
from .core.layout import empty_like
from .core.op import Op
from .core.precision import compute_dtype, promoted

# SiLU, and GELU under each value of its `approximate` argument.
ACTIVATIONS = ("silu", "tanh", "none")
AXES = Axes({"gate": ELEMENTS, "up": ELEMENTS}, results=("gate",))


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
