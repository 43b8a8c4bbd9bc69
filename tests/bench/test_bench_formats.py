"""Results that a released version saved still load, whole."""

from pathlib import Path

from liger_ops.bench import results, table


def test_format_1():
    text = table.render(results.load(Path(__file__).parent / "bench_format_1.json"))
    # A figure from each kind of record: device time, the loss head, host time and a training step.
    for figure in ("65/100", "17.8 / 0.98", "82 / 909", "1.391x"):
        assert figure in text
