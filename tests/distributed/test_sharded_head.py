"""The loss head on DTensors, with its tokens or its vocabulary sharded."""

import pytest
import torch
from torch.distributed.tensor import Partial, Shard

from tests.distributed.sharded_checks import assert_close, compare, distribute, mesh_of, sample
from tests.support.checks import as_tuple, floating, run
from tests.support.op_table import OP
from torch_library_defs.losses.linear_cross_entropy import loss_lse_and_predictions

HEAD = OP["fused_linear_cross_entropy"]


def check_head_options(sharding, indices, dtype=torch.float64):
    """Frozen class weights send a sum or a mean through the op that finds gradients early."""
    for index in indices:
        arguments = sample(HEAD, index, dtype=dtype, memory_budget=2**11 if index % 2 else 2**30)
        trained = [name for name in floating(arguments) if name != "ce_weight"]
        found, sent = compare(HEAD, arguments, [sharding], wanted=trained)
        if sharding == "vocabulary":
            assert sent == [("all_reduce", 15), ("all_reduce", 3 * 15)]
            assert found["gradient of weight"].placements == (Shard(0),)
            assert found["gradient of x"].placements == (Partial(),)
        else:
            scalars = HEAD.all_reduces(arguments, sharding, trains_class_weights=False)
            assert sent == [("all_reduce", 1)] * scalars
            assert found["gradient of weight"].placements == (Partial(),)


@pytest.mark.parametrize("sharding", ["sequence", "vocabulary"])
def test_head_gathers_neither_weight_nor_logits(sharding, two):
    two.run(check_head_options, sharding, range(12))


def test_vocabulary_in_16_bits(two):
    two.run(check_head_options, "vocabulary", (0, 3), torch.bfloat16)
    two.run(check_head_options, "vocabulary", (0, 3), torch.float16, kernels=True)


def check_vocabulary_corners():
    compare(HEAD, sample(HEAD, width=1, label_smoothing=0.1), ["vocabulary"])
    compare(HEAD, sample(HEAD, batch=0), ["vocabulary"], wanted=["x", "weight"])
    masked = sample(HEAD)
    masked["bias"][20:] = -torch.inf
    masked["target"].clamp_(max=19)
    compare(HEAD, masked, ["vocabulary"], wanted=["x", "weight", "bias"])
    # Sequence parallelism: one mesh dimension shards both x and the weight.
    arguments = sample(HEAD, seq=4, weighted=False)
    _, sent = compare(HEAD, arguments, [{"x": 1, "weight": 0, "bias": 0}])
    assert sent == [("all_gather_into_tensor", 3 * 2 * 16), ("all_reduce", 12), ("all_reduce", 36)]


@pytest.mark.parametrize("kernels", [False, True], ids=["reference", "kernels"])
def test_vocabulary_with_empty_or_masked_slabs_and_a_sharded_sequence(kernels, two):
    two.run(check_vocabulary_corners, kernels=kernels)


def check_predictions():
    for scale, width in ((1.0, 7), (-1.0, 7), (1.0, 1)):
        arguments = sample(HEAD, width=width, logit_scale=scale)
        placed = distribute(HEAD, arguments, ["vocabulary"], mesh_of())
        _, lse, predicted = loss_lse_and_predictions(**arguments, predict=True)
        _, found_lse, found = loss_lse_and_predictions(**placed, predict=True)
        assert torch.equal(found.full_tensor(), predicted)
        assert_close(found_lse, lse, "lse", 1e-10)


def test_vocabulary_predictions(two):
    two.run(check_predictions)


def check_memory():
    budget = 2**17
    arguments = sample(HEAD, 3, batch=4, seq=10, width=1024, hidden=4, memory_budget=budget)
    placed = distribute(HEAD, arguments, ["vocabulary"], mesh_of())
    placed["weight"].requires_grad_()
    with torch.profiler.profile(profile_memory=True) as profile:
        HEAD.function(**placed).backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= budget < 4 * 10 * 512 * 8


def test_vocabulary_keeps_to_the_memory_budget(two):
    two.run(check_memory)


LOG_PROBS, DIVERGENCE = OP["fused_linear_log_probs"], OP["fused_linear_divergence"]


def check_token_losses_by_vocabulary():
    """Each exchanges a few numbers for each of the 15 tokens, three times, and nothing else."""
    for op, sizes in ((LOG_PROBS, (2, 5, 1)), (DIVERGENCE, (2, 2, 3))):
        for index in range(5):
            found, sent = compare(op, sample(op, index), ["vocabulary"])
            assert sent == [("all_reduce", 15 * size) for size in sizes]
            assert found["gradient of weight"].placements == (Shard(0),)
        compare(op, sample(op, width=1), ["vocabulary"])
        compare(op, sample(op), ["vocabulary"], wanted=["x"])


def sharded_values(op, arguments):
    """The first result, and the gradient of its sum for x."""
    placed = distribute(op, arguments, ["vocabulary"], mesh_of())
    x = placed["x"].requires_grad_()
    value = as_tuple(op.function(**placed))[0]
    value.sum().backward()
    return value.full_tensor(), x.grad.full_tensor()


def check_token_losses_at_the_extremes():
    def first(**arguments):
        return as_tuple(op.function(**arguments))[0].sum()

    for op, options in (
        (LOG_PROBS, {}),
        *((DIVERGENCE, {"beta": beta}) for beta in (0.0, 0.5, 1.0)),
    ):
        arguments = sample(op, dtype=torch.float32, **options)
        for name in {"bias", "teacher_bias"} & arguments.keys():
            arguments[name][20:] = -torch.inf  # All of the second rank's classes.
        arguments["target"].clamp_(max=0)
        if op is LOG_PROBS:
            arguments["bias"][0] = 40  # The target is near-certain.
        value, gradient = sharded_values(op, arguments)
        expected = run(first, arguments, [torch.ones(())], ["x"])
        torch.testing.assert_close(value.sum(), expected["result 0"], rtol=1e-4, atol=0)
        size = expected["gradient of x"].abs().max()
        torch.testing.assert_close(gradient / size, expected["gradient of x"] / size)
    same = sample(DIVERGENCE, dtype=torch.float32)
    same |= {f"teacher_{name}": same[name] for name in ("x", "weight", "bias")}
    assert not any(each.any() for each in sharded_values(DIVERGENCE, same))


@pytest.mark.parametrize("kernels", [False, True], ids=["reference", "kernels"])
def test_token_losses_with_a_sharded_vocabulary(kernels, two):
    two.run(check_token_losses_by_vocabulary, kernels=kernels)
    two.run(check_token_losses_at_the_extremes, kernels=kernels)
