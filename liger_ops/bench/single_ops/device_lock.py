"""Lets workers compile at the same time, while only one of them has work on the device."""

import contextlib
import importlib
import subprocess
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from liger_ops.bench.probe import is_broken
from torch_library_defs.core import torch_internals


class DeviceLock:
    """A lock on a file, which the system takes back if its holder dies."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self._file, self._device, self._is_held = path.open("a"), device, False

    def _set(self, is_held: bool) -> None:
        import fcntl  # Reports can be loaded on systems that lack it.

        # Other threads only compile, and do so beside the main one.
        if is_held != self._is_held and threading.current_thread() is threading.main_thread():
            if not is_held:
                is_broken(self._device)  # This waits for the work that is queued.
            fcntl.flock(self._file, fcntl.LOCK_EX if is_held else fcntl.LOCK_UN)
            self._is_held = is_held

    @contextlib.contextmanager
    def held(self, is_held: bool = True) -> Iterator[None]:
        """Also a decorator. With False, it lets go of the lock for the time being."""
        before = self._is_held
        self._set(is_held)
        try:
            yield
        finally:
            self._set(before)

    def let_go_while_compiling(self) -> None:
        """From now on, compilers run without the lock, and take it back for what they time."""
        # Triton builds its launchers with a C compiler.
        compilers: list[tuple[Any, str]] = [(subprocess, "check_call")]
        if find_spec("triton"):
            homes = map(importlib.import_module, ("triton", "triton.compiler"))
            compilers += [(home, "compile") for home in homes]
        for home, name in compilers:
            setattr(home, name, self.held(False)(getattr(home, name)))
        torch_internals.decorate_compiler(self.held(), self.held(), compiling=self.held(False))
