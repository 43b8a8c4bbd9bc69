"""A head that ends in a linear layer stays fused when a framework holds it as a unit."""

from functools import partial
from unittest import mock

import pytest
from torch import nn
from torch.distributed.fsdp import fully_shard

from tests.distributed import test_frameworks as frameworks
from tests.distributed.sharded_decoder import WIDTH
from tests.support.ranks import Ranks


class LargerHead(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.dense, self.decoder = nn.Linear(WIDTH, WIDTH), decoder

    def forward(self, x):
        return self.decoder(self.dense(x).tanh())


def build(name):
    model = frameworks.build(name)
    model.lm_head = LargerHead(model.lm_head)
    return model


def fsdp2(model):
    fully_shard(model.lm_head)
    fully_shard(model)
    return model, frameworks.updater(frameworks.sgd(model))


def check(place):
    for patch_first in (True, False):
        frameworks.assert_follows_stock("llama", place, patch_first, build)


def check_zero():
    with frameworks.launched(), mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        check(partial(frameworks.zero, stage=3))


@pytest.mark.parametrize(
    "place",
    [partial(frameworks.fsdp1, use_orig_params=False, head_alone=True), fsdp2],
    ids=["fsdp1", "fsdp2"],
)
def test_fsdp(place, two):
    two.run(check, place)


@frameworks.needs_deepspeed
def test_deepspeed_zero_3():
    with Ranks(1) as one:
        one.run(check_zero)
