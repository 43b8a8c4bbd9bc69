"""The loss head keeps every argument of the loss, and builds logits for whoever needs them."""

import pytest
import torch
import torch.nn.functional as F

import liger_ops

from .families import FAMILY, VOCAB, WIDTH, batch, build, pair
from .steps import FUSED_LOSS, compare, cpu_only, kinds, step

pytestmark = cpu_only


@pytest.mark.parametrize("name", ["llama", "gemma2", "mixtral", "gpt2", "qwen2_vl"])
@pytest.mark.parametrize("count", [50, torch.tensor(50)], ids=["int", "tensor"])
def test_num_items_in_batch(name, count):
    stock, patched = pair(name)
    actual = compare(patched, stock, {**batch(), "num_items_in_batch": count})
    assert FUSED_LOSS in actual.ops
    assert actual.values["loss"] < 0.7 * step(stock, batch()).values["loss"]


@pytest.mark.parametrize(
    "extra",
    [
        {"shift_labels": batch()["labels"].flip(1)},
        {"ignore_index": 7, "labels": batch()["input_ids"].index_fill(1, torch.tensor([4, 5]), 7)},
        {"logits_to_keep": 4, "labels": batch()["labels"][:, -4:].contiguous()},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_arguments_that_choose_the_targets(extra):
    stock, patched = pair("llama")
    actual = compare(patched, stock, {**batch(), **extra})
    assert FUSED_LOSS in actual.ops
    assert abs(actual.values["loss"] - step(stock, batch()).values["loss"]) > 1e-3


@pytest.mark.parametrize(
    "name, setting, values",
    [
        ("gemma2", "final_logit_softcapping", [0.7, 30.0, None]),
        ("gemma3", "final_logit_softcapping", [0.7, None]),
        ("granite", "logits_scaling", [0.5, 8.0, -2.0]),
        ("cohere", "logit_scale", [0.0625, 2.0]),
    ],
)
def test_softcap_and_logit_scale_are_read_on_every_call(name, setting, values):
    (stock, patched), losses = pair(name), set()
    for value in values:
        for model in (stock, patched):
            setattr(model if hasattr(model, setting) else model.config, setting, value)
        actual = compare(patched, stock, batch())
        assert FUSED_LOSS in actual.ops or value < 0
        losses.add(actual.values["loss"].item())
    assert len(losses) == len(values)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_auxiliary_loss(name):
    stock, patched = pair(name)
    actual, expected = compare(patched, stock, batch("padded")), stock(**batch("padded"))
    torch.testing.assert_close(actual.output.aux_loss, expected.aux_loss)
    without = compare(patched, stock, {**batch("padded"), "output_router_logits": False})
    torch.testing.assert_close(actual.output.loss, without.output.loss + 0.5 * expected.aux_loss)
    assert FUSED_LOSS in actual.ops


def test_no_tensor_as_large_as_the_logits_is_kept_for_backward():
    for model, keeps in zip(pair("gemma2"), (True, False), strict=True):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, sizes=sizes: sizes.append(x.numel()) or x, lambda x: x
        ):
            model(**batch(length=13))
        assert (2 * 13 * VOCAB in sizes) == keeps


def test_keep_logits():
    stock, patched = build("gemma2"), build("gemma2")
    liger_ops.patch(patched, keep_logits=True)
    actual = compare(patched, stock, batch())
    assert "cross_entropy" in actual.ops and FUSED_LOSS not in actual.ops
    assert actual.output.logits.requires_grad
    torch.testing.assert_close(actual.output.logits, stock(**batch()).logits, rtol=1e-4, atol=1e-4)


def test_training_without_labels_returns_logits():
    actual, expected = (model(batch()["input_ids"]).logits for model in pair("granite"))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_a_tuple_for_a_result_still_starts_with_the_loss():
    stock, patched = pair("llama")
    actual = compare(patched, stock, {**batch(), "return_dict": False})
    assert isinstance(actual.output, tuple) and FUSED_LOSS in actual.ops


def test_a_batch_without_targets_has_a_loss_of_zero():
    """The stock model's loss is NaN for such a batch."""
    inputs = {**batch(), "labels": torch.full((2, 12), -100)}
    assert all(not value.any() for value in step(pair("llama")[1], inputs).values.values())


def _smoothed(logits, labels, vocab_size, **kwargs):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.3)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_custom_loss_function_keeps_its_meaning(name, when):
    stock, patched = build(name), build(name)
    if when == "after":
        liger_ops.patch(patched)
    stock.loss_function = patched.loss_function = _smoothed
    if when == "before":
        assert kinds(liger_ops.patch(patched).left) == {"loss_head", "unpad"} | FAMILY[name].left
    actual = compare(patched, stock, batch())
    assert "rms_norm" in actual.ops and actual.output.logits is not None


def test_a_masked_loss_type_does_not_shift_labels():
    stock, patched = pair("llama", loss_type="ForMaskedLM")
    assert FUSED_LOSS in compare(patched, stock, batch()).ops


def test_a_head_with_a_bias():
    stock, patched = build("llama"), build("llama")
    for model in (stock, patched):
        torch.manual_seed(1)
        model.lm_head = torch.nn.Linear(WIDTH, VOCAB)
    liger_ops.patch(patched, strict=True)
    actual = compare(patched, stock, batch())
    assert FUSED_LOSS in actual.ops and "lm_head.bias" in actual.values


def test_a_head_replaced_after_the_patch():
    stock, patched = pair("llama")
    for model in (stock, patched):
        torch.manual_seed(1)
        model.set_output_embeddings(torch.nn.Linear(WIDTH, VOCAB))
    assert FUSED_LOSS in compare(patched, stock, batch()).ops
    for model in (stock, patched):
        model.lm_head.register_forward_hook(lambda module, args, logits: logits.sin())
    assert FUSED_LOSS not in compare(patched, stock, batch()).ops


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_resizing_the_vocabulary_after_the_patch(tied):
    stock, patched = pair("llama", tie_word_embeddings=tied)
    for model in (stock, patched):
        torch.manual_seed(1)
        model.resize_token_embeddings(VOCAB + 5, mean_resizing=False)
    inputs = batch()
    inputs["input_ids"][:, 3] = inputs["labels"][:, 3] = VOCAB + 4
    assert {FUSED_LOSS, "embedding"} <= compare(patched, stock, inputs).ops


def test_labels_of_another_length_raise_a_clear_error():
    _, patched = pair("llama")
    tokens = batch()["input_ids"]
    with pytest.raises(ValueError, match="labels must hold one for each of the tokens"):
        patched(input_ids=tokens, labels=tokens[:, 1:])


def test_returned_logits_can_be_overwritten_before_backward():
    def overwrite(model, args, output):
        output.logits.data.div_(2)
        output.logits[..., 0] = 0

    stock, patched = (model.eval() for model in pair("llama"))
    for model in (stock, patched):
        model.register_forward_hook(overwrite)
    with pytest.warns(UserWarning, match="evaluation mode"):
        assert "cross_entropy" in compare(patched, stock, batch()).ops
