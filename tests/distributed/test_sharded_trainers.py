"""TRL's trainers take the stock steps after `patch_trainer`, on two ranks."""

import pathlib
import tempfile
from unittest import mock

import pytest
import torch

import liger_ops
from tests.distributed.test_frameworks import launched, needs_deepspeed, zero_config
from tests.hf.steps import cpu_only
from tests.hf.trl_trainers import assert_same_run, make_trainer, run
from tests.support.ranks import Ranks

pytest.importorskip("trl")
pytestmark = cpu_only
HEADS = {"fused_linear_log_probs", "fused_linear_divergence"}


@pytest.fixture(scope="module")
def own_ranks():
    """DeepSpeed and accelerate leave global state behind, so they get processes of their own."""
    with Ranks(2) as ranks:
        yield ranks


def both_runs(kind, **settings):
    settings |= {"use_cpu": True, "gradient_accumulation_steps": 1}
    for patched in (True, False):
        with launched(), tempfile.TemporaryDirectory() as folder:
            trainer = make_trainer(kind, pathlib.Path(folder), **settings)
            if patched:
                assert liger_ops.patch_trainer(trainer).left == ()
            found = run(trainer, evaluate=False)
            assert bool(found.ops & HEADS) == patched
            assert found.warnings == []
            yield trainer, found


def check_ddp(kind):
    (trainer, actual), (_, expected) = both_runs(kind)
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert_same_run(actual, expected)


@pytest.mark.parametrize("kind", ["SFT", "DPO", "Distillation"])
def test_ddp_trainers(kind, own_ranks):
    own_ranks.run(check_ddp, kind)


def check_zero_3(kind):
    config = zero_config(3) | {"train_micro_batch_size_per_gpu": "auto"}
    # DeepSpeed would spend two minutes compiling collectives of its own, and can do without.
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        (trainer, actual), (stock, expected) = both_runs(kind, deepspeed=config, max_steps=3)
    shards = [[p.ds_tensor for p in each.model.parameters()] for each in (trainer, stock)]
    torch.testing.assert_close(*shards)
    torch.testing.assert_close(actual.logs, expected.logs, rtol=1e-3, atol=1e-4)


@needs_deepspeed
@pytest.mark.parametrize("kind", ["SFT", "DPO", "Distillation"])
def test_deepspeed_zero_3(kind, own_ranks):
    own_ranks.run(check_zero_3, kind)
