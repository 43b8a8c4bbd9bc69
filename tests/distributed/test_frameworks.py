"""A patched model follows the stock one's steps under FSDP1, DeepSpeed and accelerate."""

import contextlib
import os
import warnings
from functools import partial
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

import liger_ops
from tests.distributed.sharded_decoder import VOCABULARY, WIDTH, batch
from tests.distributed.test_sharded_training import llama
from tests.hf.families import randomise_vectors
from tests.hf.steps import ATTENTION, FUSED_LOSS, seen_ops
from tests.support.ranks import Ranks

either_order = pytest.mark.parametrize("patch_first", [True, False], ids=["first", "last"])
needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")
LEARNING_RATE = 0.5
OPS = {
    "llama": {"embedding", "rms_norm", "rope", "swiglu", ATTENTION, FUSED_LOSS},
    "gpt2": {"embedding", "layer_norm", ATTENTION, FUSED_LOSS},
}


def build(name):
    """GPT-2 keeps its fresh norms, whose weights look as if they could be left out."""
    torch.manual_seed(0)
    if name == "llama":
        return randomise_vectors(llama()[0])
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=WIDTH, n_head=4, n_layer=1, bos_token_id=0, **no_dropout
    )
    return transformers.GPT2LMHeadModel(config).train()


def curve(model, update):
    """This rank's losses on four padded batches. `update(loss)` takes one step."""
    torch.manual_seed(1 + dist.get_rank())
    losses = []
    for _ in range(4):
        tokens, labels = batch()
        mask = torch.ones_like(tokens)
        mask[1, 3:], labels[1, 3:] = 0, -100
        output = model(input_ids=tokens, attention_mask=mask, labels=labels)
        update(output.loss)
        losses.append(output.loss.detach())
    return torch.stack(losses), output.logits


def sgd(model):
    return torch.optim.SGD(model.parameters(), LEARNING_RATE, foreach=False)


def updater(optimizer, backward=torch.Tensor.backward):
    def update(loss):
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()

    return update


def assert_follows_stock(name, place, patch_first, make=build):
    """`place(model)` hands a model to the framework, and returns the arguments of `curve`."""
    expected, _ = curve(*place(make(name)))
    model = make(name)
    if patch_first:
        report = liger_ops.patch(model)
    placed, update = place(model)
    if not patch_first:
        report = liger_ops.patch(placed)
    assert not report.left, report
    with warnings.catch_warnings(), seen_ops() as ops:
        warnings.filterwarnings("error", "patch:")
        actual, logits = curve(placed, update)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    assert logits is None and ops >= OPS[name], ops
    return placed


def fsdp1(model, use_orig_params, head_alone):
    def is_unit(module):
        is_layer = isinstance(module, transformers.GradientCheckpointingLayer)
        return is_layer or (head_alone and module is head)

    head = model.lm_head
    wrapped = FullyShardedDataParallel(
        model,
        auto_wrap_policy=partial(lambda_auto_wrap_policy, lambda_fn=is_unit),
        use_orig_params=use_orig_params,
        device_id=torch.device("cpu"),
    )
    return wrapped, updater(sgd(wrapped))


def check_fsdp1(name, use_orig_params, head_alone, patch_first):
    place = partial(fsdp1, use_orig_params=use_orig_params, head_alone=head_alone)
    assert_follows_stock(name, place, patch_first)


@either_order
@pytest.mark.parametrize("use_orig_params", [False, True], ids=["flat", "original"])
@pytest.mark.parametrize(("name", "head_alone"), [("gpt2", False), ("llama", True)])
def test_fsdp1(name, head_alone, use_orig_params, patch_first, two):
    two.run(check_fsdp1, name, use_orig_params, head_alone, patch_first)


def test_fsdp1_on_one_rank_keeps_the_weights_of_fresh_norms():
    with Ranks(1) as one:
        one.run(check_fsdp1, "gpt2", False, False, False)


def check_output_dtype():
    """The policy is meant for the logits. The stock model's loss is not rounded to it."""
    models, (tokens, labels) = llama(), batch()
    liger_ops.patch(models[0])
    policy = MixedPrecisionPolicy(output_dtype=torch.bfloat16)
    torch.distributed.fsdp.fully_shard(models[0].lm_head, mp_policy=policy)
    actual, expected = (model(input_ids=tokens, labels=labels) for model in models)
    assert actual.logits is None
    torch.testing.assert_close(actual.loss, expected.loss)


def test_fsdp2_does_not_round_the_loss_of_a_head_that_it_holds_alone(two):
    two.run(check_output_dtype)


@pytest.fixture(scope="module")
def own_ranks():
    """DeepSpeed and accelerate leave global state behind, so they get processes of their own."""
    with Ranks(2) as ranks:
        yield ranks


@contextlib.contextmanager
def launched():
    """The variables that a launcher sets."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with mock.patch.dict(os.environ, variables, DS_ACCELERATOR="cpu"):
        yield


def zero_config(stage):
    # Without the threshold, weights this small would never be partitioned.
    options = {"stage": stage, "stage3_param_persistence_threshold": 0}
    return {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": options,
        "zero_allow_untested_optimizer": True,
    }


def zero(model, stage):
    import deepspeed

    engine, *_ = deepspeed.initialize(model=model, optimizer=sgd(model), config=zero_config(stage))

    def update(loss):
        engine.backward(loss)
        engine.step()

    return engine, update


def built_partitioned(name):
    import deepspeed

    with deepspeed.zero.Init(config_dict_or_path=zero_config(3)):
        model = build(name)
    assert model.lm_head.weight.shape == (0,)
    return model


def check_zero(name, stage, patch_first, partitioned):
    # DeepSpeed would spend two minutes compiling collectives of its own, and can do without.
    with launched(), mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        make = built_partitioned if partitioned else build
        engine = assert_follows_stock(name, partial(zero, stage=stage), patch_first, make)
        if stage == 3:
            with pytest.raises(ValueError, match="has sharded weights"):
                liger_ops.verify(engine.module, input_ids=batch()[0], labels=batch()[1])


@needs_deepspeed
@either_order
@pytest.mark.parametrize(
    ("name", "stage", "partitioned"),
    [("llama", 2, False), ("llama", 3, False), ("llama", 3, True), ("gpt2", 3, True)],
)
def test_deepspeed_zero(name, stage, partitioned, patch_first, own_ranks):
    own_ranks.run(check_zero, name, stage, patch_first, partitioned)


def accelerated(model):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, sgd(model))
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    return model, updater(optimizer, accelerator.backward)


def check_accelerate(patch_first):
    with launched():
        assert_follows_stock("llama", accelerated, patch_first)


@either_order
def test_accelerate(patch_first, own_ranks):
    own_ranks.run(check_accelerate, patch_first)
