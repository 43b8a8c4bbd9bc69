"""A pretrained model's text and loss curve, and the trainers of transformers and TRL."""

import copy

import pytest
import torch
import transformers

import liger_ops

from .families import FAMILY, batch, build, ops_on_uneven_batches, pair
from .steps import FUSED_LOSS, cpu_only, seen_ops
from .trl_trainers import tiny_tokenizer, training_settings

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The river froze early that year, so the ferry stayed ashore.",
    "Sort the list first.",
    "A kernel reads each row once and keeps its sum in a register.",
    "Bread needs flour, water and time.",
]


@pytest.fixture(scope="module")
def pretrained():
    import httpx
    import huggingface_hub as hub

    # Ask once ourselves, because the hub's client would keep retrying for minutes.
    try:
        if not hub.is_offline_mode():
            httpx.head(hub.hf_hub_url(NAME, "config.json"), timeout=3)
        reachable = not hub.is_offline_mode()
    except httpx.TransportError:
        reachable = False
    if not reachable and not isinstance(hub.try_to_load_from_cache(NAME, "model.safetensors"), str):
        pytest.skip(f"the Hugging Face hub cannot be reached, and {NAME} is not in its cache")
    options = {"local_files_only": not reachable}
    return (
        transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, **options),
        transformers.AutoTokenizer.from_pretrained(NAME, **options),
    )


def train(trainer):
    """The logged losses and gradient norms, and the ops that ran."""
    with seen_ops() as ops:
        trainer.train()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    assert len(logs) == trainer.args.max_steps
    return torch.tensor([[log["loss"], log["grad_norm"]] for log in logs]), ops


def test_pretrained_greedy_text(pretrained, device):
    stock, tokenizer = pretrained
    patched = copy.deepcopy(stock).to(device)
    liger_ops.patch(patched, strict=True)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    options = {**prompt.to(device), "max_new_tokens": 12, "do_sample": False}
    with seen_ops() as ops:
        actual = tokenizer.decode(patched.generate(**options)[0])
    assert actual == tokenizer.decode(stock.to(device).generate(**options)[0])
    assert "Paris" in actual
    assert ops == FAMILY["llama"].ops - {FUSED_LOSS}


def test_pretrained_loss_curve_with_gradient_accumulation(pretrained, tmp_path):
    """The texts differ in length, so a mean of each micro-batch's mean would give another curve."""
    original, tokenizer = pretrained
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(TEXTS)["input_ids"]]

    def curve(patch):
        model = copy.deepcopy(original)
        if patch:
            liger_ops.patch(model, strict=True)
        arguments = transformers.TrainingArguments(
            **training_settings(tmp_path, learning_rate=1e-4)
        )
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        return train(transformers.Trainer(model, arguments, collator, rows))

    (actual, ops), (expected, _) = curve(patch=True), curve(patch=False)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
    assert actual[-1, 0] < 0.7 * actual[0, 0]
    assert ops == ops_on_uneven_batches("llama")


def tiny_rows():
    rows = (batch(length=length)["input_ids"][0].tolist() for length in (6, 9, 12, 7))
    return [{"input_ids": ids, "labels": ids} for ids in rows]


@cpu_only
@pytest.mark.parametrize(
    "changes",
    [
        {"gradient_checkpointing": True},
        {"bf16": True, "use_cpu": True},
        {"label_smoothing_factor": 0.1},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_trainer_trains_and_evaluates(changes, tmp_path):
    curves, predictions = [], []
    for model in pair("llama"):
        arguments = transformers.TrainingArguments(**training_settings(tmp_path, **changes))
        collator = transformers.DataCollatorForSeq2Seq(tiny_tokenizer())
        trainer = transformers.Trainer(model, arguments, collator, tiny_rows())
        curve, ops = train(trainer)
        curves.append(curve)
        predictions.append(trainer.predict(tiny_rows()).predictions)
    tolerance = 2e-2 if "bf16" in changes else 1e-4
    torch.testing.assert_close(*curves, rtol=tolerance, atol=0)
    torch.testing.assert_close(*predictions, rtol=0, atol=10 * tolerance)
    # To smooth labels, the trainer keeps them from the model and asks for logits.
    assert (FUSED_LOSS in ops) == ("label_smoothing_factor" not in changes)


@cpu_only
@pytest.mark.parametrize("order", ["patch first", "patch last"])
@pytest.mark.parametrize("variant", ["plain", "lora", "padding_free"])
def test_sft_trainer(variant, order, tmp_path):
    """TRL computes the loss with a chunked head of its own, on top of the patched body."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    import peft

    def curve(patch):
        model = build("llama")
        if patch == "patch first":
            liger_ops.patch(model)
        extra = {"padding_free": True, "max_length": None} if variant == "padding_free" else {}
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(**training_settings(tmp_path, bf16=False, learning_rate=1e-3, **extra)),
            train_dataset=datasets.Dataset.from_list(tiny_rows()),
            processing_class=tiny_tokenizer(),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if variant == "lora" else None,
        )
        if patch == "patch last":
            assert {entry.kind for entry in liger_ops.patch(model).left} == {"loss_head", "unpad"}
        return train(trainer)

    (actual, ops), (expected, _) = curve(order), curve(None)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    adapters = {"lora_linear"} if variant == "lora" else set()
    assert ops == (ops_on_uneven_batches("llama") - {FUSED_LOSS}) | adapters
