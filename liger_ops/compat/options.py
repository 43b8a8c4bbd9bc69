"""Reads liger-kernel's spellings of options, and refuses those that have no counterpart here."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..functional import CastingMode

_CASTING_MODES: dict[str | int, CastingMode] = {
    "none": "none",
    "llama": "llama",
    "gemma": "gemma",
    -1: "none",
    0: "llama",
    1: "gemma",
}


def casting_mode_of(mode: str | int) -> CastingMode:
    if mode not in _CASTING_MODES:
        raise ValueError(f"casting_mode must be one of {tuple(_CASTING_MODES)}, got {mode!r}")
    return _CASTING_MODES[mode]


def unsupported(name: str, value: Any, instead: str) -> NoReturn:
    raise NotImplementedError(f"liger_ops.compat: {name}={value!r} is not supported; {instead}")


def check_legacy_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> None:
    # liger-kernel ignores these two and PyTorch obeys them, so only agreement has one meaning.
    if reduce is not None and reduce == (reduction == "none"):
        unsupported("reduce", reduce, f"it contradicts reduction={reduction!r}")
    if size_average is not None and reduction == ("sum" if size_average else "mean"):
        unsupported("size_average", size_average, f"it contradicts reduction={reduction!r}")


def check_accum_dtype(accum_dtype: torch.dtype | None, weight: Tensor) -> None:
    if accum_dtype is torch.float64 and weight.dtype is not torch.float64:
        unsupported("accum_dtype", accum_dtype, "only float64 inputs are summed in it")


def require_triton(**choices: str | None) -> None:
    """Refuse any option that picks an implementation of liger-kernel's other than Triton."""
    for name, choice in choices.items():
        if choice not in (None, "triton", "nvidia-triton", "default"):
            unsupported(name, choice, "there is one implementation, so pass None")
