"""The little that the definitions know of DTensor, which is too slow to import for everyone."""

import sys
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor


def is_sharded(value: Any) -> bool:
    return type(value).__name__ == "DTensor"


def require_rules(name: str, args: Sequence[Any]) -> None:
    if any(map(is_sharded, args)) and "liger_ops.distributed" not in sys.modules:
        raise NotImplementedError(
            f"{name}: got a DTensor; `import liger_ops.distributed` registers the rules for it"
        )


def kept_weight(class_weight: Any, safe_target: Any, kept: Any) -> Tensor:
    """The sum of the kept targets' weights, when the weights or the targets are a DTensor."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh = (class_weight if is_sharded(class_weight) else safe_target).device_mesh
    whole = [Replicate()] * mesh.ndim
    class_weight, safe_target, kept = (
        tensor if is_sharded(tensor) else DTensor.from_local(tensor, mesh, whole)
        for tensor in (class_weight, safe_target, kept)
    )
    if list(class_weight.placements) != whole:
        class_weight = class_weight.redistribute(mesh, whole)
    # Unlike index_select, this needs no flat target, which a sharded sequence could not give.
    picked = F.embedding(safe_target, class_weight.double()[:, None]).squeeze(-1)
    return (picked * kept).sum().redistribute(mesh, whole).to(class_weight.dtype)
