"""A patched trainer takes the stock one's steps and logs its metrics, on our ops."""

import pytest
import torch
import transformers

import liger_ops
from tests.support.checks import Recorder

from .families import VOCAB, build
from .steps import FUSED_LOSS, TokenCounter
from .trl_trainers import assert_same_run, make_trainer, run, tiny_tokenizer, training_settings

trl = pytest.importorskip("trl")

KINDS = ("SFT", "DPO", "KTO", "GRPO", "RLOO", "Distillation")
LOG_PROBS, DIVERGENCE = "fused_linear_log_probs", "fused_linear_divergence"
BODY = {"rms_norm", "rope", "swiglu", "varlen_attention"}


def heads(entries):
    return {entry.path: entry.detail for entry in entries if entry.kind == "loss_head"}


def compare(kind, folder, tolerance=1e-4, patch_options=None, **settings):
    """The report and the run of a patched trainer, once that has matched the stock one's."""
    expected = run(make_trainer(kind, folder, **settings))
    trainer = make_trainer(kind, folder, **settings)
    report = liger_ops.patch_trainer(trainer, **(patch_options or {}))
    actual = run(trainer)
    assert_same_run(actual, expected, tolerance)
    assert not expected.ops
    return report, actual


def loss_of_a_batch(trainer):
    """One step of SFT. Returns the calls of the head's ops, the layers' tokens, and the batch."""
    inputs = trainer._prepare_inputs(trainer.data_collator(list(trainer.train_dataset)))
    with Recorder() as recorder, TokenCounter(trainer.model.train()) as counter:
        trainer.compute_loss(trainer.model, dict(inputs)).backward()
    calls = [call[0].name().removeprefix("liger::") for call in recorder.calls]
    return [name for name in calls if name.startswith("linear_")], counter.seen, inputs


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_trainer_takes_the_stock_steps(kind, lora, tmp_path):
    report, actual = compare(kind, tmp_path, lora=lora)
    head = DIVERGENCE if kind == "Distillation" else LOG_PROBS
    assert (BODY - {"swiglu"} | {"lora_linear"} if lora else BODY) | {head} <= actual.ops
    assert bool(actual.generated) == (kind in ("GRPO", "RLOO", "Distillation"))
    assert (report.left, actual.warnings) == ((), [])
    models = {entry.path.partition(".")[0] for entry in report.replaced if entry.kind == "unpad"}
    other = (
        "teacher_model" if head == DIVERGENCE else None if lora or kind == "SFT" else "ref_model"
    )
    assert models == {"model", other} - {None}
    assert heads(report.replaced) == dict.fromkeys(models - {"teacher_model"}, head)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("SFT", {"loss_type": "dft"}),
        ("SFT", {"padding_free": True, "max_length": None}),
        ("SFT", {"family": "gemma2"}),
        ("SFT", {"family": "mixtral", "router_aux_loss_coef": 0.1}),
        ("DPO", {"use_weighting": True, "ld_alpha": 0.5}),
        ("GRPO", {"entropy_coef": 0.2, "lora": True}),
        ("GRPO", {"cast_lm_head_to_fp32": True}),
        ("Distillation", {"beta": 0.3}),
        ("Distillation", {"beta": 0.0}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value)),
)
def test_options_of_the_trainers(kind, settings, tmp_path):
    report, actual = compare(kind, tmp_path, **settings)
    assert heads(report.replaced)["model"] in actual.ops
    assert actual.warnings == []


@pytest.mark.parametrize("kind", ["SFT", "Distillation"])
def test_a_head_that_is_padded_beyond_the_vocabulary(kind, tmp_path):
    pytest.importorskip("trl", minversion="1.21", reason="TRL 1.20 scores the padding too")
    size = VOCAB - 5
    settings = {"unpadded_vocab_size": size, "tie_word_embeddings": False}
    expected = run(make_trainer(kind, tmp_path, model=build("llama", **settings)))
    trainer = make_trainer(kind, tmp_path, model=build("llama", **settings))
    report = liger_ops.patch_trainer(trainer)
    actual = run(trainer)
    assert_same_run(actual, expected)
    assert heads(report.replaced)["model"] in actual.ops and actual.warnings == []
    update = actual.updates["lm_head.weight"]
    assert update[:size].any() and not update[size:].any()


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_mixed_precision(kind, tmp_path, device):
    """accelerate wraps the forward that TRL has wrapped, or for a reference model the reverse."""
    _, actual = compare(kind, tmp_path, 5e-2, bf16=True, use_cpu=device.type == "cpu")
    assert LOG_PROBS in actual.ops and actual.warnings == []


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_sft_finds_its_gradients_in_forward_and_drops_the_padding(lora, tmp_path):
    trainer = make_trainer("SFT", tmp_path, lora=lora, gradient_checkpointing=False)
    liger_ops.patch_trainer(trainer)
    calls, tokens, inputs = loss_of_a_batch(trainer)
    assert calls == ["linear_log_probs_early"]
    assert tokens == {inputs["attention_mask"].sum().item()} != {inputs["input_ids"].numel()}


def test_distillation_drops_the_padding_of_both_models(tmp_path):
    trainer = make_trainer("Distillation", tmp_path, gradient_checkpointing=False)
    liger_ops.patch_trainer(trainer)
    ids = torch.tensor([[0, 0, 5, 6, 7, 8], [3, 4, 5, 6, 0, 0]], device=trainer.model.device)
    parts = {"prompt": ids[:, :3], "completion": ids[:, 3:]}
    inputs = {f"{name}_ids": part for name, part in parts.items()}
    inputs |= {f"{name}_mask": (part != 0).long() for name, part in parts.items()}
    (teacher,) = trainer.teacher_models.values()
    with TokenCounter(trainer.model) as student_tokens, TokenCounter(teacher) as teacher_tokens:
        trainer.compute_loss(trainer.model.train(), inputs)
    assert student_tokens.seen == teacher_tokens.seen == {8}


def test_other_trainers_are_untouched_and_it_can_be_undone_after_training(tmp_path, device):
    settings = {"bf16": True, "use_cpu": device.type == "cpu", "max_steps": 1}
    trainer, other = (make_trainer("DPO", tmp_path, **settings) for _ in range(2))
    attributes = set(vars(trainer))
    liger_ops.patch_trainer(trainer)
    liger_ops.patch_trainer(trainer, rotary=False)
    assert not run(other, evaluate=False).ops
    ops = run(trainer, evaluate=False).ops
    assert LOG_PROBS in ops and "rope" not in ops
    liger_ops.unpatch_trainer(trainer)
    assert not any(name.startswith("_liger") for name in set(vars(trainer)) - attributes)
    assert type(trainer.model) is type(trainer.ref_model) is type(other.model)
    assert not run(trainer, evaluate=False).ops
    liger_ops.patch_trainer(trainer)
    assert LOG_PROBS in run(trainer, evaluate=False).ops


def test_a_model_that_was_patched_before(tmp_path):
    model = build("llama")
    liger_ops.patch(model)
    trainer = make_trainer("SFT", tmp_path, model=model)
    assert liger_ops.patch_trainer(trainer).left == ()
    assert_same_run(run(trainer), run(make_trainer("SFT", tmp_path)))


def test_a_subclass_that_reads_the_logits_gets_them(tmp_path):
    class WithZLoss(trl.SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            return outputs.loss + 0.01 * outputs.logits.logsumexp(-1).square().mean()

    report, _ = compare("SFT", tmp_path, cls=WithZLoss)
    assert "compute_loss of its own" in heads(report.left)["model"]


def test_a_model_that_has_had_other_trainers(tmp_path):
    model = make_trainer("SFT", tmp_path).model
    trainer = make_trainer("SFT", tmp_path, model=model, gradient_checkpointing=False)
    assert liger_ops.patch_trainer(trainer).left == ()
    _, tokens, inputs = loss_of_a_batch(trainer)
    assert tokens == {inputs["attention_mask"].sum().item()}
    trainer = plain_trainer(tmp_path, model=make_trainer("SFT", tmp_path).model)
    assert heads(liger_ops.patch_trainer(trainer).replaced)["model"].startswith(FUSED_LOSS)
    assert FUSED_LOSS in run(trainer).ops


def test_the_head_of_trl_can_stay_and_the_padding_go(tmp_path):
    trainer = make_trainer("SFT", tmp_path, gradient_checkpointing=False)
    liger_ops.patch_trainer(trainer, loss_head=False, unpad="always")
    calls, tokens, inputs = loss_of_a_batch(trainer)
    assert (calls, tokens) == ([], {inputs["attention_mask"].sum().item()})


def test_label_smoothing_is_reported(tmp_path):
    report, actual = compare("SFT", tmp_path, label_smoothing_factor=0.1)
    assert "label_smoothing_factor" in heads(report.left)["model"]
    assert actual.warnings == []


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_head_of_trl_that_computes_something_else_still_runs(when, tmp_path, monkeypatch):
    stock = trl.trainer.utils._ChunkedLogProbFunction

    class Halved(stock):
        @classmethod
        def apply(cls, *args):
            log_probs, *others = stock.apply(*args)
            return log_probs / 2, *others

    trainer = make_trainer("SFT", tmp_path)
    if when == "after":
        liger_ops.patch_trainer(trainer)
    monkeypatch.setattr(trl.trainer.utils, "_ChunkedLogProbFunction", Halved)
    if when == "before":
        assert "other results" in heads(liger_ops.patch_trainer(trainer).left)["model"]
        with pytest.raises(ValueError, match="strict=True"):
            liger_ops.patch_trainer(make_trainer("SFT", tmp_path), strict=True)
    actual = run(trainer)
    assert_same_run(actual, run(make_trainer("SFT", tmp_path)))
    assert "rms_norm" in actual.ops and LOG_PROBS not in actual.ops
    assert ["has been replaced" in text for text in actual.warnings] == [True] * (when == "after")


def test_a_distillation_loss_of_ones_own_is_left(tmp_path):
    class Mixed(trl.DistillationTrainer):
        def compute_loss(self, model, inputs, **options):
            logits = model(inputs["prompt_ids"], labels=inputs["prompt_ids"]).logits
            return super().compute_loss(model, inputs, **options) + logits.square().mean()

    report, actual = compare("Distillation", tmp_path, cls=Mixed)
    assert heads(report.left) == {"model": "Mixed has a compute_loss of its own"}
    assert DIVERGENCE not in actual.ops and actual.warnings == []


def test_a_support_runs_the_head_of_trl(tmp_path):
    trainer = make_trainer("SFT", tmp_path)
    ids = torch.tensor([[3, 4, 5, 6]], device=trainer.model.device)
    inputs = {"labels": ids, "support_ids": torch.stack([ids, ids + 9], -1), "fused_lm_head": True}
    expected = trainer.model(ids, **inputs).log_probs
    liger_ops.patch_trainer(trainer)
    with pytest.warns(UserWarning, match="support_ids"):
        torch.testing.assert_close(trainer.model(ids, **inputs).log_probs, expected)


def test_a_compiled_trainer(tmp_path, monkeypatch, matmul_flags):
    # For a compiled trainer, transformers and accelerate would each turn TF32 on in the process.
    monkeypatch.setattr("transformers.training_args.enable_tf32", lambda enabled: None)
    matmul_flags.allow_tf32 = False
    trainer = make_trainer("SFT", tmp_path, torch_compile_backend="aot_eager")
    liger_ops.patch_trainer(trainer)
    with torch.profiler.profile() as profile:  # A dispatch mode would keep Dynamo from compiling.
        trainer.train()
    assert "liger::linear_log_probs_early" in {event.name for event in profile.events()}
    expected = make_trainer("SFT", tmp_path)
    expected.train()
    torch.testing.assert_close(trainer.model.state_dict(), expected.model.state_dict())


def plain_trainer(folder, cls=transformers.Trainer, model=None):
    rows = [{"input_ids": [*range(3, end)], "labels": [*range(3, end)]} for end in (9, 12, 6, 15)]
    arguments = transformers.TrainingArguments(
        **training_settings(folder, optim="sgd", learning_rate=0.3)
    )
    collator = transformers.DataCollatorForSeq2Seq(tiny_tokenizer())
    return cls(model or build("llama"), arguments, collator, rows, rows)


def test_the_trainer_of_transformers_evaluates_without_logits(tmp_path):
    trainer, stock = plain_trainer(tmp_path), plain_trainer(tmp_path)
    assert liger_ops.patch_trainer(trainer).left == ()
    assert_same_run(run(trainer), run(stock))
    with Recorder() as recorder:
        trainer.evaluate()
    assert "liger::linear_cross_entropy_rows" in {call[0].name() for call in recorder.calls}
    predictions = [each.predict(each.eval_dataset).predictions for each in (trainer, stock)]
    torch.testing.assert_close(*predictions, rtol=0, atol=1e-4)
    liger_ops.unpatch_trainer(trainer)
    assert "prediction_step" not in vars(trainer)


def test_a_compute_loss_of_ones_own_keeps_the_logits_unless_told(tmp_path):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            self.logits = outputs.logits
            return (outputs.loss, outputs) if return_outputs else outputs.loss

    for options, fused in (({}, False), ({"keep_logits": False}, True)):
        trainer = plain_trainer(tmp_path, Own)
        report = liger_ops.patch_trainer(trainer, **options)
        assert (FUSED_LOSS in run(trainer, evaluate=False).ops) == (trainer.logits is None) == fused
        assert bool(heads(report.left)) != fused


def test_steps_of_ones_own_get_the_logits(tmp_path):
    class OwnEvaluation(transformers.Trainer):
        def prediction_step(self, model, inputs, *args, **kwargs):
            loss, logits, _ = super().prediction_step(model, inputs, False)
            return loss + logits.mean(), None, None

    class OwnTraining(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            assert self.compute_loss(model.train(), inputs, True)[1].logits is not None
            return super().training_step(model, inputs, *args)

    for cls, fused in ((OwnEvaluation, True), (OwnTraining, False)):
        trainer = plain_trainer(tmp_path, cls)
        assert bool(heads(liger_ops.patch_trainer(trainer).left)) != fused
        assert (FUSED_LOSS in run(trainer).ops) == fused


def test_bad_arguments_raise_and_change_nothing(tmp_path):
    with pytest.raises(TypeError, match="a model goes to patch"):
        liger_ops.patch_trainer(build("llama"))
    trainer = plain_trainer(tmp_path)
    with pytest.raises(TypeError, match="unpadded"):
        liger_ops.patch_trainer(trainer, unpadded=True)
    with pytest.raises(ValueError, match="memory_budget"):
        liger_ops.patch_trainer(trainer, memory_budget=0)
    assert type(trainer.model) is transformers.LlamaForCausalLM
