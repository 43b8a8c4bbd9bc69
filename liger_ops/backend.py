"""Chooses between the Triton kernels and the PyTorch references, call by call."""

import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch

from torch_library_defs.op import Op

HAS_TRITON = importlib.util.find_spec("triton") is not None


def _interpreting() -> bool:
    if not HAS_TRITON:
        return False
    import triton

    return bool(triton.knobs.runtime.interpret)


# Triton decides when a kernel is defined, so later changes to the environment have no effect.
INTERPRETING = _interpreting()
_device_types: list[str] = [] if not HAS_TRITON else ["cuda", "cpu"] if INTERPRETING else ["cuda"]
_kernels: dict[Op, Callable[..., None]] = {}

# Not thread-local: autograd runs backward on threads of its own.
_reference = os.environ.get("LIGER_OPS_REFERENCE", "0") not in ("", "0")


class use_reference:  # noqa: N801  (used as a function, like torch.no_grad)
    """Runs the PyTorch references instead of the Triton kernels, in the whole process.

    Call it to switch for good, or use it in a `with` statement to switch for a while. Compiled
    code follows it without recompiling; a captured CUDA graph keeps what it captured.
    `LIGER_OPS_REFERENCE=1` in the environment starts the process with it on.
    """

    def __init__(self, enabled: bool = True) -> None:
        global _reference
        self._before, _reference = _reference, enabled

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


def kernel_for(*ops: Op) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Attaches `kernel(results, *arguments)` to the ops, on every device that Triton serves."""

    def attach(kernel: Callable[..., None]) -> Callable[..., None]:
        for op in ops:
            _kernels[op] = _switchable(kernel, op.portable_kernel)
            for device_type in _device_types:
                op.register_kernel(device_type, _kernels[op])
        return kernel

    return attach


def serve(device_type: str) -> None:
    """Runs the Triton kernels for one more type of device."""
    if device_type not in _device_types:
        _device_types.append(device_type)
        for op, kernel in _kernels.items():
            op.register_kernel(device_type, kernel)


def _switchable(kernel: Callable[..., None], portable: Callable[..., None]) -> Callable[..., None]:
    def chosen(*args: Any) -> None:
        (portable if _reference else kernel)(*args)

    return chosen
