"""Every op in inference mode, under activation checkpointing and in deterministic mode."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.support.checks import (
    as_tuple,
    assert_identical,
    check,
    differentiable,
    floating,
    record,
    run,
    with_grad,
)
from tests.support.inputs import Maker
from tests.support.op_table import each_op
from torch_library_defs.core.op import OPS as DEFINITIONS


@each_op()
def test_inference_mode(op, backend, device):
    expected = as_tuple(op.function(**op.sample(Maker(device))))
    outside = with_grad(op.sample(Maker(device)))
    with torch.inference_mode():
        for arguments in (op.sample(Maker(device)), outside):
            results = as_tuple(op.function(**arguments))
            torch.testing.assert_close(results, expected, rtol=0, atol=0)
            assert not any(y.requires_grad for y in results)


def checkpointed(op, **options):
    def call(**arguments):
        def by_position(*values):
            # The product makes backward need the op's results, and not only what the op saved.
            results = op.function(**dict(zip(arguments, values, strict=True)))
            return tuple(y * y for y in as_tuple(results))

        if not options:
            return by_position(*arguments.values())
        return checkpoint(by_position, *arguments.values(), **options)

    return call


@each_op()
def test_checkpointing(op, backend, device):
    arguments = op.sample(Maker(device))
    expected = run(checkpointed(op), arguments)
    assert_identical(run(checkpointed(op, use_reentrant=False), arguments), expected)


@each_op()
def test_reentrant_checkpointing(op, reference, device):
    gradients = []
    for options in ({}, {"use_reentrant": True}):
        arguments = with_grad(op.sample(Maker(device)))
        sum(y.sum() for y in checkpointed(op, **options)(**arguments)).backward()
        gradients.append([arguments[name].grad for name in floating(arguments)])
    assert all(map(torch.is_tensor, gradients[0]))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("saved", "runs"), [(True, 1), (False, 2)])
@each_op()
def test_selective_checkpointing_obeys_its_policy(op, saved, runs, backend, device, monkeypatch):
    arguments = op.sample(Maker(device))
    expected = run(checkpointed(op), arguments)
    forward = record(op, arguments)[0][0]
    definition = next(found for found in DEFINITIONS if found.overload is forward)
    calls, allocate = [], definition.allocate
    monkeypatch.setattr(definition, "allocate", lambda *args: calls.append(1) or allocate(*args))
    contexts = partial(create_selective_checkpoint_contexts, [forward] if saved else [])
    actual = run(checkpointed(op, use_reentrant=False, context_fn=contexts), arguments)
    assert len(calls) == runs
    assert_identical(actual, expected)


@each_op()
def test_deterministic_mode(op, backend, device, monkeypatch):
    """It also fills new tensors with NaN, which shows any element that a kernel fails to write."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    arguments = op.sample(Maker(device))
    expected = run(op.function, arguments)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = run(op.function, arguments), run(op.function, arguments)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_identical(first, second)
    torch.testing.assert_close(first, expected)


@each_op()
def test_activation_checkpointing_changes_nothing(op, backend, device):
    arguments = op.sample(Maker(device))
    recomputed = run(lambda **a: checkpoint(op.function, use_reentrant=False, **a), arguments)
    assert_identical(recomputed, run(op.function, arguments))


@each_op()
def test_inference_mode_gives_the_same_results(op, backend, device):
    with torch.inference_mode():
        check(op, op.sample(Maker(device)), wanted=[])


@each_op()
@pytest.mark.parametrize("only_first", [False, True])
def test_backward_in_inference_mode_gives_the_same_gradients(op, only_first, backend, device):
    maker = Maker(device)
    arguments = op.sample(maker)
    wanted = list(floating(arguments))[: 1 if only_first else None]
    arguments = with_grad(arguments, wanted)
    results = differentiable(op.function(**arguments))
    upstream = maker.upstream(results)

    def backward():
        inputs, given = [arguments[name] for name in wanted], [g.clone() for g in upstream]
        gradients = torch.autograd.grad(results, inputs, given, retain_graph=True)
        return dict(zip(wanted, gradients, strict=True))

    expected = backward()
    with torch.inference_mode():
        assert_identical(backward(), expected)
