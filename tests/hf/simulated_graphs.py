"""Stands in for CUDA graphs on the CPU: a capture records ops, and a replay runs them in place."""

import contextlib
import time
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from liger_ops.hf.rules.cuda_graphs import payoff, pools

aten = torch.ops.aten


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        # Unlike a real capture, this one runs the ops, so their inputs have to be valid.
        if op in (aten.new_empty_strided.default, aten.empty_like.default):
            return result.copy_(args[0])
        if not op.is_view:
            self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.calls:
            with torch.autocast("cpu", enabled=False):
                values = op(*args, **kwargs)
            for place, value in zip(tree_leaves(result), tree_leaves(values), strict=True):
                if isinstance(place, torch.Tensor):
                    place.data.copy_(value.clone())


class Pools:
    alias = staticmethod(torch.Tensor.detach)

    def __init__(self, device):
        self.device = device

    def prepare(self):
        pass

    def capture(self, work, is_backward):
        with torch.random.fork_rng([]), Graph() as graph:
            result = work()
        return graph, result


def simulate(monkeypatch):
    monkeypatch.setattr(pools, "Pools", Pools)
    monkeypatch.setattr(pools, "can_capture", lambda tensor: True)
    monkeypatch.setattr(pools, "refusing_to_wait", contextlib.nullcontext)


class Event:
    def __init__(self, enable_timing):
        self.seconds = time.perf_counter()

    def query(self):
        return True

    def elapsed_time(self, end):
        return (end.seconds - self.seconds) * 1e3


def simulate_events(monkeypatch):
    stream = SimpleNamespace(record_event=lambda event: event)
    cuda = SimpleNamespace(Event=Event, current_stream=lambda device: stream)
    monkeypatch.setattr(payoff, "torch", SimpleNamespace(cuda=cuda))
