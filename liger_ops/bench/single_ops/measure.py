"""Checks and times every implementation of one case, and the case's floor."""

import gc
import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any

import torch
from torch import Tensor

from liger_ops.bench.probe import REPEATS, Probe, is_broken, synchronize
from liger_ops.bench.results import Record, describe
from liger_ops.bench.single_ops import peers
from liger_ops.bench.single_ops.ops import OPS
from liger_ops.bench.single_ops.record import Case
from liger_ops.bench.single_ops.trial import (
    DTYPES,
    TOLERANCES,
    Inputs,
    Trial,
    expected,
    largest_error,
    make_inputs,
)

GEMM_REPEATS = 3  # each takes tens of milliseconds
HOST_CALLS = 100
HOST_ROUNDS = 9


def _host_us(work: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) * 1e6 / calls


def _median_device_us(work: Callable[[], object], probe: Probe, repeats: int) -> float:
    work()
    return median(probe.device_us(work, host_us=50.0) for _ in range(repeats))


def _copy_us(traffic_bytes: int, probe: Probe) -> float:
    # A copy reads four bytes and writes four for each fp32 element.
    source = torch.rand(max(1, traffic_bytes // 8), device=probe.device)
    target = torch.empty_like(source)
    return _median_device_us(lambda: target.copy_(source), probe, REPEATS)


@torch.no_grad()
def _floor(inputs: Inputs, probe: Probe) -> Record:
    """The time of a copy that moves as many bytes as the op must, or of the loss head's GEMMs."""
    traffic = OPS[inputs.case.op].traffic
    if traffic is not None:
        size = DTYPES[inputs.case.dtype].itemsize
        forward, backward = (_copy_us(n * size, probe) for n in traffic(inputs.case.shape))
        return {"kind": "copy", "forward_us": forward, "backward_us": backward}
    x, weight, _ = inputs.args
    logits = x.new_empty(len(x), len(weight))
    forward = _median_device_us(lambda: torch.mm(x, weight.T, out=logits), probe, GEMM_REPEATS)
    backward = _median_device_us(lambda: (logits @ weight, logits.T @ x), probe, GEMM_REPEATS)
    return {"kind": "gemm", "forward_us": forward, "backward_us": backward}


def _time_device(trial: Trial, probe: Probe, repeats: int) -> Record:
    host_forward, host_backward = [], []

    def run() -> None:
        host_forward.append(_host_us(trial.forward, probe.device))
        host_backward.append(_host_us(trial.backward, probe.device))

    for _ in range(repeats // 3):
        trial.prepare()
        peak = probe.peak_bytes(run)
    host_forward_us, host_backward_us = median(host_forward), median(host_backward)

    forward, backward = [], []
    for _ in range(repeats):
        trial.prepare()
        forward.append(probe.device_us(trial.forward, host_forward_us))
        backward.append(probe.device_us(trial.backward, host_backward_us))
    return {
        "forward_us": median(forward),
        "backward_us": median(backward),
        "host_forward_us": host_forward_us,
        "host_backward_us": host_backward_us,
        "extra_bytes": max(0, peak - sum(leaf.nbytes for leaf in trial.leaves)),
    }


def _time_host(trial: Trial, device: torch.device) -> Record:
    """Back-to-back calls, on inputs so small that the device keeps up with them."""

    def both() -> None:
        trial.forward()
        trial.backward()

    def per_call(work: Callable[[], None]) -> float:
        return median(_host_us(work, device, HOST_CALLS) for _ in range(HOST_ROUNDS))

    forward = per_call(trial.forward)
    return {"host_forward_us": forward, "host_backward_us": per_call(both) - forward}


def _measure(trial: Trial, case: Case, wanted: list[Tensor], probe: Probe) -> Record:
    error = largest_error(trial, wanted)
    if not error <= TOLERANCES[case.dtype]:  # NaN fails too
        return {"failed": f"wrong result: relative error {error:.2g}"}
    if case.host:
        return {"error": error, **_time_host(trial, probe.device)}
    repeats = REPEATS if OPS[case.op].traffic else GEMM_REPEATS
    return {"error": error, **_time_device(trial, probe, repeats)}


def failed_case(case: Case, implementations: Sequence[str], reason: str) -> Record:
    """The JSON record of a case that has not run."""
    offered = [name for name in implementations if peers.offers(name, case.op)]
    return {
        "op": case.op,
        "shape": list(case.shape),
        "dtype": case.dtype,
        "kind": "host" if case.host else "device",
        # Nothing here reads these two, but released readers of format 1 need them present.
        "bar": None,
        "memory_bar": None,
        "floor": None,
        "implementations": {name: {"failed": f"not run: {reason}"} for name in offered},
    }


def measure_case(
    case: Case,
    implementations: Sequence[str],
    probe: Probe,
    crashed: Mapping[str, str],
    built: Mapping[str, Callable[..., Any]] | None = None,
) -> Record:
    """The case's JSON record. Implementations in `crashed` are failed without being run.

    `built` holds those that have been compiled for the case already.
    """
    torch.cuda.empty_cache()
    try:
        inputs = make_inputs(case, probe.device)
        wanted = expected(inputs)
        floor = None if case.host else _floor(inputs, probe)
    except Exception as error:  # most likely, the case is too large for the card
        return failed_case(case, implementations, describe(error))

    record = failed_case(case, implementations, "a kernel faulted the device")
    record["floor"], timings = floor, record["implementations"]
    for name in timings:
        if name in crashed:
            timings[name] = {"failed": crashed[name]}
            continue
        if OPS[case.op].traffic is None:  # the eager peer's logits need unfragmented memory
            gc.collect()
            torch.cuda.empty_cache()
        try:
            timings[name] = _measure(
                Trial(name, inputs, (built or {}).get(name)), case, wanted, probe
            )
        except Exception as error:
            timings[name] = {"failed": describe(error)}
            if is_broken(probe.device):
                break
    return record
