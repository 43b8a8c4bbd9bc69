"""How one call of an op is split over a device mesh.

A rule names the axes along which the op's work can be split, by giving each dimension of each
tensor an axis or None. Each dimension of the mesh then splits the axis along which it finds the
first tensor sharded. Tensors that have that axis are sharded along it, and the rest are whole.
A result without it is a partial sum.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torch_library_defs.core.layout import dense_strides
from torch_library_defs.core.op import Signature
from torch_library_defs.core.sharded import replicated

Axes = tuple[str | None, ...]
Arguments = dict[str, Any]

# A plain tensor counts as replicated only where it is usual to make one alike on every rank.
_MAY_BE_PLAIN = {
    *("cos", "sin", "freqs_cis", "indices", "target", "shift_labels", "ce_weight", "class_weight"),
    *("loss_scale", "z_scale", "factor", "cu_seqlens", "padding"),
    # Autograd's zeros for a result that was not used.
    *("grad_q", "grad_k"),
}


def leading(tensor: Tensor, count: int) -> Axes:
    """An axis for each of the first dimensions, and none for the others."""
    return tuple(f"dim {dim}" if dim < count else None for dim in range(tensor.dim()))


class Split:
    """`axes` is in order of precedence. Tensors that it leaves out cannot be split."""

    def __init__(self, name: str, arguments: Arguments, axes: dict[str, Axes]) -> None:
        self.name, self.arguments, self.axes = name, arguments, axes
        self.mesh = next(x.device_mesh for x in arguments.values() if isinstance(x, DTensor))
        for key, value in arguments.items():
            if isinstance(value, DTensor):
                if value.device_mesh != self.mesh:
                    raise ValueError(
                        f"{name}: {key} must be on {self.mesh} with the other tensors, "
                        f"got {value.device_mesh}"
                    )
            elif isinstance(value, Tensor) and key not in _MAY_BE_PLAIN:
                raise TypeError(f"{name}: {key} must be a DTensor like the others, got a plain one")
        coordinate = self.mesh.get_coordinate()
        if coordinate is None:
            raise ValueError(f"{name}: this rank is not in the tensors' mesh, {self.mesh}")
        self.coordinate = coordinate
        self.chosen = [self._choose(mesh_dim) for mesh_dim in range(self.mesh.ndim)]

    def _choose(self, mesh_dim: int) -> str | None:
        for key, axes in self.axes.items():
            tensor = self.arguments.get(key)
            if isinstance(tensor, DTensor):
                placement = tensor.placements[mesh_dim]
                # Not its subclasses, whose shards hold other elements.
                if type(placement) is Shard and axes[placement.dim] is not None:
                    return axes[placement.dim]
        return None

    def placements(self, axes: Axes, summed: bool = False, merged: str = "") -> list[Placement]:
        def along(axis: str | None) -> Placement:
            if axis is None or axis == merged:
                return Replicate()
            if axis in axes:
                return Shard(axes.index(axis))
            return Partial() if summed else Replicate()

        return [along(axis) for axis in self.chosen]

    def local(self, key: str) -> Any:
        if not isinstance(self.arguments[key], Tensor):
            return self.arguments[key]
        value = self.arguments[key]
        wanted = self.placements(self.axes.get(key, ()))
        if not isinstance(value, DTensor):
            if all(placement.is_replicate() for placement in wanted):
                return value
            value = DTensor.from_local(value.detach(), self.mesh, [Replicate()] * self.mesh.ndim)
        if list(value.placements) != wanted:
            # torch 2.11 cannot reshard a tensor that requires grad from below autograd.
            value = value.detach().redistribute(self.mesh, wanted)  # type: ignore[attr-defined]
        return _arrived(value.to_local())

    def locals(self) -> Arguments:
        return {key: self.local(key) for key in self.arguments}

    def start(self, axis: str, size: Any) -> int:
        """Where this rank's part of an axis begins. Shards are cut as by `torch.chunk`."""
        start = 0
        for mesh_dim, chosen in enumerate(self.chosen):
            if chosen == axis:
                step = (size + self.mesh.size(mesh_dim) - 1) // self.mesh.size(mesh_dim)
                skipped = torch.sym_min(step * self.coordinate[mesh_dim], size)
                start, size = start + skipped, torch.sym_min(step, size - skipped)
        return start

    def all_reduce(self, tensor: Tensor, reduction: str, axis: str) -> Tensor:
        """Over the ranks that split an axis."""
        for mesh_dim, chosen in enumerate(self.chosen):
            if chosen == axis:
                tensor = _arrived(collectives.all_reduce(tensor, reduction, (self.mesh, mesh_dim)))
        return tensor

    def result(
        self,
        local: Tensor | None,
        axes: Axes = (),
        shape: Sequence[int] = (),
        order: Sequence[int] | None = None,
        merged: str = "",
    ) -> Tensor | None:
        """`order` is that of the dimensions in memory. Ranks along `merged` already agree."""
        if local is None:
            return None
        if order is None:
            order = range(len(shape))
        elif not local.permute(*order).is_contiguous():
            # Resharding an input loses its order, and views of the result rely on the fake's.
            back = [list(order).index(dim) for dim in range(len(order))]
            local = local.permute(*order).contiguous().permute(back)
        return DTensor.from_local(
            local,
            self.mesh,
            self.placements(axes, True, merged),
            shape=torch.Size(shape),
            stride=tuple(dense_strides(shape, order)),
        )

    def scalar(self, local: Tensor, merged: str = "") -> Tensor:
        """A loss, summed at once: `item()` of a partial sum gives one rank's term in silence."""
        return replicated(self.result(local, merged=merged))

    def like(self, key: str, local: Tensor | None, **options: Any) -> Tensor | None:
        """A result with the shape and the axes of an argument."""
        if local is None:
            return None
        return self.result(local, self.axes.get(key, ()), self.arguments[key].shape, **options)

    def gradient(self, key: str, local: Tensor | None, **options: Any) -> Tensor | None:
        if local is not None and not isinstance(self.arguments[key], DTensor):
            raise TypeError(
                f"{self.name}: {key} must be a DTensor to get a gradient, got a plain tensor"
            )
        return self.like(key, local, **options)


def _arrived(tensor: Tensor) -> Tensor:
    return tensor.wait() if isinstance(tensor, collectives.AsyncCollectiveTensor) else tensor


def _tag_compile_cache() -> None:
    """A graph holds this rank's offsets, and the caches' keys tell ranks apart only by device."""
    tag = f"+liger-rank{torch.distributed.get_rank()}."
    if tag not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += tag


def decompose(op: Any, arguments: Arguments) -> Any:
    """The rule of a composite, which in inference mode reaches DTensor whole."""
    return op.body(*arguments.values())


def register(op: Any, rule: Callable[[Signature, Arguments], Any]) -> None:
    """Has `rule(op, arguments by name)` answer calls with a DTensor, below autograd."""

    def handler(cls: type, func: Any, types: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        # Dynamo calls this on fake tensors before it looks in any cache.
        if torch._guards.active_fake_mode() is not None:
            _tag_compile_cache()
        arguments = dict(zip(op.argument_names, op.checked(tuple(args)), strict=True))
        with torch.no_grad():
            return rule(op, arguments)

    torch.library.register_torch_dispatch(op.overload, DTensor, handler)
