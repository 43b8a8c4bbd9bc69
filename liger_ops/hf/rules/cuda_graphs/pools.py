"""The memory that a decoder's CUDA graphs work in, and the capture of a function."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_library_defs.core.torch_internals import needs_static_shapes, unowned_alias

from ....backend import implementation


class CaptureError(Exception):
    """Its message completes "the layers run without CUDA graphs, because"."""


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def can_capture(tensor: Tensor) -> bool:
    is_nvidia = tensor.is_cuda and torch.version.hip is None
    return (
        is_nvidia and implementation(tensor.device) == "triton" and not needs_static_shapes(tensor)
    )


def has_room(device: torch.device, growth: float) -> bool:
    """Whether the process's memory could grow by that factor, and then double.

    The loss head and the gradients cannot reuse the memory of a pool.
    """
    free, _ = torch.cuda.mem_get_info(device)
    held = torch.cuda.memory_reserved(device)
    return 2 * growth * held <= held + free


@contextmanager
def refusing_to_wait() -> Iterator[None]:
    """Raises if the work inside waited for the device, which would ruin a capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if any("called a synchronizing" in str(each.message) for each in caught):
        raise CaptureError("a layer waits for the device")


@contextmanager
def _without_collection() -> Iterator[None]:
    """Garbage may hold an old graph, and destroying one during a capture is an error."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _capture(stream: Any, pool: Any, work: Callable[[], Any]) -> tuple[Any, Any]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream), _without_collection(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        # A data loader's thread may pin memory meanwhile.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            return graph, work()
        finally:
            graph.capture_end()


class _Workspace(NamedTuple):
    """The stream of all captures on a device, and a pool for cuBLAS's workspace on that stream.

    torch allocates the workspace at a stream's first product, and anyone may free it. In a pool
    that lasts and serves nothing else, it stays valid for the graphs that point to it.
    """

    stream: Any
    pool: Any
    keeps_pool_alive: Any = None

    def claim(self) -> Any:
        def products() -> None:
            x = torch.zeros(16, 16, device=self.stream.device)
            torch.addmm(x[0], x, x @ x)

        graph, _ = _capture(self.stream, self.pool, products)
        return graph


@cache
def _workspace(device: torch.device) -> _Workspace:
    workspace = _Workspace(torch.cuda.Stream(device), torch.cuda.graph_pool_handle())
    return workspace._replace(keeps_pool_alive=workspace.claim())


class Pools:
    """One pool for the forward graphs of all layers and shapes, and one for the backward graphs.

    Backward graphs thus overwrite no saved activations, and may run in any order.
    """

    def __init__(self, device: torch.device) -> None:
        # The activations that ordinary calls left in the cache would otherwise be held twice.
        torch.cuda.empty_cache()
        self.device = device
        self._forward, self._backward = (torch.cuda.graph_pool_handle() for _ in range(2))
        self._claims: list[Any] = []

    def prepare(self) -> None:
        """Call it before a round of captures, once this thread has run a product."""
        self._claims.append(_workspace(self.device).claim())

    def capture(self, work: Callable[[], Any], is_backward: bool) -> tuple[Any, Any]:
        """Returns a graph, and the result of `work`, which is filled only by a replay."""
        pool = self._backward if is_backward else self._forward
        return _capture(_workspace(self.device).stream, pool, work)

    @staticmethod
    def alias(tensor: Tensor) -> Tensor:
        """The same memory, which later captures are free to take once the tensor is gone."""
        return unowned_alias(tensor)
