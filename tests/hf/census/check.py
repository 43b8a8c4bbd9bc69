"""Compares one family's stock and patched training steps, and notes what could not be compared."""

import contextlib
import copy
import warnings

import torch
import transformers
from torch._dynamo.utils import counters

import liger_ops
from tests.support.checks import Recorder

from ..steps import Step, assert_same, kinds
from .batches import TRACES, batches_for
from .models import TooLargeError, build, offline
from .truth import assert_head_is_as_reported, idle_entries, kinds_warned_of, modules_that_run

ONE_GRAPH = "matches, in one graph"
SAME_BREAKS = "matches, with no more graph breaks than the stock model"


class MismatchError(AssertionError):
    """A loss or a gradient is not the stock model's."""


class _StockError(Exception):
    """The stock model gives nothing to compare with."""


def _step(model, inputs, call=None):
    model.zero_grad()
    torch.manual_seed(0)
    # Some families write into their labels.
    output = (model if call is None else call)(**copy.deepcopy(inputs))
    output.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return Step(output, {"loss": output.loss.detach(), **gradients}, set())


def _stock_step(model, inputs):
    try:
        step = _step(model, inputs)
    except Exception as error:
        raise _StockError("the stock model raises") from error
    if not all(value.isfinite().all() for value in step.values.values()):
        raise _StockError("the stock step is not finite")
    return step


def _no_guards(guards):
    """Each trace gets batches of one shape only, and guards take a fifth of its time."""
    return [False] * len(guards)


@contextlib.contextmanager
def _quiet():
    """Gives the list of the warnings that the block issues."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(record=True) as caught, offline(), liger_ops.use_reference():
            warnings.simplefilter("always")
            yield caught
    finally:
        transformers.logging.set_verbosity(verbosity)


class Census:
    """One family. A fault of `patch` raises, and the attributes say what could be checked."""

    def __init__(self, name, **patch_options):
        self.name, self.report = name, None
        # Why there is no model, or None.
        self.not_built = None
        # By the name of a batch, why the stock model gives no step on it.
        self.not_compared = {}
        # The kinds that are listed as replaced, and that ran the stock code with a warning.
        self.fell_back = set()
        self._expected, self._paths = {}, {}
        with _quiet():
            self._build()
            if not self.not_built:
                self.report = liger_ops.patch(self._patched, **patch_options)

    def _build(self):
        try:
            self._stock = build(self.name)
        except Exception as error:
            reasons = {TooLargeError: "it stays too large", ImportError: "it needs another package"}
            self.not_built = reasons.get(type(error), "its shrunk default config gives no model")
            return
        self._patched = copy.deepcopy(self._stock)
        self._batches = batches_for(self._stock.config)
        for name, inputs in self._batches.items():
            try:
                with modules_that_run(self._stock) as self._paths[name]:
                    self._expected[name] = _stock_step(self._stock, inputs)
            except _StockError as error:
                if name == "plain":
                    self.not_built = f"on plain text, {error}"
                    return
                self.not_compared[name] = str(error)

    def _compare(self, model, batch_name, call):
        actual = _step(model, self._batches[batch_name], call)
        try:
            assert_same(actual, self._expected[batch_name])
        except AssertionError as error:
            raise MismatchError(f"{self.name}, {batch_name}: {error}") from error
        return actual.output

    def check_eager(self):
        """Checks every step before the report, so that a false report hides no wrong gradient."""
        outputs, idle = [], set()

        def recorded(**inputs):
            with recorder:
                return self._patched(**inputs)

        with _quiet() as caught:
            for name in self._expected:
                recorder, paths = Recorder(), self._paths[name]
                outputs.append(self._compare(self._patched, name, recorded))
                idle |= idle_entries(self._patched, self.report, name, recorder.calls, paths)
        self.fell_back = kinds(idle)
        for output in outputs:
            assert_head_is_as_reported(self.report, output)
        warned_of = kinds_warned_of(caught)
        silent = sorted(str(entry) for entry in idle if entry.kind not in warned_of)
        assert not silent, f"{self.name}: listed as replaced, and ran stock in silence: {silent}"

    def check_traced(self, trace):
        """Takes a key of TRACES, and returns ONE_GRAPH, SAME_BREAKS or why there is no result."""
        names = [name for name in TRACES[trace] if name in self._expected]
        if not names:
            return "the stock model fails in eager mode"
        with _quiet():
            if getattr(self._patched.config, "output_router_logits", False):
                # transformers installs its hooks for them in the first call, and not in a graph.
                _step(self._patched, self._batches["plain"])
            for model in (self._stock, self._patched):
                # The default, grouped products, can be traced only in bf16.
                if model.config._experts_implementation == "grouped_mm":
                    model.set_experts_implementation("batched_mm")
            try:
                return self._compare_traces(names)
            except _StockError as error:
                return str(error)

    def _trace(self, model, names, fullgraph):
        """Asserts that the traced model takes the eager stock steps. Returns its graph breaks."""
        torch.compiler.reset()
        counters.clear()
        options = {"guard_filter_fn": _no_guards} if fullgraph else None
        call = torch.compile(model, backend="eager", fullgraph=fullgraph, options=options)
        for name in names:
            output = self._compare(model, name, call)
            if model is self._patched:
                assert_head_is_as_reported(self.report, output)
        return sum(counters["graph_break"].values())

    def _trace_stock(self, names):
        """Returns its graph breaks, which are 0 only if it is one graph."""
        for fullgraph in (True, False):
            try:
                breaks = self._trace(self._stock, names, fullgraph)
            except MismatchError as error:
                raise _StockError("the traced stock model differs from the eager one") from error
            except Exception:
                continue
            return 0 if fullgraph else max(breaks, 1)
        raise _StockError("the traced stock model raises")

    def _compare_traces(self, names):
        """The stock model is traced only to learn whether it has the patched one's trouble."""
        try:
            self._trace(self._patched, names, fullgraph=True)
            return ONE_GRAPH
        except Exception as error:
            stock_breaks = self._trace_stock(names)
            if not stock_breaks or isinstance(error, MismatchError):
                raise
        breaks = self._trace(self._patched, names, fullgraph=False)
        assert breaks <= stock_breaks, f"{self.name}: {breaks} graph breaks, not {stock_breaks}"
        return SAME_BREAKS
