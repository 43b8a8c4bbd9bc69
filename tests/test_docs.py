"""The README and the docs: their samples and commands run, and their links lead somewhere."""

import os
import re
import shlex
import shutil
from importlib.util import find_spec

import pytest
import torch
from support.doc_samples import PAGES, ROOT, blocks, commands
from support.ranks import Ranks

import liger_ops
from liger_ops.__main__ import main

# Commands whose tests are beside the code that they exercise.
RUN_ELSEWHERE = {
    "python -m liger_ops demo": "test_cli.py",
    "python examples/loss_curve.py": "test_bench_steps.py",
    "python examples/finetune.py": "test_bench_finetune.py",
    "torchrun": "test_sharded_training.py",
    "python -m hf.table": "hf/test_families.py",
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def run_samples(page, environment=()):
    """A page's samples run in order, and each sees the names of those before it."""
    os.environ.update(environment)
    names, lacking = {"__name__": "sample"}, False
    for language, code in blocks(page):
        assert language in ("python", "sh"), f"a block of {language!r} would go untested"
        if "import trl" in code and find_spec("trl") is None:
            lacking = True
        elif language == "python":
            exec(compile(code, str(page), "exec"), names)
    if lacking:
        pytest.skip("the sample for TRL needs it installed; the others ran")


@each_page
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


@pytest.mark.parametrize("command", commands())
def test_commands_work(command, tmp_path, monkeypatch, capsys):
    words = shlex.split(command)
    monkeypatch.chdir(tmp_path)
    if start := next(filter(command.startswith, RUN_ELSEWHERE), None):
        source = (ROOT / "tests" / RUN_ELSEWHERE[start]).read_text(encoding="utf-8")
        assert f'documented("{start}")' in source
    elif command.startswith("pip install"):
        check_install(words)
    elif words[0] == "pytest":
        assert all((ROOT / word).is_file() for word in words if word.endswith(".py"))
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


@each_page
def test_relative_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_public_name_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    for name in (*liger_ops.__all__, *liger_ops.nn.__all__, *liger_ops.compat.__all__):
        assert re.search(rf"\b{name}\b", text), name
