"""Results as text or Markdown tables."""

import itertools
from operator import itemgetter

from liger_ops.bench import experts, products, trainers, varlen
from liger_ops.bench.finetune import report as finetune_report
from liger_ops.bench.results import Record, Rows
from liger_ops.bench.single_ops import report as single_ops_report
from liger_ops.bench.steps import report as steps_report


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


def render(results: Record, markdown: bool = False) -> str:
    blocks = [", ".join(f"{name} {value}" for name, value in results["environment"].items())]

    def add_table(title: str, rows: Rows, labels: int = 1) -> None:
        blocks.extend([f"### {title}" if markdown else title, _layout(rows, markdown, labels)])

    for title, rows in single_ops_report.tables(results["cases"]):
        add_table(title, rows)
    if steps := results.get("steps", []):
        tokens = " x ".join(map(str, steps[0]["batch"]))
        title = f"Training step, forward + backward, {tokens} tokens"
        add_table(title, steps_report.time_rows(steps), labels=2)
        if len(ratios := steps_report.ratio_rows(steps)) > 1:
            add_table("Training step against each peer", ratios, labels=3)
    for op, group in itertools.groupby(results.get("varlen", []), itemgetter("op")):
        title = f"{op} on {varlen.TOKENS} tokens, forward + backward, µs"
        add_table(title, varlen.rows(list(group)))
    if heads := results.get("token-heads", []):
        title = "Heads with a value for each token, forward + backward, ms / extra GiB"
        add_table(title, products.rows(heads), labels=2)
    if adapted := results.get("lora", []):
        title = "LoRA layers, forward + backward, ms / extra GiB"
        add_table(title, products.rows(adapted, digits=3, floor="base"), labels=2)
    if routed := results.get("experts", []):
        title = "A layer's experts, forward + backward, ms / saved GiB / extra GiB"
        add_table(title, experts.rows(routed), labels=2)
    if trained := results.get("trainers", []):
        add_table("TRL's trainers, whole steps", trainers.rows(trained), labels=2)
    if runs := results.get("finetune", []):
        add_table("Fine-tuning, forward + backward", finetune_report.rows(runs), labels=2)

    notes = [
        *single_ops_report.notes(results["cases"]),
        *steps_report.notes(steps),
        *finetune_report.notes(runs),
        *varlen.notes([*results.get("varlen", []), *heads, *adapted, *routed, *trained]),
    ]
    if notes:
        blocks.append("\n".join(f"- {note}" for note in notes))
    return "\n\n".join(blocks)
