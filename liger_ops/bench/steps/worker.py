"""Runs one task in a process of its own.

Workers compile at the same time, but take turns to be timed. A worker sends the runner None when it
is ready, waits for its turn, and then sends dictionaries that add to its record.
"""

import contextlib
import gc
import json
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_ops.bench.inductor import MAX_AUTOTUNE
from liger_ops.bench.probe import synchronize
from liger_ops.bench.results import Record, describe
from liger_ops.bench.steps.report import progress_line
from liger_ops.bench.steps.tasks import Settings, Task, Variant
from torch_library_defs.core import torch_internals


def needs_dry_run(variant: Variant) -> bool:
    """Whether to run a step before the turn, since Triton compiles a kernel only at its launch."""
    return not (variant.compiled or variant.stock)


class Training:
    """A task's model and batch. This is what a variant's `after` hook receives."""

    def __init__(self, task: Task, settings: Settings) -> None:
        self.task = task
        self.device = torch.device(settings.device)
        self.model = task.model.build(self.device)
        self.applied = task.variant.apply(self.model) if task.variant.apply else None
        self.batch = task.model.batch(settings.batch, task.variant.padded, self.device)
        self.forward = self.model
        self._parameters = [p for p in self.model.parameters() if p.requires_grad]

    def step(self) -> Tensor:
        for parameter in self._parameters:
            parameter.grad = None
        loss = self.forward(**self.batch, use_cache=False).loss
        loss.backward()
        return loss.detach()

    def seconds(self, steps: int) -> float:
        synchronize(self.device)
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        synchronize(self.device)
        return time.perf_counter() - start

    def gradient_norm(self) -> float:
        return gradient_norm(self._parameters)


def gradient_norm(parameters: list[Tensor]) -> float:
    if missing := sum(parameter.grad is None for parameter in parameters):
        raise RuntimeError(f"{missing} parameters got no gradient")
    norms = [torch.linalg.vector_norm(p.grad, dtype=torch.float32) for p in parameters]
    return torch.stack(norms).norm().item()


def compile_counts() -> Record:
    breaks = torch_internals.graph_breaks()
    return {
        "graph_breaks": sum(breaks.values()),
        "graph_break_reasons": [reason[:400] for reason in breaks],
        "graphs": torch_internals.compiled_graph_count(),
    }


class Turn:
    """A worker's turn to have the device to itself. Only the first `wait` blocks."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.waited: float | None = None

    def wait(self) -> None:
        if self.waited is None:
            start = time.perf_counter()
            gc.collect()
            # One collection over the compiler's objects would take as long as several steps.
            gc.freeze()
            self._connection.send(None)
            self._connection.recv()
            self.waited = time.perf_counter() - start


def _compile(model: Any, backend: str, turn: Turn) -> Callable[..., Any]:
    """torch.compile, except that the first graph with gradients waits for the turn to run."""
    torch_internals.compile_backward_with_forward()  # so that nothing compiles during the turn

    def compile_then_wait(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        trains = any(getattr(value, "requires_grad", False) for value in inputs)
        compiled = torch_internals.compile_backend(backend)(graph, inputs)

        def run(*args: Any) -> Any:
            turn.wait()
            return compiled(*args)

        return run if trains else compiled

    return torch.compile(model, backend=compile_then_wait)


def _start(task: Task, settings: Settings, turn: Turn) -> tuple[Training, float]:
    """Wait for the turn. Return the model after one step, and the seconds of a cold first step."""
    if task.variant.before:
        task.variant.before(task.model)
    if task.variant.compiled:
        training = Training(task, settings)
        training.forward = _compile(training.model, settings.backend, turn)
        first = training.seconds(1) - (turn.waited or 0.0)
        turn.wait()  # in case nothing was compiled
        return training, first

    dry_run = Training(task, settings).seconds(1) if needs_dry_run(task.variant) else None
    gc.collect()
    torch.cuda.empty_cache()
    turn.wait()
    training = Training(task, settings)
    first = training.seconds(1)
    return training, dry_run or first


def _measure(task: Task, settings: Settings, turn: Turn) -> tuple[Training, Record]:
    training, first = _start(task, settings, turn)
    on_gpu = training.device.type == "cuda"
    gc.collect()
    training.seconds(settings.warm_up)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(training.device)
    rounds = [
        training.seconds(settings.steps) * 1e3 / settings.steps for _ in range(settings.rounds)
    ]
    return training, {
        "first_step_s": first,
        "ms": median(rounds),
        "rounds_ms": rounds,
        "peak_bytes": torch.cuda.max_memory_allocated(training.device) if on_gpu else 0,
        "loss": training.step().item(),
        "gradient_norm": training.gradient_norm(),
        **compile_counts(),
        "applied": None if training.applied is None else str(training.applied),
    }


def _describe(task: Task, settings: Settings) -> Record:
    return {"batch": list(settings.batch), "padded": task.variant.padded}


class Suite(NamedTuple):
    """What differs between the suites that time whole models."""

    # The key of its records in the results.
    name: str
    # The fields that say what a task's batches are.
    describe: Callable[[Any, Settings], Record]
    # Waits for the turn, and returns what a variant's `after` hook gets, and the figures.
    measure: Callable[[Any, Settings, Turn], tuple[Any, Record]]
    progress_line: Callable[[Record], str]


STEPS = Suite("steps", _describe, _measure, progress_line)


def work(connection: Connection, suite: Suite, task: Any, settings: Settings, alone: bool) -> None:
    failure = "failed"
    try:
        if not alone:
            torch_internals.compile_in_process()  # or each worker would start a pool of its own
        if task.variant.max_autotune:
            torch_internals.set_compile_mode(MAX_AUTOTUNE)
        training, figures = suite.measure(task, settings, Turn(connection))
        connection.send(figures)
        if task.variant.after:
            failure = "hook_failed"
            result = task.variant.after(training)
            connection.send({"hook": json.loads(json.dumps(result, default=str))})
    except (EOFError, ConnectionError, KeyboardInterrupt):
        pass  # the runner has gone
    except Exception as error:
        with contextlib.suppress(ConnectionError):
            connection.send({failure: describe(error), "traceback": traceback.format_exc()})


def touch_device(device: str) -> None:
    torch.zeros(1, device=device).item()
