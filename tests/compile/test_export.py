"""Every op under torch.export, also with dynamic shapes and loaded in a fresh process."""

import torch

from tests.support.checks import as_tuple, floating, tensors, with_grad
from tests.support.fresh_process import python
from tests.support.inputs import Maker
from tests.support.op_table import OPS, each_op

LOAD = """
import sys
import torch
import liger_ops

for name, (inputs, expected) in torch.load(f"{sys.argv[1]}/calls.pt").items():
    results = torch.export.load(f"{sys.argv[1]}/{name}.pt2").module()(*inputs)
    leaves = [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(sum(y.sin().sum() for y in results), leaves)
    torch.testing.assert_close([*results, *gradients], expected, rtol=1e-4, atol=1e-5)
    print(name)
"""


class Call(torch.nn.Module):
    def __init__(self, function, arguments):
        super().__init__()
        self.function, self.names = function, list(tensors(arguments))
        self.options = {name: x for name, x in arguments.items() if name not in self.names}

    def forward(self, *inputs):
        return as_tuple(self.function(**dict(zip(self.names, inputs, strict=True)), **self.options))


def test_every_op_exports_with_dynamic_shapes_and_trains_in_a_fresh_process(tmp_path, device):
    calls = {}
    for op in OPS:
        layouts = ["heads" if op.rotary else "contiguous"]
        traced, other = (op.sample(Maker(device, layouts=layouts), *n) for n in [(7, 9), (3, 5)])
        # DYNAMIC makes export fail if tracing fixes the size.
        dynamic = tuple(
            {
                d: torch.export.Dim.DYNAMIC
                for d in range(x.ndim)
                if x.shape[d] != other[name].shape[d]
            }
            for name, x in tensors(traced).items()
        )
        example = tuple(tensors(traced).values())
        program = torch.export.export(Call(op.function, traced), example, dynamic_shapes=(dynamic,))
        assert op.raw.default in [node.target for node in program.graph.nodes]
        torch.export.save(program, tmp_path / f"{op.name}.pt2")

        other = with_grad(other)
        results = as_tuple(op.formula(**other))
        leaves = [other[name] for name in floating(other)]
        gradients = torch.autograd.grad(sum(y.sin().sum() for y in results), leaves)
        calls[op.name] = (list(tensors(other).values()), [*results, *gradients])
    torch.save(calls, tmp_path / "calls.pt")
    printed = python(LOAD, tmp_path, LIGER_OPS_REFERENCE=str(int(device.type == "cpu")))
    assert printed.split() == list(calls)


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
