"""The little that the definitions know of DTensor, which is too slow to import for everyone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_has_rules = False


def is_sharded(value: Any) -> bool:
    return type(value).__name__ == "DTensor"


def has_rules() -> bool:
    """Whether the ops take DTensors yet."""
    return _has_rules


def register_rule(overload: Any, handler: Any) -> None:
    """Makes the handler, a `__torch_dispatch__` for one op, answer its calls with a DTensor."""
    from torch.distributed.tensor import DTensor

    global _has_rules
    torch.library.register_torch_dispatch(overload, DTensor, handler)
    _has_rules = True


def require_rules(name: str, args: Sequence[Any]) -> None:
    if not _has_rules and any(map(is_sharded, args)):
        raise NotImplementedError(
            f"{name}: got a DTensor; `import liger_ops.distributed` registers the rules for it"
        )


def replicated(tensor: Any) -> Tensor:
    from torch.distributed.tensor import Replicate

    whole = [Replicate()] * tensor.device_mesh.ndim
    return tensor if list(tensor.placements) == whole else tensor.redistribute(placements=whole)
