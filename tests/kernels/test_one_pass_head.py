"""The loss head's one-pass kernel, which keeps unnormalised exponentials in place of the logits."""

import pytest
import torch

from tests.support.checks import check
from tests.support.inputs import Maker
from tests.support.op_table import OP

HEAD = OP["fused_linear_cross_entropy"]
WANTED = ["x", "weight"]


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request, device):
    if request.param == torch.bfloat16 and device.type == "cpu":
        pytest.skip("the interpreter cannot round to bf16")
    return request.param


@pytest.fixture(autouse=True)
def _takes_the_one_pass_kernel(dtype, kernels, monkeypatch):
    from liger_ops.kernels.losses import one_pass

    calls, launch = [], one_pass.launch
    monkeypatch.setattr(one_pass, "launch", lambda *args: calls.append(1) or launch(*args))
    yield
    assert calls


def sample(device, dtype, **options):
    standard = {"width": 1153, "hidden": 16, "biased": False, "weighted": False}
    return HEAD.sample(Maker(device, dtype), **{**standard, **options})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weighted": True, "reduction": "sum", "logit_scale": 0.5, "ignore_index": 3},
        {"seq": 12, "memory_budget": 2**15},
        {"seq": 12, "memory_budget": 2**12},
        {"width": 70000, "seq": 2},
    ],
    ids=["plain", "options", "blocks", "slabs", "long rows"],
)
def test_meets_the_error_bound(options, dtype, device):
    check(HEAD, sample(device, dtype, **options), wanted=WANTED)


def test_frozen_head(dtype, device):
    check(HEAD, sample(device, dtype), wanted=["x"])


@pytest.mark.parametrize("offset", [0.0, -300.0, 300.0])
@pytest.mark.parametrize("spread", [8.0, 16.0, 128.0])
def test_targets_far_from_the_greatest_logit(spread, offset, dtype, device):
    """Past 40 below it a row is passed over again, and below -40 its greatest is found first."""
    arguments = sample(device, dtype, biased=True)
    # Few digits, so that the logits themselves are exact in fp32 and any error is the kernel's.
    for name, size in (("x", spread), ("weight", 1.0)):
        arguments[name] = (arguments[name] * 16).round() / 16 * size
    arguments["bias"] = torch.full_like(arguments["bias"], offset)
    check(HEAD, arguments, wanted=WANTED)


def test_masked_classes_and_confident_rows(dtype, device):
    arguments = sample(device, dtype, biased=True)
    arguments["target"].clamp_(max=5)
    arguments["bias"][5], arguments["bias"][600:] = 12.0, float("-inf")
    values = check(HEAD, arguments, wanted=WANTED)
    assert not values["gradient of weight"][600:].any()


def test_every_label_ignored(dtype, device):
    arguments = sample(device, dtype)
    arguments["target"].fill_(-100)
    assert not any(value.any() for value in check(HEAD, arguments, wanted=WANTED).values())
