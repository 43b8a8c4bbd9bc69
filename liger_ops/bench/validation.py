"""Checks the fields of a results file in format 1, so that no table or chart meets a bad one."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, NoReturn

# No figure comes near this, and a ratio of two that are within it cannot overflow.
_LIMIT = 1e30


class FieldError(ValueError):
    """Names a missing or mistyped field by its path, such as `cases[0].floor.kind`."""


class _Kind(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _LIMIT


def _list_of(things: str, kind: _Kind) -> _Kind:
    return _Kind(
        f"a list of {things}", lambda value: type(value) is list and all(map(kind.accepts, value))
    )


_OBJECT = _Kind("an object", lambda value: type(value) is dict)
_LIST = _Kind("a list", lambda value: type(value) is list)
_TEXT = _Kind("a string", lambda value: type(value) is str)
_FLAG = _Kind("true or false", lambda value: type(value) is bool)
_COUNT = _Kind("a count", lambda value: type(value) is int and 0 <= value < _LIMIT)
_NUMBER = _Kind("a finite number", _is_number)
_AMOUNT = _Kind("a finite number of at least 0", lambda value: _is_number(value) and value >= 0)
_DURATION = _Kind("a positive time", lambda value: _is_number(value) and value > 1 / _LIMIT)
# A run that went wrong may have stored NaN, which the tables report.
_OUTCOME = _Kind("a number", lambda value: type(value) is float or _is_number(value))
_FLOOR = _Kind('"copy" or "gemm"', lambda value: value in ("copy", "gemm"))

# A name means the same in every kind of record.
_FIELDS = {
    **dict.fromkeys(("op", "dtype", "case", "model", "variant", "workload"), _TEXT),
    **dict.fromkeys(("kind", "failed", "hook_failed"), _TEXT),
    **dict.fromkeys(("stock", "compiled", "padded"), _FLAG),
    **dict.fromkeys(("layers", "graphs", "shapes", "graph_breaks"), _COUNT),
    **dict.fromkeys(("shape", "batch"), _list_of("sizes", _COUNT)),
    **dict.fromkeys(("forward_us", "backward_us", "us", "ms"), _DURATION),
    **dict.fromkeys(("products_ms", "busy_ms"), _DURATION),
    **dict.fromkeys(("error", "extra_bytes", "saved_bytes", "peak_bytes", "tokens"), _AMOUNT),
    **dict.fromkeys(("host_forward_us", "first_step_s", "first_pass_s"), _AMOUNT),
    **dict.fromkeys(("tokens_per_s", "first_tokens_per_s"), _AMOUNT),
    **dict.fromkeys(("loss", "gradient_norm"), _OUTCOME),
    "rounds_ms": _list_of("times", _DURATION),
    "graph_break_reasons": _list_of("strings", _TEXT),
    "host_backward_us": _NUMBER,  # It is a difference of two times, so it may be negative.
}
_DEVICE_TIMES = ("forward_us", "backward_us")
_SETUP = ("model", "variant", "layers", "stock", "compiled")
_FIGURES = ("ms", "peak_bytes", "loss", "gradient_norm")


def _refuse(path: str, problem: str) -> NoReturn:
    # A key of the file may hold a line break.
    raise FieldError(f"{' '.join(path.split())} {problem}")


class _Node(NamedTuple):
    """A value in the file, and the way to it."""

    value: Any
    path: str = ""

    def expect(self, kind: _Kind) -> Any:
        if not kind.accepts(self.value):
            _refuse(self.path, f"must be {kind.description}, got {json.dumps(self.value)[:60]}")
        return self.value

    def field(self, name: str) -> "_Node":
        path = f"{self.path}.{name}" if self.path else name
        if name not in self.expect(_OBJECT):
            _refuse(path, "is missing")
        return _Node(self.value[name], path)

    def fields(self) -> Iterator["_Node"]:
        return map(self.field, self.expect(_OBJECT))

    def entries(self) -> Iterator["_Node"]:
        return (_Node(entry, f"{self.path}[{at}]") for at, entry in enumerate(self.expect(_LIST)))

    def record(self, *required: str, unless_failed: tuple[str, ...] = ()) -> None:
        """Checks these fields and any other known ones. The rest are from a later version."""
        present = [name for name in self.expect(_OBJECT) if name in _FIELDS]
        for name in (*required, *present, *(() if "failed" in present else unless_failed)):
            self.field(name).expect(_FIELDS[name])


def _case(case: _Node) -> None:
    kind = case.field("kind").expect(_TEXT)
    if kind not in ("device", "host"):  # Any other kind is from a later version.
        return
    case.record("op", "shape", "dtype")
    figures = ("host_forward_us", "host_backward_us")
    on_device = (*_DEVICE_TIMES, "extra_bytes") if kind == "device" else ()
    timings = list(case.field("implementations").fields())
    for timing in timings:
        timing.record(unless_failed=figures + on_device)
    floor = case.field("floor")
    # A device case has no floor only if its inputs could not be made, and then it has no times.
    if floor.value is not None or (on_device and any("failed" not in t.value for t in timings)):
        floor.record(*_DEVICE_TIMES)
        floor.field("kind").expect(_FLOOR)


def _step(step: _Node) -> None:
    figures = (*_FIGURES, "first_step_s", "graph_breaks")
    step.record(*_SETUP, "batch", "padded", unless_failed=figures)


def _finetune_run(run: _Node) -> None:
    run.record(*_SETUP, "workload", unless_failed=(*_FIGURES, "tokens"))
    if run.value["compiled"]:
        run.record(unless_failed=("first_pass_s", "graphs", "shapes", "graph_breaks"))


def _named_case(own: tuple[str, ...], figures: tuple[str, ...], case: _Node) -> None:
    case.record("op", "case", *own)
    for timing in case.field("implementations").fields():
        timing.record(unless_failed=figures)


_RATES = ("tokens_per_s", "first_tokens_per_s")
_SUITES: dict[str, Callable[[_Node], None]] = {
    "steps": _step,
    "finetune": _finetune_run,
    "varlen": partial(_named_case, (), ("us",)),
    "token-heads": partial(_named_case, ("us",), ("us", "extra_bytes")),
    "lora": partial(_named_case, ("us",), ("us", "extra_bytes")),
    "experts": partial(_named_case, ("us",), ("us", "extra_bytes", "saved_bytes")),
    "trainers": partial(_named_case, (), (*_RATES, "peak_bytes", "loss")),
}


def validate(results: dict[str, Any]) -> None:
    """Raises `FieldError` for the first field that is missing or of the wrong kind."""
    file = _Node(results)
    for entry in file.field("environment").fields():
        entry.expect(_TEXT)
    for case in file.field("cases").entries():
        _case(case)
    for suite, check in _SUITES.items():
        if suite in results:
            for entry in file.field(suite).entries():
                check(entry)
