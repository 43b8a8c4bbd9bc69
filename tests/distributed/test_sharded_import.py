"""DTensor's rules cost nothing until they are needed, and then say how to get them."""

from tests.support.fresh_process import python

WITHOUT_THE_IMPORT = """
import sys, torch, torch.distributed as dist, liger_ops
assert "torch.distributed.tensor" not in sys.modules
norm = torch.nn.RMSNorm(4, eps=1e-6)
liger_ops.patch(norm)
from torch.distributed.tensor import DTensor, distribute_module, init_device_mesh
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
mesh = init_device_mesh("cpu", (1,))
x = DTensor.from_local(torch.ones(2, 4), mesh)
try:
    liger_ops.rms_norm(x)
except NotImplementedError as error:
    print(error)
print(type(distribute_module(norm, mesh)(x).grad_fn).__name__)
dist.destroy_process_group()
"""


def test_the_error_names_the_import_and_a_patched_module_makes_it():
    error, node = python(WITHOUT_THE_IMPORT, GLOO_SOCKET_IFNAME="lo").splitlines()
    assert "`import liger_ops.distributed`" in error
    assert "liger_rms_norm" in node
