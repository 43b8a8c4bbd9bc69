"""How one call of an op is split over a device mesh, from the axes that the op declares.

Each dimension of the mesh splits the axis along which it finds the first tensor sharded. Tensors
that have that axis are sharded along it, and the rest are whole. A result without it is a partial
sum.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torch_library_defs.core import torch_internals
from torch_library_defs.core.axes import Pattern
from torch_library_defs.core.layout import dense_strides
from torch_library_defs.core.op import as_tuple
from torch_library_defs.core.sharded import replicated
from torch_library_defs.core.signature import Arguments, Signature

# For each dimension of a tensor, its axis or None.
DimAxes = tuple[Any, ...]


def _expanded(pattern: Pattern, tensor: Tensor) -> DimAxes:
    """Gives each dimension that a leading `...` stands for an axis of its own."""
    if pattern[:1] != (...,):
        return pattern
    rest = pattern[1:]
    return *(f"dim {dim}" for dim in range(tensor.dim() - len(rest))), *rest


class Split:
    """One call on DTensors: which axis each dimension of the mesh splits, and what follows."""

    def __init__(self, op: Signature, arguments: Arguments) -> None:
        declared = op.axes_of(arguments)
        assert declared is not None
        self.name, self.arguments, self.declared = op.public_name, arguments, declared
        self.axes = {
            key: _expanded(pattern, arguments[key])
            for key, pattern in declared.arguments.items()
            if arguments.get(key) is not None
        }
        self.mesh = next(x.device_mesh for x in arguments.values() if isinstance(x, DTensor))
        for key, value in arguments.items():
            if isinstance(value, DTensor):
                if value.device_mesh != self.mesh:
                    raise ValueError(
                        f"{self.name}: {key} must be on {self.mesh} with the other tensors, "
                        f"got {value.device_mesh}"
                    )
            elif isinstance(value, Tensor) and key not in self.declared.may_be_plain:
                raise TypeError(
                    f"{self.name}: {key} must be a DTensor like the others, got a plain one"
                )
        coordinate = self.mesh.get_coordinate()
        if coordinate is None:
            raise ValueError(f"{self.name}: this rank is not in the tensors' mesh, {self.mesh}")
        self.coordinate = coordinate
        # For each dimension of the mesh, the axis that it splits.
        self.mesh_axes: list[str | None] = [
            self._choose(mesh_dim) for mesh_dim in range(self.mesh.ndim)
        ]

    def _choose(self, mesh_dim: int) -> str | None:
        """The axis that a dimension of the mesh splits."""
        for key, axes in self.axes.items():
            tensor = self.arguments.get(key)
            if isinstance(tensor, DTensor):
                placement = tensor.placements[mesh_dim]
                # Subclasses of Shard, such as a strided one, hold other elements.
                if type(placement) is Shard and axes[placement.dim] is not None:
                    return axes[placement.dim]
        return None

    def placements(self, axes: DimAxes, summed: bool = False, merged: str = "") -> list[Placement]:
        """For a tensor with these axes. Along one that it lacks, a `summed` tensor is partial."""

        def along(axis: str | None) -> Placement:
            if axis is None or axis == merged:
                return Replicate()
            if axis in axes:
                return Shard(axes.index(axis))
            return Partial() if summed else Replicate()

        return [along(axis) for axis in self.mesh_axes]

    def gather_all(self) -> None:
        """Splits no axis after all: every rank gets whole tensors and does all of the work."""
        self.mesh_axes = [None] * self.mesh.ndim

    def local(self, key: str) -> Any:
        """This rank's part of an argument, resharded if need be."""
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
        return torch_internals.waited_for(value.to_local())

    def locals(self) -> Arguments:
        return {key: self.local(key) for key in self.arguments}

    def start(self, axis: str, size: Any) -> int:
        """Where this rank's part of an axis begins. Shards are cut as by `torch.chunk`."""
        start = 0
        for mesh_dim, split_axis in enumerate(self.mesh_axes):
            if split_axis == axis:
                step = (size + self.mesh.size(mesh_dim) - 1) // self.mesh.size(mesh_dim)
                skipped = torch.sym_min(step * self.coordinate[mesh_dim], size)
                start, size = start + skipped, torch.sym_min(step, size - skipped)
        return start

    def all_reduce(self, tensor: Tensor, reduction: str, axis: str) -> Tensor:
        """Reduces over the ranks that split an axis."""
        for mesh_dim, split_axis in enumerate(self.mesh_axes):
            if split_axis == axis:
                tensor = torch_internals.all_reduce(tensor, reduction, self.mesh, mesh_dim)
        return tensor

    def results(
        self, found: Any, merged: str = "", orders: Mapping[Any, Sequence[int]] | None = None
    ) -> Any:
        """The op's local results as DTensors.

        Args:
            merged: an axis whose ranks have already combined the results, but not the gradients.
            orders: for results shaped like the named arguments, their dimensions' order in memory.
        """
        results, gradients = self.declared.results, self.declared.gradients
        wrapped = []
        for at, (like, local) in enumerate(zip(results + gradients, as_tuple(found), strict=True)):
            is_gradient = at >= len(results)
            if local is not None:
                if is_gradient:
                    self._require_dtensor(like)
                order = (orders or {}).get(like)
                local = self._wrap(local, like, "" if is_gradient else merged, order)
            wrapped.append(local)
        return tuple(wrapped) if isinstance(found, tuple) else wrapped[0]

    def _require_dtensor(self, key: Any) -> None:
        if not isinstance(self.arguments[key], DTensor):
            raise TypeError(
                f"{self.name}: {key} must be a DTensor to get a gradient, got a plain tensor"
            )

    def _global_shape(self, local: Tensor, axes: DimAxes) -> list[int]:
        """Each axis has the size that it has in the first argument with it."""
        sizes = {
            axis: size
            for key, own in reversed(self.axes.items())
            for axis, size in zip(own, self.arguments[key].shape, strict=True)
        }
        pairs = zip(axes, local.shape, strict=True)
        return [size if axis is None else sizes[axis] for axis, size in pairs]

    def _wrap(
        self, local: Tensor, like: str | Pattern, merged: str, order: Sequence[int] | None
    ) -> Tensor:
        if isinstance(like, str):
            axes, shape = self.axes.get(like, ()), self.arguments[like].shape
        else:
            axes = _expanded(like, local)
            shape = self._global_shape(local, axes)
        if order is None:
            order, local = range(len(shape)), local.contiguous()
        elif not local.permute(*order).is_contiguous():
            # Resharding an input loses its order, and views of the result rely on the fake's.
            back = [list(order).index(dim) for dim in range(len(order))]
            local = local.permute(*order).contiguous().permute(back)
        result = DTensor.from_local(
            local,
            self.mesh,
            self.placements(axes, True, merged),
            shape=torch.Size(shape),
            stride=tuple(dense_strides(shape, order)),
        )
        # A loss is summed at once: `item()` of a partial sum silently gives one rank's term.
        return replicated(result) if like == () else result
