"""Finds the modules that may be mixers. The decoder's probe decides whether that is enough."""

import inspect
from functools import cache
from typing import Any

from ...engine.class_swap import stock_class
from ...engine.plan import Plan
from ..attention.runtime import TAKES_DOCUMENT_MASK
from .runtime import TAKES_PADDED_ROWS, wrap_mixer

# The function of transformers that makes the `[B, S]` mask of a hybrid model's mixers.
PADDING_MASK_FUNCTION = "create_recurrent_attention_mask"


@cache
def _takes_mask(forward: Any) -> bool:
    return any(name.endswith("mask") for name in inspect.signature(forward).parameters)


def add_to(plan: Plan) -> None:
    """Must follow the attention rule. A mixer is the last module that a mask is handed to."""
    forward = plan.stock.forward
    if PADDING_MASK_FUNCTION not in getattr(inspect.unwrap(forward), "__globals__", ()):
        return
    if not _takes_mask(forward) or plan.has_marker(TAKES_DOCUMENT_MASK):
        return
    inner = (module for module in plan.module.modules() if module is not plan.module)
    if not any(_takes_mask(stock_class(module).forward) for module in inner):
        plan.wrap_forward(wrap_mixer)
        plan.add_marker(TAKES_PADDED_ROWS)
