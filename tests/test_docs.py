"""The README and the docs: their Python samples run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

import liger_ops
import liger_ops.nn

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_samples_run(page):
    """A page's samples run in order, and each sees the names of those before it."""
    text, names = page.read_text(encoding="utf-8"), {"__name__": "sample"}
    for sample in SAMPLE.finditer(text):
        padding = "\n" * text.count("\n", 0, sample.start(1))  # so tracebacks show the right line
        exec(compile(padding + sample[1], str(page), "exec"), names)


@each_page
def test_relative_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


def test_every_public_name_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    for name in (*liger_ops.__all__, *liger_ops.nn.__all__):
        assert re.search(rf"\b{name}\b", text), name
