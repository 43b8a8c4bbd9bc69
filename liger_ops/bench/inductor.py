"""Inductor as a peer, in its default mode and with max-autotune."""

from collections.abc import Callable
from typing import Any

import torch

# The peers are timed on the device, where CUDA graphs would only add copies.
MAX_AUTOTUNE = "max-autotune-no-cudagraphs"


def tuned_name(name: str) -> str:
    return f"{name}, max-autotune"


def compiled(
    name: str, function: Callable[..., Any], max_autotune: bool, **options: Any
) -> dict[str, Callable[..., Any]]:
    """The function compiled for static shapes in each mode, by the peer's name."""
    torch.compiler.reset()  # Earlier cases would count towards Dynamo's limit of graphs.
    modes = {name: None, **({tuned_name(name): MAX_AUTOTUNE} if max_autotune else {})}
    return {
        peer: torch.compile(function, dynamic=False, mode=mode, **options)
        for peer, mode in modes.items()
    }
