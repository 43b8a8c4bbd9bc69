"""The calls of the KL and Jensen-Shannon adapters."""

import math

import torch
import torch.nn.functional as F

from tests.compat.call import Call
from tests.support.op_table import formulas
from tests.support.records.record import upcast

ROWS, CLASSES = 6, 40


def _distribution(maker, log):
    """Its rows do not quite add up to 1, which these adapters must not mend."""
    log_probs = maker.randn(ROWS, CLASSES).log_softmax(-1) - 0.1
    if log:
        return maker.place(log_probs, maker.dtype)
    return maker.place(log_probs.exp() * (torch.arange(CLASSES) % 7 > 0), maker.dtype)


def _labels(maker):
    return maker.indices(ROWS, size=CLASSES, ignore_index=-100)


def _pair(log, labelled=False):
    def tensors(maker):
        pair = {"log_probs": _distribution(maker, True), "teacher": _distribution(maker, log)}
        return {**pair, "labels": _labels(maker)} if labelled else pair

    return tensors


def _head(maker, prefix="", hidden=16):
    weight = maker.activation(CLASSES, hidden, std=hidden**-0.5)
    return {f"{prefix}x": maker.activation(ROWS, hidden), f"{prefix}weight": weight}


def _two_heads(maker):
    return {**_head(maker), **_head(maker, "teacher_", 24), "labels": _labels(maker)}


def _head_and_probs(maker):
    return {**_head(maker), "teacher": _distribution(maker, False), "labels": _labels(maker)}


def _kl(log_probs, probs, eps=1e-10):
    return upcast(probs) * (upcast(probs).clamp(min=eps).log() - upcast(log_probs))


def _kl_of_logs(log_probs, teacher):
    return upcast(teacher).exp() * (upcast(teacher) - upcast(log_probs))


def _jsd(beta):
    def formula(log_s, log_t, labels):
        if beta in (0, 1):
            terms = _kl_of_logs(log_t, log_s) if beta else _kl_of_logs(log_s, log_t)
        else:
            log_m = (upcast(log_s) + math.log1p(-beta)).logaddexp(upcast(log_t) + math.log(beta))
            terms = beta * _kl_of_logs(log_m, log_t) + (1 - beta) * _kl_of_logs(log_m, log_s)
        return terms.sum(-1).mul(labels != -100).sum() / (labels != -100).sum()

    return formula


def _linear_jsd(beta, temperature):
    return lambda *tensors: formulas.fused_linear_divergence(
        *tensors, beta=beta, temperature=temperature
    )


def _linear_kl(divisor, temperature=1.0, eps=1e-10):
    def formula(x, weight, probs, labels):
        log_probs = (upcast(F.linear(x, weight)) / temperature).log_softmax(-1)
        kept = labels != -100
        return _kl(log_probs, probs, eps).sum(-1).mul(kept).sum() / divisor(kept.sum())

    return formula


PROBS, LOGS, LABELLED = _pair(False), _pair(True), _pair(True, labelled=True)
CALLS = [
    Call("LigerKLDivLossFunction", PROBS, lambda *t: _kl(*t).sum() / ROWS),
    Call("LigerKLDivLossFunction", PROBS, lambda *t: _kl(*t, 0.01).sum(), ("sum", False, 0.01)),
    Call("LigerKLDivLossFunction", PROBS, _kl, ("none",)),
    Call("liger_kl_div", LOGS, _kl_of_logs, (True, True, "none", True)),
    Call(
        "LigerKLDIVLoss",
        LOGS,
        lambda *t: _kl_of_logs(*t).mean(),
        init=(1e-10, None, None, "mean", True),
    ),
    Call("LigerJSDFunction", LABELLED, _jsd(0.0), (0.0,)),
    Call("liger_jsd", LABELLED, _jsd(1.0), (1.0,)),
    Call("LigerJSD", LABELLED, _jsd(0.3), init=(0.3,)),
    Call("LigerFusedLinearJSDFunction", _two_heads, _linear_jsd(0.0, 2.0), (0.0, -100, 2.0)),
    Call("liger_fused_linear_jsd", _two_heads, _linear_jsd(0.5, 1.0)),
    Call("LigerFusedLinearJSD", _two_heads, _linear_jsd(0.3, 0.7), init=(0.3, -100, 0.7)),
    Call("LigerFusedLinearKLDivFunction", _head_and_probs, _linear_kl(lambda n: n)),
    Call(
        "liger_fused_linear_kl_div",
        _head_and_probs,
        _linear_kl(lambda n: 1, 2.0, 0.01),
        ("sum", -100, 2.0, 0.01),
    ),
    Call(
        "LigerFusedLinearKLDivLoss",
        _head_and_probs,
        _linear_kl(lambda n: n * CLASSES),
        init=("mean",),
    ),
]
