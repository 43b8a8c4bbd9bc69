"""Starts a worker for each task, lets them compile together, and times them one at a time."""

import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from liger_ops._cli import environment
from liger_ops.bench.progress import Progress, stopwatch
from liger_ops.bench.results import Record, new_results, save
from liger_ops.bench.steps.tasks import Settings, Task
from liger_ops.bench.steps.worker import STEPS, Suite, needs_dry_run, touch_device, work
from torch_library_defs.core import torch_internals

_MAX_DRY_RUNS = 3  # few run at once, since each holds a step's activations
_EXIT_SECONDS = 10.0


def _context(tasks: Sequence[Task], settings: Settings, progress: Progress) -> Any:
    """A fork server with the slow imports done, or `spawn` if a fork cannot use the device."""
    if "forkserver" in multiprocessing.get_all_start_methods():
        context = multiprocessing.get_context("forkserver")
        families = sorted({task.model.model_type.removesuffix("_text") for task in tasks})
        uses_inductor = settings.backend == "inductor"
        context.set_forkserver_preload(
            [
                "torch",
                *(f"transformers.models.{family}.modeling_{family}" for family in families),
                "transformers.models.auto.modeling_auto",
                *([torch_internals.INDUCTOR_COMPILER_MODULE] if uses_inductor else []),
                work.__module__,
            ]
        )
        canary = context.Process(target=touch_device, args=(settings.device,), daemon=True)
        try:
            # Otherwise torch.cuda.is_available() starts the driver, which no fork survives.
            with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
                canary.start()
        except (EOFError, OSError):
            pass
        else:
            canary.join(settings.turn_timeout)
            if canary.exitcode == 0:
                return context
            canary.kill()
        progress("forked workers cannot use the device, so each will import for itself")
    return multiprocessing.get_context("spawn")


class _Worker:
    """The runner's handle on a worker process, and the record that the worker fills."""

    def __init__(
        self, context: Any, suite: Suite, task: Task, settings: Settings, alone: bool
    ) -> None:
        self.task = task
        self.record: Record = {
            "model": task.model.name,
            "layers": task.model.layers,
            "variant": task.variant.name,
            "stock": task.variant.stock,
            "compiled": task.variant.compiled,
            **suite.describe(task, settings),
        }
        self.connection, self._theirs = context.Pipe()
        self._process = context.Process(
            target=work, args=(self._theirs, suite, task, settings, alone)
        )

    def start(self) -> None:
        self._process.start()
        self._theirs.close()

    def receive(self, timeout: float, failure: str = "failed") -> None:
        """Add the next message to the record, or the reason why none came."""
        try:
            if self.connection.poll(timeout):
                self.record.update(self.connection.recv() or {})
            else:
                self.record[failure] = "the worker ran out of time"
        except (EOFError, ConnectionError):
            self._process.join(_EXIT_SECONDS)
            self.record[failure] = f"the worker died with exit code {self._process.exitcode}"
        if failure in self.record:
            self.stop()

    def take_turn(self, timeout: float) -> None:
        try:
            self.connection.send(None)
        except ConnectionError:
            timeout = 0  # it died while it waited, as receive() will find
        self.receive(timeout)

    def stop(self, grace_seconds: float = 0.0) -> None:
        if self._process.pid is not None:
            self._process.join(grace_seconds)
            self._process.kill()
            self._process.join(_EXIT_SECONDS)


def _waves(tasks: Sequence[Task], jobs: int) -> Iterator[list[Task]]:
    """The tasks in order, in groups of which at most `jobs` are compiled."""
    wave: list[Task] = []
    for task in tasks:
        if task.variant.compiled and sum(other.variant.compiled for other in wave) == jobs:
            yield wave
            wave = []
        wave.append(task)
    yield wave


def _prepare(
    workers: Sequence[_Worker], max_dry_runs: int, timeout: float, progress: Progress
) -> None:
    """Return when every worker is waiting for its turn, or has failed."""
    deadline = time.monotonic() + timeout
    queued = [w for w in workers if needs_dry_run(w.task.variant)]
    busy = [w for w in workers if w not in queued]
    for each in busy:
        each.start()
    while busy or queued:
        while queued and sum(needs_dry_run(w.task.variant) for w in busy) < max_dry_runs:
            busy.append(queued.pop(0))
            busy[-1].start()
        answered = wait([w.connection for w in busy], max(0.0, deadline - time.monotonic()))
        for each in [w for w in busy if w.connection in answered or not answered]:
            each.receive(0)
            busy.remove(each)
            done = len(workers) - len(busy) - len(queued)
            problem = f": {each.record['failed']}" if "failed" in each.record else ""
            progress(f"prepared {done}/{len(workers)} {each.task}{problem}")


def run_tasks(
    tasks: Sequence[Any],
    jobs: int = 1,
    settings: Settings | None = None,
    json: Path | str | None = None,
    results: Record | None = None,
    progress: Progress | None = None,
    suite: Suite = STEPS,
) -> Record:
    """Time the tasks in order, add them to `results`, and save those to `json` after each.

    Up to `jobs` compiled variants compile at once, holding only their weights meanwhile.
    Workers import the main module, so a script must call this under `if __name__ == "__main__"`.
    """
    settings, progress = settings or Settings(), progress or stopwatch()
    results = results or new_results(environment(torch.device(settings.device)))
    results["environment"]["transformers"] = metadata.version("transformers")
    records = results.setdefault(suite.name, [])

    def save_json() -> None:
        if json:
            save(results, Path(json))

    context = _context(tasks, settings, progress)
    for wave in _waves(tasks, jobs):
        workers = [_Worker(context, suite, task, settings, alone=jobs == 1) for task in wave]
        try:
            _prepare(workers, min(jobs, _MAX_DRY_RUNS), settings.compile_timeout, progress)
            for each in workers:
                if "failed" not in each.record:
                    timeout = settings.turn_timeout
                    if each.task.variant.max_autotune:
                        # Inductor searches for a kernel's tiles at its first launch.
                        timeout += settings.compile_timeout
                    each.take_turn(timeout)
                records.append(each.record)
                save_json()
                progress(f"timed {each.task}: {suite.progress_line(each.record)}")
                if each.task.variant.after and "failed" not in each.record:
                    each.receive(settings.turn_timeout, "hook_failed")
                    save_json()
                each.stop(_EXIT_SECONDS)
        finally:
            for each in workers:
                each.stop()
    return results
