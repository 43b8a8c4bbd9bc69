"""The losses at the edges of floating point: saturated caps, tiny scales and NaN where ignored."""

import dataclasses
import itertools

import pytest
import torch

from tests.support.checks import assert_identical, check, in_float64, run, runnable, with_grad
from tests.support.inputs import Maker
from tests.support.op_table import OP, each_op
from tests.support.ranks import Ranks
from tests.support.records.losses import ALL_TERMS, ONE_PASS

HEAD = OP["fused_linear_cross_entropy"]
LINEAR = ["x", "weight"]


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("softcap", [2.0, 3.0])
def test_head_with_a_cap_that_most_logits_saturate(softcap, reduction, backend, device):
    for seed in range(4):
        maker = Maker(device, seed=seed)
        arguments = HEAD.sample(maker, softcap=softcap, reduction=reduction, weighted=False)
        arguments["bias"] = 20 * arguments["bias"]
        check(HEAD, arguments)


def test_a_saturated_cap_keeps_the_digits_of_its_slope(backend, device):
    """In fp32, `1 - tanh ** 2` is 0 for half of these classes."""
    arguments = HEAD.sample(Maker(device), softcap=3.0, weighted=False)
    arguments["bias"] = torch.linspace(-55, 55, len(arguments["bias"]), device=device)
    arguments["target"].clamp_(max=0)
    ones = [torch.ones((), device=device)]
    ours = run(HEAD.function, arguments, ones)["gradient of bias"]
    truth = run(HEAD.formula, in_float64(arguments), [ones[0].double()])["gradient of bias"]
    # Beyond these, float64 cancels too.
    inner = arguments["bias"].abs() < 36
    torch.testing.assert_close(ours[inner].double(), truth[inner], rtol=1e-4, atol=0)


def test_a_logit_scale_that_is_zero_in_fp32(backend, device):
    arguments = HEAD.sample(Maker(device), width=1153, logit_scale=1e-50, **ONE_PASS)
    check(HEAD, arguments)


def spoil_ignored_rows(arguments, name, labels="target"):
    """The arguments with NaN and both infinities in every ignored row of one of them."""
    spoilt, ignored = arguments[name].clone(), arguments[labels] == -100
    assert ignored.any() and not ignored.all()
    for column, value in enumerate((torch.nan, torch.inf, -torch.inf)):
        spoilt[..., column].masked_fill_(ignored, value)
    return {**arguments, name: spoilt}


ROUTES = {
    "all terms": (torch.float32, None, ALL_TERMS),
    "blocks": (torch.float32, LINEAR, {"memory_budget": 2**11}),
    "one pass": (torch.float32, LINEAR, dict(ONE_PASS, width=1153)),
    "frozen x": (torch.float32, ["weight"], {"memory_budget": 2**11}),
    "slabs": (torch.bfloat16, LINEAR, {"seq": 9, "hidden": 4, "width": 20, "memory_budget": 2**8}),
}


@pytest.mark.parametrize(
    ("reduction", "skip_ignored"),
    [("mean", False), ("sum", False), ("none", False), ("mean", True), ("none", True)],
)
@pytest.mark.parametrize("route", ROUTES)
def test_ignored_rows_of_x_may_hold_anything(route, reduction, skip_ignored, backend, device):
    dtype, wanted, options = ROUTES[route]
    maker = Maker(device, runnable(dtype, device))
    arguments = HEAD.sample(maker, reduction=reduction, skip_ignored=skip_ignored, **options)
    spoilt = run(HEAD.function, spoil_ignored_rows(arguments, "x"), wanted=wanted)
    assert_identical(spoilt, run(HEAD.function, arguments, wanted=wanted))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_ignored_rows_of_x_do_not_reach_second_derivatives(reduction, backend, device):
    def derivatives(arguments):
        leaves = with_grad(arguments, LINEAR)
        inputs = [leaves[name] for name in LINEAR]
        first = torch.autograd.grad(HEAD.function(**leaves).sum(), inputs, create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), inputs)

    arguments = HEAD.sample(Maker(device), reduction=reduction)
    found = derivatives(spoil_ignored_rows(arguments, "x"))
    torch.testing.assert_close(found, derivatives(arguments), rtol=0, atol=0)


def check_sharded_head_with_spoilt_rows():
    from tests.distributed.sharded_checks import compare

    def fused_linear_cross_entropy(x, target, **rest):
        return HEAD.formula(torch.where(target[..., None] == -100, 0, x), target=target, **rest)

    head = dataclasses.replace(HEAD, formula=fused_linear_cross_entropy)
    routes = itertools.product(("sequence", "vocabulary"), ("mean", "none"), (False, True))
    for sharding, reduction, skip_ignored in routes:
        maker = Maker("cpu", torch.float64)
        arguments = HEAD.sample(maker, reduction=reduction, skip_ignored=skip_ignored)
        compare(head, spoil_ignored_rows(arguments, "x"), [sharding], wanted=LINEAR)


def test_ignored_rows_of_a_sharded_x_may_hold_anything():
    with Ranks(2) as ranks:
        ranks.run(check_sharded_head_with_spoilt_rows)


@each_op("cross_entropy", "tvd")
def test_ignored_rows_of_the_other_losses_may_hold_anything(op, backend, device):
    arguments = op.sample(Maker(device))
    spoilt = spoil_ignored_rows(arguments, op.per_token[0], op.labels)
    assert_identical(run(op.function, spoilt), run(op.function, arguments))


def test_nan_in_a_kept_row_is_not_hidden(backend, device):
    arguments = HEAD.sample(Maker(device))
    arguments["x"][arguments["target"] != -100] = torch.nan
    assert run(HEAD.function, arguments)["gradient of weight"].isnan().all()
