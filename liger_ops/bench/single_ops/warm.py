"""Has workers compile the cases together, and then time them one at a time on a quiet machine."""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from liger_ops.bench.probe import Probe
from liger_ops.bench.progress import Progress
from liger_ops.bench.results import Record
from liger_ops.bench.single_ops.measure import failed_case
from liger_ops.bench.single_ops.ops import OPS
from liger_ops.bench.single_ops.record import Case
from liger_ops.bench.single_ops.trial import DTYPES
from liger_ops.bench.single_ops.worker import work

_CONTEXT_BYTES = 2**30  # device memory for one process's CUDA context
_EXIT_SECONDS = 4.0
_DIED = "the worker died"


def _estimated_bytes(case: Case) -> int:
    """A generous guess at the device memory that compiling and tuning need."""
    traffic, size = OPS[case.op].traffic, DTYPES[case.dtype].itemsize
    if traffic is not None:
        return 2 * sum(traffic(case.shape)) * size
    tokens, hidden, vocabulary = case.shape
    return (3 * tokens * vocabulary + 4 * (tokens + vocabulary) * hidden) * size


class _Worker:
    """A handle on a worker's process, which is replaced if it dies or faults the device."""

    def __init__(self, *settings: Any) -> None:
        self._settings = settings
        self._process: Any = None
        self.connection: Any = None

    def send(self, *request: Any) -> None:
        if self._process is not None and not self._process.is_alive():
            self.stop()
        if self._process is None:
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            self.connection, theirs = context.Pipe()
            self._process = context.Process(
                target=work, args=(theirs, *self._settings), daemon=True
            )
            self._process.start()
            theirs.close()
        self.connection.send(request)

    def receive(self) -> tuple[Any, bool]:
        """The result, or None if the process has died, and whether it has faulted the device."""
        try:
            result, is_faulted = self.connection.recv()
        except (EOFError, ConnectionError):
            result, is_faulted = None, False
        if result is None or is_faulted:
            self.stop()
        return result, is_faulted

    def dismiss(self) -> None:
        if self.connection is not None:
            self.connection.close()  # A worker exits when its pipe closes.

    def stop(self, grace_seconds: float = 0.0) -> None:
        self.dismiss()
        if self._process is not None:
            self._process.join(grace_seconds)
            self._process.kill()
            self._process.join()
            self._process = None


def _prepare(
    cases: Sequence[Case], workers: Sequence[_Worker], budget: float, progress: Progress
) -> dict[Case, tuple[_Worker, dict[str, str]]]:
    """For each case its worker, and what faulted the device and how.

    Other failures only get a line of progress, since the timing will either meet them again or
    compile what is missing.
    """
    # The loss head goes first, since its matrix products take by far the longest to tune.
    pending = sorted(cases, key=lambda c: (OPS[c.op].traffic is not None, -_estimated_bytes(c)))
    idle = list(workers)
    busy: dict[_Worker, Case] = {}
    prepared = {}
    while pending or busy:
        for case in list(pending):
            if idle and (not busy or sum(map(_estimated_bytes, [case, *busy.values()])) <= budget):
                idle[-1].send("prepare", case)
                busy[idle.pop()] = case
                pending.remove(case)
        ready = wait([worker.connection for worker in busy])
        for worker in [worker for worker in busy if worker.connection in ready]:
            case, (errors, is_faulted) = busy.pop(worker), worker.receive()
            idle.append(worker)
            prepared[case] = worker, dict([*errors.items()][-1:]) if is_faulted else {}
            problems = [_DIED] if errors is None else map(": ".join, errors.items())
            progress("; ".join([f"compiled {len(prepared)}/{len(cases)} {case}", *problems]))
    return prepared


def measure_in_workers(
    cases: Sequence[Case],
    implementations: Sequence[str],
    jobs: int,
    probe: Probe,
    progress: Progress,
) -> Iterator[tuple[Record, bool]]:
    """Each case's record, in order, and whether a device fault cut its timing short."""
    free = probe.free_bytes()
    jobs = min(jobs, len(cases), max(1, free // (3 * _CONTEXT_BYTES)))
    with tempfile.TemporaryDirectory() as folder:
        settings = implementations, type(probe), probe.device, Path(folder, "lock")
        workers = [_Worker(*settings) for _ in range(jobs)]
        try:
            prepared = _prepare(cases, workers, 0.85 * free - jobs * _CONTEXT_BYTES, progress)
            for case in cases:
                worker, crashed = prepared[case]
                worker.send("measure", case, crashed)
                record, is_faulted = worker.receive()
                yield record or failed_case(case, implementations, _DIED), is_faulted
        finally:
            deadline = time.monotonic() + _EXIT_SECONDS
            for worker in workers:
                worker.dismiss()
            for worker in workers:
                worker.stop(max(0.0, deadline - time.monotonic()))
