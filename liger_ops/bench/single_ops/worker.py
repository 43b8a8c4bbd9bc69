"""A process that compiles some cases, keeps what it has compiled, and later times it."""

import gc
import importlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from liger_ops.bench.probe import Probe, is_broken, synchronize
from liger_ops.bench.results import LIGER_KERNEL, Record, describe
from liger_ops.bench.single_ops import peers
from liger_ops.bench.single_ops.device_lock import DeviceLock
from liger_ops.bench.single_ops.measure import measure_case
from liger_ops.bench.single_ops.record import Case
from liger_ops.bench.single_ops.screening import Screen
from liger_ops.bench.single_ops.trial import Inputs, Trial, make_inputs
from torch_library_defs.core import torch_internals


class Worker:
    def __init__(
        self,
        implementations: Sequence[str],
        open_probe: Callable[[], Probe],
        device: torch.device,
        lock_file: Path,
    ) -> None:
        self.implementations, self.open_probe, self.device = implementations, open_probe, device
        self.lock = DeviceLock(lock_file, device)
        self.probe: Probe | None = None
        self.built: dict[Case, dict[str, Callable[..., Any]]] = {}
        torch_internals.compile_in_process()  # or each worker would start a pool of its own
        torch_internals.compile_backward_with_forward()  # where the lock is not held
        torch_internals.tune_on_device_copies()
        screen = Screen()
        torch_internals.decorate_compiler(screen.choice(), screen.timing)
        self.lock.let_go_while_compiling()
        # These take seconds, for which the lock should not be held.
        synchronize(device)
        if LIGER_KERNEL in implementations and find_spec("liger_kernel"):
            importlib.import_module("liger_kernel.transformers.functional")

    def _run_once(self, name: str, inputs: Inputs) -> None:
        with self.lock.held(False):
            function = peers.build(name, inputs.case.op)
        trial = Trial(name, inputs, function)
        # Only the main thread can let go of the lock.
        with torch.autograd.set_multithreading_enabled(False):
            trial.forward()
            trial.backward()
        synchronize(self.device)
        self.built.setdefault(inputs.case, {})[name] = function

    def prepare(self, case: Case) -> dict[str, str]:
        """Runs all that compiles. Returns the errors, the last of which may be a device fault."""
        errors, inputs = {}, None
        for name in self.implementations:
            if name in peers.COMPILED and peers.offers(name, case.op):
                try:
                    inputs = inputs or make_inputs(case, self.device)
                    self._run_once(name, inputs)
                except Exception as error:
                    errors[name] = describe(error)
                    if is_broken(self.device):
                        break
        return errors

    def measure(self, case: Case, crashed: Mapping[str, str]) -> Record:
        # The others are idle, and letting go of the lock within a timed call would stall it.
        with self.lock.held(False):
            self.probe = self.probe or self.open_probe()
            built = self.built.pop(case, {})
            return measure_case(case, self.implementations, self.probe, crashed, built)

    def answer(self, method: str, *args: Any) -> tuple[Any, bool]:
        """What the method returns, and whether it has left the device unusable."""
        with self.lock.held():
            result = getattr(self, method)(*args)
            with self.lock.held(False):
                gc.collect()
                # A collection over the compiler's objects takes longer than timing a case.
                gc.freeze()
            if is_broken(self.device):
                return result, True
            torch.cuda.empty_cache()
        return result, False


def work(connection: Connection, *settings: Any) -> None:
    warnings.simplefilter("ignore")  # Every worker would repeat them.
    try:
        worker = Worker(*settings)
        while True:
            connection.send(worker.answer(*connection.recv()))
    except (EOFError, ConnectionError, KeyboardInterrupt):
        return  # The run is over.
