"""Results of single ops as rows of tables, and as a chart."""

from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean
from typing import Any

from liger_ops.bench.results import Record, Rows, case_label, names, share, speedup, total_us

_NOISE = 0.02  # a case counts as lost when it is this much slower than a peer
# Colour and shape both differ, so that the chart reads without colour too.
_STYLES = {
    "ours": ("#0072b2", "o"),
    "eager": ("#888888", "x"),
    "aten": ("#cc79a7", "v"),
    "inductor": ("#e69f00", "s"),
    "inductor-autotune": ("#d55e00", "D"),
    "liger-kernel": ("#009e73", "^"),
}


def _cells(case: Record, columns: Sequence[str], show: Callable[[Record], str]) -> list[str]:
    timings = [case["implementations"].get(name) for name in columns]
    return ["-" if t is None else "failed" if "failed" in t else show(t) for t in timings]


def _number(value: float | None, template: str) -> str:
    return "-" if value is None else template.format(value)


def _forward_backward(timing: Record) -> str:
    return f"{timing['forward_us']:.0f}/{timing['backward_us']:.0f}"


def _copy_rows(cases: Sequence[Record]) -> Rows:
    columns = names(cases)
    rows = [["Case", "floor", *columns, "share", "speedup"]]
    for case in cases:
        rows.append(
            [
                case_label(case),
                _forward_backward(case["floor"]),
                *_cells(case, columns, _forward_backward),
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


def _with_floor(cases: Sequence[Record], kind: str) -> list[Record]:
    return [c for c in cases if c["kind"] == "device" and c["floor"] and c["floor"]["kind"] == kind]


def tables(cases: Sequence[Record]) -> list[tuple[str, Rows]]:
    """The title and rows of each table that has a case."""
    copies, gemms = _with_floor(cases, "copy"), _with_floor(cases, "gemm")
    host = [case for case in cases if case["kind"] == "host"]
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
    return [(title, rows(group)) for title, rows, group in sections if group]


def notes(cases: Sequence[Record]) -> Iterator[str]:
    yield from _summary(_with_floor(cases, "copy"), "Memory-bound ops")
    yield from _summary(_with_floor(cases, "gemm"), "Linear + cross entropy")
    for case in cases:
        if case["kind"] in ("device", "host"):
            for name, timing in case["implementations"].items():
                if "failed" in timing:
                    yield f"Failed: {name} on {case_label(case)}: {timing['failed']}"


def progress_line(case: Record) -> str:
    """One case in brief, as soon as it has been timed."""
    columns = list(case["implementations"])
    if case["kind"] == "host":
        cells = _cells(case, columns, lambda t: f"{t['host_forward_us']:.0f}")
    else:
        cells = _cells(case, columns, _forward_backward)
    return ", ".join(f"{name} {cell}" for name, cell in zip(columns, cells, strict=True))


def figure(cases: Sequence[Record], title: str) -> Any:
    """A row for each case, with a mark at each implementation's share of the floor."""
    from matplotlib.figure import Figure  # no pyplot, so no display is needed
    from matplotlib.ticker import PercentFormatter

    chart = Figure(figsize=(11, 1.9 + 0.27 * len(cases)), layout="constrained")
    axes = chart.add_subplot()
    axes.axvline(1.0, color="#444444", linewidth=0.8)
    for order, name in enumerate(names(cases)):
        points = [(x, row) for row, case in enumerate(cases) if (x := share(case, name))]
        if points:
            color, marker = _STYLES.get(name, ("black", "."))
            xs, rows = zip(*points, strict=True)
            axes.scatter(xs, rows, s=48, c=color, marker=marker, label=name, zorder=10 - order)

    labels = []
    for case in cases:
        failed = [name for name in case["implementations"] if share(case, name) is None]
        labels.append(case_label(case) + (f" (failed: {', '.join(failed)})" if failed else ""))
    axes.set_yticks(range(len(cases)), labels, fontsize=9)
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.set_xlim(0, max(1.05, axes.get_xlim()[1]))
    axes.xaxis.set_major_formatter(PercentFormatter(1.0))
    axes.set_xlabel(
        "Floor ÷ time, forward + backward (further right is faster)\n"
        "The floor is a copy of the fewest bytes, or the loss head's three GEMMs"
    )
    axes.grid(color="#e6e6e6")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, loc="left")
    if axes.collections:
        chart.legend(loc="outside upper right", ncols=7, frameon=False)
    return chart
