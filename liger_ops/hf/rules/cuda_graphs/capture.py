"""Captures the calls of one pass through the layers, in order."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from . import pools
from .backend import CompiledGraph
from .pools import CaptureError, Pools
from .replay import Backward, Pass, Replay, Slot

# Attention's backward adds in a varying order. Another dropout mask is off by far more than this.
_TOLERANCE = 1e-2


def _leaf(value: Any, like: Any) -> Any:
    """Keeps a capture away from the hooks on a weight, and from its place in autograd's graph."""
    return value if type(value) is int else value.detach().requires_grad_(like.requires_grad)


def _differentiable(values: Sequence[Any]) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor) and x.requires_grad]


def _gradients(results: Sequence[Tensor], inputs: Sequence[Any], upstream: Sequence[Any]) -> Any:
    """Runs on this thread, which has the capture. The saved activations stay allocated."""
    with (
        torch.autograd.set_multithreading_enabled(False),
        torch.autocast(results[0].device.type, enabled=False),
    ):
        ends = (_differentiable(results), _differentiable(inputs))
        given = [x for x in upstream if x is not None]
        return torch.autograd.grad(*ends, given, retain_graph=True, allow_unused=True)


def _same_random_numbers(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def _ordinary_step(compiled: CompiledGraph, args: Sequence[Any]) -> list[Any]:
    """The results, and the gradients for which the results themselves are upstream."""
    inputs = list(map(_leaf, args, args))
    results = compiled.run(*inputs)
    upstream = [x.detach() for x in _differentiable(results)]
    gradients = _gradients(results, inputs, upstream) if upstream else ()
    return [*(x.detach() for x in results), *gradients]


def _replayed_step(replay: Replay) -> list[Any]:
    replay.graph.replay()
    results = tuple(slot.tensor for slot in replay.results)
    if replay.backward is None:
        return list(results)
    return [*results, *replay.backward.run(results, len(replay.differentiable_at))]


def _agree(actual: Sequence[Any], wanted: Sequence[Any]) -> bool:
    pairs = [(a.float(), w.float()) for a, w in zip(actual, wanted, strict=True) if w is not None]
    # An ordinary step that overflows, as fp16 can, shows nothing.
    agree = [((a - w).norm() <= _TOLERANCE * w.norm()) | ~w.norm().isfinite() for a, w in pairs]
    return bool(torch.stack(agree).all())


class Capture:
    """While it lives, its graphs' activations are allocated, so later layers go elsewhere.

    Afterwards the graphs of other shapes reuse that memory.
    """

    def __init__(self, memory: Pools, through: Pass) -> None:
        self._pools, self._pass = memory, through
        self._allocated: list[Any] = []
        self._checked: set[CompiledGraph] = set()

    def add(self, compiled: CompiledGraph, args: tuple[Any, ...]) -> Replay:
        """Like layers share a compiled graph, and the first of them is checked."""
        device = self._pools.device
        if any(isinstance(arg, Tensor) and arg.device != device for arg in args):
            raise CaptureError("they are on several devices")
        if compiled in self._checked:
            return self._capture(compiled, args)
        # This also does what a capture could not, such as planning for a new shape.
        with _same_random_numbers(device), pools.refusing_to_wait():
            wanted = _ordinary_step(compiled, args)
        if not self._checked:
            self._pools.prepare()
        self._checked.add(compiled)
        replay = self._capture(compiled, args)
        for at, slot in replay.inputs:
            self._pass.fill(slot, args[at])
        with _same_random_numbers(device):
            if not _agree(_replayed_step(replay), wanted):
                raise CaptureError("a replayed layer gave other numbers")
        return replay

    def _slot(self, tensor: Tensor) -> Slot:
        self._allocated.append(tensor)
        return Slot(self._pools.alias(tensor))

    def _capture(self, compiled: CompiledGraph, args: tuple[Any, ...]) -> Replay:
        sizes_at, weights_at, copied_at = (
            [at for at, arg in enumerate(args) if type(arg) is kind]
            for kind in (int, nn.Parameter, Tensor)
        )
        slots: dict[int, Slot] = {}
        inputs: list[Any] = []

        def forward() -> Sequence[Tensor]:
            values = list(args)
            for at in copied_at:
                x = args[at]
                slot = self._pass.slot_of(x)
                slots[at] = slot or self._slot(x.new_empty_strided(x.shape, x.stride()))
                values[at] = slots[at].tensor
            inputs.extend(map(_leaf, values, args))
            return compiled.run(*inputs)

        graph, results = self._pools.capture(forward, is_backward=False)
        return Replay(
            compiled=compiled,
            sizes_at=sizes_at,
            weights_at=weights_at,
            differentiable_at=[at for at, arg in enumerate(args) if _differentiable([arg])],
            sizes=[args[at] for at in sizes_at],
            addresses=[args[at].data_ptr() for at in weights_at],
            inputs=list(slots.items()),
            graph=graph,
            results=[self._slot(result) for result in results],
            backward=self._capture_backward(results, inputs) if _differentiable(results) else None,
        )

    def _capture_backward(self, results: Sequence[Tensor], inputs: Sequence[Any]) -> Backward:
        def backward() -> tuple[list[Tensor | None], Any]:
            upstream = [torch.empty_like(x) if x.requires_grad else None for x in results]
            return upstream, _gradients(results, inputs, upstream)

        graph, (upstream, gradients) = self._pools.capture(backward, is_backward=True)
        groups: dict[torch.dtype, tuple[list[Tensor], list[int]]] = {}
        for at, gradient in enumerate(gradients):
            if gradient is not None:
                tensors, positions = groups.setdefault(gradient.dtype, ([], []))
                tensors.append(self._pools.alias(gradient))
                positions.append(at)
        places = [None if x is None else self._pools.alias(x) for x in upstream]
        return Backward(graph, places, list(groups.values()))
