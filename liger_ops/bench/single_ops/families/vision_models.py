"""softmax, dyt and group_norm, at the sizes of vision, diffusion and audio models."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import liger_ops
from liger_ops.bench.single_ops.record import (
    ROWS,
    Case,
    Maker,
    Op,
    Shape,
    passes,
    peer,
)


def _softmax_inputs(make: Maker, shape: Shape) -> list[Any]:
    return [make.leaf(*shape, std=2.0)]


def _softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def _dyt_inputs(make: Maker, shape: Shape) -> list[Any]:
    _, width = shape
    alpha = make.leaf(1, mean=0.5, std=0.01)
    return [make.leaf(*shape), alpha, make.norm_weight(width), make.leaf(width, std=0.1)]


def _dyt(x: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.tanh(alpha * x) * weight + bias


def _group_norm_inputs(make: Maker, shape: Shape) -> list[Any]:
    *sizes, groups = shape
    channels = sizes[1]
    return [make.leaf(*sizes), groups, make.norm_weight(channels), make.leaf(channels, std=0.1)]


def _channels_last_inputs(make: Maker, shape: Shape) -> list[Any]:
    x, *rest = _group_norm_inputs(make, shape)
    return [x.detach().contiguous(memory_format=torch.channels_last).requires_grad_(), *rest]


_liger_group_norm = peer("liger_group_norm", 1e-5)


def _peer_group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor) -> Tensor:
    return _liger_group_norm(x, weight, bias, x.shape[1], groups)


_GROUP_NORM = Op(
    "BATCHxCHANNELSxHEIGHTxWIDTHxGROUPS",
    _group_norm_inputs,
    F.group_norm,
    passes(forward=2, backward=3, elements=lambda shape: math.prod(shape[:-1])),
    liger_kernel=_peer_group_norm,
)

OPS = {
    "softmax": Op(
        ROWS,
        _softmax_inputs,
        _softmax,
        passes(forward=2, backward=3),
        liger_kernel=peer("liger_softmax"),
    ),
    "dyt": Op(
        ROWS, _dyt_inputs, _dyt, passes(forward=2, backward=3), liger_kernel=peer("liger_dyt")
    ),
    "group_norm": _GROUP_NORM,
    "group_norm_channels_last": replace(
        _GROUP_NORM, inputs=_channels_last_inputs, ours=liger_ops.group_norm
    ),
}

SUITES = {
    "vision": [
        # A router's experts, attention's keys in ViT and in a decoder, and two vocabularies.
        Case("softmax", (524288, 128)),
        Case("softmax", (302592, 197)),
        Case("softmax", (16384, 4096)),
        Case("softmax", (4096, 32000)),
        Case("softmax", (2048, 128256)),
        # ViT-B, DiT-XL, and Llama 7B and 70B.
        Case("dyt", (50432, 768)),
        Case("dyt", (32768, 1152)),
        Case("dyt", (16384, 4096)),
        Case("dyt", (8192, 8192)),
        # Stable Diffusion's U-Net and its autoencoder, a ResNet, wav2vec 2.0 and EnCodec.
        Case("group_norm", (8, 320, 64, 64, 32)),
        Case("group_norm", (32, 1280, 16, 16, 32)),
        Case("group_norm", (4, 128, 256, 256, 32)),
        Case("group_norm", (128, 1024, 14, 14, 32)),
        Case("group_norm", (8, 512, 1, 15999, 512)),
        Case("group_norm", (16, 64, 1, 48000, 1)),
        Case("group_norm_channels_last", (8, 320, 64, 64, 32)),
        Case("group_norm_channels_last", (4, 128, 256, 256, 32)),
    ]
}
