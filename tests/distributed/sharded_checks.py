"""Running an op on DTensors in a rank, and judging it against the formula on whole tensors."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import liger_ops.distributed  # noqa: F401
from tests.support.checks import as_tuple, floating, run, tensors
from tests.support.inputs import Maker

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def device_type():
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


@functools.cache
def mesh_of(*shape):
    names = ("dp", "tp") if len(shape) == 2 else None
    return init_device_mesh(device_type(), shape or (dist.get_world_size(),), mesh_dim_names=names)


class Traffic(CommDebugMode):
    """Counts collectives. `sent` lists each functional one's name and its input's size."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def __enter__(self):
        super().__enter__()
        # Its hooks on every module would make a patched model run its stock code.
        self.advanced_module_tracker.__exit__()
        return self

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before = self.get_total_counts()
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if self.get_total_counts() > before:
            size = args[0].numel() if isinstance(args[0], torch.Tensor) else None
            self.sent.append((func.name().split("::")[1], size))
        return result


def as_dtensor(x, mesh, placements):
    """A DTensor whose shards keep x's order of dimensions in memory."""
    local = distribute_tensor(x.detach(), mesh, placements, src_data_rank=None).to_local()
    order = sorted(range(x.dim()), key=x.stride, reverse=True)
    local = local.permute(order).contiguous().permute([order.index(d) for d in range(x.dim())])
    return DTensor.from_local(local, mesh, placements, shape=x.shape, stride=x.stride())


def sample(op, index=0, batch=3, seq=5, dtype=torch.float64, layout="contiguous", **options):
    """The op's variant `index`, at one of its first two widths. Two ranks split it unevenly."""
    options = {**op.variant(index), "width": op.options["width"][index % 2], **options}
    return op.sample(Maker("cpu", dtype, layouts=[layout]), batch, seq, **options)


def distribute(op, arguments, shardings, mesh, plain=()):
    """The arguments with every tensor as a DTensor, except those named in `plain`.

    `shardings` has an entry for each dimension of the mesh: the name of one in the op's record,
    or a dict of the dimension to shard in each argument that is not replicated.
    """
    dims = [x if isinstance(x, dict) else op.sharded_dims(x, arguments) for x in shardings]
    placed = {
        name: as_dtensor(x, mesh, [Shard(d[name]) if name in d else Replicate() for d in dims])
        for name, x in tensors(arguments).items()
        if name not in plain
    }
    return {**arguments, **placed}


def gathered(x):
    if not isinstance(x, DTensor):
        return x
    if x.is_complex():  # Not every collective takes complex numbers.
        local, shape = torch.view_as_real(x.to_local().resolve_conj()), (*x.shape, 2)
        strides = torch.empty(shape, device="meta").stride()
        parts = DTensor.from_local(local, x.device_mesh, x.placements, shape=shape, stride=strides)
        return torch.view_as_complex(parts.full_tensor().contiguous() + 0)
    return x.full_tensor()


def assert_close(actual, expected, what, tolerance):
    actual = gathered(actual.detach())
    scale = max(expected.abs().max().item(), 1e-2) if expected.numel() else 1.0
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=tolerance * scale, msg=lambda text: f"{what}: {text}"
    )


def compare(op, arguments, shardings, mesh=None, wanted=None, plain=(), function=None):
    """Asserts that results and gradients are the formula's. Returns them, and the collectives."""
    mesh = mesh or mesh_of()
    wanted = [n for n in floating(arguments) if n not in plain] if wanted is None else wanted
    upstream = Maker(device_type(), seed=1).upstream(as_tuple(op.formula(**arguments)))
    expected = run(op.formula, arguments, upstream, wanted)
    placed = distribute(op, arguments, shardings, mesh, plain)
    for name in wanted:
        placed[name].requires_grad_()
    # A dispatch mode would keep Dynamo from compiling.
    traffic = Traffic()
    with traffic if function is None else torch.enable_grad():
        results = as_tuple((function or op.function)(**placed))
        actual = {f"result {i}": y for i, y in enumerate(results)}
        live = [(y, g) for y, g in zip(results, upstream, strict=True) if y.requires_grad]
        if wanted:
            given = [
                as_dtensor(g, mesh, [Replicate() if p.is_partial() else p for p in y.placements])
                for y, g in live
            ]
            found = torch.autograd.grad([y for y, _ in live], [placed[n] for n in wanted], given)
            actual.update({f"gradient of {n}": g for n, g in zip(wanted, found, strict=True)})
    assert actual.keys() == expected.keys()
    tolerance = max(TOLERANCE.get(x.dtype, 0) for x in tensors(arguments).values())
    shapes = {n: tuple(x.shape) if torch.is_tensor(x) else x for n, x in arguments.items()}
    for name, value in actual.items():
        assert isinstance(value, DTensor), name
        assert_close(value, expected[name], f"{op.name}{shapes} {shardings}: {name}", tolerance)
    return actual, traffic.sent
