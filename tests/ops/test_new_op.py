"""A definition alone gives an op its gradient and its rules. It is made in a process of its own."""

from tests.support.fresh_process import python

DEFINE_AND_USE = """
import torch, torch.distributed as dist
from torch_library_defs.core import checks
from torch_library_defs.core.axes import ELEMENTS, Axes
from torch_library_defs.core.gradients import define_backward
from torch_library_defs.core.layout import empty_like
from torch_library_defs.core.op import Op

shapes = []
cube = Op(
    "cube(Tensor x) -> Tensor",
    check=lambda x: checks.floating("x", x),
    allocate=lambda x: shapes.append(tuple(x.shape)) or empty_like(x),
    reference=lambda x: x**3,
    axes=Axes({"x": ELEMENTS}, results=("x",)),
)
define_backward(cube, wrt=("x",))


def check(function, x):
    (grad,) = torch.autograd.grad(function(x).sum(), x)
    torch.testing.assert_close(grad, 3 * x**2)
    return grad


x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
check(torch.vmap(cube), x)
print(shapes)
check(cube, x)
check(torch.compile(lambda x: cube(x), fullgraph=True, backend="aot_eager"), x)
assert torch.autograd.gradgradcheck(cube, x)

import liger_ops.distributed
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
sharded = distribute_tensor(x.detach(), init_device_mesh("cpu", (1,)), [Shard(1)])
print(check(cube, sharded.requires_grad_()).placements == (Shard(1),))
dist.destroy_process_group()
"""


def test_an_op_with_one_input_needs_only_its_definition():
    assert python(DEFINE_AND_USE, GLOO_SOCKET_IFNAME="lo").splitlines() == ["[(3, 4)]", "True"]
