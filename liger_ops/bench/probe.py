"""Measures device time and memory. Tests without a GPU substitute another `Probe`."""

from collections.abc import Callable
from typing import Protocol

import torch

from torch_library_defs.core import torch_internals

# A device time is the median of this many runs.
REPEATS = 15
# Work that takes longer to launch is waiting for the device, which no spin can hide.
_MAX_SPIN_US = 5000.0


class Probe(Protocol):
    device: torch.device

    def device_us(self, work: Callable[[], object], host_us: float) -> float:
        """Device time of `work`, which takes the host about `host_us` to launch."""

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """The most memory held during `work`, above what was held before it."""

    def free_bytes(self) -> int: ...


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize()


def is_broken(device: torch.device) -> bool:
    """Whether a kernel has faulted, after which the process cannot use the device again."""
    try:
        synchronize(device)
    except RuntimeError:
        return True
    return False


def busy_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The time in which the device ran any kernel or copy of the work, by the profiler."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        synchronize(device)
    total = busy_until = 0
    for start, end in sorted(torch_internals.device_intervals(profile)):
        total += max(end - max(start, busy_until), 0)
        busy_until = max(busy_until, end)
    return total / 1e9


def pooled_bytes(device: torch.device) -> int:
    """The memory of CUDA graphs, which the allocator's peak counts as free."""
    segments = torch.cuda.memory_snapshot() if device.type == "cuda" else ()
    pools = (s for s in segments if s["segment_pool_id"] != (0, 0))
    return sum(s["total_size"] - s["allocated_size"] for s in pools)


class CudaProbe:
    def __init__(self) -> None:
        self.device = torch.device("cuda")
        cache = torch.cuda.get_device_properties(self.device).L2_cache_size
        self._l2_filler = torch.rand(max(4 * cache, 2**28) // 4, device=self.device)
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        # An idle card starts at a low clock. Assuming the fastest keeps every spin long enough.
        cycles = 10**7
        fastest = min(
            self._elapsed_us(lambda: torch_internals.spin_device(cycles)) for _ in range(10)
        )
        self._cycles_per_us = cycles / fastest

    def _elapsed_us(self, work: Callable[[], object]) -> float:
        self._start.record()
        work()
        self._end.record()
        self._end.synchronize()
        return self._start.elapsed_time(self._end) * 1e3

    def device_us(self, work: Callable[[], object], host_us: float) -> float:
        # Empty the L2 cache by reading. Writing would leave dirty lines for `work` to write back.
        self._l2_filler.sum()
        # The device spins while the host queues the work, so the events see no launch gaps.
        torch_internals.spin_device(int(min(2 * host_us + 300, _MAX_SPIN_US) * self._cycles_per_us))
        return self._elapsed_us(work)

    def peak_bytes(self, work: Callable[[], object]) -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0]
