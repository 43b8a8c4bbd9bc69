"""The README and the docs: their samples and commands run, and their links lead somewhere."""

import itertools
import os
import re
import shlex
import shutil
from importlib import metadata
from importlib.util import find_spec

import pytest
import torch

import liger_ops
from liger_ops.__main__ import main
from tests.support.doc_samples import PAGES, ROOT, blocks, commands
from tests.support.ranks import Ranks

# Commands whose tests are beside the code that they exercise.
RUN_ELSEWHERE = (
    "python -m liger_ops demo",
    "python examples/loss_curve.py",
    "python examples/finetune.py",
    "python examples/own_model.py",
    "torchrun",
    "python -m tests.hf.table",
)
WITH_SAMPLES = [page for page in PAGES if "python" in dict(blocks(page))]


def test_every_block_is_python_or_shell():
    """A block in any other language would go untested."""
    assert {language for page in PAGES for language, _ in blocks(page)} == {"python", "sh"}


def lacks(code):
    """What a sample needs that is not installed, if anything."""
    if "import trl" in code and find_spec("trl") is None:
        return "TRL"
    release = re.search(r"# needs transformers (\S+)", code)
    if release and not metadata.version("transformers").startswith(f"{release[1]}."):
        return f"transformers {release[1]}"
    return None


def run_samples(page, environment=()):
    """A page's samples run in order, and each sees the names of those before it."""
    os.environ.update(environment)
    names, lacking = {"__name__": "sample"}, []
    for language, code in blocks(page):
        if lacks(code):
            lacking.append(lacks(code))
        elif language == "python":
            exec(compile(code, str(page), "exec"), names)
    if lacking:
        pytest.skip(f"samples that need {' or '.join(lacking)} did not run; the others did")


@pytest.mark.parametrize("page", WITH_SAMPLES, ids=lambda page: page.name)
def test_samples_run(page):
    if page.name == "distributed.md":
        with Ranks(2) as ranks:
            ranks.run(run_samples, page, {"WORLD_SIZE": "2"})
    else:
        run_samples(page)


def check_install(words):
    assert words[-1].partition("[")[0] == "."
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    for extra in re.findall(r"[\w-]+", words[-1]):
        assert re.search(rf"^{extra} = \[", project, re.MULTILINE), extra


def check_pytest(words, config):
    """Each word must be a known option, a marker after -m, or a path of tests."""
    markers = [line.partition(":")[0] for line in config.getini("markers")]
    for before, word in itertools.pairwise(words):
        if before == "-m":
            assert word.removeprefix("not ") in markers
        elif before == "-n":
            assert word.isdigit() or word == "auto"
        else:
            assert word in ("-m", "-n") or (ROOT / word).exists(), word


@pytest.mark.parametrize("command", commands())
def test_commands_work(command, tmp_path, monkeypatch, capsys, pytestconfig):
    words = shlex.split(command)
    monkeypatch.chdir(tmp_path)
    if start := next(filter(command.startswith, RUN_ELSEWHERE), None):
        sources = (path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/test_*.py"))
        assert any(f'documented("{start}")' in source for source in sources)
    elif command.startswith("pip install"):
        check_install(words)
    elif words[0] == "pytest":
        check_pytest(words, pytestconfig)
    elif command.startswith("python -m liger_ops bench") and "--load" not in words:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        assert main(words[3:]) == 2 and "timing needs a CUDA GPU" in capsys.readouterr().err
    elif command.startswith("python -m liger_ops"):
        shutil.copy(ROOT / "tests" / "bench" / "bench_format_1.json", "run.json")
        assert main(words[3:]) == 0 and "torch" in capsys.readouterr().out
    else:
        assert command == "python3 -m venv .venv", "no test takes this command"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def relative_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)


@pytest.mark.parametrize("page", list(filter(relative_links, PAGES)), ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in relative_links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_public_name_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    for name in (*liger_ops.__all__, *liger_ops.nn.__all__, *liger_ops.compat.__all__):
        assert re.search(rf"\b{name}\b", text), name
