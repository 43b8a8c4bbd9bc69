"""Results that a released version saved still load, whole. Damaged ones are refused."""

import json
from pathlib import Path

import pytest

from liger_ops.__main__ import main
from liger_ops._cli import CommandError
from liger_ops.bench import chart, results, table


@pytest.fixture
def saved():
    return results.load(Path(__file__).parent / "bench_format_1.json")


def test_format_1(saved):
    text = table.render(saved)
    # A figure from each kind of record: device time, the loss head, host time and a training step.
    for figure in ("65/100", "17.8 / 0.98", "82 / 909", "1.391x"):
        assert figure in text


def test_the_bar_fields_of_format_1_change_no_table_or_chart(saved, tmp_path):
    pytest.importorskip("matplotlib")

    def reports():
        chart.draw(saved, tmp_path / "chart.png")
        return table.render(saved), (tmp_path / "chart.png").read_bytes()

    with_fields = reports()
    removed = [case.pop(field) for case in saved["cases"] for field in ("bar", "memory_bar")]
    assert any(removed)
    assert reports() == with_fields


@pytest.fixture
def every_record(saved):
    """Each kind of record, both finished and failed."""
    failed, step = {"failed": "no memory"}, saved["steps"][0]
    run = {**step, "workload": "chat", "compiled": True, "tokens": 9.5, "first_pass_s": 3.0}
    cases = {(case["kind"], str(case["floor"])[:14]): case for case in saved["cases"]}
    for case in cases.values():
        case["implementations"] = {"ours": case["implementations"]["ours"], "eager": dict(failed)}
    timings = {"ours": {"us": 2.0}, "flex": {"us": 3.0}, "sdpa": failed}
    records = {
        **saved,
        "cases": list(cases.values()),
        "steps": [step, {**step, **failed}],
        "finetune": [{**run, "graphs": 1, "shapes": 8}],
        "varlen": [{"op": "varlen_attention", "case": "packed", "implementations": timings}],
    }
    return json.loads(json.dumps(records))  # Now no two of them share a part.


def places(value, path=""):
    """Every container within a value, with each of its keys and that key's path."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            inner = f"{path}[{key}]" if isinstance(value, list) else f"{path}.{key}".lstrip(".")
            yield value, key, inner
            yield from places(value[key], inner)


def test_damage_to_any_field_is_named_or_harmless(every_record, tmp_path):
    file, refused = tmp_path / "run.json", set()

    def try_to_report(path):
        file.write_text(json.dumps(every_record))
        try:
            assert table.render(results.load(file))
        except CommandError as error:
            # Plain values are refused with their whole list.
            named = path.rpartition("[")[0] if path.endswith("]") else path
            assert named in str(error) or path.endswith("failed"), (path, error)
            refused.add(path)

    try_to_report("")
    assert not refused
    fields = [place for place in places(every_record) if place[2] != "format"]
    for holder, key, path in fields:
        good = holder[key]
        for holder[key] in (None, [], {}, "text", True, -1, 0, 1e-320, float("nan"), 10**400):
            try_to_report(path)
        if isinstance(holder, dict):
            del holder[key]
            try_to_report(path)
        holder[key] = good
    unread = {path.rpartition(".")[2] for *_, path in fields if path not in refused}
    assert unread <= {"bar", "memory_bar"}


def test_the_command_names_the_field_in_one_line(saved, tmp_path, capsys):
    (tmp_path / "run.json").write_text(json.dumps({**saved, "environment": []}))
    assert main(["bench", "--load", str(tmp_path / "run.json")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("is damaged: environment must be an object, got []")
