"""Compares one family's stock and patched training steps, and notes what could not be compared."""

import contextlib
import copy
import warnings

import torch
import transformers

import liger_ops
from tests.support.checks import Recorder

from ..steps import Step, assert_same, kinds, public_ops
from .batches import TRACES, batches_for
from .models import TooLargeError, build, offline
from .traces import trace
from .truth import assert_head_is_as_reported, idle_entries, kinds_warned_of, modules_that_run

ONE_GRAPH = "matches, in one graph"
SAME_BREAKS = "matches, with the stock model's graph breaks only"


class MismatchError(AssertionError):
    """A loss or a gradient is not the stock model's."""


def _step(model, inputs, call=None):
    model.zero_grad()
    torch.manual_seed(0)
    # Some families write into their labels.
    output = (model if call is None else call)(**copy.deepcopy(inputs))
    output.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return Step(output, {"loss": output.loss.detach(), **gradients}, set())


def _steps(model, batches, call):
    return {name: _step(model, inputs, call) for name, inputs in batches.items()}


def _is_finite(step):
    return all(value.isfinite().all() for value in step.values.values())


def _unless_it_raises(function, *arguments):
    with contextlib.suppress(Exception):
        return function(*arguments)
    return None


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
        # The public ops that the eager steps ran.
        self.ops = set()
        self._expected, self._paths = {}, {}
        with _quiet():
            self._build()
            if not self.not_built:
                self.report = liger_ops.patch(self._patched, **patch_options)

    def _build(self):
        try:
            stock = build(self.name)
        except Exception as error:
            reasons = {TooLargeError: "it stays too large", ImportError: "it needs another package"}
            self.not_built = reasons.get(type(error), "its shrunk default config gives no model")
            return
        self._patched = copy.deepcopy(stock)
        # The interface's decorator gives a class this method.
        self.has_experts_interface = any(hasattr(m, "_apply_gate") for m in stock.modules())
        self._batches = batches_for(stock.config)
        for name, inputs in self._batches.items():
            with modules_that_run(stock) as self._paths[name]:
                step = _unless_it_raises(_step, stock, inputs)
            if step and _is_finite(step):
                self._expected[name] = step
                continue
            reason = "the stock step is not finite" if step else "the stock model raises"
            if name == "plain":
                self.not_built = f"on plain text, {reason}"
                return
            self.not_compared[name] = reason

    def _assert_same(self, actual, expected, batch_name):
        try:
            assert_same(actual, expected)
        except AssertionError as error:
            raise MismatchError(f"{self.name}, {batch_name}: {error}") from error

    def check_eager(self):
        """Checks every step before the report, so that a false report hides no wrong gradient."""
        outputs, idle = [], set()

        def recorded(**inputs):
            with recorder:
                return self._patched(**inputs)

        with _quiet() as caught:
            for name in self._expected:
                recorder, paths = Recorder(), self._paths[name]
                step = _step(self._patched, self._batches[name], recorded)
                self._assert_same(step, self._expected[name], name)
                outputs.append(step.output)
                self.ops |= public_ops(call[0].overloadpacket.__name__ for call in recorder.calls)
                idle |= idle_entries(self._patched, self.report, name, recorder.calls, paths)
        self.fell_back = kinds(idle)
        for output in outputs:
            assert_head_is_as_reported(self.report, output)
        warned_of = kinds_warned_of(caught)
        silent = sorted(str(entry) for entry in idle if entry.kind not in warned_of)
        assert not silent, f"{self.name}: listed as replaced, and ran stock in silence: {silent}"

    def check_traced(self, trace_name, trace_stock=False):
        """Takes a key of TRACES, and returns ONE_GRAPH, SAME_BREAKS or why there is no result.

        One graph that takes the eager stock steps passes, unless `trace_stock`. Otherwise the
        traced stock model decides, since some families compute something else when traced.
        """
        batches = {n: self._batches[n] for n in TRACES[trace_name] if n in self._expected}
        if not batches:
            return "the stock model fails in eager mode"

        def traced(model, fullgraph):
            return trace(model, lambda call: _steps(model, batches, call), fullgraph)

        with _quiet():
            ours = _unless_it_raises(traced, self._traceable(self._patched), True)
            matches_eager = ours and _unless_it_raises(self._check_trace, ours, self._expected)
            if matches_eager and not trace_stock:
                return ONE_GRAPH
            # Some models break a graph only in their first call, so this one has to be new too.
            fresh = self._traceable(build(self.name))
            whole = _unless_it_raises(traced, fresh, True)
            stock = whole or _unless_it_raises(traced, fresh, False)
            if stock and all(map(_is_finite, stock.steps.values())):
                ours = ours or traced(self._patched, fullgraph=bool(whole))
                added = ours.breaks - stock.breaks
                assert not added, f"{self.name}, {trace_name}: new graph breaks at {sorted(added)}"
                return self._check_trace(ours, stock.steps)
        if ours:
            return self._check_trace(ours, self._expected)
        return "the traced stock model fails"

    def _traceable(self, model):
        if getattr(model.config, "output_router_logits", False):
            # transformers installs its hooks for them in the first call, and not in a graph.
            _step(model, self._batches["plain"])
        # The default, grouped products, can be traced only in bf16.
        if model.config._experts_implementation == "grouped_mm":
            model.set_experts_implementation("batched_mm")
        return model

    def _check_trace(self, ours, expected):
        for name, step in ours.steps.items():
            self._assert_same(step, expected[name], f"{name}, traced")
            assert_head_is_as_reported(self.report, step.output)
        return SAME_BREAKS if ours.breaks else ONE_GRAPH
