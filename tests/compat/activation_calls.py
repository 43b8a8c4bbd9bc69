"""The calls of softmax, the squared ReLU, the dynamic tanh and the group norm."""

import torch.nn.functional as F

from tests.compat.call import Call
from tests.support.records.dyt import DYT, dyt
from tests.support.records.group_norm import group_norm
from tests.support.records.softmax import softmax


def _x(maker):
    return {"x": maker.activation(2, 5, 64, mean=1.0)}


def _images(maker):
    return {"x": maker.activation(3, 6, 4, 8)}


def _group_inputs(maker):
    return {**_images(maker), "weight": maker.param(6, mean=1.0), "bias": maker.param(6)}


def _relu_squared(x):
    return F.relu(x).square()


def _dyt(x, alpha, gamma, beta=None):
    return dyt(x, alpha, gamma, beta)


def _group_norm(eps):
    return lambda x, weight, bias: group_norm(x, 2, weight, bias, eps)


CALLS = [
    Call("liger_softmax", _x, softmax),
    Call("LigerSoftmaxFunction", _x, softmax),
    Call("LigerSoftmax", _x, softmax, init=()),
    Call("liger_relu_squared", _x, _relu_squared),
    Call("LigerReLUSquaredFunction", _x, _relu_squared),
    Call("LigerReLUSquared", _x, _relu_squared, init=()),
    Call("liger_dyt", DYT.sample, dyt),
    Call("LigerDyTFunction", DYT.sample, dyt),
    Call("LigerDyT", _x, _dyt, init=(64,)),
    Call("LigerDyT", _x, _dyt, init=(64, False, 0.8)),
    Call("liger_group_norm", _group_inputs, _group_norm(0.1), (6, 2, 0.1)),
    Call("LigerGroupNormFunction", _group_inputs, _group_norm(0.1), (6, 2, 0.1)),
    Call("LigerGroupNorm", _images, _group_norm(1e-6), init=(6, 2)),
    Call("LigerGroupNorm", _images, _group_norm(0.1), init=(6, 2, 0.1, True, "zeros")),
]
