"""One call of a compiled graph, as a forward and a backward CUDA graph.

Weights are read where they lie. Other tensors are copied in and out, so that nothing that a caller
holds is overwritten by a later replay.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from torch_library_defs.core.torch_internals import DISPATCHER, copies_of, version_of

from .backend import CompiledGraph

_MOVED = (
    "patch: a weight has moved since the forward pass, which ran as a CUDA graph; "
    "patch with cuda_graphs=False"
)


@dataclass(frozen=True, eq=False)
class Slot:
    """A fixed place for a tensor. Layers share one if they got the same tensor when captured."""

    tensor: Tensor


class Pass:
    """One pass through the layers: what its slots hold, and whether backward still needs them."""

    def __init__(self, replays: list["Replay"]) -> None:
        self._sources: dict[Slot, tuple[weakref.ref[Tensor], int]] = {}
        # Each replay saves this for backward, so autograd frees it when the last one is done.
        self.token: Any = torch.empty(1, device="cpu")
        # The graphs last until then too. A loss that is kept for longer must not hold their pools.
        vars(self.token)["replays"] = replays
        self._token = StorageWeakRef(self.token.untyped_storage())

    def end(self) -> None:
        self.token = None

    def awaits_backward(self) -> bool:
        return not self._token.expired()

    def note(self, slot: Slot, source: Tensor) -> None:
        self._sources[slot] = (weakref.ref(source), version_of(source))

    def holds(self, slot: Slot, tensor: Tensor) -> bool:
        source, version = self._sources[slot]
        return source() is tensor and version == version_of(tensor)

    def slot_of(self, tensor: Tensor) -> Slot | None:
        return next((slot for slot in self._sources if self.holds(slot, tensor)), None)

    def fill(self, slot: Slot, tensor: Tensor) -> bool:
        """Fails if the slot holds another tensor, which an earlier layer's backward may read."""
        if slot in self._sources:
            return self.holds(slot, tensor)
        if slot.tensor.shape != tensor.shape:
            return False
        slot.tensor.copy_(tensor.detach())
        self.note(slot, tensor)
        return True


@dataclass(frozen=True)
class Backward:
    graph: Any
    # For each result the place for its gradient, or None if it has none.
    upstream: list[Tensor | None]
    # For each dtype, the gradients and their positions among the differentiable arguments.
    groups: list[tuple[list[Tensor], list[int]]]

    def run(self, upstream: tuple[Tensor, ...], count: int) -> list[Tensor | None]:
        for place, gradient in zip(self.upstream, upstream, strict=True):
            if place is not None:
                place.copy_(gradient)
        self.graph.replay()
        gradients: list[Tensor | None] = [None] * count
        for tensors, positions in self.groups:
            for at, copy in zip(positions, copies_of(tensors), strict=True):
                gradients[at] = copy
        return gradients


@dataclass(frozen=True)
class Replay:
    compiled: CompiledGraph
    # The positions of the arguments of each kind.
    sizes_at: list[int]
    weights_at: list[int]
    differentiable_at: list[int]
    # What those were at the capture.
    sizes: list[int]
    addresses: list[int]
    inputs: list[tuple[int, Slot]]
    graph: Any
    results: list[Slot]
    backward: Backward | None

    def run(self, compiled: CompiledGraph, args: tuple[Any, ...], through: Pass) -> Any:
        """The results, or None if this is not the call that was captured."""
        if compiled is not self.compiled or [args[at] for at in self.sizes_at] != self.sizes:
            return None
        weights = [args[at] for at in self.weights_at]
        if list(map(Tensor.data_ptr, weights)) != self.addresses:
            return None
        for at, slot in self.inputs:
            if not through.fill(slot, args[at]):
                return None
        # The device gets its work first, since it may be idle.
        self.graph.replay()
        saved = (through.token, *weights)
        results = _apply(self, saved, *[args[at] for at in self.differentiable_at])
        for slot, result in zip(self.results, results, strict=True):
            through.note(slot, result)
        return results


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, saved: tuple[Tensor, ...], *inputs: Tensor) -> Any:
        results = [slot.tensor.clone() for slot in replay.results]
        ctx.replay = weakref.ref(replay)
        ctx.save_for_backward(*saved)
        places = replay.backward.upstream if replay.backward else [None] * len(results)
        constant = [x for x, place in zip(results, places, strict=True) if place is None]
        ctx.mark_non_differentiable(*constant)
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        # Reading these raises if a weight has been changed in place, which a replay would miss.
        (_token, *weights), replay = ctx.saved_tensors, ctx.replay()
        if list(map(Tensor.data_ptr, weights)) != replay.addresses:
            raise RuntimeError(_MOVED)
        return None, None, *replay.backward.run(upstream, len(replay.differentiable_at))


_apply = _Replayed.apply if DISPATCHER is None else DISPATCHER.native_apply(_Replayed)
