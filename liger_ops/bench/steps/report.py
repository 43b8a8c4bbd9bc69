"""Training steps as rows of tables: their times, their checks and their ratios to the peers."""

import math
from collections.abc import Iterator, Sequence

from liger_ops.bench.inductor import tuned_name
from liger_ops.bench.results import LIGER_KERNEL, Record, Rows
from liger_ops.bench.steps.tasks import COMPILED, EAGER, PATCHED, PATCHED_COMPILED

_TOLERANCES = {"loss": 0.002, "gradient_norm": 0.02}  # relative to the stock model's
_PEERS = (COMPILED, tuned_name(COMPILED), LIGER_KERNEL)


def _model(step: Record) -> str:
    return f"{step['model']}, {step['layers']} layers"


def _variant(step: Record) -> str:
    return step["variant"] + (", padded" if step["padded"] else "")


def _comparable(step: Record, steps: Sequence[Record]) -> list[Record]:
    """The timed steps of the same model on the same batch."""
    keys = ("model", "layers", "batch", "padded", "workload")
    return [s for s in steps if "failed" not in s and all(s.get(k) == step.get(k) for k in keys)]


def _stock_step(step: Record, steps: Sequence[Record]) -> Record | None:
    stock = [other for other in _comparable(step, steps) if other["stock"]]
    return min(stock, key=lambda other: other["compiled"], default=None)


def check(step: Record, steps: Sequence[Record]) -> str:
    """How the loss and the gradient's norm compare with the stock model's."""
    if "failed" in step:
        return "failed"
    if not all(math.isfinite(step[key]) for key in _TOLERANCES):
        return "WRONG"
    stock = _stock_step(step, steps)
    if stock is None:
        return "unchecked"
    if stock is step:
        return "reference"
    close = all(math.isclose(step[k], stock[k], rel_tol=limit) for k, limit in _TOLERANCES.items())
    return "ok" if close else "WRONG"


def succeeded(steps: Sequence[Record]) -> bool:
    """Whether everything but the peers ran, and gave the right numbers."""
    ours = (step for step in steps if step["variant"] not in (EAGER, *_PEERS))
    return all(check(step, steps) not in ("failed", "WRONG") for step in ours)


def time_rows(steps: Sequence[Record]) -> Rows:
    header = ["ms", "peak GiB", "first step, s", "graph breaks", "loss", "gradient norm"]
    rows = [["Model", "Variant", *header, "check"]]
    for step in steps:
        cells = ["-"] * len(header)
        if "failed" not in step:
            cells = [
                f"{step['ms']:.1f}",
                f"{step['peak_bytes'] / 2**30:.2f}",
                f"{step['first_step_s']:.1f}",
                str(step["graph_breaks"]) if step["compiled"] else "-",
                f"{step['loss']:.4f}",
                f"{step['gradient_norm']:.4f}",
            ]
        rows.append([_model(step), _variant(step), *cells, check(step, steps)])
    return rows


def ratio_rows(steps: Sequence[Record]) -> Rows:
    """Each patched variant against each peer, where both gave the stock model's numbers."""
    correct = [step for step in steps if check(step, steps) in ("ok", "reference")]
    rows = [["Model", "Variant", "Peer", "speedup", "memory"]]
    for step in correct:
        if step["variant"] not in (PATCHED, PATCHED_COMPILED):
            continue
        for peer in _comparable(step, correct):
            if peer["variant"] in _PEERS:
                speedup = f"{peer['ms'] / step['ms']:.3f}x"
                # On a CPU, memory is not measured and the peak is 0.
                peak = peer["peak_bytes"]
                memory = f"{step['peak_bytes'] / peak:.3f}x" if peak else "-"
                rows.append([_model(step), _variant(step), peer["variant"], speedup, memory])
    return rows


def notes(steps: Sequence[Record]) -> Iterator[str]:
    if steps:
        yield "First steps include compiling, in processes that share the CPU and the disk caches."
    for step in steps:
        where = f"{_variant(step)} on {_model(step)}"
        if "failed" in step:
            yield f"Failed: {where}: {step['failed']}"
        elif check(step, steps) == "WRONG":
            yield f"Wrong: {where} does not give the stock model's loss and gradient norm."
        if "hook_failed" in step:
            yield f"Failed: the hook of {where}: {step['hook_failed']}"


def progress_line(step: Record) -> str:
    if "failed" in step:
        return f"failed: {step['failed']}"
    return (
        f"{step['ms']:.1f} ms, {step['peak_bytes'] / 2**30:.2f} GiB, loss {step['loss']:.4f}, "
        f"gradient norm {step['gradient_norm']:.4f}, {step['graph_breaks']} graph breaks"
    )
