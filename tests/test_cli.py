"""The `info` and `demo` commands."""

import re
from functools import partial

import pytest
import torch

import liger_ops
from liger_ops.__main__ import main
from liger_ops._cli import CommandError
from liger_ops.demo.cli import count_graph_breaks
from liger_ops.demo.text import read_passages, read_text
from tests.support.doc_samples import documented


def field(name, output):
    return re.search(rf"^{name}  +(.*)$", output, re.MULTILINE)[1]


def test_info_follows_the_switch(capsys, device):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert field("liger_ops", output) == liger_ops.__version__
    assert field("torch", output) == str(torch.__version__)
    assert field("implementation", output) == liger_ops.implementation(device)
    with liger_ops.use_reference():
        main(["info"])
    assert field("implementation", capsys.readouterr().out) == "reference"


def test_demo_learns_and_tracks_its_twin(capsys, device, tmp_path, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    text = tmp_path / "text"
    text.write_text("Sphinx of black quartz, judge my vow. " * 20)
    with liger_ops.use_reference(device.type == "cpu"):  # the interpreter would take minutes
        command = documented("python -m liger_ops demo")[3:]
        assert main([*command, "--steps", "6", "--text", str(text)]) == 0
    output = capsys.readouterr().out
    assert field("implementation", output) == ("reference" if device.type == "cpu" else "triton")
    assert field("graph breaks", output) == "0"
    first, last = map(float, re.findall(r"[\d.]+", field("loss", output)))
    assert last < first - 1
    assert float(field("twin distance", output).split()[0]) < 1e-3


def test_graph_breaks_are_counted():
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    assert count_graph_breaks(broken, torch.ones(2)) == 1
    assert count_graph_breaks(lambda x: x.sin(), torch.ones(2)) == 0


def test_default_text_ships_with_python():
    assert len(read_text(None)) > 100_000


def test_passages_do_not_depend_on_how_the_file_was_saved(tmp_path):
    text = "\n\n".join(f"Paragraph {n}, café.\nIts second line." for n in range(40))
    clean, windows, latin = (tmp_path / name for name in "abc")
    clean.write_bytes(text.encode())
    windows.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    latin.write_bytes(text.encode("latin-1"))
    assert read_passages(windows) == read_passages(clean)
    assert len({len(passage) for passage in read_passages(clean)}) > 3
    with pytest.raises(CommandError, match="is not UTF-8"):
        read_passages(latin)


@pytest.mark.parametrize(("content", "message"), [(None, "cannot read"), ("", "0 bytes")])
def test_demo_refuses_bad_text(content, message, capsys, tmp_path):
    text = tmp_path / "text"
    if content is not None:
        text.write_text(content)
    assert main(["demo", "--text", str(text)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("argv", [[], ["demo", "--steps", "0"], ["bench", "--shape", "4x"]])
def test_bad_usage_exits(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "error:" in capsys.readouterr().err
