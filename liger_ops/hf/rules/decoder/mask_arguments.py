"""Reads the arguments of transformers' mask functions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine import guards
from ..attention.runtime import MaskInputs

# The arguments of a mask function that are understood, besides a cache under any name.
_MASK_ARGUMENTS = ("config", "inputs_embeds", "attention_mask", "position_ids", "layer_idx")
UNUSUAL_MASK = "the call has a custom mask; pass a [batch, length] mask or position_ids"
DO_WITHOUT = "do without that, or patch with attention=False and unpad=False"


def is_cache(value: Any) -> bool:
    if value is None or isinstance(value, (Tensor, tuple, list, dict, int, float, str)):
        return False
    return hasattr(value, "get_seq_length")


def cache_in(arguments: dict[str, Any]) -> Any:
    for name, value in arguments.items():
        if name not in _MASK_ARGUMENTS and is_cache(value):
            return value
    return None


def _is_empty(cache: Any) -> bool:
    length = cache.get_seq_length()
    # Some caches count in a tensor, which a trace cannot branch on.
    return not (isinstance(length, Tensor) and guards.compiling()) and not length


def why_not_replaced(arguments: dict[str, Any], is_given_cache: bool) -> str:
    """The cause to name for a mask that has to be built after all."""
    cache = cache_in(arguments)
    if cache is not None and not is_given_cache and type(cache).__name__ != "DynamicCache":
        return "the decoder makes a cache of its own kind; pass use_cache=False"
    if cache is not None and not (type(cache).__name__ == "DynamicCache" and _is_empty(cache)):
        return f"the decoder is given a filled or static cache; {DO_WITHOUT}"
    if not getattr(arguments.get("config"), "is_causal", True):
        return f"its attention is not causal; {DO_WITHOUT}"
    return UNUSUAL_MASK


def is_ordinary_mask(arguments: dict[str, Any], is_given_cache: bool) -> bool:
    """Whether the mask depends on nothing but padding and positions."""
    for name, value in arguments.items():
        if value is not None and name not in _MASK_ARGUMENTS and not is_cache(value):
            return False
    cache, embeds = cache_in(arguments), arguments.get("inputs_embeds")
    if cache is not None and type(cache).__name__ != "DynamicCache":
        return False
    if cache is not None and is_given_cache and not _is_empty(cache):
        return False
    if not getattr(arguments.get("config"), "is_causal", True) or not guards.plain_floats(embeds):
        return False
    if embeds is None or embeds.shape[0] == 0 or embeds.shape[1] <= 1:
        return False
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if mask is not None:
        return type(mask) is Tensor and mask.dim() == 2 and mask.shape == embeds.shape[:2]
    return positions is None or (positions.dim() == 2 and positions.shape[1] == embeds.shape[1])


def read_mask_inputs(
    arguments: dict[str, Any], default_positions: bool, checks_data: bool, causal: bool
) -> MaskInputs:
    """Finds the padding or the packing in a mask function's arguments, as transformers does.

    `default_positions` says that the positions just count up. With `checks_data`, this waits for
    the device to see whether the batch really is padded or packed.
    """
    embeds, mask = arguments["inputs_embeds"], arguments.get("attention_mask")
    positions = None if default_positions else arguments.get("position_ids")
    dtype = embeds.dtype if arguments["config"]._attn_implementation == "eager" else None
    if mask is not None:
        real = mask.to(embeds.device, torch.bool)
        return MaskInputs(None if checks_data and real.all() else real, None, dtype, causal)
    if positions is None or cache_in(arguments) is not None:
        return MaskInputs(None, None, dtype, causal)
    restarts = positions.to(embeds.device).diff() != 1
    if checks_data and not restarts.any():
        return MaskInputs(None, None, dtype, causal)
    document_ids = F.pad(restarts, (1, 0)).cumsum(1).expand(embeds.shape[:2])
    return MaskInputs(None, document_ids, dtype, causal)
