"""Results that a released version saved still load, whole."""

from pathlib import Path

import pytest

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
