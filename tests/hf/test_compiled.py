"""Patched models under torch.compile: masks, sliding windows, checkpointing and stale graphs."""

import pytest
import torch
import transformers

import liger_ops

from .families import WINDOW, batch, build, pair
from .steps import HEAD, Compiled, assert_as_accurate, compare, cpu_only, step

ONE = {"num_hidden_layers": 1}


def test_inductor(device):
    stock, patched = pair("qwen3", device, **ONE)
    compiled = Compiled(patched, "inductor")
    assert HEAD in compare(compiled, stock, batch("plain", device)).ops
    assert compiled.attention == [None]


@cpu_only
def test_causal_path_off_uses_a_dense_mask():
    stock, patched = build("llama", **ONE), build("llama", **ONE)
    liger_ops.patch(patched, causal_path=False)
    compiled = Compiled(patched, "eager")
    compare(compiled, stock, batch())
    assert compiled.attention == [(2, 1, 12, 12)]


@cpu_only
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_one_model_takes_plain_padded_and_packed_batches_in_turn(name):
    stock, patched = pair(name, **ONE)
    compiled, length = Compiled(patched, "eager"), 6 * WINDOW
    compare(compiled, stock, {**batch("plain", length=length), "use_cache": False})
    for kind in ("padded", "packed"):
        compare(compiled, stock, batch(kind, length=length))
        assert compiled.attention == [(2, 1, length, length)]


@cpu_only
def test_a_cache_with_tokens_in_it_keeps_its_mask():
    stock, patched = pair("llama", **ONE)
    ids, logits = batch()["input_ids"], []
    for model, call in ((stock, stock), (patched, Compiled(patched, "eager").call)):
        cache = transformers.DynamicCache(config=model.config)
        with torch.no_grad():
            model.eval()(ids[:, :7], past_key_values=cache)
            logits.append(call(ids[:, 7:], past_key_values=cache).logits)
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


@cpu_only
@pytest.mark.parametrize(
    "settings", [{"attn_implementation": "eager"}, {"is_causal": False}], ids=str
)
def test_other_kinds_of_attention_keep_their_meaning(settings):
    stock, patched = pair("llama", **ONE, **settings)
    assert HEAD in compare(Compiled(patched, "eager"), stock, batch()).ops


@cpu_only
@pytest.mark.parametrize("name", ["mistral", "gemma2", "gemma3", "gpt_oss", "llama4"])
@pytest.mark.parametrize("length", [WINDOW - 1, WINDOW, WINDOW + 1, 6 * WINDOW])
def test_windows_in_eager_mode(name, length):
    stock, patched = pair(name)
    assert HEAD in compare(patched, stock, batch(length=length)).ops


@cpu_only
@pytest.mark.parametrize("length", [WINDOW, WINDOW + 1, 6 * WINDOW + 1])
def test_compiled_windows(length):
    stock, patched = pair("mistral", **ONE)
    assert HEAD in compare(Compiled(patched, "eager"), stock, batch(length=length)).ops


@pytest.mark.parametrize(
    "name, window, length",
    [
        ("gemma3", WINDOW, 6 * WINDOW),
        pytest.param("gemma2", WINDOW, 6 * WINDOW, marks=cpu_only),
        pytest.param("mistral", 7, 48, marks=cpu_only),
    ],
)
def test_long_sequences_attend_to_their_window_in_blocks(name, window, length, device):
    stock, patched = pair(name, device, sliding_window=window)
    compiled = Compiled(patched)
    compare(compiled, stock, batch("plain", device, length))
    assert compiled.attention[0][-1] < length


@cpu_only
@pytest.mark.parametrize("name, cases", [("llama", [5]), ("mistral", [5, WINDOW, 9, 48, 49])])
def test_dynamic_lengths(name, cases):
    """Under a window, the cases are: below it, at it, above it, whole blocks, and ragged blocks."""
    stock, patched = pair(name, **ONE)
    compiled = Compiled(patched, "eager", dynamic=True)
    for length in cases:
        compare(compiled, stock, batch(length=length))
    graphs = compiled.graphs
    for length in (7, 13, 56, 51, 6, 72):
        compare(compiled, stock, batch(length=length))
    assert compiled.graphs == graphs <= len(cases)


@cpu_only
@pytest.mark.parametrize("name, length", [("llama", 12), ("gemma3", 6 * WINDOW)])
def test_gradient_checkpointing(name, length):
    stock, patched = pair(name)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    patched.disable_input_require_grads()
    compiled = Compiled(patched)
    assert HEAD in compare(compiled, stock, {**batch(length=length), "use_cache": False}).ops
    assert None in compiled.attention


@cpu_only
def test_autocast():
    stock, patched = pair("qwen3", **ONE)
    actual = step(Compiled(patched), batch(), torch.bfloat16)
    assert_as_accurate(actual, step(stock, batch(), torch.bfloat16), step(stock, batch()))
    assert HEAD in actual.ops


@cpu_only
def test_default_experts_compile_in_bf16():
    settings = {**ONE, "num_experts_per_tok": 4, "output_router_logits": False}
    stock, patched = pair("mixtral", **settings)
    truth = step(build("mixtral", **settings), batch())
    actual = step(Compiled(patched.bfloat16()), batch())
    assert_as_accurate(actual, step(stock.bfloat16(), batch()), truth)


@cpu_only
def test_layers_compiled_one_by_one():
    stock, patched = pair("llama")
    for layer in patched.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    actual, expected = (model(**batch()).loss for model in (patched, stock))
    torch.autograd.backward([actual, expected])
    torch.testing.assert_close(actual, expected)
    for ours, theirs in zip(patched.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-5)


@cpu_only
def test_no_graph_outlives_a_patch_or_an_unpatch():
    stock, model = build("llama", **ONE), build("llama", **ONE)
    compiled = Compiled(model, "eager")
    assert not compare(compiled, stock, batch()).ops
    liger_ops.patch(model)
    assert compare(compiled, stock, batch()).output.logits is None
    liger_ops.patch(model, keep_logits=True)
    assert compare(compiled, stock, batch()).output.logits is not None
    liger_ops.patch(model)
    assert compare(compiled, stock, batch()).output.logits is None
    liger_ops.unpatch(model)
    compare(compiled, stock, batch())
    assert not compiled.ops


class Halver:
    def hook(self, module, args, logits):
        return logits * 0.5


@cpu_only
@pytest.mark.parametrize(
    "hook", [lambda m, args, y: y * 0.5, Halver().hook], ids=["function", "method"]
)
def test_a_hook_on_the_head_keeps_its_meaning(hook):
    """It comes before the first call, as Dynamo overlooks later hooks on stock models too."""
    stock, patched = pair("llama", **ONE)
    for model in (stock, patched):
        model.lm_head.register_forward_hook(hook)
    assert compare(Compiled(patched, "eager"), stock, batch()).output.logits is not None


@cpu_only
def test_patching_through_the_compiled_wrapper():
    stock, model = build("llama", **ONE), build("llama", **ONE)
    compiled = Compiled(model, "eager")
    liger_ops.patch(compiled.call, strict=True)
    assert HEAD in compare(compiled, stock, batch()).ops
