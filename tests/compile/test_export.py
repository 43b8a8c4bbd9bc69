"""Exported programs with dynamic shapes, loaded in a fresh process, and warm compile caches."""

import shutil

import pytest
import torch
from support.checks import as_tuple, floating, tensors, with_grad
from support.doc_samples import ROOT
from support.fresh_process import python
from support.inputs import Maker
from support.op_table import OPS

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


TRAIN = """
import torch
import torch._inductor.config
from torch._dynamo.utils import counters
import torch_library_defs

torch._inductor.config.cpp.vec_isa_ok = False
torch.compiler.config.cache_key_tag = "the user's own"
for _ in range(2):
    torch.compiler.reset()
    gate, up = torch.ones(4, requires_grad=True), torch.full((4,), 3.0, requires_grad=True)
    torch.compile(lambda a, b: torch.ops.liger.swiglu(a, b))(gate, up).backward(torch.ones(4))
    print(counters["aot_autograd"]["autograd_cache_hit"], int(gate.grad[0] > up.grad[0]))
"""


def test_a_warm_cache_serves_no_gradient_of_an_older_release(tmp_path, device):
    if device.type != "cpu":
        pytest.skip("the cache's keys do not depend on the device, and the compiles are slow")
    shutil.copytree(ROOT / "torch_library_defs", tmp_path / "torch_library_defs")

    def train():
        cache = str(tmp_path / "cache")
        return python(TRAIN, directory=tmp_path, TORCHINDUCTOR_CACHE_DIR=cache).split()

    # A miss, then a hit: the cache is warm.
    assert train() == ["0", "1", "1", "1"]
    # The "upgrade" changes the formula and no schema: it swaps the two gradients.
    source = tmp_path / "torch_library_defs" / "core" / "gradients.py"
    before = "return in_positions(ctx, positions, found)"
    assert before in source.read_text()
    source.write_text(source.read_text().replace(before, before.replace("found", "found[::-1]")))
    assert train() == ["0", "0", "1", "0"]
