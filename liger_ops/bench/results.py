"""The results file, which docs/benchmarks.md describes, and the figures derived from it."""

import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from liger_ops._cli import CommandError

FORMAT = 1
OURS = "ours"
LIGER_KERNEL = "liger-kernel"
Record = dict[str, Any]
# A table's cells, with its header first.
Rows = list[list[str]]


def new_results(environment: dict[str, str]) -> Record:
    dated = {**environment, "date": time.strftime("%Y-%m-%d")}
    return {"format": FORMAT, "environment": dated, "cases": []}


def describe(error: Exception) -> str:
    """The error in one short line, for a record's `failed` field."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def save(results: Record, path: Path) -> None:
    """Replace the file in one step, so that a killed run leaves valid JSON."""
    text = json.dumps(results, indent=1) + "\n"
    path = path.resolve()
    scratch = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        scratch.write_text(text, encoding="utf-8")
        scratch.replace(path)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None


def load(path: Path) -> Record:
    try:
        results = json.loads(path.read_bytes())
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise CommandError(f"{path} is not JSON: {error}") from None
    if not isinstance(results, dict) or "format" not in results:
        raise CommandError(f"{path} does not hold benchmark results")
    if results["format"] != FORMAT:
        raise CommandError(f"{path} has format {results['format']!r}; this version reads {FORMAT}")
    try:
        _validate(results)
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise CommandError(f"{path} is damaged: {error!r}") from None
    return results


def _validate(results: Record) -> None:
    """Read every field that the table and the chart will."""
    dict(results["environment"])
    for case in results["cases"]:
        if case["kind"] not in ("device", "host"):
            continue  # from a later version
        case_label(case)
        for name, timing in timed(case).items():
            float(timing["host_forward_us"] + timing["host_backward_us"])
            if case["kind"] == "device":
                share(case, name), float(timing["extra_bytes"]), case["floor"]["kind"]
    for step in results.get("steps", []):
        step["model"] + step["variant"], step["layers"], step["stock"], step["compiled"]
        [int(size) for size in step["batch"]], step["padded"]
        if "failed" not in step:
            float(1 / step["ms"] + step["peak_bytes"] + step["first_step_s"])
            float(step["loss"] + step["gradient_norm"] + step["graph_breaks"])
    for run in results.get("finetune", []):
        (
            run["model"] + run["variant"] + run["workload"],
            run["layers"],
            run["stock"],
            run["compiled"],
        )
        if "failed" not in run:
            float(
                run["tokens"] / run["ms"] + run["peak_bytes"] + run["loss"] + run["gradient_norm"]
            )
            if run["compiled"]:
                float(run["first_pass_s"] + run["graphs"] + run["shapes"] + run["graph_breaks"])
    for case in results.get("varlen", []):
        case["op"] + case["case"]
        [timing.get("failed") or 1 / timing["us"] for timing in case["implementations"].values()]


def label(op: str, shape: Sequence[int], dtype: str) -> str:
    return f"{op} {'x'.join(map(str, shape))} {dtype}"


def case_label(case: Record) -> str:
    return label(case["op"], case["shape"], case["dtype"])


def names(cases: Sequence[Record]) -> list[str]:
    """Every implementation that appears, ours first."""
    found = dict.fromkeys(name for case in cases for name in case["implementations"])
    return sorted(found, key=lambda name: name != OURS)


def timed(case: Record) -> Record:
    return {name: t for name, t in case["implementations"].items() if "failed" not in t}


def total_us(timing: Record) -> float:
    return timing["forward_us"] + timing["backward_us"]


def share(case: Record, name: str = OURS) -> float | None:
    """Floor ÷ time, forward plus backward."""
    timing = timed(case).get(name)
    return None if timing is None else total_us(case["floor"]) / total_us(timing)


def speedup(case: Record) -> float | None:
    """The fastest peer's time ÷ ours, forward plus backward."""
    times = {name: total_us(timing) for name, timing in timed(case).items()}
    ours = times.pop(OURS, None)
    return min(times.values()) / ours if ours and times else None
