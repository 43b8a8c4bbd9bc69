"""Whole steps in CUDA graphs, captured by torch.compile or by hand."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

from liger_ops.demo.model import CONTEXT, VOCABULARY, Decoder
from tests.support.checks import as_tuple, differentiable, with_grad
from tests.support.inputs import Maker
from tests.support.op_table import OPS


@pytest.mark.gpu
def test_reduce_overhead_replays_every_op(kernels, device):
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_trees import get_manager

    functions = [op.function for op in OPS]

    def all_ops(samples):
        return [as_tuple(function(**samples[i])) for i, function in enumerate(functions)]

    def step(function, seed):
        samples = [with_grad(op.sample(Maker(device, seed=seed))) for op in OPS]
        results = differentiable(tree_leaves(function(samples)))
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
