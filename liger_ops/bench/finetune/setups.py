"""The ways to fine-tune that are compared. They are pickled, so functions must be importable."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from liger_ops.bench.finetune.workloads import Workload
from liger_ops.bench.results import LIGER_KERNEL
from liger_ops.bench.steps.models import Model
from liger_ops.bench.steps.tasks import (
    COMPILED,
    EAGER,
    PATCHED,
    Variant,
    apply_liger_kernel,
    patched,
)
from torch_library_defs.core import torch_internals

# The strongest peer: liger-kernel, a collator that flattens the batch, and FlashAttention-2.
EXPERT = "expert"
LAYERS_COMPILED = "each layer compiled"
PATCHED_WHOLE = "patched, torch.compile"
PATCHED_LAYERS = "patched, compile=True"
_FLASH = "aten_flash_varlen"


@dataclass(frozen=True)
class Setup(Variant):
    # Whether `torch.compile` wraps the model. Other compiled set-ups compile in `apply`.
    whole: bool = False
    # Whether its collator flattens the batch.
    flattened: bool = False


class Task(NamedTuple):
    workload: Workload
    variant: Setup

    @property
    def model(self) -> Model:
        return self.workload.model

    def __str__(self) -> str:
        return f"{self.model.name} {self.workload.name}: {self.variant.name}"


def flash_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    longest: int,
    window: int | None,
    scale: float | None = None,
) -> Tensor:
    """FlashAttention-2's causal kernel, called directly."""
    sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    result, *_ = torch_internals.flash_attention(
        q, k, v, offsets, offsets, longest, longest, 0.0, True, False, scale=scale, **sides
    )
    return result


def _flash_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """An attention function for transformers, on a flattened batch of one row."""
    q, k, v = (heads[0].transpose(0, 1) for heads in (query, key, value))
    layout = (options["cu_seq_lens_q"], options["max_length_q"], options.get("sliding_window"))
    return flash_varlen(q, k, v, *layout, options["scaling"])[None], None


def _use_flash_attention(model: Any) -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(_FLASH, _flash_attention)
    model.config._attn_implementation = _FLASH


def _compile_layers(model: Any) -> None:
    for layer in model.get_decoder().layers:
        layer.compile(dynamic=True)


SETUPS = {
    setup.name: setup
    for setup in (
        Setup(EAGER),
        Setup(COMPILED, compiled=True, whole=True),
        Setup(LAYERS_COMPILED, _compile_layers, compiled=True),
        Setup(LIGER_KERNEL, before=apply_liger_kernel),
        Setup(EXPERT, _use_flash_attention, before=apply_liger_kernel, flattened=True),
        Setup(PATCHED, patched()),
        Setup(PATCHED_WHOLE, patched(), compiled=True, whole=True),
        Setup(PATCHED_LAYERS, patched(compile=True), compiled=True),
    )
}


def default_tasks(workloads: Iterable[Workload], liger_kernel: bool = True) -> list[Task]:
    def included(workload: Workload, setup: Setup) -> bool:
        if workload.optimizer and setup.name not in (EXPERT, PATCHED):
            return False  # The others would take minutes, or hold the whole model while they wait.
        # Compiling a whole model takes minutes, so one model stands for all.
        if setup.whole:
            return workload.model.name == "Llama-3.2-1B" and not workload.lora
        if setup.name == LAYERS_COMPILED:
            return workload.model.model_type.endswith("moe")
        return liger_kernel or setup.before is None

    return [Task(w, setup) for w in workloads for setup in SETUPS.values() if included(w, setup)]
