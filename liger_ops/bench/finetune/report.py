"""Fine-tuning results as rows of a table, and as a chart."""

from collections.abc import Iterator, Sequence
from typing import Any

from liger_ops.bench.finetune.setups import EXPERT, PATCHED, PATCHED_LAYERS, PATCHED_WHOLE
from liger_ops.bench.results import Record, Rows
from liger_ops.bench.steps.report import check

_COLOURS = {
    EXPERT: "#e69f00",
    PATCHED: "#8fc3e3",
    PATCHED_WHOLE: "#4f9fd0",
    PATCHED_LAYERS: "#0072b2",
}


def workload(run: Record) -> str:
    return f"{run['model']}, {run['layers']} layers, {run['workload']}"


def tokens_per_second(run: Record) -> float:
    return run["tokens"] / run["ms"] * 1e3


def succeeded(runs: Sequence[Record]) -> bool:
    """Whether all of ours ran, and gave the stock model's numbers."""
    ours = (run for run in runs if run["variant"].startswith(PATCHED))
    return all(check(run, runs) not in ("failed", "WRONG") for run in ours)


def _over_expert(run: Record, runs: Sequence[Record]) -> str:
    for other in runs:
        if other["variant"] == EXPERT and workload(other) == workload(run) and "ms" in other:
            return f"{other['ms'] / run['ms']:.2f}x"
    return "-"


def rows(runs: Sequence[Record]) -> Rows:
    header = ["tokens/s", "ms", "peak GiB", "over expert", "/ base products", "/ device busy"]
    header += ["first pass, s", "graphs", "breaks"]
    table = [["Workload", "Set-up", *header, "check"]]
    for run in runs:
        cells = []
        if "failed" not in run:
            cells = [f"{tokens_per_second(run):,.0f}", f"{run['ms']:.1f}"]
            cells += [f"{run['peak_bytes'] / 2**30:.2f}", _over_expert(run, runs)]
            for floor in ("products_ms", "busy_ms"):
                cells.append(f"{run['ms'] / run[floor]:.2f}" if floor in run else "-")
            if run["compiled"]:
                graphs = f"{run['graphs']} for {run['shapes']} shapes"
                cells += [f"{run['first_pass_s']:.0f}", graphs, str(run["graph_breaks"])]
        cells += ["-"] * (len(header) - len(cells))
        table.append([workload(run), run["variant"], *cells, check(run, runs)])
    return table


def notes(runs: Sequence[Record]) -> Iterator[str]:
    for run in runs:
        if "failed" in run:
            yield f"Failed: {run['variant']} on {workload(run)}: {run['failed']}"


def progress_line(run: Record) -> str:
    if "failed" in run:
        return f"failed: {run['failed']}"
    return f"{run['ms']:.1f} ms, {run['peak_bytes'] / 2**30:.2f} GiB, loss {run['loss']:.4f}"


def figure(runs: Sequence[Record], title: str) -> Any:
    """A panel for each workload, with a bar for each set-up."""
    from matplotlib.figure import Figure

    groups: dict[str, list[Record]] = {}
    for run in (run for run in runs if "failed" not in run):
        groups.setdefault(workload(run), []).append(run)
    sizes = [len(group) + 1 for group in groups.values()]
    chart = Figure(figsize=(8, 0.7 + 0.23 * sum(sizes)), layout="constrained")
    panels = chart.subplots(len(groups), squeeze=False, sharex=True, height_ratios=sizes)[:, 0]
    for axes, (name, group) in zip(panels, groups.items(), strict=True):
        setups = [run["variant"] for run in group]
        speeds = [tokens_per_second(run) / 1e3 for run in group]
        bars = axes.barh(setups, speeds, color=[_COLOURS.get(s, "#b0b0b0") for s in setups])
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
        axes.invert_yaxis()
        axes.set_title(name, loc="left", fontsize=10)
        axes.tick_params(labelsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel(f"Thousands of real tokens a second, forward + backward\n{title}")
    return chart
