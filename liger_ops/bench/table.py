"""Results as text or Markdown tables."""

import itertools
from collections.abc import Callable, Sequence
from operator import itemgetter
from statistics import geometric_mean

from liger_ops.bench import finetune, varlen
from liger_ops.bench.results import (
    Record,
    case_label,
    names,
    share,
    speedup,
    timed,
    total_us,
)
from liger_ops.bench.steps import report

Rows = list[list[str]]
_NOISE = 0.03  # a case counts as lost when it is this much slower than a peer


def _layout(rows: Rows, markdown: bool, labels: int = 1) -> str:
    """The first `labels` columns are aligned left, and the others right."""
    widths = [max(4, *map(len, column)) for column in zip(*rows, strict=True)]
    padded = [
        [*map(str.ljust, row[:labels], widths), *map(str.rjust, row[labels:], widths[labels:])]
        for row in rows
    ]
    if not markdown:
        return "\n".join("  ".join(row).rstrip() for row in padded)
    padded.insert(1, ["-" * (w - 1) + ("-" if i < labels else ":") for i, w in enumerate(widths)])
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


def _cells(case: Record, columns: Sequence[str], show: Callable[[Record], str]) -> list[str]:
    timings = [case["implementations"].get(name) for name in columns]
    return ["-" if t is None else "failed" if "failed" in t else show(t) for t in timings]


def _number(value: float | None, template: str) -> str:
    return "-" if value is None else template.format(value)


def _passes(timing: Record) -> str:
    return f"{timing['forward_us']:.0f}/{timing['backward_us']:.0f}"


def _copy_rows(cases: Sequence[Record]) -> Rows:
    columns = names(cases)
    rows = [["Case", "floor", *columns, "share", "speedup"]]
    for case in cases:
        rows.append(
            [
                case_label(case),
                _passes(case["floor"]),
                *_cells(case, columns, _passes),
                _number(share(case), "{:.1%}"),
                _number(speedup(case), "{:.2f}x"),
            ]
        )
    return rows


def _memory_rows(cases: Sequence[Record]) -> Rows:
    columns = names(cases)
    return [["Case", *columns]] + [
        [case_label(case), *_cells(case, columns, lambda t: f"{t['extra_bytes'] / 2**20:.0f}")]
        for case in cases
    ]


def _gemm_rows(cases: Sequence[Record]) -> Rows:
    def show(timing: Record) -> str:
        return f"{total_us(timing) / 1e3:.1f} / {timing['extra_bytes'] / 2**30:.2f}"

    columns = names(cases)
    rows = [["Case", "GEMMs", *columns, "ours/GEMMs", "speedup"]]
    for case in cases:
        floor_share = share(case)
        rows.append(
            [
                case_label(case).removeprefix(f"{case['op']} "),
                f"{total_us(case['floor']) / 1e3:.1f}",
                *_cells(case, columns, show),
                _number(floor_share and 1 / floor_share, "{:.3f}x"),
                _number(speedup(case), "{:.2f}x"),
            ]
        )
    return rows


def _host_rows(cases: Sequence[Record]) -> Rows:
    def show(timing: Record) -> str:
        forward = timing["host_forward_us"]
        return f"{forward:.0f} / {forward + timing['host_backward_us']:.0f}"

    columns = names(cases)
    return [["Case", *columns]] + [[case_label(c), *_cells(c, columns, show)] for c in cases]


def _summary(cases: Sequence[Record], kind: str) -> list[str]:
    lines = []
    ratios = [(case_label(case), ratio) for case in cases if (ratio := speedup(case))]
    if ratios:
        mean = geometric_mean(ratio for _, ratio in ratios)
        lines.append(
            f"{kind}: {mean:.2f}x the speed of each case's fastest peer "
            f"(geometric mean of {len(ratios)})."
        )
    lines += [
        f"Lost: {name}, {1 / ratio - 1:.0%} slower than its fastest peer."
        for name, ratio in ratios
        if 1 / ratio > 1 + _NOISE
    ]
    return lines


def render(results: Record, markdown: bool = False) -> str:
    device = [case for case in results["cases"] if case["kind"] == "device"]
    host = [case for case in results["cases"] if case["kind"] == "host"]
    copies, gemms = (
        [case for case in device if case["floor"] and case["floor"]["kind"] == kind]
        for kind in ("copy", "gemm")
    )
    # What matters most comes last, where a terminal leaves it in view.
    sections = [
        ("Peak memory above inputs and gradients, MiB", _memory_rows, copies),
        ("Host time of a call, µs, forward / forward + backward", _host_rows, host),
        ("Device time, µs, forward/backward", _copy_rows, copies),
        (
            "Linear + cross entropy, forward + backward, ms / GiB above inputs and gradients",
            _gemm_rows,
            gemms,
        ),
    ]
    blocks = [", ".join(f"{name} {value}" for name, value in results["environment"].items())]
    tables = [(title, rows(cases), 1) for title, rows, cases in sections if cases]
    if steps := results.get("steps", []):
        tokens = " x ".join(map(str, steps[0]["batch"]))
        title = f"Training step, forward + backward, {tokens} tokens"
        tables.append((title, report.time_rows(steps), 2))
        if len(ratios := report.ratio_rows(steps)) > 1:
            tables.append(("Training step against each peer", ratios, 3))
    for op, group in itertools.groupby(results.get("varlen", []), itemgetter("op")):
        title = f"{op} on {varlen.TOKENS} tokens, forward + backward, µs"
        tables.append((title, varlen.rows(list(group)), 1))
    if runs := results.get("finetune", []):
        tables.append(("Fine-tuning, forward + backward", finetune.report.rows(runs), 2))
    for title, cells, labels in tables:
        blocks += [f"### {title}" if markdown else title, _layout(cells, markdown, labels)]

    notes = _summary(copies, "Memory-bound ops") + _summary(gemms, "Linear + cross entropy")
    notes += [
        f"Failed: {name} on {case_label(case)}: {timing['failed']}"
        for case in device + host
        for name, timing in case["implementations"].items()
        if name not in timed(case)
    ]
    notes += [
        *report.notes(steps),
        *finetune.report.notes(runs),
        *varlen.notes(results.get("varlen", [])),
    ]
    if notes:
        blocks.append("\n".join(f"- {note}" for note in notes))
    return "\n\n".join(blocks)


def progress_line(case: Record) -> str:
    """One case in brief, as soon as it has been timed."""
    columns = list(case["implementations"])
    if case["kind"] == "host":
        cells = _cells(case, columns, lambda t: f"{t['host_forward_us']:.0f}")
    else:
        cells = _cells(case, columns, _passes)
    return ", ".join(f"{name} {cell}" for name, cell in zip(columns, cells, strict=True))
