"""The results file, which docs/benchmarks.md describes, and the figures derived from it."""

import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from liger_ops._cli import CommandError
from liger_ops.bench.validation import FieldError, validate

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
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{path} is not JSON: {error}") from None
    if not isinstance(results, dict) or "format" not in results:
        raise CommandError(f"{path} does not hold benchmark results")
    if results["format"] != FORMAT:
        raise CommandError(f"{path} has format {results['format']!r}; this version reads {FORMAT}")
    try:
        validate(results)
    except FieldError as error:
        raise CommandError(f"{path} is damaged: {error}") from None
    return results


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
