"""Fills the on-disk Inductor and Triton caches from many processes, before anything is timed."""

import contextlib
import importlib
import multiprocessing
import time
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from liger_ops.bench.probe import Probe, is_broken, synchronize
from liger_ops.bench.results import LIGER_KERNEL, OURS, describe
from liger_ops.bench.single_ops import peers
from liger_ops.bench.single_ops.ops import OPS
from liger_ops.bench.single_ops.record import Case
from liger_ops.bench.single_ops.trial import DTYPES, Trial, make_inputs
from torch_library_defs.core import torch_internals

Task = tuple[Case, str]

# The slowest to compile come first. max-autotune is left out, because it would choose its
# kernels on a contended device.
_COMPILED = ("inductor", OURS, LIGER_KERNEL)
_CONTEXT_BYTES = 2**30  # device memory for one process's CUDA context
_EXIT_SECONDS = 4.0


def _estimated_bytes(task: Task) -> int:
    """A generous guess at the device memory that one run needs."""
    case, implementation = task
    traffic, size = OPS[case.op].traffic, DTYPES[case.dtype].itemsize
    if traffic is not None:
        return 2 * sum(traffic(case.shape)) * size
    tokens, hidden, vocabulary = case.shape
    logits = 2 * tokens * vocabulary * size if implementation == "inductor" else 2**30
    return logits + 4 * (tokens + vocabulary) * hidden * size


def _run_once(task: Task, device: torch.device) -> None:
    case, implementation = task
    if implementation == "inductor":
        torch_internals.compile_in_process()  # or each worker would start a pool of its own
        # Inductor chooses among a kernel's variants by timing them, and stores its choice on disk.
        # On a device that the workers share it would store noise, so the timing process chooses.
        torch_internals.skip_inductor_tuning()
    trial = Trial(implementation, make_inputs(case, device))
    trial.forward()
    trial.backward()
    synchronize(device)


def _work(connection: Connection, device: torch.device) -> None:
    """Answer each task with its error, if any, and whether that left the device unusable."""
    warnings.simplefilter("ignore")  # the timing process gives each of them once
    try:
        while True:
            task = connection.recv()
            try:
                _run_once(task, device)
                error = None
            except Exception as raised:
                error = describe(raised)
            if error and is_broken(device):
                connection.send((error, True))
                return
            torch.cuda.empty_cache()
            connection.send((error, False))
    except (EOFError, ConnectionError, KeyboardInterrupt):
        return


def _preload(implementations: Sequence[str], device: torch.device) -> None:
    """Do this process's slow imports now, while the workers are busy with theirs."""
    with contextlib.suppress(Exception):  # the timing meets the same error, and reports it
        if "inductor" in implementations:
            if "inductor-autotune" not in implementations:
                torch_internals.compile_in_process()
            torch.compile(lambda x: x + 1)(torch.ones(8, device=device, requires_grad=True))
        if LIGER_KERNEL in implementations:
            importlib.import_module("liger_kernel.transformers.functional")


def warm_caches(
    cases: Sequence[Case],
    implementations: Sequence[str],
    jobs: int,
    probe: Probe,
    progress: Callable[[str], None],
) -> dict[Case, dict[str, str]]:
    """Run everything that compiles, once. Return what crashed a worker's device, and how.

    Other failures only get a line of progress, since the timing process will either meet them
    again or compile what is missing.
    """
    pending = [
        (case, name)
        for name in _COMPILED
        if name in implementations
        for case in sorted(cases, key=lambda case: -_estimated_bytes((case, name)))
        if peers.offers(name, case.op)
    ]
    total, free = len(pending), probe.free_bytes()
    jobs = min(jobs, total, max(1, free // (3 * _CONTEXT_BYTES)))
    budget = 0.85 * free - jobs * _CONTEXT_BYTES
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    crashed: dict[Case, dict[str, str]] = {}
    workers = []
    idle: list[Any] = []
    busy: dict[Any, Task] = {}

    def assign() -> None:
        for task in list(pending):
            fits = not busy or sum(map(_estimated_bytes, [task, *busy.values()])) <= budget
            if idle and fits:
                connection = idle.pop()
                try:
                    connection.send(task)
                except ConnectionError:  # that worker has died
                    continue
                busy[connection] = task
                pending.remove(task)

    try:
        for _ in range(jobs):
            ours, theirs = context.Pipe()
            worker = context.Process(target=_work, args=(theirs, probe.device), daemon=True)
            worker.start()
            theirs.close()
            workers.append(worker)
            idle.append(ours)
        assign()
        _preload(implementations, probe.device)
        while busy:
            connection: Any = wait(list(busy))[0]
            case, name = busy.pop(connection)
            try:
                error, fatal = connection.recv()
            except (EOFError, ConnectionError):
                error = "the worker died"
            else:
                if fatal:
                    crashed.setdefault(case, {})[name] = error
                else:
                    idle.append(connection)
            done = total - len(pending) - len(busy)
            progress(f"compiled {done}/{total} {case} {name}" + (f": {error}" if error else ""))
            assign()
    finally:
        for connection in (*idle, *busy):
            connection.close()  # a worker exits when its pipe closes
        deadline = time.monotonic() + _EXIT_SECONDS
        for worker in workers:
            worker.join(max(0.0, deadline - time.monotonic()))
            worker.kill()
            worker.join()
    return crashed
