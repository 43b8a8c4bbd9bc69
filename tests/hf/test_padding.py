"""Removing padding in eager mode: which tokens the layers get, and what the caller gets back."""

import itertools

import pytest
import torch
import transformers
from torch import nn

import liger_ops

from .families import EVERY_TOKEN, LABELS, PADDINGS, WIDTH, build, padded_batch, pair, right_padded
from .steps import (
    ATTENTION,
    CLOSE,
    TokenCounter,
    assert_as_accurate,
    compare,
    cpu_only,
    seen_ops,
    step,
    tokens_in_layers,
)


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
    """One step whose named values are those of all the steps, stacked."""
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
    tiny = {name for name, p in exact.named_parameters() if p.numel() <= 4}
    for steps in runs:
        assert_as_accurate(*(stacked([one], one.values.keys() - tiny) for one in steps))
    assert_as_accurate(*(stacked(steps, tiny) for steps in zip(*runs, strict=True)))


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
def test_the_layers_get_the_real_tokens_and_those_with_a_target(padding, labels, count):
    stock, patched = pair("llama")
    assert tokens_in_layers(patched, stock, padded_batch(padding, labels)) == count


@cpu_only
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_embeddings_positions_and_shifted_labels_that_the_caller_gives(name):
    stock, patched = pair(name)
    inputs = padded_batch("left", "real pairs")
    mask, labels = inputs["attention_mask"], inputs["labels"]
    counted = {**inputs, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    assert tokens_in_layers(patched, stock, counted) == 28
    shifted = {**inputs, "shift_labels": inputs["input_ids"].where(mask.roll(-2, 1) > 0, -100)}
    assert (
        tokens_in_layers(patched, stock, {**shifted, "num_items_in_batch": torch.tensor(7)}) == 31
    )

    gradients = []
    for model in (patched, stock):
        embeds = torch.randn(3, 20, WIDTH, generator=torch.Generator().manual_seed(0))
        with TokenCounter(model) as tokens:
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
    assert tokens_in_layers(patched, stock, padded_batch("empty row", "real tokens")) == 12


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
    with TokenCounter(patched) as tokens:
        actual, expected = patched(**inputs), stock(**inputs)
    assert tokens.seen == {33}
    torch.testing.assert_close(actual.loss, expected.loss)
    torch.testing.assert_close(actual.logits, expected.logits * real, **CLOSE)
    torch.testing.assert_close(
        actual.hidden_states, [x * real for x in expected.hidden_states], **CLOSE
    )

    del inputs["labels"]
    with TokenCounter(patched) as tokens:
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
def test_a_router_with_jitter_does_not_mislead_the_probe():
    assert not liger_ops.patch(build("mixtral", router_jitter_noise=0.01)).left


@cpu_only
def test_a_hook_on_the_embeddings_does_not_keep_the_padding():
    """NEFTune scales its noise by the padded length."""
    stock, patched = pair("llama")
    for model in (patched, stock):
        model.model.embed_tokens.register_forward_hook(lambda m, args, y: y + 1 / y.shape[1])
    assert tokens_in_layers(patched, stock, right_padded()) == 28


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
    assert tokens_in_layers(models[1], models[0], right_padded()) == 28


@cpu_only
def test_a_model_far_larger_than_the_memory_is_probed():
    config = transformers.LlamaConfig(
        hidden_size=16384, intermediate_size=53248, num_hidden_layers=8, num_attention_heads=128
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    assert not liger_ops.patch(model, attention=True, unpad=True, strict=True).left
