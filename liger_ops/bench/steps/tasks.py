"""What to time: variants of models. All of it is pickled, so functions must be importable."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import liger_ops
from liger_ops.bench.inductor import tuned_name
from liger_ops.bench.results import LIGER_KERNEL
from liger_ops.bench.steps.models import Model

EAGER = "eager"
COMPILED = "torch.compile"
PATCHED = "patched"
PATCHED_COMPILED = "patched + compiled"
_ABLATED = "Llama-3.2-1B"  # the one model that also runs the ablations and the padded batch


@dataclass(frozen=True)
class Variant:
    name: str
    apply: Callable[[Any], object] | None = None  # changes the built model in place
    compiled: bool = False
    padded: bool = False
    before: Callable[[Model], object] | None = None  # runs before the model is built
    after: Callable[[Any], object] | None = None  # gets the Training once it has been timed
    max_autotune: bool = field(default=False, kw_only=True)

    @property
    def stock(self) -> bool:
        """Whether the model is transformers' own, compiled or not."""
        return self.apply is None and self.before is None

    @property
    def is_ours(self) -> bool:
        return getattr(self.apply, "func", None) is liger_ops.patch


class Task(NamedTuple):
    model: Model
    variant: Variant

    def __str__(self) -> str:
        return f"{self.model.name} {self.variant.name}{', padded' if self.variant.padded else ''}"


@dataclass(frozen=True)
class Settings:
    device: str = "cuda"
    batch: tuple[int, int] = (4, 2048)
    backend: str = "inductor"
    warm_up: int = 2  # steps after the first
    rounds: int = 3
    steps: int = 4  # back to back in each round
    compile_timeout: float = 900.0  # seconds for all that compile together
    turn_timeout: float = 300.0  # seconds for one timing, and again for its hook


def patched(**options: Any) -> Callable[[Any], object]:
    return partial(liger_ops.patch, **options)


def apply_liger_kernel(model: Model) -> None:
    # Autotuning its experts takes minutes.
    os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")
    from liger_kernel import transformers

    getattr(transformers, f"apply_liger_kernel_to_{model.model_type}")()


def with_max_autotune(tasks: Iterable[Any]) -> list[Any]:
    """After each peer that Inductor compiles, adds the same with max-autotune."""
    found = []
    for task in tasks:
        found.append(task)
        if task.variant.compiled and not task.variant.is_ours:
            tuned = replace(task.variant, name=tuned_name(task.variant.name), max_autotune=True)
            found.append(task._replace(variant=tuned))
    return found


def default_tasks(models: Iterable[Model], liger_kernel: bool = True) -> list[Task]:
    no_kernels = partial(patched, norms=False, gated=False, rotary=False, embeddings=False)
    common = [
        Variant(EAGER),
        Variant(COMPILED, compiled=True),
        *([Variant(LIGER_KERNEL, before=apply_liger_kernel)] if liger_kernel else []),
        Variant(PATCHED, patched()),
        Variant(PATCHED_COMPILED, patched(), compiled=True),
    ]
    ablations = [
        Variant("loss head, compiled", no_kernels(causal_path=False), compiled=True),
        Variant("loss head + causal path, compiled", no_kernels(), compiled=True),
        Variant(COMPILED, compiled=True, padded=True),
        Variant(PATCHED_COMPILED, patched(), compiled=True, padded=True),
    ]
    return [
        Task(model, variant)
        for model in models
        for variant in common + (ablations if model.name == _ABLATED else [])
    ]
