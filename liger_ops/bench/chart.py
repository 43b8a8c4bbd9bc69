"""Results as a chart: each implementation's share of each case's floor, or fine-tuning speed."""

from pathlib import Path

from liger_ops._cli import CommandError
from liger_ops.bench.finetune import report as finetune_report
from liger_ops.bench.results import Record
from liger_ops.bench.single_ops import report as single_ops_report


def draw(results: Record, path: Path) -> None:
    where = results["environment"]
    title = f"{where.get('device')}, torch {where.get('torch')}"
    cases = [case for case in results["cases"] if case["kind"] == "device" and case["floor"]]
    runs = [run for run in results.get("finetune", []) if "failed" not in run]
    if not (cases or runs):
        raise CommandError("there are no device times to chart")
    figure = finetune_report.figure(runs, title) if runs else single_ops_report.figure(cases, title)
    try:
        figure.savefig(path, format="png", dpi=120)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
