"""Times implementations of one case beside the matrix products that none of them can do without."""

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import median
from typing import Any

import torch
from torch import Tensor

from liger_ops.bench.probe import Probe
from liger_ops.bench.results import OURS, Record, Rows, describe

PRODUCTS = "products"
ROUNDS = 7
_TOLERANCE = 0.02
_HOST_US = 2000.0  # a generous guess at the time that the host takes to launch a run


def beside_products(
    runs: Mapping[str, Callable[[], Sequence[Tensor]]],
    products: Callable[[], Any],
    probe: Probe,
    gradient_bytes: int,
    unchecked: Collection[str] = (),
) -> Record:
    """Each run returns results and gradients, which must be those of the first."""
    timings: Record = {}
    works: dict[str, Callable[[], Any]] = {}
    expected = None
    for name, run in runs.items():
        try:
            torch.manual_seed(0)
            found = run()
            expected = expected or found
            errors = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
            if name not in unchecked and not max(map(float, errors)) <= _TOLERANCE:
                raise ValueError("its results differ from ours")
            del found
            timings[name] = {"extra_bytes": max(probe.peak_bytes(run) - gradient_bytes, 0)}
            works[name] = run
        except Exception as error:
            timings[name] = {"failed": describe(error)}
    works[PRODUCTS] = products
    # They take turns, and each round starts with another, since a card's clock follows its heat.
    turns, rounds = deque(works), []
    for _ in range(ROUNDS + 1):
        rounds.append({name: probe.device_us(works[name], _HOST_US) for name in turns})
        turns.rotate()
    times = {name: median(each[name] for each in rounds[1:]) for name in works}
    for name in works.keys() - {PRODUCTS}:
        timings[name]["us"] = times[name]
    return {"us": times[PRODUCTS], "implementations": timings}


def rows(
    cases: list[Record],
    digits: int = 1,
    floor: str = PRODUCTS,
    memory: Sequence[str] = ("extra_bytes",),
) -> Rows:
    """Times in ms, each with its figures of memory in GiB."""
    names = list(dict.fromkeys(name for case in cases for name in case["implementations"]))

    def cell(timing: Record | None) -> str:
        if timing is None or "failed" in timing:
            return "-" if timing is None else "failed"
        sizes = (f"{timing[field] / 2**30:.2f}" for field in memory)
        return " / ".join([f"{timing['us'] / 1e3:.{digits}f}", *sizes])

    table = [["Case", "Shape", floor, *names, f"{OURS} / {floor}"]]
    for case in cases:
        timings = case["implementations"]
        ours = timings.get(OURS, {}).get("us")
        cells = [f"{case['us'] / 1e3:.{digits}f}", *(cell(timings.get(name)) for name in names)]
        table.append(
            [case["op"], case["case"], *cells, f"{ours / case['us']:.3f}" if ours else "-"]
        )
    return table
