"""A warm compile cache must notice that a definition has changed."""

import shutil

import pytest

from tests.support.doc_samples import ROOT
from tests.support.fresh_process import python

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

    # Each of two compiles prints the cache hits so far, and 1 if the gradients are in order.
    assert train() == ["0", "1", "1", "1"]
    # The "upgrade" changes the formula and no schema: it swaps the two gradients.
    source = tmp_path / "torch_library_defs" / "core" / "gradients.py"
    before = "return in_positions(ctx, positions, found)"
    assert before in source.read_text()
    source.write_text(source.read_text().replace(before, before.replace("found", "found[::-1]")))
    assert train() == ["0", "0", "1", "0"]
