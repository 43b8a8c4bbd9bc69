"""Tells whether two functions compute the same thing, by running both on random inputs."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from torch_library_defs.core.op import as_tuple

from .guards import Settings

_TOLERANCE = 2e-5


def settings_of(module: nn.Module, *excluded: str) -> Settings:
    """The public strings and numbers that a probe depends on, such as nn.GELU's `approximate`."""
    return tuple(
        (name, value)
        for name, value in vars(module).items()
        if isinstance(value, (str, int, float))
        and name not in ("training", *excluded)
        and not name.startswith("_")
    )


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Runs on the CPU with gradients and a fixed seed, and then restores the caller's state."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def sample(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype)


def attempt(function: Callable[..., Any], *args: Any) -> tuple[Tensor, ...] | None:
    """The function's tensors, or None if it raises or returns anything else."""
    try:
        results = as_tuple(function(*args))
    except Exception:
        return None
    return results if all(isinstance(result, Tensor) for result in results) else None


def _values_and_gradients(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    results = as_tuple(function(*(leaf.clone() for leaf in leaves)))
    # Uneven output gradients expose errors that would cancel in a plain sum.
    upstream = [
        torch.arange(r.numel()).sin().add(0.5).reshape(r.shape).to(r.dtype) for r in results
    ]
    return [*results, *torch.autograd.grad(results, leaves, upstream)]


def same_results(
    first: Sequence[Tensor] | None, second: Sequence[Tensor] | None, tolerance: float = _TOLERANCE
) -> bool:
    """Whether two runs gave the same tensors. None stands for a failed run, and matches nothing."""
    if first is None or second is None or len(first) != len(second):
        return False
    return all(
        a.shape == b.shape
        and a.dtype == b.dtype
        and bool((a - b).abs().max() <= tolerance * b.abs().max())
        for a, b in zip(first, second, strict=True)
    )


def agree(
    stock: Callable[..., Any],
    ours: Callable[..., Any],
    *inputs: Tensor,
    tolerance: float = _TOLERANCE,
) -> bool:
    """Whether results and gradients match, each to within `tolerance` of its largest element."""
    first, second = (attempt(_values_and_gradients, side, inputs) for side in (stock, ours))
    return same_results(first, second, tolerance)


def is_third_party(function: Any) -> bool:
    """Whether it is a partial, or a function that neither transformers nor torch defines."""
    if not isinstance(function, FunctionType):
        return isinstance(function, partial)
    # `__module__` would mislead, since `functools.wraps` copies it from the wrapped function.
    return not function.__globals__["__name__"].startswith(("transformers.", "torch."))
