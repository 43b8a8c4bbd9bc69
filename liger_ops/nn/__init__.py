"""Modules over the ops. Pickles of the first release name each as `liger_ops.nn.<class>`."""

from .layers import GEGLUMLP, Embedding, LayerNorm, PolyNorm, RMSNorm, SwiGLUMLP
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
    "Embedding",
    "FusedLinearCrossEntropyLoss",
    "FusedLinearDivergenceLoss",
    "FusedLinearLogProbs",
    "LayerNorm",
    "PolyNorm",
    "RMSNorm",
    "SwiGLUMLP",
    "TVDLoss",
]
