"""Results as a chart: each implementation's share of each case's floor, or fine-tuning speed."""

from pathlib import Path
from typing import Any

from liger_ops._cli import CommandError
from liger_ops.bench import finetune
from liger_ops.bench.results import Record, case_label, names, share

# Colour and shape both differ, so that the chart reads without colour too.
_STYLES = {
    "ours": ("#0072b2", "o"),
    "eager": ("#888888", "x"),
    "aten": ("#cc79a7", "v"),
    "inductor": ("#e69f00", "s"),
    "inductor-autotune": ("#d55e00", "D"),
    "liger-kernel": ("#009e73", "^"),
}


def _ops_figure(cases: list[Record], title: str) -> Any:
    from matplotlib.figure import Figure  # no pyplot, so no display is needed
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(11, 1.9 + 0.27 * len(cases)), layout="constrained")
    axes = figure.add_subplot()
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
        figure.legend(loc="outside upper right", ncols=7, frameon=False)
    return figure


def draw(results: Record, path: Path) -> None:
    where = results["environment"]
    title = f"{where.get('device')}, torch {where.get('torch')}"
    cases = [case for case in results["cases"] if case["kind"] == "device" and case["floor"]]
    runs = [run for run in results.get("finetune", []) if "failed" not in run]
    if not (cases or runs):
        raise CommandError("there are no device times to chart")
    figure = finetune.report.figure(runs, title) if runs else _ops_figure(cases, title)
    try:
        figure.savefig(path, format="png", dpi=120)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
