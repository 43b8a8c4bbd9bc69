"""`LayerGraphs`: one decoder's CUDA graphs, and the choice to replay them in each pass."""

import threading
import warnings
import weakref
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_library_defs.core.torch_internals import has_saved_tensor_hooks, is_managed_by_fsdp

from . import pools
from .backend import CompiledGraph, current
from .buckets import Batch
from .capture import Capture
from .payoff import Payoff
from .pools import CaptureError
from .replay import Pass, Replay

# With more shapes than this, all graphs are dropped, since each takes some memory of its own.
_MOST_SHAPES = 48
# A capture costs about as much as so many replays gain. The first ones are not held against it.
_REPLAYS_FOR_A_CAPTURE, _FREE_CAPTURES = 4, 48
_OUTER_CHECKPOINT = "their activations go through a checkpoint or a hook outside their graphs"


def warn(reason: str) -> None:
    warnings.warn(f"patch: the layers run without CUDA graphs, because {reason}", stacklevel=2)


def _why_weights_forbid(decoder: Any) -> str:
    # FSDP and ZeRO-3 may gather a weight at another address for backward.
    is_zero_3 = any(hasattr(weight, "ds_id") for weight in decoder.parameters())
    if is_zero_3 or any(map(is_managed_by_fsdp, decoder.modules())):
        return "their weights are sharded"
    is_plain = all(type(weight) is nn.Parameter for weight in decoder.parameters())
    return "" if is_plain else "their weights are quantised, or are not ordinary tensors"


class LayerGraphs:
    """A pass calls `is_wanted`, `start` and `finish`. Without `always`, graphs have to pay."""

    def __init__(self, decoder: nn.Module, always: bool) -> None:
        self._decoder, self._always = weakref.ref(decoder), always
        self._payoff = Payoff()
        self._has_given_up = False
        self._thread: threading.Thread | None = None
        self._warned: set[str] = set()
        self.captures = self.replays = 0
        # For each shape, the calls of a pass in their order. All of them share the pools.
        self._shapes: dict[Hashable, list[Replay]] = {}
        self._pools: pools.Pools | None = None
        # The tokens that the pools are made for, and the most that have reached backward.
        self._capacity = self._most_tokens = 0
        # The last pass that used the pools, and the last shape, before any filler.
        self._pass: Pass | None = None
        self._last_shape: Hashable = None
        # Whether all the calls of the last pass could have been replayed.
        self._can_replay = False
        self._reset()

    def _reset(self) -> None:
        """The state of the pass that is running."""
        self._replays: list[Replay] | None = None
        self._capture: Capture | None = None
        self._tokens = 0
        self._calls, self._is_typical, self._is_replayable = 0, True, True

    def release(self) -> None:
        """Drops the graphs, and frees their memory unless a backward pass still needs it."""
        had_pools, self._shapes, self._pools, self._capacity = self._pools, {}, None, 0
        if had_pools is not None:
            torch.cuda.empty_cache()

    def _warn(self, reason: str) -> None:
        if self._always and reason not in self._warned:
            self._warned.add(reason)
            warn(reason)

    def refuse(self, reason: str) -> None:
        """For a pass that runs in the ordinary way, and needs the memory for that."""
        self.release()
        self._warn(reason)

    def _give_up(self, reason: str) -> None:
        self._has_given_up = True
        self.refuse(reason)

    def is_wanted(self) -> bool:
        """Whether this pass is worth a look. It costs nothing once graphs have been ruled out."""
        # Reading an event or freeing a graph would ruin a capture of the caller's own.
        if pools.is_capturing():
            return False
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.current_thread()
            # Asking before the first trace lets that choose kernels for ordinary calls.
            if reason := _why_weights_forbid(self._decoder()):
                self._give_up(reason)
        if self._has_given_up or self._thread is not threading.current_thread():
            return False
        self._payoff.update()
        if self._payoff.pays is False:
            self._give_up("they do not pay")
        elif self.captures > _FREE_CAPTURES + self.replays / _REPLAYS_FOR_A_CAPTURE:
            self._give_up("they keep needing to be captured again")
        return not self._has_given_up

    def _why_not(self, hidden: Tensor, batch: Batch) -> str:
        if not pools.can_capture(hidden):
            return "the call does not run kernels on an NVIDIA GPU"
        if has_saved_tensor_hooks():
            return _OUTER_CHECKPOINT
        if batch.layout is not None and batch.layout.padding is not None:
            return "their attention has to work around padding"
        # Timing would decide whether there is filler, which changes how sums are rounded.
        if torch.are_deterministic_algorithms_enabled() and not self._always:
            return "the results have to repeat"
        return ""

    def _is_ready(self) -> bool:
        """Whether this pass can replay."""
        if self._pass is not None and self._pass.awaits_backward():
            self._warn("an earlier forward pass still awaits its backward")
            return False
        if self._capacity > self._most_tokens:
            self.release()  # The step that made the pools has failed, perhaps for their size.
        return self._can_replay and bool(self._always or self._payoff.pays)

    def start(self, hidden: Tensor, batch: Batch, may_add_filler: bool) -> Batch:
        """Returns what the layers are to get, which is this batch or its bucket."""
        if reason := self._why_not(hidden, batch):
            self.refuse(reason)
            return batch
        own_tokens = batch.tokens
        repeats, self._last_shape = batch.shape() == self._last_shape, batch.shape()
        if self._is_ready():
            if may_add_filler and batch.layout is not None and not (repeats and batch.is_uniform()):
                # New pools start at full size, since growing them drops all graphs.
                batch = batch.in_bucket(self._most_tokens if self._pools is None else 0)
                self._use_graphs(hidden.device, batch)
            elif repeats or batch.shape() in self._shapes:
                self._use_graphs(hidden.device, batch)
            else:
                self.refuse("the batches vary in shape, and cannot be filled up to a bucket")
        if not self._always:
            self._payoff.start(hidden, own_tokens)
        self._tokens, current.runner = batch.tokens, self._run
        return batch

    def _use_graphs(self, device: torch.device, batch: Batch) -> None:
        if (shape := batch.shape()) in self._shapes:
            self._replays = self._shapes[shape]
            self._pass = Pass(self._replays)
            return
        if reason := _why_weights_forbid(self._decoder()):
            return self._give_up(reason)
        # A larger batch would not fit the pools' blocks, and would add its own to them.
        if (
            self._pools is None
            or batch.tokens > self._capacity
            or len(self._shapes) == _MOST_SHAPES
        ):
            growth = max(batch.tokens / max(self._most_tokens, 1), 1)
            if not (self._always or pools.has_room(device, growth)):
                return self._give_up("memory is short")
            self.release()
            self._pools, self._capacity = pools.Pools(device), batch.tokens
        self._replays = self._shapes[shape] = []
        self._pass = Pass(self._replays)
        self._capture, self._is_typical = Capture(self._pools, self._pass), False

    def _run(self, compiled: CompiledGraph, args: tuple[Any, ...]) -> Any:
        at, self._calls = self._calls, self._calls + 1
        is_saved_as_is = torch.is_grad_enabled() and not has_saved_tensor_hooks()
        if self._replays is not None and is_saved_as_is:
            results = self._replay(at, compiled, args)
            if results is not None:
                return results
        if self._replays is not None:
            # The layers have changed since the capture. The next pass captures them again.
            self._replays, self._is_typical = None, False
            self.release()
        self._is_typical &= compiled.has_run
        results = compiled.run(*args) if compiled.has_run else compiled.run_first(args)
        if reason := compiled.why_not_replayed if is_saved_as_is else _OUTER_CHECKPOINT:
            self._is_replayable = False
            self.refuse(reason)
        return results

    def _replay(self, at: int, compiled: CompiledGraph, args: tuple[Any, ...]) -> Any:
        assert self._replays is not None and self._pass is not None
        if self._capture is not None and compiled.has_run and not compiled.why_not_replayed:
            try:
                self._replays.append(self._capture.add(compiled, args))
            except (CaptureError, RuntimeError) as error:
                is_ours = isinstance(error, CaptureError)
                self._give_up(str(error) if is_ours else f"their capture failed: {error}")
        if at >= len(self._replays):
            return None
        return self._replays[at].run(compiled, args, self._pass)

    def _note_backward(self, tokens: int, gradient: Tensor) -> None:
        self._most_tokens = max(self._most_tokens, tokens)

    def finish(self, result: Tensor | None = None) -> None:
        """Ends the pass, if it has not ended. A pass that raised has no result."""
        if current.runner != self._run:
            return
        if result is not None and result.requires_grad and self._tokens > self._most_tokens:
            result.register_hook(partial(self._note_backward, self._tokens))
        current.runner, is_replayed = None, self._replays is not None
        self._can_replay = self._is_replayable and self._calls > 0
        self._payoff.stop(result, self._is_typical and self._can_replay, is_replayed)
        if self._capture is not None:
            self.captures += 1
        elif is_replayed:
            self.replays += 1
        if self._pass is not None:
            self._pass.end()
        if not self._replays and self._capture is not None:
            self.release()  # A pool lasts only as long as some graph uses it.
        self._reset()
