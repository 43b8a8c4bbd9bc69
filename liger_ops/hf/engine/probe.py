"""Tells whether two functions compute the same thing, by running both on random inputs."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from torch_library_defs.core.op import as_tuple
from torch_library_defs.core.torch_internals import own_buffers, own_parameters

from .bindings import Reach, is_immutable
from .guards import INHERITED, Settings

_TOLERANCE = 2e-5
_BOOKKEEPING = frozenset(vars(nn.Module()))


def plain_attributes(module: nn.Module, *excluded: str) -> Settings:
    """The module's public strings and numbers."""
    return tuple(
        (name, value)
        for name, value in vars(module).items()
        if isinstance(value, (str, int, float))
        and name not in ("training", *excluded)
        and not name.startswith("_")
    )


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """The module's buffers, and the attributes that neither torch nor `patch` has put there."""
    found = {**own_buffers(module), **vars(module)}
    return {k: v for k, v in found.items() if k not in _BOOKKEEPING and not k.startswith("_liger")}


def _switch(value: Any) -> Any:
    if isinstance(value, Tensor):
        return tuple(size > 1 for size in value.shape)
    if isinstance(value, (int, float, list, tuple, dict)):
        return bool(value)
    return value if isinstance(value, (str, FunctionType)) else type(value)


def switches(module: nn.Module) -> list[Any]:
    """Which attributes are set, since one may switch on a branch that a probe did not take."""
    return [(name, _switch(value)) for name, value in own_attributes(module).items()]


def settings_of(module: nn.Module, cls: type, code: Reach, *excluded: str) -> Settings | None:
    """The attributes that the code may read, such as nn.GELU's `approximate`.

    None if its result could depend on something that cannot be checked in each call.
    """
    settings: list[tuple[str, Any]] = []
    for name in sorted(code.words - {"training", "forward", *excluded}):
        if name not in vars(module) and name not in own_parameters(module):
            if hasattr(nn.Module, name) or not hasattr(cls, name):
                continue
            if callable(getattr(cls, name)):
                settings.append((name, INHERITED))
                continue
        value = getattr(module, name, None)
        if is_immutable(value):
            settings.append((name, value))
        elif code.foreign or callable(getattr(cls, name, None)):
            return None
    return tuple(settings) if code.is_pure else None


def unchecked(module: nn.Module, code: Reach, settings: Settings, *weights: str) -> set[str]:
    """The attributes that the code may read, and that are neither settings nor weights."""
    return (own_attributes(module).keys() & code.words) - {"forward", *weights, *dict(settings)}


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


def writes_to_input(function: Callable[..., Any], *inputs: Tensor) -> bool:
    """Whether it edits an input in place, which an op would not."""
    given = [tensor.clone() for tensor in inputs]
    attempt(function, *given)
    return not all(map(torch.equal, given, inputs))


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
