"""The checks of each family, and the table in docs/models.md that records them.

To run the checks and rewrite the table: `python -m tests.hf.table`
"""

import re
from pathlib import Path

import torch

import liger_ops

from .families import FAMILIES, WINDOW, batch, build, fewest_layers
from .steps import ATTENTION, FUSED_LOSS, Compiled, compare, kinds

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
HEADER = [
    "| Family | Ops seen to run on plain sequences | Left | `fullgraph=True` | No dense mask |",
    "|---|---|---|---|---|",
]
TABLE = re.compile(r"^\| Family \|.*\n(?:\|.*\n)*", re.MULTILINE)


def _listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names)) or "nothing"


def eager_cells(family, device):
    """The table's columns of ops and of parts left, for a family that passes the eager checks."""
    stock, patched = build(family.name, device), build(family.name, device)
    report = liger_ops.patch(patched)
    actual = compare(patched, stock, batch("image" if family.vision else "plain", device))
    assert actual.ops == family.ops
    assert kinds(report.left) == family.left, report
    assert (actual.output.logits is None) == (FUSED_LOSS in family.ops)
    return [_listed(actual.ops), _listed(kinds(report.left))]


def compiled_cells(family, device):
    """The table's last two columns, for a family that passes the checks under torch.compile."""
    settings = {**fewest_layers(family.name), **family.to_compile}
    stock, patched = (build(family.name, device, **settings) for _ in range(2))
    report = liger_ops.patch(patched)
    if family.config.get("output_router_logits"):
        # transformers installs its hooks for them in the first call, which it cannot do in a graph.
        patched(**batch("plain", device))
    compiled = Compiled(patched)
    actual = compare(compiled, stock, batch("plain", device, WINDOW - 1))
    assert (FUSED_LOSS in actual.ops) == (FUSED_LOSS in family.ops)
    unmasked = bool({"causal_path", "attention"} & kinds(report.replaced))
    unmasked = unmasked and (None in compiled.sdpa_masks or ATTENTION in actual.ops)
    assert unmasked == family.causal_path
    needs = [f'with `{name}="{value}"`' for name, value in family.to_compile.items()]
    needs += ["on text"] if family.vision else []
    return [", ".join(["yes", *needs]), "yes" if unmasked else "no"]


def documented():
    """The cells of the table on the page, by family."""
    rows = TABLE.search(PAGE.read_text(encoding="utf-8"))[0].splitlines()[len(HEADER) :]
    return {name: cells for name, *cells in (row[2:-2].split(" | ") for row in rows)}


def main():
    rows = list(HEADER)
    for family in FAMILIES:
        torch.compiler.reset()
        cells = [family.name, *eager_cells(family, "cpu"), *compiled_cells(family, "cpu")]
        rows.append(f"| {' | '.join(cells)} |")
        print(rows[-1], flush=True)
    text = TABLE.sub("\n".join(rows) + "\n", PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
