"""Launches a kernel through Triton's JIT: public and slower, for when `launch.py`'s way is gone."""

from collections.abc import Sequence
from dataclasses import is_dataclass, replace
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiling import Tiling


class ConstantFields:
    """A dataclass as the compiler needs it: with attributes that are `tl.constexpr`."""

    def __init__(self, fields: Any) -> None:
        self.fields = fields

    def __getattr__(self, name: str) -> tl.constexpr:
        if name.startswith("_") or name == "fields":
            raise AttributeError(name)
        return tl.constexpr(getattr(self.fields, name))

    def __repr__(self) -> str:
        return repr(self.fields)


@cache
def as_constant(value: Any) -> Any:
    """Cached, since the JIT compares these by identity."""
    return ConstantFields(value) if is_dataclass(value) else value


@cache
def _unpipelined(T: Tiling) -> Tiling:
    return replace(T, stages=1)


@cache
def _unspecialised(function: Any, name: str) -> Any:
    """Keeps counts as run-time values, where the JIT would make a constant of each 1."""
    counts = [key for key, kind in function.__annotations__.items() if kind is tl.tensor]
    return triton.jit(function, do_not_specialize=counts, repr=lambda _: name)


def _holds_float64(arg: Any) -> bool:
    tensor = arg[0] if type(arg) is tuple else arg
    return isinstance(tensor, Tensor) and tensor.dtype is torch.float64


def launch(
    function: Any,
    name: str,
    programs: int,
    args: Sequence[Any],
    T: Tiling,
    constants: Sequence[Any],
    options: dict[str, Any],
) -> None:
    if any(map(_holds_float64, args)):
        # The JIT passes floats as float32. As constants they keep their digits.
        args = [tl.constexpr(arg) if type(arg) is float else arg for arg in args]
    # A pipeline might not fit in shared memory, and here there is no second try.
    fixed = map(as_constant, (_unpipelined(T), *constants))
    _unspecialised(function, name)[(programs,)](*args, *fixed, **options)
