"""Attention in eager mode: windows and packed batches, and what runs the stock attention."""

import pytest
import torch
import transformers

import liger_ops

from .families import WINDOW, batch, build, pair, right_padded
from .steps import ATTENTION, CLOSE, FUSED_LOSS, compare, cpu_only, seen_ops

pytestmark = cpu_only


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gemma3", "gpt_oss", "llama4"])
@pytest.mark.parametrize("length", [WINDOW - 1, WINDOW, WINDOW + 1, 6 * WINDOW])
def test_windows_in_eager_mode(name, length):
    stock, patched = pair(name)
    assert FUSED_LOSS in compare(patched, stock, batch(length=length)).ops


@pytest.mark.parametrize(
    "extra", [{"use_cache": True}, {"attention_mask": torch.ones(2, 12)}], ids=len
)
def test_packed_documents_stay_together_where_they_do_in_the_stock_model(extra):
    stock, patched = pair("llama")
    apart = compare(patched, stock, batch("packed"))
    assert ATTENTION in apart.ops
    assert (
        compare(patched, stock, {**batch("packed"), **extra}).values["loss"] != apart.values["loss"]
    )


def test_the_flattening_collator():
    stock, patched = pair("mistral")
    rows = [{"input_ids": list(range(3, 3 + length))} for length in (11, 1, 20, 2)]
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    assert ATTENTION in compare(patched, stock, {**collate(rows), "use_cache": False}).ops


def test_dropout_runs_the_stock_attention_and_is_reported():
    stock, patched = (build("llama", attention_dropout=0.5) for _ in range(2))
    (entry,) = liger_ops.patch(patched, unpad=False).left
    assert (entry.kind, entry.detail) == ("attention", "in training its attention has dropout")
    losses = []
    with seen_ops() as ops:
        for model in (patched, stock):
            torch.manual_seed(0)
            losses.append(model(**right_padded()).loss)
    torch.testing.assert_close(*losses)
    assert ATTENTION not in ops
    with seen_ops() as ops:
        patched.eval()(**right_padded())
    assert ATTENTION in ops


def test_a_custom_mask_and_attention_weights_are_the_stock_ones():
    stock, patched = pair("llama")
    mask = (torch.rand(2, 1, 12, 12) > 0.5) | torch.eye(12, dtype=torch.bool)
    assert ATTENTION not in compare(patched, stock, {**batch(), "attention_mask": mask}).ops
    stock, patched = pair("llama", attn_implementation="eager")
    found = [model(**right_padded(), output_attentions=True) for model in (patched, stock)]
    assert len(found[0].attentions) == 2
    torch.testing.assert_close(*(output.attentions for output in found), **CLOSE)


@pytest.mark.parametrize("registry", ["AttentionInterface", "AttentionMaskInterface"])
def test_a_function_that_is_registered_after_the_patch_is_obeyed(registry, monkeypatch):
    stock, patched = pair("llama")
    before = compare(patched, stock, right_padded())
    functions = getattr(transformers, registry)._global_mapping
    sdpa = functions["sdpa"]
    replacements = {
        "AttentionInterface": lambda module, q, *args, **kw: sdpa(module, 2 * q, *args, **kw),
        "AttentionMaskInterface": lambda **kw: sdpa(**kw).triu(-13),
    }
    monkeypatch.setitem(functions, "sdpa", replacements[registry])
    after = compare(patched, stock, right_padded())
    assert after.values["loss"] != before.values["loss"] and ATTENTION not in after.ops
