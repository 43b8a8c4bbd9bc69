"""Argument checks that the ops share. They read no tensor data, except `indices_in_range`.

Each takes the argument's name for its message. An `anchor` is an argument that was checked before,
whose device or shape this one must share.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
INDEX_DTYPES = frozenset({torch.int32, torch.int64})
# Options must fit the narrowest arithmetic, whatever the dtype of the tensors.
FLOAT32_MAX, FLOAT32_TINY = torch.finfo(torch.float32).max, torch.finfo(torch.float32).tiny


class ArgumentError(Exception):
    """Raised by checks, which do not know their op; users see the built-in error of `for_op`."""

    def __init__(self, kind: type[Exception], message: str) -> None:
        super().__init__(message)
        self.kind = kind

    def for_op(self, name: str) -> Exception:
        return self.kind(f"{name}: {self}")


def reject(name: str, expected: str, got: Any, kind: type[Exception] = ValueError) -> NoReturn:
    if isinstance(got, torch.Size):
        got = tuple(got)
    raise ArgumentError(kind, f"{name} must {expected}, got {got}")


def floating(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOATS:
        reject(name, "be float16, bfloat16, float32 or float64", tensor.dtype, TypeError)


def on_device(name: str, tensor: Tensor, anchor: Tensor) -> None:
    if tensor.device != anchor.device:
        reject(name, f"be on {anchor.device} with the other tensors", tensor.device)


def floating_on_device(name: str, tensor: Tensor, anchor: Tensor) -> None:
    # Most arguments of every call come through here, so a good one costs no further call.
    if tensor.dtype not in FLOATS or tensor.device != anchor.device:
        floating(name, tensor)
        on_device(name, tensor, anchor)


def indices(name: str, tensor: Tensor, anchor: Tensor) -> None:
    if tensor.dtype not in INDEX_DTYPES:
        reject(name, "be int32 or int64", tensor.dtype, TypeError)
    on_device(name, tensor, anchor)


def rows(name: str, tensor: Tensor) -> None:
    """A floating tensor that has a last dimension."""
    floating(name, tensor)
    if tensor.dim() == 0:
        reject(name, "have at least one dimension", "a scalar")


def rank(name: str, tensor: Tensor, dimensions: int, layout: str) -> None:
    if tensor.dim() != dimensions:
        reject(name, f"have shape {layout}", tensor.shape)


def shape(name: str, tensor: Tensor, expected: Sequence[int], source: str) -> None:
    if tensor.dim() != len(expected) or tensor.shape != expected:
        reject(name, f"have shape {tuple(expected)} to match {source}", tensor.shape)


def floating_like(name: str, tensor: Tensor, anchor_name: str, anchor: Tensor) -> None:
    """A floating tensor with the anchor's shape and device."""
    floating_on_device(name, tensor, anchor)
    shape(name, tensor, anchor.shape, anchor_name)


def per_channel(name: str, tensor: Tensor | None, anchor_name: str, anchor: Tensor) -> None:
    """None, or a floating vector as long as the anchor's last dimension."""
    if tensor is not None:
        floating_on_device(name, tensor, anchor)
        shape(name, tensor, (anchor.shape[-1],), f"the last dimension of {anchor_name}")


def gradient(name: str, tensor: Tensor | None, expected: Sequence[int], anchor: Tensor) -> None:
    if tensor is not None:
        floating_on_device(name, tensor, anchor)
        shape(name, tensor, expected, "the forward's result")


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        reject(name, f"be one of {', '.join(map(repr, choices))}", repr(value))


def not_negative(name: str, value: float) -> None:
    if not value >= 0:
        reject(name, "be at least 0", value)


def no_underflow(name: str, value: float) -> None:
    """For an option that is divided by. Devices may take a subnormal number for 0."""
    if 0 < value < FLOAT32_TINY:
        reject(name, f"not underflow in float32, as it does below {FLOAT32_TINY:.3g}", value)


def epsilon(eps: float) -> None:
    if not eps >= FLOAT32_TINY:
        not_negative("eps", eps)
        no_underflow("eps", eps)


def indices_in_range(name: str, tensor: Tensor, count: int, ignored: int | None = None) -> None:
    """Checks CPU tensors only. On other devices the kernels assert, which costs no sync."""
    if not tensor.is_cpu:
        return
    values = tensor.long()
    outside = (values < 0) | (values >= count)
    if ignored is not None:
        outside &= values != ignored
    if outside.any():
        also = "" if ignored is None else f" or equal ignore_index ({ignored})"
        reject(name, f"lie in [0, {count}){also}", values[outside][0].item(), IndexError)
