"""Tells whether two functions compute the same thing, by running both on random inputs."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_library_defs.core.op import as_tuple

Settings = tuple[tuple[str, Any], ...]

_TOLERANCE = 2e-5


def settings(module: nn.Module, *but: str) -> Settings:
    """The plain attributes that a probe's verdict rests on, such as nn.GELU's `approximate`."""
    return tuple(
        (name, value)
        for name, value in vars(module).items()
        if isinstance(value, (str, int, float))
        and name not in ("training", *but)
        and name[0] != "_"
    )


def still_has(module: nn.Module, probed: Settings) -> bool:
    for name, value in probed:  # noqa: SIM110  (a generator would slow every call)
        if getattr(module, name, None) != value:
            return False
    return True


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """On CPU with gradients, whatever the caller is in, and leaving its random numbers alone."""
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
    """The results, or None: a function that rejects the probe is not what it was taken for."""
    try:
        results = as_tuple(function(*args))
    except Exception:
        return None
    return results if all(isinstance(result, Tensor) for result in results) else None


def _values_and_gradients(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    results = as_tuple(function(*(leaf.clone() for leaf in leaves)))
    weights = [torch.arange(r.numel()).sin().add(0.5).reshape(r.shape).to(r.dtype) for r in results]
    return [*results, *torch.autograd.grad(results, leaves, weights)]


def same_results(
    first: Sequence[Tensor] | None, second: Sequence[Tensor] | None, tolerance: float = _TOLERANCE
) -> bool:
    """None stands for a run that failed, which matches nothing."""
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
    """Results and gradients, each within the tolerance relative to its largest element."""
    first, second = (attempt(_values_and_gradients, side, inputs) for side in (stock, ours))
    return same_results(first, second, tolerance)
