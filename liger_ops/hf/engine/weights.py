"""A module's own weights and their shapes, wherever FSDP or ZeRO-3 has put them."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from torch_library_defs.core.torch_internals import FLAT_PARAMETER, flattened_shapes, own_parameters

# The shapes of the weights that FSDP1 has flattened, which only its wrapper knows.
_flattened: WeakKeyDictionary[nn.Module, dict[str, torch.Size]] = WeakKeyDictionary()


def note_flattened(model: nn.Module) -> None:
    """Call this before `full_shape`, with a module that holds any wrappers of FSDP1."""
    for wrapper in model.modules():
        for module, name, shape in flattened_shapes(wrapper):
            _flattened.setdefault(module, {})[name] = shape


def own_weights(module: nn.Module) -> dict[str, Tensor]:
    """Parameters, and tensor attributes, since FSDP1 turns the first into the second."""
    found = {**dict(own_parameters(module).items()), **vars(module)}
    return {k: v for k, v in found.items() if isinstance(v, Tensor) and k != FLAT_PARAMETER}


def full_shape(module: nn.Module, name: str, tensor: Tensor) -> torch.Size:
    """The shape that the weight has while the module runs."""
    # ZeRO-3 empties a parameter and keeps its shape in this attribute.
    shape = getattr(tensor, "ds_shape", tensor.shape)
    return torch.Size(_flattened.get(module, {}).get(name, shape))
