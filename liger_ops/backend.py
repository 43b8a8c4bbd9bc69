"""Chooses between the Triton kernels and the PyTorch references, call by call."""

import importlib.util
import os
import re
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from torch_library_defs.core.op import Op

from . import devices
from .devices import DeviceProfile

_triton: Any = importlib.import_module("triton") if importlib.util.find_spec("triton") else None
TRITON_VERSION: str = getattr(_triton, "__version__", "not installed")
# A vendor's build may be older than the kernels need. The references then serve.
HAS_TRITON = [int(part) for part in re.findall(r"\d+", TRITON_VERSION)] >= [3, 6]
# Triton decides when a kernel is defined, so later changes to the environment have no effect.
INTERPRETING = HAS_TRITON and bool(_triton.knobs.runtime.interpret)
_device_types: list[str] = [] if not HAS_TRITON else ["cuda", "cpu"] if INTERPRETING else ["cuda"]
_kernels: dict[Op, Callable[..., Any]] = {}

# Not thread-local: autograd runs backward on threads of its own.
_reference = os.environ.get("LIGER_OPS_REFERENCE", "").lower() not in (
    "",
    "0",
    "false",
    "no",
    "off",
)
# A decorator would be over before the backward pass that it was meant for.
_NOT_A_DECORATOR = "use_reference is no decorator; put forward and backward in a `with` block"


class use_reference:  # noqa: N801  (used as a function)
    """Runs the PyTorch references instead of the Triton kernels, in the whole process.

    Call it to switch for good, or use it in a `with` statement to switch for a while. Compiled
    code follows it without recompiling; a captured CUDA graph keeps what it captured.
    `LIGER_OPS_REFERENCE=1` in the environment starts the process with it on.
    """

    def __init__(self, enabled: bool = True) -> None:
        global _reference
        if callable(enabled):
            raise TypeError(_NOT_A_DECORATOR)
        self._before, _reference = _reference, bool(enabled)

    def __call__(self, function: object) -> NoReturn:
        self.__exit__()
        raise TypeError(_NOT_A_DECORATOR)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        global _reference
        _reference = self._before


def implementation(device: torch.device | str) -> str:
    """What runs for tensors on `device`: "triton", "triton-interpreter" or "reference"."""
    if _reference or torch.device(device).type not in _device_types:
        return "reference"
    return "triton-interpreter" if INTERPRETING else "triton"


def enable_triton(device_type: str, profile: DeviceProfile | None = None) -> None:
    """Runs the Triton kernels on a type of device, with tiles planned for `profile`.

    "cuda", which covers NVIDIA and AMD, is on from the start. "xpu" and "npu" run the references
    until this is called. Those three have a built-in profile; any other type needs one. A later
    call replaces the profile, or with None restores the built-in one.
    """
    _check_device_type(device_type)
    if profile is not None and not isinstance(profile, DeviceProfile):
        raise TypeError(f"enable_triton: profile must be a DeviceProfile, got {profile!r}")
    if profile is None and not _has_own_profile(device_type):
        raise ValueError(f"enable_triton: {device_type!r} has no built-in profile; pass one")
    if not HAS_TRITON:
        raise RuntimeError(f"enable_triton: needs Triton 3.6 or later; Triton is {TRITON_VERSION}")
    if device_type not in _device_types:
        for op, kernel in _kernels.items():
            op.register_kernel(device_type, kernel)
        _device_types.append(device_type)
    devices.set_profile(device_type, profile)


def _has_own_profile(device_type: str) -> bool:
    return device_type in devices.BUILT_IN or (device_type == "cpu" and INTERPRETING)


def _check_device_type(device_type: str) -> None:
    if not isinstance(device_type, str) or ":" in device_type or device_type == "meta":
        raise ValueError(
            f"enable_triton: device_type must be a type of device such as 'xpu', without an index, "
            f"got {device_type!r}"
        )
    try:
        torch.device(device_type)
    except RuntimeError:
        raise ValueError(
            f"enable_triton: torch has no device type {device_type!r}; "
            "import the package that adds it first, such as torch_npu"
        ) from None


def kernel_for(*ops: Op) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Attaches `kernel(results, *arguments)` to the ops, on every device that Triton serves."""

    def attach(kernel: Callable[..., Any]) -> Callable[..., Any]:
        for op in ops:
            _kernels[op] = _switchable(kernel, op.portable_kernel)
            for device_type in _device_types:
                op.register_kernel(device_type, _kernels[op])
        return kernel

    return attach


def _switchable(kernel: Callable[..., Any], portable: Callable[..., Any]) -> Callable[..., Any]:
    def chosen(*args: Any) -> Any:
        return (portable if _reference else kernel)(*args)

    return chosen
