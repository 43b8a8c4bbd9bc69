"""Modules over the ops. Pickles of the first release name each as `liger_ops.nn.<class>`."""

from .activations import DyT, ReLUSquared, Softmax
from .layers import (
    GEGLUMLP,
    Embedding,
    GatedRMSNorm,
    GroupNorm,
    LayerNorm,
    PolyNorm,
    RMSNorm,
    SwiGLUMLP,
)
from .losses import (
    CrossEntropyLoss,
    DivergenceLoss,
    FusedLinearCrossEntropyLoss,
    FusedLinearDivergenceLoss,
    FusedLinearLogProbs,
    TVDLoss,
)

__all__ = [
    "GEGLUMLP",
    "CrossEntropyLoss",
    "DivergenceLoss",
    "DyT",
    "Embedding",
    "FusedLinearCrossEntropyLoss",
    "FusedLinearDivergenceLoss",
    "FusedLinearLogProbs",
    "GatedRMSNorm",
    "GroupNorm",
    "LayerNorm",
    "PolyNorm",
    "RMSNorm",
    "ReLUSquared",
    "Softmax",
    "SwiGLUMLP",
    "TVDLoss",
]
