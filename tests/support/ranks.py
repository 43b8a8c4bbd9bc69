"""Real processes that join one process group on loopback, and run the functions sent to them."""

import contextlib
import datetime
import gc
import multiprocessing
import os
import tempfile
import traceback
from importlib import metadata
from multiprocessing.connection import wait

import pytest
from packaging.version import Version

from tests.support import interpreter

TIMEOUT_SECONDS = 300


def _interpreter_can_loop():
    triton, numpy = (Version(metadata.version(name)) for name in ("triton", "numpy"))
    return triton >= Version("3.7") or numpy < Version("2.4")


def _serve(connection, rank, size, store, device_type):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if device_type == "cpu":
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    gc.set_threshold(50_000)  # as in conftest.py
    import torch
    import torch.distributed as dist
    from torch._inductor import config as inductor

    torch.set_num_threads(1)
    inductor.cpp.vec_isa_ok = False
    if device_type == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "nccl" if device_type == "cuda" else "gloo",
        store=dist.FileStore(store, size),
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=TIMEOUT_SECONDS),
    )
    import liger_ops

    interpreter.speed_up()
    while True:
        try:
            function, args, kernels = connection.recv()
        except EOFError:
            return
        try:
            torch.manual_seed(0)
            with liger_ops.use_reference(not kernels):
                function(*args)
        except BaseException:
            connection.send(f"rank {rank}: {traceback.format_exc()}")
        else:
            connection.send(None)
        gc.collect()
        gc.freeze()  # as in conftest.py


class Ranks(contextlib.AbstractContextManager):
    """The processes start on the first `run`, and again after a rank has died or hung."""

    def __init__(self, size, device_type="cpu"):
        self.size, self.device_type = size, device_type
        self.processes, self.connections = [], []
        self.folder = None

    def _start(self):
        context, self.folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        store = os.path.join(self.folder.name, "store")
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            args = (theirs, rank, self.size, store, self.device_type)
            self.processes.append(context.Process(target=_serve, args=args, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.connections.append(ours)

    def run(self, function, *args, kernels=False):
        """Runs `function(*args)` on every rank, through the references unless `kernels`."""
        __tracebackhide__ = True
        if kernels and self.device_type == "cpu" and not _interpreter_can_loop():
            pytest.skip("Triton 3.6's interpreter needs numpy below 2.4")
        if not self.processes:
            self._start()
        waiting, failures = list(self.connections), []
        try:
            for connection in self.connections:
                connection.send((function, args, kernels))
            while waiting and (ready := wait(waiting, 1 if failures else TIMEOUT_SECONDS)):
                for connection in ready:
                    waiting.remove(connection)
                    try:
                        failures += filter(None, [connection.recv()])
                    except EOFError:
                        failures.append("a rank died")
        finally:
            # Also when the test runs out of time, since the next would read a late reply.
            if waiting or "a rank died" in failures:
                self.__exit__()
        if waiting or failures:
            pytest.fail(failures[0] if failures else "the ranks hung", pytrace=False)

    def __exit__(self, *exception):
        for process, connection in zip(self.processes, self.connections, strict=True):
            process.kill()
            process.join()
            connection.close()
        self.processes, self.connections = [], []
        if self.folder is not None:
            self.folder.cleanup()
