"""Times a decoder's first passes, to find whether CUDA graphs make it faster."""

import time
from collections import deque
from statistics import mean
from typing import Any, NamedTuple

import torch

# So many ordinary passes in a row must be limited by the host, among the first so many.
_WINDOW, _MOST_ORDINARY = 3, 32
# The device's time for a pass is this close to the host's if it is waiting for the host.
_CLOSE = 0.1
# So many replayed passes then have to take less of the device than ordinary ones take of the host,
# by this factor. It covers what filler and copies cost, in backward too.
_REPLAYS, _MARGIN = 8, 1.2


class _Timed(NamedTuple):
    is_replayed: bool
    host_ms: float
    start: Any
    end: Any


class Payoff:
    """`pays` is None until there is evidence. It never waits for the device."""

    def __init__(self) -> None:
        self.pays: bool | None = None
        self._pending: deque[_Timed] = deque()
        self._host_ms: list[float] = []
        self._device_ms: list[float] = []
        self._replayed_ms: list[float] = []
        self._started: tuple[float, Any, Any] | None = None

    def start(self, device: torch.device) -> None:
        if self.pays is not False and len(self._replayed_ms) < _REPLAYS:
            stream, event = torch.cuda.current_stream(device), torch.cuda.Event(enable_timing=True)
            self._started = (time.perf_counter(), stream, stream.record_event(event))

    def stop(self, is_typical: bool, is_replayed: bool) -> None:
        """A pass that compiles or captures is not typical."""
        started, self._started = self._started, None
        if started is not None and is_typical:
            seconds, stream, start = started
            end = stream.record_event(torch.cuda.Event(enable_timing=True))
            host_ms = (time.perf_counter() - seconds) * 1e3
            self._pending.append(_Timed(is_replayed, host_ms, start, end))

    def update(self) -> None:
        while self._pending and self._pending[0].end.query():
            is_replayed, host_ms, start, end = self._pending.popleft()
            self.add(is_replayed, host_ms, start.elapsed_time(end))

    def add(self, is_replayed: bool, host_ms: float, device_ms: float) -> None:
        if is_replayed:
            self._replayed_ms.append(device_ms)
            if len(self._replayed_ms) == _REPLAYS:
                self.pays = _MARGIN * mean(self._replayed_ms) < min(self._host_ms)
        elif self.pays is None:
            self._host_ms.append(host_ms)
            self._device_ms.append(device_ms)
            # A device that takes less time still had earlier work, which hid the host's.
            ratio = sum(self._device_ms[-_WINDOW:]) / sum(self._host_ms[-_WINDOW:])
            if len(self._host_ms) >= _WINDOW and abs(ratio - 1) < _CLOSE:
                self.pays = True
            elif len(self._host_ms) == _MOST_ORDINARY:
                self.pays = False
