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


def replicated(tensor: Any) -> Tensor:
    from torch.distributed.tensor import Replicate

    whole = [Replicate()] * tensor.device_mesh.ndim
    return tensor if list(tensor.placements) == whole else tensor.redistribute(placements=whole)


def kept_weight(class_weight: Any, safe_target: Any, kept: Any) -> Tensor:
    """The sum of the kept targets' weights, when the weights or the targets are a DTensor."""
    from torch.distributed.tensor import DTensor

    mesh = (class_weight if is_sharded(class_weight) else safe_target).device_mesh
    class_weight, safe_target, kept = (
        tensor if is_sharded(tensor) else DTensor.from_local(tensor, mesh)
        for tensor in (class_weight, safe_target, kept)
    )
    # Unlike index_select, this needs no flat target, which a sharded sequence could not give.
    picked = F.embedding(safe_target, replicated(class_weight).double()[:, None]).squeeze(-1)
    return replicated((picked * kept).sum()).to(class_weight.dtype)
