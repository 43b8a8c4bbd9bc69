"""Rotary functions of one tensor or two, in each layout of heads and tables."""

import pytest
import torch
from torch import nn
from transformers.models.deepseek_v2.modeling_deepseek_v2 import apply_rotary_emb as heads_first
from transformers.models.deepseek_v3.modeling_deepseek_v3 import apply_rotary_pos_emb_interleave
from transformers.models.gptj.modeling_gptj import apply_rotary_pos_emb as sin_first

from .parts import details, patched_pair, same_call, same_on_some_rows
from .steps import Compiled, cpu_only

pytestmark = [cpu_only, pytest.mark.filterwarnings("error:patch. the stock code runs")]

B, S, H, D = 2, 6, 3, 8


def stock_runs():
    return pytest.warns(UserWarning, match="the stock code runs for rotary")


def swap(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), -1)


def turn(x, cos, sin, heads=1):
    return x * cos.unsqueeze(heads) + swap(x) * sin.unsqueeze(heads)


def turn_tail(x, cos, sin):
    width = cos.shape[-1]
    return torch.cat((x[..., :-width], turn(x[..., -width:], cos, sin, 2)), -1)


def turn_back(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos + b * sin, b * cos - a * sin), -1)


def fit(table, x):
    table = table[: x.shape[1]]
    assert table.shape == (x.shape[1], x.shape[-1])
    return table.view(1, x.shape[1], 1, -1)


def spin_one(x, table):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * fit(table, pairs)).flatten(3).type_as(x)


def spin(q, k, table, positions=None):
    table = table if positions is None else table[positions]
    return spin_one(q, table), spin_one(k, table)


class Moved(nn.Module):
    def forward(self, q, k, cos, sin):
        q, k = apply_rotary_pos_emb_interleave(q, k, cos, sin, None, unsqueeze_dim=2)
        return q, k


class ByKeyword(nn.Module):
    def forward(self, x, cos, sin):
        return turn(sin=sin, heads=2, cos=cos, x=x)


class Starred(nn.Module):
    def forward(self, x, cos, sin):
        tables = cos, sin
        return turn(x, *tables)


class SinFirst(nn.Module):
    def forward(self, x, sin, cos):
        return sin_first(x, sin, cos)


class Tail(nn.Module):
    def forward(self, x, cos, sin):
        return turn_tail(x, cos, sin)


class Backwards(nn.Module):
    def forward(self, x, cos, sin):
        return turn_back(x, cos, sin)


class HeadsFirst(nn.Module):
    def forward(self, q, k, table):
        q, k = heads_first(q, k, table)
        return q, k


class Complex(nn.Module):
    def forward(self, q, k, table, positions=None):
        q, k = spin(q, k, table=table, positions=positions)
        return q, k


class ComplexSingle(nn.Module):
    def forward(self, x, table):
        return spin_one(x, table)


BSHD, BHSD = (B, S, H, D), (B, H, S, D)
# The module, its op, the shapes of the heads, and that of the tables.
CASES = {
    "pairs moved to halves": (Moved, "rope", [BSHD, (B, S, 1, D)], (B, S, D)),
    "by keyword": (ByKeyword, "rope_single", [BSHD], (1, S, D)),
    "starred tables": (Starred, "rope_single", [BHSD], (B, S, D)),
    "sin first": (SinFirst, "rope_single", [BSHD], (B, S, D // 2)),
    "trailing channels": (Tail, "rope_single", [BSHD], (B, S, 4)),
    "broadcast over [B, S, H]": (Backwards, "rope_single", [BSHD], (1, S, 1, D // 2)),
    "broadcast over [B, H, S]": (Backwards, "rope_single", [(B, S, S, D)], (B, 1, S, D // 2)),
    "rows over [B, H, S]": (Backwards, "rope_single", [BHSD], (S, D // 2)),
    "complex, heads first": (HeadsFirst, "llama4_rope", [BHSD, (B, 1, S, D)], (B, S, D // 2)),
    "complex rows": (Complex, "llama4_rope", [BSHD, BSHD], (S, D // 2)),
    "complex, more rows": (Complex, "llama4_rope", [BSHD, BSHD], (4 * S, D // 2)),
    "complex, one tensor": (ComplexSingle, "rope_single", [BSHD], (4 * S, D // 2)),
}


def arguments(name, dtype=torch.float32):
    *_, heads, table = CASES[name]
    tables = [torch.randn(table, dtype=dtype) for _ in range(2)]
    if name.startswith("complex"):
        tables = [torch.randn(table, dtype=torch.complex64)]
    return [*(torch.randn(shape, dtype=dtype) for shape in heads), *tables]


@pytest.mark.parametrize("name", CASES)
def test_each_form_runs_its_op(name):
    cls, op, *_ = CASES[name]
    stock, patched, report = patched_pair(cls())
    assert details(report.replaced) == {op} and not report.left
    for dtype in (torch.float32, torch.bfloat16):
        assert same_call(patched, stock, *arguments(name, dtype)) == {op}
    assert same_call(Compiled(patched, "eager", dynamic=True), stock, *arguments(name)) == {op}


@pytest.mark.parametrize("name", ["pairs moved to halves", "sin first", "trailing channels"])
def test_a_token_count_that_depends_on_data(name):
    cls, op, *_ = CASES[name]
    stock, patched, _ = patched_pair(cls())
    assert same_on_some_rows(patched, stock, *arguments(name)) == {op}


def test_calls_unlike_the_probed_ones_run_the_stock_code():
    stock, patched, _ = patched_pair(Complex())
    *heads, table = arguments("complex, more rows")
    with stock_runs():
        assert not same_call(patched, stock, *heads, table, torch.arange(S).flip(0))
    with stock_runs():
        assert not same_call(patched, stock, *heads, table.real)
    stock, patched, _ = patched_pair(Backwards())
    with stock_runs():  # Each head has angles of its own.
        assert not same_call(patched, stock, torch.randn(BSHD), *torch.randn(2, B, S, H, D // 2))


def test_a_helper_that_is_rebound_after_the_patch(monkeypatch):
    stock, patched, _ = patched_pair(Complex())
    monkeypatch.setitem(globals(), "fit", lambda table, x: table[-x.shape[1] :, None])
    with stock_runs():
        assert not same_call(patched, stock, *arguments("complex, more rows"))


def last_rows(x, table):
    return spin_one(x, table[-x.shape[1] :])


class LastRows(nn.Module):
    def forward(self, x, table):
        return last_rows(x, table)


def test_a_function_that_takes_other_rows_of_a_long_table():
    stock, patched, _ = patched_pair(LastRows())
    x, table = arguments("complex, one tensor")
    assert same_call(patched, stock, x, table[:S]) == {"rope_single"}
    with stock_runs():
        assert not same_call(patched, stock, x, table)


def rotary_like(x, cos, sin):
    raise NotImplementedError


class LookAlike(nn.Module):
    def forward(self, x, cos, sin):
        return rotary_like(x, cos, sin)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, cos, sin: turn(x, cos, sin).clamp(-200, 200),
        lambda x, cos, sin: turn(x, cos.detach(), sin),
        lambda x, cos, sin: turn(x, cos, sin).flip(-1),
        lambda x, cos, sin: turn(x, cos, sin) * x.shape[-1] ** -0.5,
    ],
    ids=["clamped", "detached", "reordered", "scaled"],
)
def test_look_alikes_are_left(function, monkeypatch):
    monkeypatch.setitem(globals(), "rotary_like", function)
    _, _, report = patched_pair(LookAlike())
    assert not report.replaced and [entry.kind for entry in report.left] == ["rotary"]


def test_a_function_that_finds_the_sequence_by_its_length(monkeypatch):
    def guessing(x, cos, sin):
        if x.shape[1] == cos.shape[0]:
            cos, sin = cos[:, None], sin[:, None]
        return turn_back(x, cos, sin)

    monkeypatch.setitem(globals(), "rotary_like", guessing)
    stock, patched, _ = patched_pair(LookAlike())
    for shape in (BSHD, BHSD, (S, S, S, D)):
        ops = same_call(patched, stock, torch.randn(shape), *torch.randn(2, S, D // 2))
        assert ops == {"rope_single"}


def test_a_function_whose_result_stays_in_fp32(monkeypatch):
    monkeypatch.setitem(globals(), "rotary_like", lambda x, cos, sin: turn(x.float(), cos, sin))
    stock, patched, _ = patched_pair(LookAlike())
    assert same_call(patched, stock, *arguments("starred tables")) == {"rope_single"}
    with stock_runs():
        assert not same_call(patched, stock, *arguments("starred tables", torch.bfloat16))


def test_tables_that_are_narrower_than_the_heads():
    stock, patched, _ = patched_pair(Backwards())
    x, cos, sin = arguments("broadcast over [B, S, H]")
    assert same_call(patched, stock, x, cos.bfloat16(), sin.bfloat16()) == {"rope_single"}


class ViewsResult(nn.Module):
    def forward(self, x, cos, sin):
        return turn_back(x.transpose(1, 2), cos, sin).view(B * H, S, D)


def test_a_result_that_is_contiguous_in_the_stock_code_can_be_viewed():
    stock, patched, _ = patched_pair(ViewsResult())
    ops = same_call(patched, stock, torch.randn(BSHD), *torch.randn(2, S, D // 2))
    assert ops == {"rope_single"}
