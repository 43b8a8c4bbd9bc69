"""The head is fused whenever it is still a linear map, and `skip_logits` decides for one call."""

import copy

import pytest
import torch
import transformers
from transformers.modeling_outputs import CausalLMOutput

import liger_ops

from .adapters import changed_pair, either_order, lora
from .families import DECODER, EVERY_TOKEN, VOCAB, batch, build, pair, right_padded
from .steps import (
    CLOSE,
    FUSED_LOSS,
    Compiled,
    TokenCounter,
    compare,
    cpu_only,
    kinds,
    seen_ops,
    tokens_in_layers,
)

pytestmark = [
    cpu_only,
    pytest.mark.filterwarnings("error:patch. the stock code runs"),
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
]

NEW_TOKENS = batch()["input_ids"][1, 3:6].tolist()
BOTH_ENDS = ["lm_head", "embed_tokens"]
# For each way in which peft changes the head: the model's settings, and peft's.
PEFT_HEADS = {
    "copied": ({}, {"modules_to_save": BOTH_ENDS}),
    "copied and tied": (
        {"tie_word_embeddings": True},
        {"modules_to_save": BOTH_ENDS, "ensure_weight_tying": True},
    ),
    "new tokens": ({}, {"trainable_token_indices": dict.fromkeys(BOTH_ENDS, NEW_TOKENS)}),
    "new tokens, tied": ({"tie_word_embeddings": True}, {"trainable_token_indices": NEW_TOKENS}),
    "lora": ({}, {"targets": ["q_proj", "lm_head"], "lora_alpha": 7}),
    "lora with a bias": ({}, {"targets": ["lm_head"], "lora_bias": True, "use_rslora": True}),
}


def peft_pair(head, order):
    settings, options = PEFT_HEADS[head]

    def change(model):
        model = lora(**{"targets": ["q_proj"], **options})(model)
        # A copy that still equals its original would hide a use of the wrong one.
        with torch.no_grad():
            for parameter in filter(lambda p: p.requires_grad, model.parameters()):
                parameter.add_(0.1 * torch.randn_like(parameter))
        return model

    return changed_pair("llama", order, change, num_hidden_layers=1, **settings)


@either_order
@pytest.mark.parametrize("head", PEFT_HEADS)
def test_a_head_that_peft_has_changed_is_fused(head, order):
    stock, patched = peft_pair(head, order)
    actual = compare(patched, stock, batch())
    assert FUSED_LOSS in actual.ops and actual.output.logits is None
    assert tokens_in_layers(patched, stock, right_padded()) < EVERY_TOKEN
    with torch.no_grad(), stock.disable_adapter(), patched.disable_adapter():
        without = patched(**batch())
        torch.testing.assert_close(without.loss, stock(**batch()).loss)
    assert without.logits is None and abs(without.loss - actual.values["loss"]) > 1e-3
    assert "loss_head" in kinds(liger_ops.patch(patched).replaced)


@pytest.mark.parametrize("head", ["copied", "new tokens, tied", "lora"])
def test_a_head_that_peft_has_changed_is_fused_in_one_graph(head):
    stock, patched = peft_pair(head, "patch first")
    assert FUSED_LOSS in compare(Compiled(patched, "eager"), stock, batch()).ops


def test_a_head_with_several_adapters_and_with_one_merged():
    stock, patched = peft_pair("lora", "patch last")
    for model in (stock, patched):
        torch.manual_seed(2)
        model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
        model.base_model.set_adapter(["default", "other"])
    assert FUSED_LOSS in compare(patched, stock, batch()).ops
    for model in (stock, patched):
        model.merge_adapter()
        model.requires_grad_()
    assert FUSED_LOSS in compare(patched, stock, batch()).ops


def test_dora_on_the_head_is_left_and_listed():
    stock, patched = changed_pair("llama", "patch last", lora(["lm_head"], use_dora=True))
    (entry,) = (entry for entry in liger_ops.patch(patched).left if entry.kind == "loss_head")
    assert "DoRA" in entry.detail
    assert compare(patched, stock, batch()).output.logits is not None


class Expression(transformers.LlamaForCausalLM):
    """The subclasses write one head in several ways."""

    cap, factor = 2.0, 0.7

    def expected_loss(self, input_ids, labels):
        logits = self.lm_head(self.model(input_ids).last_hidden_state) * self.factor
        return self.loss_function(self.cap * torch.tanh(logits / self.cap), labels, VOCAB)


class OneStatement(Expression):
    def forward(self, input_ids, labels=None, **kwargs):
        hidden = self.model(input_ids, **kwargs).last_hidden_state
        logits = self.cap * torch.tanh(self.lm_head(hidden) * self.factor / self.cap)
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, VOCAB, **kwargs)
        return CausalLMOutput(loss=loss, logits=logits)


class ManyStatements(Expression):
    def forward(self, input_ids, labels=None, **kwargs):
        logits = self.lm_head(self.model(input_ids, **kwargs).last_hidden_state).float()
        logits *= self.factor
        logits /= self.cap
        logits = logits.tanh()
        logits = self.cap * logits
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=VOCAB, **kwargs)
        return CausalLMOutput(loss=loss, logits=logits)


@pytest.mark.parametrize("cls", [OneStatement, ManyStatements])
def test_the_head_is_found_however_its_statements_are_split(cls):
    stock = cls(transformers.LlamaConfig(**DECODER)).train()
    patched = copy.deepcopy(stock)
    liger_ops.patch(patched, strict=True)
    actual = compare(patched, stock, batch())
    assert FUSED_LOSS in actual.ops
    torch.testing.assert_close(actual.values["loss"], stock.expected_loss(**batch()))


@pytest.mark.parametrize("keep_logits", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("skip", [False, True])
def test_skip_logits_decides_for_one_call(skip, training, keep_logits):
    stock, patched = build("gemma2").train(training), build("gemma2").train(training)
    liger_ops.patch(patched, keep_logits=keep_logits)
    expected = stock(**right_padded())
    with seen_ops() as ops, TokenCounter(patched) as tokens:
        actual = patched(**right_padded(), skip_logits=skip)
    torch.testing.assert_close(actual.loss, expected.loss)
    assert (FUSED_LOSS in ops) == (actual.logits is None) == (tokens.seen != {EVERY_TOKEN}) == skip
    if not skip:
        torch.testing.assert_close(actual.logits, expected.logits, **CLOSE)
    assert (patched(**batch()).logits is None) == (training and not keep_logits)


def test_skip_logits_in_one_graph_and_through_peft():
    stock, patched = (model.eval() for model in changed_pair("llama", "patch first", lora()))
    compiled = Compiled(patched, "eager")
    with torch.no_grad():
        for skip in (True, False):
            actual = compiled.call(**batch(), skip_logits=skip)
            assert (actual.logits is None) == (FUSED_LOSS in compiled.ops) == skip
            torch.testing.assert_close(actual.loss, stock(**batch()).loss)


def test_skip_logits_needs_labels():
    with pytest.raises(ValueError, match="skip_logits=True needs labels"):
        pair("llama")[1](batch()["input_ids"], skip_logits=True)


class Penalised(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        return CausalLMOutput(self.loss_function(logits, labels, VOCAB) + logits.square().mean())


def test_skip_logits_warns_if_the_head_was_left():
    stock, patched = (Penalised(transformers.LlamaConfig(**DECODER)) for _ in range(2))
    patched.load_state_dict(stock.state_dict())
    liger_ops.patch(patched)
    with pytest.warns(UserWarning, match="skip_logits needs a fused head"):
        actual = patched(**batch(), skip_logits=True)
    torch.testing.assert_close(actual.loss, stock(**batch()).loss)


def test_a_trainer_finds_the_evaluation_loss_without_logits(tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in batch()["input_ids"].tolist()]

    def evaluate(model, **extra):
        def collate(rows):
            return {**transformers.default_data_collator(rows), **extra}

        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
        trainer = transformers.Trainer(model, arguments, collate, eval_dataset=rows)
        return trainer.evaluate()["eval_loss"]

    stock, patched = pair("llama")
    with seen_ops() as ops:
        assert evaluate(patched, skip_logits=True) == pytest.approx(evaluate(stock), rel=1e-5)
    assert FUSED_LOSS in ops
