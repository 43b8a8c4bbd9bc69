"""Padded and packed batches in eager mode: what is removed, what is kept, and who can tell."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import liger_ops

from .families import DECODER, LABELS, PADDINGS, WIDTH, batch, build, padded_batch, pair
from .steps import ATTENTION, Tokens, assert_as_accurate, compare, cpu_only, kinds, seen_ops, step

EVERY_TOKEN = 60
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def tokens_in(patched, stock, inputs):
    """Asserts that the two take the same step, and returns how many tokens the layers got."""
    with Tokens(patched) as tokens:
        compare(patched, stock, inputs)
    (count,) = tokens.seen
    return count


def right_padded():
    """Of its 60 tokens, 28 are real."""
    return padded_batch("right", "real tokens")


@cpu_only
@pytest.mark.parametrize(
    ("name", "settings", "options"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"attention": False}),
        ("llama", {}, {"unpad": False}),
        ("llama", {"attn_implementation": "eager"}, {}),
        ("mistral", {}, {}),
        ("mistral", {"attn_implementation": "eager"}, {}),
        ("mistral", {}, {"keep_logits": True}),
        ("mistral", {}, {"keep_logits": True, "unpad": "always"}),
        ("gemma2", {"attn_implementation": "eager", "attn_logit_softcapping": 0.5}, {}),
        ("gpt2", {}, {}),
        ("gpt_oss", {}, {}),
        ("mixtral", {}, {}),
    ],
    ids=str,
)
def test_any_padding_and_any_labels_give_the_stock_step(name, settings, options):
    stock, patched = build(name, **settings), build(name, **settings)
    liger_ops.patch(patched, **options)
    for padding, labels in itertools.product(PADDINGS, LABELS):
        compare(patched, stock, padded_batch(padding, labels))


def stacked(steps, names):
    values = {name: torch.stack([one.values[name] for one in steps]) for name in names}
    return steps[0]._replace(values=values)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt_oss"])
@pytest.mark.parametrize("options", [{}, {"unpad": False}], ids=str)
def test_any_padding_in_bf16(name, options, device):
    settings = {"num_experts_per_tok": 4}
    exact, stock, patched = (build(name, device, **settings) for _ in range(3))
    liger_ops.patch(patched.bfloat16(), **options)
    models, runs = (patched, stock.bfloat16(), exact), []
    for padding, labels in itertools.product(sorted(PADDINGS.keys() - {"one token"}), LABELS):
        runs.append([step(model, padded_batch(padding, labels, device)) for model in models])
    # The error of four sinks or router biases can be small by chance, so those are judged together.
    few = {name for name, p in exact.named_parameters() if p.numel() <= 4}
    for steps in runs:
        assert_as_accurate(*(stacked([one], one.values.keys() - few) for one in steps))
    assert_as_accurate(*(stacked(steps, few) for steps in zip(*runs, strict=True)))


@cpu_only
@pytest.mark.parametrize(
    ("padding", "labels", "count"),
    [
        ("right", "real tokens", 28),
        ("left", "real pairs", 28),
        ("left", "real tokens", 30),
        ("holes", "real pairs", 30),
        ("empty row", "real tokens", 12),
        ("right", "every position", 58),
    ],
)
def test_the_layers_get_the_real_tokens_and_the_scored_ones(padding, labels, count):
    stock, patched = pair("llama")
    assert tokens_in(patched, stock, padded_batch(padding, labels)) == count


@cpu_only
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_embeddings_positions_and_shifted_labels_that_the_caller_gives(name):
    stock, patched = pair(name)
    inputs = padded_batch("left", "real pairs")
    mask, labels = inputs["attention_mask"], inputs["labels"]
    counted = {**inputs, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    assert tokens_in(patched, stock, counted) == 28
    shifted = {**inputs, "shift_labels": inputs["input_ids"].where(mask.roll(-2, 1) > 0, -100)}
    assert tokens_in(patched, stock, {**shifted, "num_items_in_batch": torch.tensor(7)}) == 31

    gradients = []
    for model in (patched, stock):
        embeds = torch.randn(3, 20, WIDTH, generator=torch.Generator().manual_seed(0))
        with Tokens(model) as tokens:
            loss = model(
                inputs_embeds=embeds.requires_grad_(), attention_mask=mask, labels=labels
            ).loss
        gradients.append(torch.autograd.grad(loss, embeds))
        assert tokens.seen == {28 if model is patched else EVERY_TOKEN}
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)


@cpu_only
def test_rotary_scaling_that_follows_the_padded_length():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    stock, patched = pair("llama", rope_parameters=rope, max_position_embeddings=14)
    assert tokens_in(patched, stock, padded_batch("empty row", "real tokens")) == 12


@cpu_only
def test_a_cache_that_the_caller_asks_for_keeps_the_padding():
    stock, patched = pair("llama")
    assert patched.config.use_cache and patched(**right_padded()).past_key_values is None
    assert tokens_in(patched, stock, {**right_padded(), "use_cache": True}) == EVERY_TOKEN
    caches = [transformers.DynamicCache() for _ in range(2)]
    for model, cache in zip((patched, stock), caches, strict=True):
        model(**right_padded(), past_key_values=cache)
    torch.testing.assert_close(*(cache.layers[1].keys for cache in caches), **CLOSE)


@cpu_only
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


@cpu_only
def test_the_flattening_collator():
    stock, patched = pair("mistral")
    rows = [{"input_ids": list(range(3, 3 + length))} for length in (11, 1, 20, 2)]
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    assert ATTENTION in compare(patched, stock, {**collate(rows), "use_cache": False}).ops


@cpu_only
@pytest.mark.parametrize("name", ["mistral", "gpt2"])
@pytest.mark.parametrize("training", [True, False])
def test_by_default_every_position_that_is_returned_is_the_stock_one(name, training):
    stock, patched = pair(name)
    for padding in PADDINGS.keys() - {"none"}:
        inputs = {**padded_batch(padding, "real tokens"), "output_hidden_states": True}
        with seen_ops() as ops:
            actual, expected = (model.train(training)(**inputs) for model in (patched, stock))
        assert ATTENTION in ops
        torch.testing.assert_close(actual.hidden_states, expected.hidden_states, **CLOSE)
        torch.testing.assert_close(actual.logits, None if training else expected.logits, **CLOSE)


@cpu_only
@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen2_vl"])
def test_always_returns_zeros_at_padded_positions(name):
    stock, patched = build(name).eval(), build(name).eval()
    for model in (stock, patched):
        model.lm_head.bias = nn.Parameter(torch.ones(model.lm_head.out_features))
    liger_ops.patch(patched, unpad="always")
    inputs = {**padded_batch("both sides", "real tokens"), "output_hidden_states": True}
    real = inputs["attention_mask"][..., None]
    with Tokens(patched) as tokens:
        actual, expected = patched(**inputs), stock(**inputs)
    assert tokens.seen == {33}
    torch.testing.assert_close(actual.loss, expected.loss)
    torch.testing.assert_close(actual.logits, expected.logits * real, **CLOSE)
    torch.testing.assert_close(
        actual.hidden_states, [x * real for x in expected.hidden_states], **CLOSE
    )

    del inputs["labels"]
    with Tokens(patched) as tokens:
        states = patched.get_decoder()(**inputs, return_dict=False)[0]
    assert tokens.seen == {31}
    torch.testing.assert_close(states, expected.hidden_states[-1] * real, **CLOSE)


@cpu_only
def test_generation_from_left_padded_prompts():
    stock, patched = build("mistral").eval(), build("mistral").eval()
    liger_ops.patch(patched, unpad="always")
    inputs = padded_batch("left", "real tokens")
    del inputs["labels"]
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=4) for model in (patched, stock)))


@cpu_only
def test_a_loss_that_patch_cannot_read_keeps_its_positions():
    stock, patched = build("llama"), build("llama")
    liger_ops.patch(patched, unpad="always")
    for model in (stock, patched):
        model.loss_function = lambda logits, **_: logits.square().mean()
    assert tokens_in(patched, stock, right_padded()) == EVERY_TOKEN


@cpu_only
def test_a_balancing_loss_that_reads_the_padding_keeps_it(monkeypatch):
    from transformers.models.mixtral import modeling_mixtral

    (stock, early), masked = pair("mixtral"), modeling_mixtral.load_balancing_loss_func
    assert tokens_in(early, stock, right_padded()) == 28
    monkeypatch.setattr(modeling_mixtral, masked.__name__, lambda *args: masked(*args[:3]))
    for patched in (early, pair("mixtral")[1]):
        assert tokens_in(patched, stock, right_padded()) == EVERY_TOKEN


@cpu_only
@pytest.mark.parametrize("positions", [torch.arange(12)[None] / 2, torch.tensor([[3]])], ids=str)
def test_unusual_positions_keep_the_padding(positions):
    stock, patched = pair("llama")
    assert tokens_in(patched, stock, {**batch("padded"), "position_ids": positions}) == 24


@cpu_only
def test_always_leaves_the_padding_that_another_kind_of_loss_reads():
    stock = transformers.LlamaForQuestionAnswering(transformers.LlamaConfig(**DECODER))
    patched, inputs, answers = copy.deepcopy(stock), batch("padded"), torch.tensor([4, 5])
    assert kinds(liger_ops.patch(patched, unpad="always").left) == {"unpad"}
    del inputs["labels"]
    compare(patched, stock, {**inputs, "start_positions": answers, "end_positions": answers})


@cpu_only
def test_a_router_with_jitter_does_not_mislead_the_probe():
    assert not liger_ops.patch(build("mixtral", router_jitter_noise=0.01)).left


def last_states(states, count):
    return states[:, -count:]


class SlicesInAHelper(transformers.LlamaForCausalLM):
    """As later releases of transformers do."""

    def forward(self, input_ids, attention_mask, labels, logits_to_keep=0, **kwargs):
        outputs = self.model(input_ids=input_ids, attention_mask=attention_mask, **kwargs)
        states = outputs.last_hidden_state
        states = last_states(states, logits_to_keep)
        logits = self.lm_head(states)
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.vocab_size)
        return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)


@cpu_only
def test_a_helper_before_the_head_is_probed(monkeypatch):
    stock, early, late = (build("llama") for _ in range(3))
    stock.__class__ = early.__class__ = late.__class__ = SlicesInAHelper
    liger_ops.patch(early)
    assert tokens_in(early, stock, right_padded()) == 28
    monkeypatch.setitem(globals(), "last_states", lambda states, count: states.flip(1))
    assert kinds(liger_ops.patch(late).left) == {"unpad"}
    for patched in (early, late):
        assert tokens_in(patched, stock, right_padded()) == EVERY_TOKEN


class Mixing(nn.Module):
    def __init__(self, mlp, mix):
        super().__init__()
        self.mlp, self.mix = mlp, mix

    def forward(self, x):
        return self.mlp(x) + 0.1 * self.mix(x)


MIXERS = {
    "shift": lambda x: F.pad(x, (0, 0, 1, -1)),
    "running sum": lambda x: x.cumsum(1),
    "mean of the batch": lambda x: x.mean((0, 1)),
    "late positions": lambda x: (torch.arange(x.shape[1]) > 15)[:, None] * x,
    "gradient only": lambda x: (x - x.detach()).roll(1, 1),
}


@cpu_only
@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("when", ["before the patch", "after it"])
def test_a_layer_that_mixes_tokens_keeps_the_padding(mixer, when):
    stock, patched = (build("llama", num_hidden_layers=5) for _ in range(2))
    if when == "after it":
        liger_ops.patch(patched)
        assert tokens_in(patched, stock, right_padded()) == 28
    for model in (stock, patched):
        model.model.layers[3].mlp = Mixing(model.model.layers[3].mlp, MIXERS[mixer])
    if when == "before the patch":
        assert kinds(liger_ops.patch(patched).left) == {"unpad"}
    assert tokens_in(patched, stock, padded_batch("both sides", "real pairs")) == EVERY_TOKEN


LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
HYBRIDS = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "qwen3_5_text": LINEAR_ATTENTION,
}


@cpu_only
@pytest.mark.parametrize("model_type", HYBRIDS)
def test_convolutions_and_state_spaces_keep_their_padding_and_get_the_op(model_type):
    config = transformers.AutoConfig.for_model(model_type, **DECODER, **HYBRIDS[model_type])
    stock = transformers.AutoModelForCausalLM.from_config(config).train()
    patched = copy.deepcopy(stock)
    (entry,) = (entry for entry in liger_ops.patch(patched).left if entry.kind == "unpad")
    assert entry.detail.startswith("its layers")
    for inputs in (padded_batch("both sides", "real tokens"), batch("packed")):
        assert ATTENTION in compare(patched, stock, inputs).ops


@cpu_only
@pytest.mark.parametrize("path", ["model", "model.layers.0", "model.layers.1.mlp", "model.norm"])
def test_a_hook_sees_the_padded_batch(path):
    stock, patched = pair("llama")
    seen = []
    for model in (patched, stock):
        model.get_submodule(path).register_forward_hook(lambda m, args, y: seen.append(y[0]))
    assert tokens_in(patched, stock, right_padded()) == EVERY_TOKEN
    torch.testing.assert_close(*seen, **CLOSE)


@cpu_only
def test_a_hook_on_the_embeddings_does_not_keep_the_padding():
    """NEFTune scales its noise by the padded length."""
    stock, patched = pair("llama")
    for model in (patched, stock):
        model.model.embed_tokens.register_forward_hook(lambda m, args, y: y + 1 / y.shape[1])
    assert tokens_in(patched, stock, right_padded()) == 28


@cpu_only
@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_and_checkpointing_that_come_after_the_patch(reentrant):
    peft = pytest.importorskip("peft")
    models = []
    for model in pair("llama"):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        models.append(peft.get_peft_model(model, config))
    assert tokens_in(models[1], models[0], right_padded()) == 28


@cpu_only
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


@cpu_only
def test_a_custom_mask_and_attention_weights_are_the_stock_ones():
    stock, patched = pair("llama")
    mask = (torch.rand(2, 1, 12, 12) > 0.5) | torch.eye(12, dtype=torch.bool)
    assert ATTENTION not in compare(patched, stock, {**batch(), "attention_mask": mask}).ops
    stock, patched = pair("llama", attn_implementation="eager")
    found = [model(**right_padded(), output_attentions=True) for model in (patched, stock)]
    assert len(found[0].attentions) == 2
    torch.testing.assert_close(*(output.attentions for output in found), **CLOSE)


@cpu_only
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


@cpu_only
def test_strict_counts_attention_and_unpad_only_when_they_are_given():
    model = build("gemma2")
    assert kinds(liger_ops.patch(model, strict=True).left) == {"attention"}
    with pytest.raises(ValueError, match="softcap"):
        liger_ops.patch(model, strict=True, attention=True)
    with pytest.raises(ValueError, match="unpad must be True, False or"):
        liger_ops.patch(model, unpad="never")


@cpu_only
def test_a_model_far_larger_than_the_memory_is_probed():
    config = transformers.LlamaConfig(
        hidden_size=16384, intermediate_size=53248, num_hidden_layers=8, num_attention_heads=128
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    assert not liger_ops.patch(model, attention=True, unpad=True, strict=True).left
