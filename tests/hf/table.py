"""The census's tables in docs/models.md.

To run the census and write them again: `python -m tests.hf.table`
"""

import re
from collections import defaultdict
from pathlib import Path

import torch
import transformers

from .census.check import Census
from .census.models import NAMES, TRACED_BY_DEFAULT
from .steps import kinds

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
GENERATED = re.compile(r"(?<=<!-- census -->\n).*(?=<!-- /census -->)", re.DOTALL)

# A row is a tuple of its table's title and its cells, but for the last, which lists its families.
OVERVIEW, HEAD, LEFT = "At a glance", "Why a head is left", "Why other parts are left"
FALLS_BACK, TRACED = "Listed as replaced, but stock code runs with a warning", "Traced by Dynamo"
NOT_COMPARED, NOT_BUILT = "Batches that are not compared", "Families that are not built"
EXPERTS = "Experts that use `ExpertsInterface`"
COLUMNS = {
    OVERVIEW: ["Result"],
    EXPERTS: ["Result"],
    HEAD: ["Reason"],
    LEFT: ["Left", "Reason"],
    FALLS_BACK: ["Kind"],
    TRACED: ["Batches", "Result"],
    NOT_COMPARED: ["Batch", "Reason"],
    NOT_BUILT: ["Reason"],
}
RESULTS = ["Nothing is left", "The head is fused, and other parts are left", "The head is left"]
# Without the names of classes and the text of errors, families with one cause share a row.
PARTICULARS = {
    r"a transformers\.[\w.]+": "a class of its own",
    r"(?<=activation), \w+,": "",
    r"^apply_\w+": "its rotary function",
    r" \(\w+(Error|Exception)\b.*": "",
}


def releases():
    """Those of transformers and of torch, whose builds all trace alike."""
    return transformers.__version__, torch.__version__.partition("+")[0]


def _general(reason):
    for pattern, replacement in PARTICULARS.items():
        reason = re.sub(pattern, replacement, reason, flags=re.DOTALL)
    return reason


def _by_reason(title, pairs):
    """One row for each reason, from pairs of a name and a reason."""
    names = defaultdict(set)
    for name, reason in pairs:
        names[reason].add(f"`{name}`")
    return {(title, ", ".join(sorted(found)), reason) for reason, found in names.items()}


def eager_rows(census):
    """The rows that list a family, after its `check_eager` if it was built."""
    if census.not_built:
        return {(NOT_BUILT, census.not_built)}
    left = {(entry.kind, _general(entry.detail)) for entry in census.report.left}
    is_fused = "loss_head" in kinds(census.report.replaced)
    experts = "`moe_experts` runs" if "moe_experts" in census.ops else "The stock code runs"
    return {
        *([(EXPERTS, experts)] if census.has_experts_interface else []),
        (OVERVIEW, RESULTS[bool(left) if is_fused else 2]),
        *((HEAD, reason) for kind, reason in left if kind == "loss_head"),
        *_by_reason(LEFT, (pair for pair in left if pair[0] != "loss_head")),
        *((FALLS_BACK, f"`{kind}`") for kind in census.fell_back),
        *_by_reason(NOT_COMPARED, census.not_compared.items()),
    }


def traced_rows(name, results):
    """Takes the results of `check_traced` by trace. Only the default traces are on the page."""
    return _by_reason(TRACED, ((t, results[t]) for t in TRACED_BY_DEFAULT.get(name, ())))


def render(rows_by_family, made_on):
    families = defaultdict(list)
    for name, rows in sorted(rows_by_family.items()):
        for row in rows:
            families[row].append(name)
    built = sum(len(names) for row, names in families.items() if row[0] == OVERVIEW)
    lines = [
        "",
        f"Made on transformers {made_on[0]} and torch {made_on[1]}.",
        f"Of {len(rows_by_family)} families, {built} are built, and none differs from stock.",
    ]
    for title, columns in COLUMNS.items():
        rows = sorted(row for row in families if row[0] == title)
        if rows:
            lines += ["", f"### {title}", "", f"| {' | '.join(columns)} | Count | Families |"]
            lines.append("|---" * (len(columns) + 2) + "|")
        for row in rows:
            cells = [*row[1:], str(len(families[row])), ", ".join(families[row])]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n\n"


def generated_text():
    return GENERATED.search(PAGE.read_text(encoding="utf-8"))[0]


def documented():
    """The arguments of `render` that gave the page, so that each family can check its own rows."""
    text, rows_by_family = generated_text(), defaultdict(set)
    for section in text.split("\n### ")[1:]:
        title, _, _, _, *lines = section.strip().splitlines()
        for line in lines:
            *cells, _, names = line[2:-2].split(" | ")
            for name in names.split(", "):
                rows_by_family[name].add((title, *cells))
    return dict(rows_by_family), re.search(r"transformers (\S+) and torch (\S+)\.\n", text).groups()


def main():
    rows_by_family = {}
    for name in NAMES:
        print(name, flush=True)
        census = Census(name)
        if not census.not_built:
            census.check_eager()
        rows_by_family[name] = eager_rows(census)
        if name in TRACED_BY_DEFAULT:
            census = Census(name)
            results = {trace: census.check_traced(trace) for trace in TRACED_BY_DEFAULT[name]}
            rows_by_family[name] |= traced_rows(name, results)
    text = render(rows_by_family, releases())
    page = GENERATED.sub(lambda _: text, PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
