"""Times a decoder's first passes, to find whether CUDA graphs make it faster."""

import time
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A device that waits for the host takes the host's time for forward, to within this share. If it
# takes less, it still had earlier work, which hid the host's.
_CLOSE = 0.1
# A trial starts once it has waited in so many passes, and in half of all, among the first so many.
_WAITS, _MOST_ORDINARY = 4, 32
# So many replayed passes then have to be faster by this factor, for the memory that they take.
_REPLAYS, _MARGIN = 8, 1.03


class Timing(NamedTuple):
    """One pass through the layers. The device's times include its waits for the host."""

    is_replayed: bool
    tokens: int
    host_ms: float
    forward_ms: float
    backward_ms: float = 0.0


def _ms_per_token(timings: Collection[Timing]) -> float:
    return sum(t.forward_ms + t.backward_ms for t in timings) / sum(t.tokens for t in timings)


class _Stopwatch:
    """Marks where forward starts and ends in the device's stream, and then where backward does."""

    def __init__(self, device: torch.device, tokens: int) -> None:
        self._stream, self._started = torch.cuda.current_stream(device), time.perf_counter()
        self._events: list[Any] = []
        self._is_replayed, self._tokens, self._host_ms = False, tokens, 0.0
        self.mark()

    def mark(self, _gradient: Tensor | None = None) -> None:
        self._events.append(self._stream.record_event(torch.cuda.Event(enable_timing=True)))

    def end_forward(self, is_replayed: bool) -> None:
        self.mark()
        self._is_replayed, self._host_ms = is_replayed, (time.perf_counter() - self._started) * 1e3

    def is_over(self) -> bool:
        return self._events[-1].query()

    def timing(self) -> Timing:
        spans = zip(self._events[:4:2], self._events[1:4:2], strict=False)
        device_ms = (start.elapsed_time(end) for start, end in spans)
        return Timing(self._is_replayed, self._tokens, self._host_ms, *device_ms)


class Payoff:
    """`pays` is None until there is evidence. It never waits for the device."""

    def __init__(self) -> None:
        self.pays: bool | None = None
        self._pending: deque[_Stopwatch] = deque()
        self._ordinary: deque[Timing] = deque(maxlen=_MOST_ORDINARY)
        self._replayed: list[Timing] = []
        self._running: tuple[_Stopwatch, Tensor] | None = None

    def start(self, hidden: Tensor, tokens: int) -> None:
        """`hidden` leads to the layers' input. The tokens do not include filler."""
        if self.pays is not False and len(self._replayed) < _REPLAYS and tokens:
            self._running = (_Stopwatch(hidden.device, tokens), hidden)

    def stop(self, result: Tensor | None, is_typical: bool, is_replayed: bool) -> None:
        """A pass that compiles or captures is not typical."""
        running, self._running = self._running, None
        if running is None or result is None or not is_typical:
            return
        stopwatch, hidden = running
        stopwatch.end_forward(is_replayed)
        if not (hidden.requires_grad and result.requires_grad):
            # Nothing then shows where backward ends, so forward stands for both.
            self._pending.append(stopwatch)
            return

        def end_backward(gradient: Tensor) -> None:
            handle.remove()  # The caller's own embeddings may outlive the step.
            stopwatch.mark()
            self._pending.append(stopwatch)

        result.register_hook(stopwatch.mark)
        handle = hidden.register_hook(end_backward)

    def update(self) -> None:
        while self._pending and self._pending[0].is_over():
            self.add(self._pending.popleft().timing())

    def add(self, timing: Timing) -> None:
        if timing.is_replayed:
            self._replayed.append(timing)
            if len(self._replayed) == _REPLAYS:
                self.pays = _MARGIN * _ms_per_token(self._replayed) < _ms_per_token(self._ordinary)
            return
        self._ordinary.append(timing)
        if self.pays is None:
            waits = sum(abs(t.forward_ms - t.host_ms) < _CLOSE * t.host_ms for t in self._ordinary)
            if waits >= max(_WAITS, len(self._ordinary) / 2):
                self.pays = True
            elif len(self._ordinary) == _MOST_ORDINARY:
                self.pays = False
