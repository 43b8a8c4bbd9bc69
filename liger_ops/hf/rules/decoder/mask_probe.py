"""Finds out whether a `DocumentMask` can stand in for the result of a mask function."""

import inspect
import itertools
from typing import Any

import torch

from ...engine import bindings, probe
from ...engine.twin import TWIN_WINDOW
from ..attention.runtime import MaskInputs, dense_mask
from .call import MaskFunction
from .mask_arguments import read_mask_inputs


def mask_builder(implementation: str) -> Any:
    """The function that transformers' mask functions look up for this kind of attention."""
    # Dynamo in torch 2.11 cannot import from transformers' top level, which is a lazy module.
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    is_probed = implementation in ("sdpa", "eager")
    return ALL_MASK_ATTENTION_FUNCTIONS[implementation] if is_probed else None


def _builds_our_mask(function: MaskFunction, config: Any) -> bool:
    """Compares it with `dense_mask`, with and without padding, packing and an empty cache."""
    from transformers import DynamicCache

    create, window = function.create, TWIN_WINDOW if function.is_sliding else None
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 0], [1, 1, 0, 1, 1, 1, 0, 0]])
    packed = torch.tensor([[0, 1, 0, 1, 2, 3, 4, 0], [5, 6, 7, 8, 9, 11, 12, 12]])
    batch_size, length = mask.shape
    parameters = inspect.signature(create).parameters.values()
    cache_name = next(each.name for each in parameters if "Cache" in str(each.annotation))
    orders = (packed, None) if function.reads_positions else (None,)
    for given, positions, cached in itertools.product((mask, None), orders, (False, True)):
        arguments = {
            "config": config,
            "inputs_embeds": probe.sample(batch_size, length, 1),
            "attention_mask": given,
            "position_ids": positions,
            cache_name: DynamicCache() if cached else None,
        }
        stock = create(**arguments)
        inputs = read_mask_inputs(arguments, False, checks_data=False, causal=function.is_causal)
        ours = dense_mask(inputs, window, length, mask.device)
        if stock is None:  # It stands for a plain mask, which only SDPA can take to be causal.
            dtype = None if function.is_causal else inputs.additive_dtype
            plain = MaskInputs(None, None, dtype, function.is_causal)
            stock = dense_mask(plain, None, length, mask.device)
        if stock.dtype != ours.dtype or not bool((stock == ours).all()):
            return False
    return True


def recognise(create: Any, twin_config: Any) -> MaskFunction | None:
    """None unless `create` is transformers' own code and builds a mask that we know."""
    roots = (create, mask_builder(twin_config._attn_implementation))
    if any(map(bindings.is_foreign, roots)) or bindings.reach(*roots).foreign:
        return None
    for is_sliding, is_causal in ((False, True), (True, True), (False, False)):
        try:
            reads_positions = "position_ids" in inspect.signature(create).parameters
            function = MaskFunction(create, is_sliding, is_causal, reads_positions)
            if _builds_our_mask(function, twin_config):
                return function
        except Exception:  # A function that fails on these arguments is of some other kind.
            return None
    return None
