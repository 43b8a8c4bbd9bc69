"""The census: every causal-LM family, stock against patched, and its tables in docs/models.md.

Each family checks its own rows of the tables, so that the census runs once and on any worker.
LIGER_TEST_FULL_CENSUS=1 traces every family, and runs the census on a machine with a GPU too.
"""

import contextlib
import dataclasses
import os
import re
import warnings
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map

import liger_ops
from tests.support.doc_samples import documented
from torch_library_defs import gated_linear

from . import table
from .census.batches import TRACES
from .census.check import ONE_GRAPH, SAME_BREAKS, Census, MismatchError
from .census.models import NAMES, STOCK_TRACED_BY_DEFAULT, TRACED_BY_DEFAULT, build
from .census.traces import trace
from .families import WINDOW
from .steps import ATTENTION, FUSED_LOSS

IS_FULL = os.environ.get("LIGER_TEST_FULL_CENSUS") == "1"
TO_TRACE = dict.fromkeys(NAMES, tuple(TRACES)) if IS_FULL else TRACED_BY_DEFAULT
ROWS, MADE_ON = table.documented()
IS_DOCUMENTED_RELEASE = table.releases()[0] == MADE_ON[0]
STALE = "docs/models.md is out of date: run `python -m tests.hf.table`"
RECENT = (
    *("deepseek_v3", "glm4_moe_lite", "gemma3n_text", "gemma4_text", "qwen3_5", "qwen3_5_moe"),
    *("qwen3_next", "gpt_oss", "nemotron_h", "falcon_h1"),
)
# For each op that `patch` uses, a family that runs it.
RUNS_OP = {
    "clamped_swiglu": "minimax_m3_vl_text",
    "cross_entropy": "llama",
    "embedding": "llama",
    "fused_add_rms_norm": "llama",
    FUSED_LOSS: "llama",
    "gated_rms_norm": "olmo_hybrid",
    "geglu": "gemma",
    "glu": "afmoe",
    "layer_norm": "gpt2",
    "llama4_rope": "llama4_text",
    "moe_experts": "mixtral",
    "qk_norm_rope": "qwen3",
    "relu_squared": "arcee",
    "rms_norm": "llama",
    "rope": "llama",
    "rope_single": "gptj",
    "swiglu": "llama",
    ATTENTION: "llama",
}
# No family runs these. test_norm_forms.py compares them with the modules that they replace.
IN_NO_FAMILY = {"dyt", "group_norm"}

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and not IS_FULL,
    reason="the census takes minutes and uses no GPU; set LIGER_TEST_FULL_CENSUS=1 to run it",
)


def documented_rows(name, traced):
    return {row for row in ROWS.get(name, ()) if (row[0] == table.TRACED) == traced}


def skip_if_not_built(census):
    """A new release may defeat the rules that shrink a family, but not those of every design."""
    if census.not_built:
        assert census.name not in TRACED_BY_DEFAULT, census.not_built
        pytest.skip(f"not built: {census.not_built}")


@pytest.mark.parametrize("name", NAMES)
def test_eager_steps_match_and_the_report_is_true(name):
    census = Census(name)
    if not census.not_built:
        census.check_eager()
    if IS_DOCUMENTED_RELEASE:
        assert table.eager_rows(census) == documented_rows(name, traced=False), STALE
    skip_if_not_built(census)
    if census.not_compared:
        pytest.skip(f"the other batches match, but these have no result: {census.not_compared}")


@pytest.mark.parametrize("name", TO_TRACE)
def test_traced_steps_match_with_no_new_graph_break(name):
    census = Census(name)
    skip_if_not_built(census)
    trace_stock = IS_FULL or name in STOCK_TRACED_BY_DEFAULT
    results = {t: census.check_traced(t, trace_stock) for t in TO_TRACE[name]}
    if table.releases() == MADE_ON:
        assert table.traced_rows(name, results) == documented_rows(name, traced=True), STALE
    if missing := {t: why for t, why in results.items() if why not in (ONE_GRAPH, SAME_BREAKS)}:
        pytest.skip(f"any other traces match, but these have no result: {missing}")


@pytest.mark.skipif(not IS_DOCUMENTED_RELEASE, reason=f"the page is of transformers {MADE_ON[0]}")
def test_at_least_185_families_are_built():
    """Each family's own test holds it to these rows."""
    assert sorted(ROWS) == NAMES, STALE
    assert sum(row[0] == table.OVERVIEW for rows in ROWS.values() for row in rows) >= 185


def test_most_heads_are_fused_and_most_families_have_nothing_left():
    results = {name: row[1] for name in ROWS for row in ROWS[name] if row[0] == table.OVERVIEW}
    nothing_left, _, head_left = table.RESULTS
    counts = Counter(results.values())
    assert counts[head_left] <= 0.15 * len(results) and counts[nothing_left] >= 0.7 * len(results)
    assert {results[name] for name in RECENT} == {nothing_left}
    assert not any(row[0] == table.FALLS_BACK for name in RECENT for row in ROWS[name])


def test_the_op_runs_in_four_fifths_of_the_families_with_experts():
    results = [row[1] for rows in ROWS.values() for row in rows if row[0] == table.EXPERTS]
    assert results.count("`moe_experts` runs") >= 0.8 * len(results) > 40


def test_the_counts_on_the_page_follow_from_its_rows():
    assert table.render(ROWS, MADE_ON) == table.generated_text(), STALE


def test_the_documented_command_writes_the_tables(monkeypatch, tmp_path):
    assert documented("python -m tests.hf.table")[2] == table.__name__
    page = tmp_path / "models.md"
    page.write_text("Before\n<!-- census -->\nstale\n<!-- /census -->\nAfter\n")
    monkeypatch.setattr(table, "PAGE", page)
    monkeypatch.setattr(table, "NAMES", ["llama", "no_such_family"])
    monkeypatch.setattr(table, "TRACED_BY_DEFAULT", {"llama": ["plain"]})
    table.main()
    rows = {
        "llama": {(table.OVERVIEW, "Nothing is left"), (table.TRACED, "`plain`", ONE_GRAPH)},
        "no_such_family": {(table.NOT_BUILT, "its shrunk default config gives no model")},
    }
    assert table.documented() == (rows, table.releases())
    assert re.fullmatch("Before\n.*Of 2 families, 1 are built.*\nAfter\n", page.read_text(), re.S)


def test_shrinking_keeps_what_sets_a_family_apart():
    model = build("gemma2")
    assert set(model.config.layer_types) == {"sliding_attention", "full_attention"}
    assert model.config.sliding_window == WINDOW
    assert model.config.final_logit_softcapping == model.config.attn_logit_softcapping == 3
    assert model.model.norm.weight.std() > 0.1
    assert set(build("qwen3_next").config.layer_types) == {"linear_attention", "full_attention"}
    assert {m.p for m in build("gpt2").modules() if isinstance(m, torch.nn.Dropout)} == {0}


# The rest plant a fault, which the census must find.


@pytest.fixture
def plant(monkeypatch):
    """`plant(op, spoil)` sends each result of the op through `spoil`, in models patched later."""
    # A patched class holds on to the op that it was made with.
    monkeypatch.setattr("liger_ops.hf.engine.class_swap._subclasses", {})

    def spoil_in(home, name, spoil):
        sound = getattr(home, name)
        monkeypatch.setattr(home, name, lambda *a, **k: tree_map(spoil, sound(*a, **k)))

    def plant(op, spoil):
        spoil_in(liger_ops.functional, op, spoil)
        if hasattr(gated_linear, f"{op}_linear"):  # The op runs joined to the layer after it.
            spoil_in(gated_linear, f"{op}_linear", spoil)

    return plant


def wrong_value(y):
    return y + 0.005 * y.detach()


def wrong_gradient(y):
    return y + 0.005 * (y - y.detach())


def graph_break(y):
    torch._dynamo.graph_break()
    return y


def test_an_error_is_planted_in_every_op_that_patch_uses():
    sources = "".join(path.read_text() for path in Path(liger_ops.hf.__file__).parent.rglob("*.py"))
    used = set(re.findall(r"\bfunctional\.(\w+)", sources)) & set(liger_ops.__all__)
    assert used == {*RUNS_OP, *IN_NO_FAMILY}


@pytest.mark.parametrize("spoil", [wrong_value, wrong_gradient])
@pytest.mark.parametrize("op", RUNS_OP)
def test_an_error_of_half_a_percent_is_found(op, spoil, plant):
    plant(op, spoil)
    census = Census(RUNS_OP[op], keep_logits=op == "cross_entropy")
    with pytest.raises(MismatchError):
        census.check_eager()


def test_a_wrong_gradient_is_found_in_a_trace(plant):
    plant(FUSED_LOSS, wrong_gradient)
    with pytest.raises(MismatchError):
        Census("llama").check_traced("plain")


def test_a_new_graph_break_is_found(plant):
    plant(FUSED_LOSS, graph_break)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="graph_break"):
        Census("llama").check_traced("plain")


def test_a_graph_break_is_known_by_its_place():
    def inner(x):
        return graph_break(x + 1) * 2

    breaks = trace(lambda x: inner(x) - 1, lambda call: call(torch.ones(2)), fullgraph=False).breaks
    assert breaks == {f"{__file__}:{graph_break.__code__.co_firstlineno + 1}"}


@pytest.mark.parametrize("kind", ["norms", "gated", "rotary", "attention", "unpad", "loss_head"])
def test_a_part_that_is_listed_and_does_not_run_is_found(kind):
    census = Census("llama", **{kind: False})
    census.report = liger_ops.patch(build("llama"))
    with pytest.raises(AssertionError, match=f"kind='{kind}'|head is not as reported"):
        census.check_eager()


@pytest.mark.parametrize(("kind", "passes"), [("rotary", True), ("norms", False)])
def test_only_a_warning_of_its_own_kind_excuses_a_part(kind, passes, plant):
    def warn(y):
        warnings.warn(f"patch: the stock code runs for {kind}, because of rotary", stacklevel=1)
        return y

    plant(FUSED_LOSS, warn)
    census = Census("llama", rotary=False)
    census.report = liger_ops.patch(build("llama"))
    with contextlib.nullcontext() if passes else pytest.raises(AssertionError, match="in silence"):
        census.check_eager()
    assert census.fell_back == {"rotary"}


def test_a_head_that_is_left_and_not_listed_is_found():
    census = Census("llama", loss_head=False)
    census.report = dataclasses.replace(census.report, left=())
    with pytest.raises(AssertionError, match="the head is not listed"):
        census.check_eager()
