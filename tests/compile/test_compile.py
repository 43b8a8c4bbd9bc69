"""Every op under torch.compile(fullgraph=True). Ops share graphs, as Inductor is slow to start."""

import pytest
import torch
from support.checks import as_tuple, floating, judge, run, with_grad
from support.inputs import Maker
from support.op_table import OP, OPS, each_op
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

# Dynamo gives equal sizes one symbol, so the first two differ from every other size in a sample.
SIZES = [(7, 9), (3, 5), (2, 16)]
FAMILIES = {
    "norms": [op for op in OPS if op.name.endswith("norm")],
    "rotary": [op for op in OPS if op.rotary],
    "losses": [OP["tvd"], OP["cross_entropy"], OP["fused_linear_cross_entropy"]],
}
FAMILIES["others"] = [op for op in OPS if not any(op in ops for ops in FAMILIES.values())]


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("family", FAMILIES)
def test_inductor_meets_the_error_bound_in_one_graph(family, dynamic, kernels, device):
    ops = FAMILIES[family]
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
        torch.autograd.backward(tree_leaves(results), tree_leaves(upstream))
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
    options = {name: values[1] for name, values in op.options.items()}
    for batch, seq in [(2, 5), *SIZES, (33, 257)]:
        arguments = op.sample(Maker("cpu"), batch, seq, **options)
        torch.testing.assert_close(run(compiled, arguments), run(op.function, arguments))
    assert counter.frame_count == 2


@each_op()
def test_export_keeps_the_op(op, reference):
    arguments = op.sample(Maker("cpu"))

    class Model(torch.nn.Module):
        def forward(self, inputs):
            return op.function(**{**arguments, **inputs})

    inputs = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    program = torch.export.export(Model(), (inputs,))
    assert f"torch.ops.liger.{op.name}" in program.graph_module.code
    torch.testing.assert_close(program.module()(inputs), op.function(**arguments))
