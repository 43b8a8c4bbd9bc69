"""Tiny trainers of every kind that `patch_trainer` knows, and what a few of their steps give."""

import os
import warnings
from typing import NamedTuple

import torch
import transformers

from .families import VOCAB, build
from .steps import seen_ops

PROMPTS = ["<5> <9> <11>", "<7> <8> <20> <21> <22> <23> <6>", "<30>", "<12> <13> <14> <15> <16>"]
ANSWERS = [" <4> <17>", " <18>", " <19> <24> <25> <26> <27> <28>", " <31> <32> <33>"]
# These hold times, or in `total_flos` the padding.
_UNSTEADY = ("time", "second", "flos", "mfu")


def training_settings(folder, **changes):
    return {
        "output_dir": os.fspath(folder),
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        **changes,
    }


def tiny_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"<{i}>": i for i in range(VOCAB)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<0>", bos_token="<1>", eos_token="<2>"
    )


def _rows(kind):
    if kind == "DPO":
        return {"prompt": PROMPTS, "chosen": ANSWERS, "rejected": ANSWERS[::-1]}
    if kind == "KTO":
        return {"prompt": PROMPTS, "completion": ANSWERS, "label": [True, False, False, True]}
    return {"prompt": PROMPTS, "completion": ANSWERS} if kind == "SFT" else {"prompt": PROMPTS}


def _reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def make_trainer(kind, folder, lora=False, family="llama", cls=None, model=None, **changes):
    """`kind` is what the names of TRL's trainer and config begin with."""
    import datasets
    import peft
    import trl

    # Adam would magnify the rounding of tiny gradients. A gradient's size is in the logs.
    settings = {"optim": "sgd", "learning_rate": 0.1, "bf16": False, "max_steps": 2}
    model, extra = model or build(family), {}
    if kind in ("GRPO", "RLOO", "Distillation"):
        settings.update(max_completion_length=6, temperature=0.9)
    if kind in ("GRPO", "RLOO"):
        settings.update(num_generations=2, beta=0.1)
        extra["reward_funcs"] = _reward
    if kind == "Distillation":
        extra["teacher_model"] = build("qwen3")
    elif kind == "DPO" and not lora:
        extra["ref_model"] = build(family)
    elif kind != "SFT" and not lora:
        # These trainers load their reference model from where the model came from.
        model.save_pretrained(folder / "model")
        model.config._name_or_path = os.fspath(folder / "model")
    torch.manual_seed(0)
    adapter = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, r=2
    )
    data = datasets.Dataset.from_dict(_rows(kind))
    return (cls or getattr(trl, f"{kind}Trainer"))(
        model=model,
        args=getattr(trl, f"{kind}Config")(**training_settings(folder, **{**settings, **changes})),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tiny_tokenizer(),
        peft_config=adapter if lora else None,
        **extra,
    )


class Run(NamedTuple):
    logs: list[dict]
    # The change of each trained weight, unless ZeRO-3 has emptied it.
    updates: dict[str, torch.Tensor]
    generated: list[list]
    ops: set[str]
    warnings: list[str]


def run(trainer, evaluate=True):
    trained = {name: p for name, p in trainer.model.named_parameters() if p.requires_grad}
    before = {name: p.detach().clone() for name, p in trained.items()}
    generated, generate = [], trainer.model.generate

    def recording(*args, **kwargs):
        tokens = generate(*args, **kwargs)
        generated.append(tokens.tolist())
        return tokens

    trainer.model.generate = recording
    with seen_ops() as ops, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
        if evaluate:
            trainer.evaluate()
    del trainer.model.generate
    logs = [
        {name: value for name, value in log.items() if not any(w in name for w in _UNSTEADY)}
        for log in trainer.state.log_history
    ]
    updates = {
        name: p.detach() - before[name].to(p.device) for name, p in trained.items() if p.numel()
    }
    ours = [str(each.message) for each in caught if str(each.message).startswith("patch")]
    return Run(logs, updates, generated, ops, ours)


def assert_same_run(actual, expected, tolerance=1e-4):
    assert actual.generated == expected.generated
    torch.testing.assert_close(
        actual.logs, expected.logs, rtol=10 * tolerance, atol=tolerance, equal_nan=True
    )
    largest = max(update.abs().max() for update in expected.updates.values())
    assert largest > 1e-4
    torch.testing.assert_close(
        actual.updates, expected.updates, rtol=0, atol=tolerance * largest + 3e-7
    )
