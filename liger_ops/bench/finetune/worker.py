"""Times one fine-tuning task, inside a worker process of `steps.worker`."""

import contextlib
import gc
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from liger_ops.bench.finetune.base_products import base_products
from liger_ops.bench.finetune.report import progress_line
from liger_ops.bench.finetune.setups import PATCHED_LAYERS, Task
from liger_ops.bench.probe import busy_seconds, pooled_bytes, synchronize
from liger_ops.bench.results import Record
from liger_ops.bench.steps.tasks import PATCHED, Settings
from liger_ops.bench.steps.worker import Suite, Turn, compile_counts, gradient_norm, needs_dry_run
from liger_ops.hf.rules.cuda_graphs.payoff import Payoff
from torch_library_defs.core import torch_internals

BATCHES = 8
# A set-up with compiled layers sees this many batch shapes in all, to count its graphs.
SHAPES = 50
_LORA_RANK = 16
_LEARNING_RATE = 1e-4


def _with_lora(model: Any) -> Any:
    import peft

    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(0)
    config = peft.LoraConfig(r=_LORA_RANK, lora_alpha=2 * _LORA_RANK, target_modules="all-linear")
    return peft.get_peft_model(model, config)


class Finetuning:
    """A task's model and batches. This is what a set-up's `after` hook receives."""

    # Holds the private compile caches of a compiled set-up, which are deleted with it.
    cache_folder: tempfile.TemporaryDirectory[str]

    def __init__(self, task: Task, settings: Settings) -> None:
        self.task, self.device = task, torch.device(settings.device)
        self.model = task.model.build(self.device)
        if task.workload.lora:
            self.model = _with_lora(self.model)
        self.applied = task.variant.apply(self.model) if task.variant.apply else None
        self.forward = self.model
        if task.variant.whole:
            self.forward = torch.compile(self.model, backend=settings.backend)
        self.batches = [self.batch(index) for index in range(BATCHES)]
        self.parameters = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer: torch.optim.Optimizer | None = None

    def batch(self, index: int) -> dict[str, Any]:
        batch = self.task.workload.batch(index, self.task.variant.flattened)
        return {n: x.to(self.device) if torch.is_tensor(x) else x for n, x in batch.items()}

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def step(self, batch: dict[str, Any]) -> Tensor:
        self.zero_grad()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.task.workload.lora):
            loss = self.forward(**batch, use_cache=False).loss
        loss.backward()
        if self.optimizer is not None:
            self.optimizer.step()
        return loss.detach()

    def _seconds_of(self, work: Callable[[], None]) -> float:
        synchronize(self.device)
        start = time.perf_counter()
        work()
        synchronize(self.device)
        return time.perf_counter() - start

    def seconds(self, batches: list[dict[str, Any]]) -> float:
        def steps() -> None:
            for batch in batches:
                self.step(batch)

        return self._seconds_of(steps)

    def outcome(self) -> Record:
        """What is compared between set-ups."""
        loss = self.step(self.batches[0]).item()
        return {"loss": loss, "gradient_norm": gradient_norm(self.parameters)}

    def base_product_seconds(self, rounds: int) -> float:
        """The best pass over the batches' base products alone."""
        run = base_products(self.model, self.task.workload, BATCHES)
        return min(self._seconds_of(run) for _ in range(rounds))

    def seconds_on_shared_device(self, batches: list[dict[str, Any]]) -> float:
        """As `seconds`, but frees memory after each step and retries a step that runs out of it."""
        total, waiting = 0.0, list(batches)
        while waiting:
            start = time.perf_counter()
            try:
                self.seconds(waiting[:1])
                del waiting[0]
            except torch.OutOfMemoryError:
                time.sleep(1)
            total += time.perf_counter() - start
            self.zero_grad()
            torch.cuda.empty_cache()
        return total


def _dry_run(task: Task, settings: Settings) -> None:
    """Compiles the Triton kernels ahead of the turn, unless other workers hold all the memory."""
    # Two layers launch every kernel.
    short = task._replace(workload=replace(task.workload, model=task.model.shrunk(2)))
    with contextlib.suppress(torch.OutOfMemoryError, torch.AcceleratorError):
        training = Finetuning(short, settings)
        training.seconds(training.batches[:1])


def _measure(task: Task, settings: Settings, turn: Turn) -> tuple[Finetuning, Record]:
    setup = task.variant
    figures: Record = {}
    if setup.before:
        setup.before(task.model)
    if setup.compiled:
        # Otherwise a step's activations would be held for as long as its backward compiles.
        torch_internals.compile_backward_with_forward()
        # No other worker's graphs or kernels may shorten the first pass.
        caches = tempfile.TemporaryDirectory()
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=caches.name, TRITON_CACHE_DIR=caches.name)
        training = Finetuning(task, settings)
        training.cache_folder = caches
        # Whether CUDA graphs pay is decided by timing, which the other workers would upset.
        with mock.patch.object(Payoff, "start"):
            figures["first_pass_s"] = training.seconds_on_shared_device(training.batches)
        figures["shapes"] = BATCHES if setup.whole else SHAPES
        turn.wait()
    else:
        if needs_dry_run(setup):
            _dry_run(task, settings)
            gc.collect()
            torch.cuda.empty_cache()
        turn.wait()
        training = Finetuning(task, settings)
    if task.workload.optimizer:
        figures |= training.outcome()  # Updates would make the set-ups drift apart.
        training.optimizer = torch.optim.AdamW(training.parameters, _LEARNING_RATE, fused=True)
    training.seconds(training.batches)
    on_gpu, passes = training.device.type == "cuda", []
    for _ in range(settings.rounds):
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(training.device)
        passes.append(training.seconds(training.batches))
    peak = torch.cuda.max_memory_allocated(training.device) if on_gpu else 0
    peak += pooled_bytes(training.device)
    if not task.workload.optimizer:
        figures |= training.outcome()
    if on_gpu and setup.name == PATCHED_LAYERS:
        busy = busy_seconds(lambda: training.seconds(training.batches), training.device)
        figures["busy_ms"] = busy * 1e3 / BATCHES
    if task.workload.lora and setup.name.startswith(PATCHED):
        figures["products_ms"] = training.base_product_seconds(settings.rounds) * 1e3 / BATCHES
    training.seconds([training.batch(i) for i in range(BATCHES, figures.get("shapes", 0))])
    return training, {
        **figures,
        "tokens": sum(map(task.workload.real_tokens, range(BATCHES))) / BATCHES,
        "ms": min(passes) * 1e3 / BATCHES,
        "passes_ms": [seconds * 1e3 / BATCHES for seconds in passes],
        "peak_bytes": peak,
        **compile_counts(),
    }


def _describe(task: Task, settings: Settings) -> Record:
    return {"workload": task.workload.name}


SUITE = Suite("finetune", _describe, _measure, progress_line)
