"""Patched models under torch.compile: masks, sliding windows, checkpointing and stale graphs."""

import copy
import itertools
import sys

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

import liger_ops

from .families import (
    DECODER,
    FAMILY,
    LABELS,
    PADDINGS,
    WINDOW,
    batch,
    build,
    fewest_layers,
    padded_batch,
    pair,
)
from .steps import (
    ATTENTION,
    FUSED_LOSS,
    Compiled,
    assert_as_accurate,
    checkpoint_for_one_graph,
    compare,
    cpu_only,
    kinds,
    step,
)

ONE_LAYER = {"num_hidden_layers": 1}


def test_inductor(device):
    stock, patched = pair("qwen3", device, **ONE_LAYER)
    compiled = Compiled(patched, "inductor")
    assert FUSED_LOSS in compare(compiled, stock, batch("plain", device)).ops
    assert compiled.sdpa_masks == [None]


@cpu_only
def test_causal_path_off_uses_a_dense_mask():
    stock, patched = build("llama", **ONE_LAYER), build("llama", **ONE_LAYER)
    liger_ops.patch(patched, causal_path=False)
    ours, theirs = Compiled(patched, "eager"), Compiled(stock, "eager")
    compare(ours, theirs, {**batch(), "use_cache": False})
    assert ours.sdpa_masks == theirs.sdpa_masks == [(2, 1, 12, 12)]


@cpu_only
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_one_model_takes_plain_padded_and_packed_batches_in_turn(name):
    stock, patched = pair(name, **ONE_LAYER)
    compiled, length = Compiled(patched, "eager"), 6 * WINDOW
    compare(compiled, stock, {**batch("plain", length=length), "use_cache": False})
    for kind in ("padded", "packed"):
        assert ATTENTION in compare(compiled, stock, batch(kind, length=length)).ops
        assert compiled.sdpa_masks == []


@cpu_only
def test_a_cache_with_tokens_in_it_keeps_its_mask():
    stock, patched = pair("llama", **ONE_LAYER)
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
    stock, patched = pair("llama", **ONE_LAYER, **settings)
    assert FUSED_LOSS in compare(Compiled(patched, "eager"), stock, batch()).ops


@cpu_only
@pytest.mark.parametrize("length", [WINDOW, WINDOW + 1, 6 * WINDOW + 1])
def test_compiled_windows(length):
    stock, patched = pair("mistral", **ONE_LAYER)
    assert FUSED_LOSS in compare(Compiled(patched, "eager"), stock, batch(length=length)).ops


@pytest.mark.parametrize("name", ["gemma3", "mistral"])
def test_windows_go_to_the_op(name, device):
    stock, patched = pair(name, device, **fewest_layers(name))
    compiled = Compiled(patched)
    assert ATTENTION in compare(compiled, stock, batch("plain", device, 6 * WINDOW)).ops
    assert not any(compiled.sdpa_masks)


@cpu_only
@pytest.mark.parametrize("kind", ["plain", "padded", "packed"])
def test_one_graph_serves_lengths_on_both_sides_of_a_window(kind):
    stock, patched = pair("mistral", **ONE_LAYER, use_cache=False)
    compiled = Compiled(patched, "eager")
    for length in (9, WINDOW, 7, 48, 49):
        inputs = batch(kind, length=length)
        for tensor in filter(torch.is_tensor, inputs.values()):
            torch._dynamo.mark_dynamic(tensor, 1, min=4, max=512)
        compare(compiled, stock, inputs)
    assert compiled.graphs == 1


@cpu_only
def test_a_window_takes_no_more_graphs_than_the_stock_model():
    def graphs(model):
        torch.compiler.reset()
        compiled = Compiled(model, "eager")
        for training, rows in ((True, 2), (True, 1), (False, 2)):
            for length in (5, WINDOW, 13, 48, 49):
                ids = batch(length=length)["input_ids"][:rows].clone()
                model.train(training)
                compiled.call(input_ids=ids, labels=ids, use_cache=False)
        return compiled.graphs

    stock, patched = pair("mistral", **ONE_LAYER)
    assert graphs(patched) <= graphs(stock)


@cpu_only
@pytest.mark.parametrize("name, length", [("llama", 12), ("gemma3", 6 * WINDOW)])
def test_gradient_checkpointing(name, length):
    stock, patched = pair(name, **fewest_layers(name))
    checkpoint_for_one_graph(patched)
    compiled = Compiled(patched)
    assert FUSED_LOSS in compare(compiled, stock, {**batch(length=length), "use_cache": False}).ops
    assert None in compiled.sdpa_masks
    assert ATTENTION in compare(compiled, stock, {**batch("padded"), "use_cache": False}).ops


@cpu_only
def test_autocast():
    stock, patched = pair("qwen3", **ONE_LAYER)
    actual = step(Compiled(patched), batch(), torch.bfloat16)
    assert_as_accurate(actual, step(stock, batch(), torch.bfloat16), step(stock, batch()))
    assert FUSED_LOSS in actual.ops


@cpu_only
def test_default_experts_compile_in_bf16():
    settings = {**ONE_LAYER, "num_experts_per_tok": 4, "output_router_logits": False}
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
    stock, model = build("llama", **ONE_LAYER), build("llama", **ONE_LAYER)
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
    """The hook comes before the first call, as Dynamo overlooks later hooks on stock models too."""
    stock, patched = pair("llama", **ONE_LAYER)
    for model in (stock, patched):
        model.lm_head.register_forward_hook(hook)
    assert compare(Compiled(patched, "eager"), stock, batch()).output.logits is not None


@cpu_only
def test_patching_through_the_compiled_wrapper():
    stock, model = build("llama", **ONE_LAYER), build("llama", **ONE_LAYER)
    compiled = Compiled(model, "eager")
    liger_ops.patch(compiled.call, strict=True)
    assert FUSED_LOSS in compare(compiled, stock, batch()).ops


@pytest.mark.parametrize("name", ["qwen3", pytest.param("gpt2", marks=pytest.mark.gpu)])
def test_inductor_takes_a_token_count_that_depends_on_data(name, device):
    """It leaves `fullgraph` off, since with it Dynamo would allow such a count anyway."""
    stock, patched = pair(name, device, **ONE_LAYER, **FAMILY[name].to_compile)
    counters.clear()
    compiled = Compiled(patched, "inductor", fullgraph=False)
    for padding in ("right", "holes", "empty row"):
        inputs = padded_batch(padding, "every position", device)
        assert ATTENTION in compare(compiled, stock, inputs).ops
    assert (compiled.graphs, counters["graph_break"].total()) == (1, 0)


@pytest.mark.gpu
def test_inductors_own_norms_take_a_token_count_that_depends_on_data(device):
    """Inductor fuses the two reductions of a norm's backward only for rows this wide and many."""
    wide = {**ONE_LAYER, "hidden_size": 2048, "initializer_range": 0.02}
    stock, patched = build("llama", device, **wide), build("llama", device, **wide)
    liger_ops.patch(patched, norms=False)
    ops = compare(Compiled(patched, "inductor"), stock, batch("padded", device, 2500)).ops
    assert ATTENTION in ops and "rms_norm" not in ops


@cpu_only
@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt_oss"])
def test_one_graph_takes_any_padding_and_any_labels(name):
    stock, patched = pair(name, **(ONE_LAYER if name == "mistral" else FAMILY[name].to_compile))
    patched(**batch())  # This installs the hooks for router logits, which a graph cannot do.
    compiled = Compiled(patched, "eager")
    for padding, labels in itertools.product(PADDINGS, LABELS):
        compare(compiled, stock, padded_batch(padding, labels))
    assert compiled.graphs == 1


@cpu_only
def test_logits_of_a_padded_batch_under_compile():
    stock, patched = pair("llama", **ONE_LAYER)
    inputs = padded_batch("both sides", "real tokens")
    expected, real = stock.eval()(**inputs).logits, inputs["attention_mask"][..., None]
    for mode, wanted in ((True, expected), ("always", expected * real)):
        liger_ops.patch(patched.eval(), unpad=mode)
        torch.testing.assert_close(
            Compiled(patched, "eager").call(**inputs).logits, wanted, rtol=1e-4, atol=1e-4
        )


@cpu_only
def test_a_mask_function_that_is_rebound_after_the_patch_is_obeyed(monkeypatch):
    stock, patched = pair("llama", **ONE_LAYER)
    compiled = Compiled(patched, "eager")
    before = compare(compiled, stock, batch())

    def two_documents(inputs_embeds, **_):
        at = torch.arange(inputs_embeds.shape[1])
        return ((at[:, None] >= at) & ((at[:, None] < 6) == (at < 6)))[None, None]

    monkeypatch.setattr(sys.modules[type(stock).__module__], "create_causal_mask", two_documents)
    assert compare(compiled, stock, batch()).values["loss"] != before.values["loss"]
    compare(patched, stock, batch("padded"))


@cpu_only
def test_attention_that_reads_its_mask_keeps_it():
    torch.manual_seed(0)
    stock = transformers.DogeForCausalLM(transformers.DogeConfig(**{**DECODER, **ONE_LAYER})).eval()
    patched = copy.deepcopy(stock)
    assert {"attention", "unpad"} <= kinds(liger_ops.patch(patched).left)
    ids = batch()["input_ids"]
    other = torch.cat([ids[:, :-1], ids[:, :1]], 1)
    first, second = (Compiled(patched, "eager").call(x).logits for x in (ids, other))
    torch.testing.assert_close(first[:, :-1], second[:, :-1])


@cpu_only
def test_export_keeps_static_shapes():
    stock, patched = pair("llama", **ONE_LAYER, use_cache=False)
    program = torch.export.export(patched, (), batch("padded"))
    inputs = {**batch("padded"), "attention_mask": torch.ones(2, 12, dtype=torch.int64)}
    torch.testing.assert_close(program.module()(**inputs).loss, stock(**inputs).loss)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "padded", "packed"])
def test_reduce_overhead_replays_one_cuda_graph(kind, device):
    from torch._inductor.cudagraph_trees import get_manager

    stock, patched = pair("mistral", device, **ONE_LAYER, use_cache=False)
    counters.clear()
    compiled = Compiled(patched)
    compiled.call = torch.compile(patched, mode="reduce-overhead", fullgraph=True)
    for turn in range(4):  # a warm-up, the recording, and two replays
        inputs = batch(kind, device)
        inputs["labels"][:, 5 : 5 + turn] = -100
        if kind == "padded":
            inputs["attention_mask"][0, 8 - turn :] = 0
        torch.compiler.cudagraph_mark_step_begin()
        compare(compiled, stock, inputs)
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert len(list(get_manager(device.index, create_if_none_exists=False).get_roots())) == 1
