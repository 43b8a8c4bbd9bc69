"""Inference mode, checkpointing, deterministic mode and CUDA graphs made by torch.compile."""

import copy
from functools import partial

import pytest
import torch
from support.checks import as_tuple, assert_identical, record, run, with_grad
from support.inputs import Maker
from support.op_table import OPS, each_op
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from liger_ops.demo.model import CONTEXT, VOCABULARY, Decoder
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
        gradients.append([x.grad for x in arguments.values() if torch.is_tensor(x)])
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


@pytest.mark.gpu
def test_reduce_overhead_replays_every_op(kernels, device):
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_trees import get_manager

    functions = [op.function for op in OPS]

    def all_ops(samples):
        return [as_tuple(function(**samples[i])) for i, function in enumerate(functions)]

    def step(function, seed):
        samples = [with_grad(op.sample(Maker(device, seed=seed))) for op in OPS]
        results = tree_leaves(function(samples))
        leaves = [x for x in tree_leaves(samples) if torch.is_tensor(x) and x.requires_grad]
        gradients = torch.autograd.grad(results, leaves, Maker(device).upstream(results))
        return [x.detach().clone() for x in (*results, *gradients)]

    torch.compiler.reset()
    counters.clear()
    compiled = torch.compile(all_ops, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):  # a warm-up, the recording, and two replays
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(step(compiled, seed), step(all_ops, seed), rtol=1e-4, atol=1e-5)
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert list(get_manager(device.index, create_if_none_exists=False).get_roots())


@pytest.mark.gpu
def test_a_training_loop_in_a_cuda_graph_matches_eager(kernels, device):
    batches = torch.randint(VOCABULARY, (12, 4, CONTEXT + 1), device=device) % 16
    eager = Decoder().to(device)
    graphed = copy.deepcopy(eager)

    def trainer(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(batch):
            optimizer.zero_grad()
            loss = model(batch[:, :-1], batch[:, 1:])
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    expected = list(map(trainer(eager), batches))
    step, side = trainer(graphed), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        actual = list(map(step, batches[:2]))
    torch.cuda.current_stream().wait_stream(side)
    graph, batch = torch.cuda.CUDAGraph(), batches[0].clone()
    with torch.cuda.graph(graph, stream=side):
        loss = step(batch)
    for values in batches[2:]:
        batch.copy_(values)
        graph.replay()
        actual.append(loss.clone())
    assert expected[-1] < expected[0] - 0.5
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-4)
