"""Lines that say how far a run has come."""

import sys
import time
from collections.abc import Callable

Progress = Callable[[str], None]


def stopwatch() -> Progress:
    """A function that prints each line with the seconds since this call."""
    started = time.perf_counter()

    def progress(line: str) -> None:
        print(f"[{time.perf_counter() - started:4.0f} s] {line}", file=sys.stderr, flush=True)

    return progress
