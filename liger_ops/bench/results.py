"""The results file, which docs/benchmarks.md describes, and the figures derived from it."""

import json
import os
import time
from collections.abc import Sequence
from numbers import Real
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


def _require(record: Record, kind: Any, *fields: str) -> None:
    for field in fields:
        if not isinstance(record[field], kind):
            raise TypeError(f"{field} is {record[field]!r}")


def _require_duration(record: Record, field: str) -> None:
    """For a time that the tables divide by."""
    _require(record, Real, field)
    if record[field] == 0:
        raise ValueError(f"{field} is 0")


def _validate_case(case: Record) -> None:
    case_label(case)
    for name, timing in timed(case).items():
        _require(timing, Real, "host_forward_us", "host_backward_us")
        if case["kind"] == "device":
            _require(timing, Real, "extra_bytes")
            _require(case["floor"], str, "kind")
            share(case, name)


def _validate_training(run: Record, *figures: str) -> None:
    """The fields that `steps` and `finetune` share, and the `figures` of a run that finished."""
    _require(run, str, "model", "variant")
    _require(run, int, "layers", "stock", "compiled")
    if "failed" not in run:
        _require_duration(run, "ms")
        _require(run, Real, "peak_bytes", "loss", "gradient_norm", *figures)


def _validate(results: Record) -> None:
    """Raise now if the tables or the chart would fail on a missing or mistyped field."""
    _require(results, dict, "environment")
    for case in results["cases"]:
        if case["kind"] in ("device", "host"):  # any other kind is from a later version
            _validate_case(case)
    for step in results.get("steps", []):
        _require(step, list, "batch")
        _require(step, bool, "padded")
        _validate_training(step, "first_step_s", "graph_breaks")
    for run in results.get("finetune", []):
        _require(run, str, "workload")
        if_compiled = ("first_pass_s", "graphs", "shapes", "graph_breaks")
        _validate_training(run, "tokens", *(if_compiled if run["compiled"] else ()))
    for case in results.get("varlen", []):
        _require(case, str, "op", "case")
        for timing in timed(case).values():
            _require_duration(timing, "us")


def label(op: str, shape: Sequence[int], dtype: str) -> str:
    return f"{op} {'x'.join(map(str, shape))} {dtype}"


def case_label(case: Record) -> str:
    return label(case["op"], case["shape"], case["dtype"])


def names(cases: Sequence[Record]) -> list[str]:
    """Every implementation that appears, ours first."""
    found = dict.fromkeys(name for case in cases for name in case["implementations"])
    return sorted(found, key=lambda name: name != OURS)


def timed(case: Record) -> Record:
    """The timings of the implementations that did not fail."""
    return {name: t for name, t in case["implementations"].items() if "failed" not in t}


def total_us(timing: Record) -> float:
    return timing["forward_us"] + timing["backward_us"]


def share(case: Record, name: str = OURS) -> float | None:
    """The hardware floor's time ÷ the implementation's, forward plus backward."""
    timing = timed(case).get(name)
    return None if timing is None else total_us(case["floor"]) / total_us(timing)


def speedup(case: Record) -> float | None:
    """The fastest peer's time ÷ ours, forward plus backward."""
    times = {name: total_us(timing) for name, timing in timed(case).items()}
    ours = times.pop(OURS, None)
    return min(times.values()) / ours if ours and times else None
