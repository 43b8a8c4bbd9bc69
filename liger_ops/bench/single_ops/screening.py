"""Spares Inductor the repeated timing of matrix products that are far behind its best so far.

Most of its templates take several times as long as cuBLAS, and it would run each at least 7 times.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

# Below this, a single run is no safe guide, and repeats cost little.
_LONG_MS = 1.0
_FAR_BEHIND = 1.5


def _second_run_ms(run: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()  # It loads the kernel, and keeps the device busy while the host queues the next.
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


class Screen:
    def __init__(self) -> None:
        self._times: list[float] | None = None

    @contextlib.contextmanager
    def choice(self) -> Iterator[None]:
        """Also a decorator. What is timed in here are the candidates for one product."""
        self._times = []
        try:
            yield
        finally:
            self._times = None

    def timing(self, benchmark: Callable[..., Any]) -> Callable[..., Any]:
        def screened(run: Callable[[], object], *args: Any, **kwargs: Any) -> Any:
            if self._times is None:
                return benchmark(run, *args, **kwargs)
            best = min(self._times, default=math.inf)
            if _LONG_MS < best < math.inf and (once := _second_run_ms(run)) > _FAR_BEHIND * best:
                return once
            self._times.append(benchmark(run, *args, **kwargs))
            return self._times[-1]

        return screened
