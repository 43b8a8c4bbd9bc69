"""transformers' heads of other kinds than Llama's, and the padding that they let go."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

import liger_ops

from .adapters import either_order, lora
from .census import models as census
from .families import DECODER, EVERY_TOKEN, VOCAB, WIDTH, batch, padded_batch, right_padded
from .steps import FUSED_LOSS, Compiled, compare, cpu_only, kinds, step, tokens_in_layers

pytestmark = [cpu_only, pytest.mark.filterwarnings("error:patch. the stock code runs")]


def patched_copy(stock):
    patched = copy.deepcopy(stock)
    return patched, liger_ops.patch(patched)


def sibling(family, class_name):
    """Another class of a family in the census, with its config."""
    config = census.build(family).config
    config.is_decoder, config.is_encoder_decoder = False, "Conditional" in class_name
    torch.manual_seed(0)
    return getattr(transformers, class_name)(config).train()


@pytest.mark.parametrize(
    "family, class_name",
    [("bart", "BartForConditionalGeneration"), ("roberta", "RobertaForMaskedLM")],
)
def test_encoder_decoders_and_masked_models_are_fused(family, class_name):
    stock = sibling(family, class_name)
    for bias in (buffer for name, buffer in stock.named_buffers() if name == "final_logits_bias"):
        bias.normal_()
    patched, _ = patched_copy(stock)
    inputs = {**batch("padded"), "use_cache": False}
    actual = compare(patched, stock, inputs)
    assert FUSED_LOSS in actual.ops and actual.output.logits is None
    assert compare(patched, stock, {**inputs, "skip_logits": False}).output.logits is not None


@pytest.mark.parametrize("task", ["Sequence", "Token"])
def test_a_classifier_keeps_its_logits(task):
    stock = sibling("bert", f"BertFor{task}Classification")
    patched, report = patched_copy(stock)
    labels = batch()["input_ids"] % 2
    inputs = {**batch(), "labels": labels if task == "Token" else labels[:, 0]}
    assert compare(patched, stock, inputs).output.logits is not None
    assert "loss_head" not in kinds((*report.replaced, *report.left))


def test_a_tuple_that_the_forward_makes_has_none_for_the_logits():
    stock = census.build("bloom")
    actual = compare(patched_copy(stock)[0], stock, {**batch(), "return_dict": False})
    assert FUSED_LOSS in actual.ops and actual.output[1] is None


@pytest.mark.parametrize("unpad", [True, "always"])
def test_a_z_loss_that_is_switched_on_gets_the_logits_of_every_position(unpad):
    stock, patched = census.build("bamba"), census.build("bamba")
    liger_ops.patch(patched, unpad=unpad)
    inputs = {**right_padded(), "use_cache": False}
    assert FUSED_LOSS in compare(patched, stock, inputs).ops
    stock.z_loss_coefficient = patched.z_loss_coefficient = 0.1
    with pytest.warns(UserWarning, match="reads the logits for more than the loss"):
        assert FUSED_LOSS not in compare(patched, stock, inputs).ops
    assert "loss_head" in kinds(liger_ops.patch(patched).left)


@either_order
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "options",
    [{"targets": ["dense", "decoder"]}, {"targets": ["query"], "modules_to_save": ["lm_head"]}],
    ids=["lora", "copied"],
)
def test_a_larger_head_that_peft_has_changed_is_fused(options, order):
    stock, patched = census.build("roberta"), census.build("roberta")
    if order == "patch first":
        liger_ops.patch(patched)
    models = []
    for model in (stock, patched):
        torch.manual_seed(1)
        models.append(lora(**options)(model))
    stock, patched = models
    if order == "patch last":
        liger_ops.patch(patched)
    assert FUSED_LOSS in compare(patched, stock, batch()).ops
    assert tokens_in_layers(patched, stock, right_padded()) < EVERY_TOKEN


class Shifted(transformers.LlamaForCausalLM):
    """Each position predicts the label two places on."""

    def forward(self, input_ids, attention_mask=None, labels=None):
        outputs = self.model(input_ids, attention_mask=attention_mask)
        logits = self.lm_head(outputs.last_hidden_state * 0.5).float()
        loss = None
        if labels is not None:
            shifted = logits[..., :-2, :].contiguous()
            labels = labels.to(logits.device)
            loss = F.cross_entropy(shifted.transpose(1, 2), labels[:, 2:], ignore_index=-100)
        return CausalLMOutput(loss=loss, logits=logits)


class Relabelled(transformers.LlamaForCausalLM):
    """Gives the padding a target after its decoder has run."""

    def forward(self, input_ids, attention_mask=None, labels=None):
        outputs = self.model(input_ids, attention_mask=attention_mask)
        logits = self.lm_head(outputs.last_hidden_state)
        labels = labels.clone()
        labels[labels < 0] = 5
        return CausalLMOutput(loss=F.cross_entropy(logits.mT, labels))


class Selected(transformers.LlamaForCausalLM):
    """Takes the logits of only those positions that have a target."""

    def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
        outputs = self.model(input_ids, attention_mask=attention_mask, **kwargs)
        logits = self.lm_head(outputs.last_hidden_state)
        has_target = labels >= 0
        return CausalLMOutput(loss=F.cross_entropy(logits[has_target], labels[has_target]))


class RunningSum(nn.Module):
    def forward(self, x):
        return x.cumsum(1)


class UnitLength(nn.Module):
    """Padding that has become zeros would give NaN."""

    def forward(self, x):
        return x / x.square().sum(-1, keepdim=True).sqrt()


def llama(cls, *front):
    torch.manual_seed(0)
    model = cls(transformers.LlamaConfig(**DECODER)).train()
    if front:
        model.lm_head = nn.Sequential(*front, nn.Linear(WIDTH, VOCAB))
    return model


@pytest.mark.parametrize("padding", ["right", "left", "holes"])
def test_the_layers_get_the_real_tokens_and_those_that_the_loss_reads(padding):
    stock = llama(Shifted, nn.LayerNorm(WIDTH))
    patched, report = patched_copy(stock)
    inputs = padded_batch(padding, "real tokens")
    real = inputs["attention_mask"].bool()
    kept = real | F.pad(real[:, 2:], (0, 2))
    assert not report.left and tokens_in_layers(patched, stock, inputs) == kept.sum()
    if padding == "left":
        assert FUSED_LOSS in compare(Compiled(patched, "eager"), stock, inputs).ops


@pytest.mark.parametrize(
    "cls, front", [(Relabelled, []), (Shifted, [RunningSum()]), (Shifted, [UnitLength()])]
)
def test_the_padding_stays_where_the_loss_could_tell(cls, front):
    stock = llama(cls, *front)
    patched, report = patched_copy(stock)
    assert kinds(report.left) == {"unpad"} and FUSED_LOSS in step(patched, right_padded()).ops
    assert tokens_in_layers(patched, stock, padded_batch("left", "real pairs")) == EVERY_TOKEN


def test_the_mask_may_cover_a_cache_too():
    stock = llama(Selected)
    patched, _ = patched_copy(stock)
    inputs = right_padded()
    inputs["attention_mask"] = F.pad(inputs["attention_mask"], (3, 0), value=1)
    with torch.no_grad():
        cache = stock.model(inputs["input_ids"][:, :3], use_cache=True).past_key_values
    with pytest.warns(UserWarning, match="the stock code runs for"):
        losses = [m(**inputs, past_key_values=copy.deepcopy(cache)).loss for m in (patched, stock)]
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("change", ["module", "hook"])
def test_the_padding_stays_once_a_larger_head_mixes_tokens(change):
    stock = llama(Shifted, nn.LayerNorm(WIDTH))
    patched, _ = patched_copy(stock)
    for model in (stock, patched):
        if change == "module":
            model.lm_head[0] = RunningSum()
        else:
            model.lm_head[0].register_forward_hook(lambda module, args, x: x.cumsum(1))
    with pytest.warns(UserWarning, match="the stock code runs for unpad, because its head"):
        assert tokens_in_layers(patched, stock, padded_batch("left", "real pairs")) == EVERY_TOKEN
