"""Every op under torch.compile(fullgraph=True). Ops share graphs, as Inductor is slow to start."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

from tests.support.checks import as_tuple, floating, judge, run, with_grad
from tests.support.inputs import Maker
from tests.support.op_table import GROUPS, each_op

# Dynamo gives equal sizes one symbol, so the first two differ from every other size in a sample.
SIZES = [(7, 9), (3, 5), (2, 16)]


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("group", GROUPS)
def test_inductor_meets_the_error_bound_in_one_graph(group, dynamic, kernels, device):
    ops = GROUPS[group]
    functions = [op.function for op in ops]
    counter = CompileCounterWithBackend("inductor")

    @torch.compile(backend=counter, fullgraph=True, dynamic=dynamic)
    def all_ops(samples):
        return [as_tuple(function(**samples[i])) for i, function in enumerate(functions)]

    counts = set()
    for batch, seq in SIZES if dynamic else [(2, 5)]:
        makers = [Maker(device, layouts=["heads" if op.rotary else "contiguous"]) for op in ops]
        samples = [with_grad(op.sample(m, batch, seq)) for op, m in zip(ops, makers, strict=True)]
        results = all_ops(samples)
        upstream = [Maker(device, seed=1).upstream(ys) for ys in results]
        pairs = zip(tree_leaves(results), tree_leaves(upstream), strict=True)
        torch.autograd.backward(
            *zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        )
        for op, arguments, ys, gradients in zip(ops, samples, results, upstream, strict=True):
            values = {f"result {i}": y for i, y in enumerate(ys)}
            values.update({f"gradient of {n}": arguments[n].grad for n in floating(arguments)})
            judge(op, arguments, gradients, values)
        counts.add(counter.frame_count)
    # The first call may count twice: Dynamo starts again when it has to fix a float's value.
    assert counts in ({1}, {2})


@each_op()
def test_automatic_dynamic_shapes_recompile_once(op, reference):
    """By default Dynamo starts static, and makes a size dynamic when it first changes."""
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda **a: op.raw(**a), backend=counter, fullgraph=True)
    for batch, seq in [(2, 5), *SIZES, (33, 257)]:
        arguments = op.sample(Maker("cpu"), batch, seq, **op.variant(1))
        torch.testing.assert_close(run(compiled, arguments), run(op.function, arguments))
    assert counter.frame_count == 2
