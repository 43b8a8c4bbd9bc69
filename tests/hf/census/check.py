"""Compares one family's stock and patched training steps, and notes what could not be compared."""

import contextlib
import copy
import warnings
from typing import NamedTuple

import torch
import transformers
from torch._dynamo.utils import counters

import liger_ops
from tests.support.checks import Recorder

from ..steps import Step, assert_same
from .batches import BATCHES, TRACES
from .models import TooLargeError, build, offline
from .truth import assert_report_is_true, modules_that_run

NOT_BUILT, LEFT, EAGER, TRACED = "not built", "left", "eager", "traced"


class Note(NamedTuple):
    """One way in which a family falls short of being wholly patched and wholly compared."""

    topic: str
    subject: str
    """A kind of part, a batch, a trace or a stage of building."""
    reason: str


class _StockError(Exception):
    """The stock model gives nothing to compare with."""


def _step(model, batch_name, call=None):
    model.zero_grad()
    torch.manual_seed(0)
    # Some families write into their labels.
    output = (model if call is None else call)(**copy.deepcopy(BATCHES[batch_name]))
    output.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return Step(output, {"loss": output.loss.detach(), **gradients}, set())


def _stock_step(model, batch_name):
    try:
        step = _step(model, batch_name)
    except Exception as error:
        raise _StockError("stock raises") from error
    if not all(value.isfinite().all() for value in step.values.values()):
        raise _StockError("stock is not finite")
    return step


def _no_guards(guards):
    """Each trace gets batches of one shape only, and guards take a fifth of its time."""
    return [False] * len(guards)


@contextlib.contextmanager
def _quiet():
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(), offline(), liger_ops.use_reference():
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


class Census:
    """One family. A fault raises, and `notes` collects everything else that is worth knowing."""

    def __init__(self, name, **patch_options):
        self.name, self.notes, self.report = name, set(), None
        self._expected, self._paths = {}, {}
        with _quiet():
            if self._build():
                self.report = liger_ops.patch(self._patched, **patch_options)
                self.notes |= {Note(LEFT, entry.kind, entry.detail) for entry in self.report.left}

    def _build(self):
        try:
            self._stock = build(self.name)
        except Exception as error:
            reasons = {TooLargeError: "stays too large", ImportError: "needs another package"}
            self.notes = {Note(NOT_BUILT, "model", reasons.get(type(error), "stock raises"))}
            return False
        self._patched = copy.deepcopy(self._stock)
        for name in BATCHES:
            try:
                with modules_that_run(self._stock) as self._paths[name]:
                    self._expected[name] = _stock_step(self._stock, name)
            except _StockError as error:
                self.notes.add(Note(EAGER, name, str(error)))
                if name == "plain":
                    self.notes = {Note(NOT_BUILT, "step", str(error))}
                    return False
        return True

    @contextlib.contextmanager
    def _case(self, label):
        try:
            with _quiet():
                yield
        except Exception as error:
            raise AssertionError(f"{self.name}, {label}: {error}") from error

    def check_eager(self):
        for name, expected in self._expected.items():
            with self._case(f"eager, {name}"):
                recorder = Recorder()

                def recorded(recorder=recorder, **inputs):
                    with recorder:
                        return self._patched(**inputs)

                actual = _step(self._patched, name, recorded)
                assert_same(actual, expected)
                assert_report_is_true(
                    self.report, name, actual.output, recorder.calls, self._paths[name]
                )

    def _trace(self, model, names, fullgraph):
        """Asserts that the traced model takes the eager stock steps. Returns its graph breaks."""
        torch.compiler.reset()
        counters.clear()
        options = {"guard_filter_fn": _no_guards} if fullgraph else None
        call = torch.compile(model, backend="eager", fullgraph=fullgraph, options=options)
        for name in names:
            assert_same(_step(model, name, call), self._expected[name])
        return sum(counters["graph_break"].values())

    def check_traced(self, trace):
        """Takes a key of TRACES. It needs `check_eager` first, as transformers sets up hooks then."""
        names = [name for name in TRACES[trace] if name in self._expected]
        if not names:
            return
        for model in (self._stock, self._patched):
            # The default, grouped products, can be traced only in bf16.
            if model.config._experts_implementation == "grouped_mm":
                model.set_experts_implementation("batched_mm")
        with self._case(f"traced, {trace}"):
            if reason := self._why_not_one_graph(names):
                self.notes.add(Note(TRACED, trace, reason))

    def _why_not_one_graph(self, names):
        """Stock is traced only to learn whether it has the same trouble as the patched model."""
        try:
            self._trace(self._patched, names, fullgraph=True)
            return None
        except Exception as error:
            trouble = error
        try:
            self._trace(self._stock, names, fullgraph=True)
        except AssertionError:
            return "stock differs from itself"
        except Exception:
            return self._compare_graph_breaks(names)
        raise trouble

    def _compare_graph_breaks(self, names):
        try:
            stock_breaks = self._trace(self._stock, names, fullgraph=False)
        except AssertionError:
            return "stock differs from itself"
        except Exception:
            return "stock raises"
        breaks = self._trace(self._patched, names, fullgraph=False)
        assert breaks <= stock_breaks, f"{breaks} graph breaks, and stock has {stock_breaks}"
        return "matches, with no more graph breaks than stock"
