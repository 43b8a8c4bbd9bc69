"""Log-probabilities and divergences. Here `width` is the number of classes."""

import math

import torch
import torch.nn.functional as F

from tests.support.inputs import BF16, F16, F32
from tests.support.records.losses import divide, is_left_by_a_head, sample_head
from tests.support.records.record import (
    Bad,
    OddShape,
    OpRecord,
    as_floats,
    as_integers,
    by_token,
    narrower,
    upcast,
)

SOFTMAX = {
    "width": (40, 7, 1153),
    "ignore_index": (-100, -100, 3),
    "logit_scale": (1.0, 0.5, 1.0, -1.7),
    "softcap": (None, 3.0, None),
    "temperature": (1.0, 2.0, 1.0, 0.7, 1.0),
}
HEAD = {
    "hidden": (16, 9),
    "biased": (True, True, False),
    "memory_budget": (2**30, 2**30, 2**13),
    "skip_ignored": (False, True),
}
COMPARISON = {
    "beta": (0.5, 0.0, 1.0, 0.1, 0.9),
    "reduction": ("mean", "none", "sum", "mean"),
    "labelled": (True, True, True, True, False),
    "teacher_logit_scale": (1.0, 1.5),
    "teacher_softcap": (None, 5.0, None),
}
BAD = (
    Bad("target", narrower),
    Bad("target", as_floats, TypeError),
    Bad("softcap", 0.0),
    Bad("temperature", 0.0),
)
BAD_HEAD = (Bad("weight", narrower), Bad("bias", narrower), Bad("memory_budget", 0))
BAD_COMPARISON = (Bad("beta", 1.5), Bad("reduction", "batchmean"), Bad("teacher_softcap", -1.0))
CAPPED = dict(logit_scale=0.5, softcap=3.0)
BOTH_CAPPED = dict(CAPPED, teacher_logit_scale=1.5, teacher_softcap=5.0)


def _log_softmax(logits, scale, softcap, temperature):
    z = scale * upcast(logits)
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    return torch.log_softmax(z / temperature, -1)


def fused_linear_log_probs(
    x,
    weight,
    target,
    bias=None,
    ignore_index=-100,
    logit_scale=1.0,
    softcap=None,
    temperature=1.0,
    **hints,
):
    logits, kept = F.linear(x, weight, bias), target != ignore_index
    log_probs = _log_softmax(logits, logit_scale, softcap, temperature)
    picked = log_probs.gather(-1, torch.where(kept, target, 0).long()[..., None])[..., 0]
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    predicted = (logit_scale * upcast(logits)).argmax(-1)
    return torch.where(kept, picked, 0), torch.where(kept, entropy, 0), predicted.where(kept, -1)


def _sample_log_probs(maker, batch, seq, width, hidden, biased, **options):
    x, weight = sample_head(maker, batch, seq, width, hidden)
    target = maker.indices(batch, seq, size=width, ignore_index=options["ignore_index"])
    bias = maker.activation(width) if biased else None
    return dict(x=x, weight=weight, target=target, bias=bias, **options)


FUSED_LINEAR_LOG_PROBS = OpRecord(
    formula=fused_linear_log_probs,
    build=_sample_log_probs,
    options={**SOFTMAX, **HEAD, "trains_entropy": (False, False, True)},
    per_token=("x", "target"),
    bad=(*BAD, *BAD_HEAD),
    schemas="""
        fused_linear_log_probs(Tensor x, Tensor weight, Tensor target, Tensor? bias=None,
            SymInt ignore_index=-100, float logit_scale=1.0, float? softcap=None,
            float temperature=1.0, SymInt memory_budget=1073741824, bool skip_ignored=False,
            bool trains_entropy=False) -> (Tensor, Tensor, Tensor)
        linear_log_probs_rows(Tensor x, Tensor weight, Tensor target, Tensor? bias,
            SymInt ignore_index, float logit_scale, float? softcap, SymInt memory_budget,
            bool skip_ignored, SymInt first_class, SymInt? classes, int moments)
            -> (Tensor, Tensor, Tensor, Tensor)
        linear_log_probs_early(int needs, Tensor x, Tensor weight, Tensor target, Tensor? bias,
            SymInt ignore_index, float logit_scale, float? softcap, SymInt memory_budget,
            bool skip_ignored, SymInt first_class, SymInt? classes, int moments)
            -> (Tensor, Tensor, Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)
        linear_log_probs_rows_backward(Tensor grad_log_probs, Tensor? grad_entropy, int needs,
            Tensor stats, Tensor x, Tensor weight, Tensor target, Tensor? bias, SymInt ignore_index,
            float logit_scale, float? softcap, SymInt memory_budget, bool skip_ignored,
            SymInt first_class, SymInt? classes, Tensor? built_logits=None)
            -> (Tensor?, Tensor?, Tensor?)
    """,
    shardings={**by_token("x", "target"), "vocabulary": {"weight": 0, "bias": 0}},
    odd_shapes=(
        OddShape(BF16, "contiguous", 1, 7, width=50257),
        OddShape(F16, "unaligned", 3, 7, width=1153, hidden=9, memory_budget=2**15, **CAPPED),
        OddShape(F32, "shifted", 3, 7, width=7, skip_ignored=True),
    ),
    many_tiles=(dict(CAPPED, seq=7, width=5003),),
    ahead_of_time=(dict(width=50257),),
    full_tiles=(dict(CAPPED, width=20001), dict(CAPPED, width=20008)),
    trained=(None, ["x"]),
    rowwise=False,
    gemm=True,
    rounds_like="x",
    indices="target",
    labels="target",
    may_save=is_left_by_a_head,
    may_be_plain=("target",),
)


def _kl(log_p, log_q):
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def divergence(
    logits,
    teacher_logits,
    target=None,
    beta=0.5,
    temperature=1.0,
    reduction="mean",
    ignore_index=-100,
    logit_scale=1.0,
    teacher_logit_scale=1.0,
    softcap=None,
    teacher_softcap=None,
):
    log_s = _log_softmax(logits, logit_scale, softcap, temperature)
    log_t = _log_softmax(teacher_logits.detach(), teacher_logit_scale, teacher_softcap, temperature)
    if beta in (0, 1):
        values = _kl(log_s, log_t) if beta else _kl(log_t, log_s)
    else:
        log_m = torch.logaddexp(log_s + math.log(1 - beta), log_t + math.log(beta))
        values = beta * _kl(log_t, log_m) + (1 - beta) * _kl(log_s, log_m)
    kept = torch.ones_like(values, dtype=torch.bool) if target is None else target != ignore_index
    values = torch.where(kept, values, 0)
    if reduction == "none":
        return values
    return values.sum() if reduction == "sum" else divide(values.sum(), kept.sum())


def _marks(maker, batch, seq, labelled, ignore_index):
    return maker.indices(batch, seq, size=9, ignore_index=ignore_index) if labelled else None


def _sample_divergence(maker, batch, seq, width, labelled, **options):
    return dict(
        logits=maker.activation(batch, seq, width, std=2.0),
        teacher_logits=maker.param(batch, seq, width, std=2.0),
        target=_marks(maker, batch, seq, labelled, options["ignore_index"]),
        **options,
    )


def _all_reduces(arguments, sharding, trains_class_weights):
    """The loss, and for a mean over marked tokens their count."""
    counts = arguments["reduction"] == "mean" and arguments["target"] is not None
    return (arguments["reduction"] != "none") + counts


DIVERGENCE = OpRecord(
    formula=divergence,
    build=_sample_divergence,
    options={**SOFTMAX, **COMPARISON},
    per_token=("logits", "teacher_logits", "target"),
    bad=(
        *BAD,
        *BAD_COMPARISON,
        Bad("logits", as_integers, TypeError),
        Bad("teacher_logits", narrower),
    ),
    schemas="""
        divergence(Tensor logits, Tensor teacher_logits, Tensor? target=None, float beta=0.5,
            float temperature=1.0, str reduction="mean", SymInt ignore_index=-100,
            float logit_scale=1.0, float teacher_logit_scale=1.0, float? softcap=None,
            float? teacher_softcap=None) -> Tensor
        divergence_rows(Tensor logits, Tensor teacher_logits, Tensor? target, float beta,
            SymInt ignore_index, float logit_scale, float teacher_logit_scale, float? softcap,
            float? teacher_softcap, int normalize) -> (Tensor, Tensor)
        divergence_rows_backward(Tensor grad_divergences, int needs, Tensor stats, Tensor logits,
            Tensor teacher_logits, Tensor? target, float beta, SymInt ignore_index,
            float logit_scale, float teacher_logit_scale, float? softcap, float? teacher_softcap,
            int normalize) -> Tensor?
    """,
    shardings=by_token("logits", "teacher_logits", "target"),
    odd_shapes=(
        OddShape(F32, "shifted", 3, 7, width=7, reduction="none", beta=1.0),
        OddShape(BF16, "contiguous", 1, 5, width=50257),
        OddShape(F16, "unaligned", 1, 5, width=20000, beta=0.0, **BOTH_CAPPED),
    ),
    many_tiles=(dict(seq=7, width=5003),),
    full_tiles=(dict(BOTH_CAPPED, width=20001),),
    rowwise=False,
    labels="target",
    may_save=lambda tensor, arguments: tensor.numel() <= 8 * arguments["logits"][..., 0].numel(),
    may_be_plain=("target",),
    all_reduces=_all_reduces,
)


def fused_linear_divergence(
    x, weight, teacher_x, teacher_weight, target=None, bias=None, teacher_bias=None, **options
):
    options = {n: v for n, v in options.items() if n not in ("memory_budget", "skip_ignored")}
    if teacher_weight is not None:
        teacher_x = F.linear(teacher_x, teacher_weight, teacher_bias)
    return divergence(F.linear(x, weight, bias), teacher_x, target, **options)


def _sample_fused_divergence(maker, batch, seq, width, hidden, biased, labelled, built, **options):
    x, weight = sample_head(maker, batch, seq, width, hidden)
    teacher_x, teacher_weight = sample_head(maker, batch, seq, width, hidden + 8)
    if built:
        teacher_x, teacher_weight = maker.param(batch, seq, width), None
    return dict(
        x=x,
        weight=weight,
        teacher_x=teacher_x,
        teacher_weight=teacher_weight,
        target=_marks(maker, batch, seq, labelled, options["ignore_index"]),
        bias=maker.activation(width) if biased else None,
        teacher_bias=maker.activation(width) if biased and not built else None,
        **options,
    )


def _by_vocabulary(arguments):
    built = {"teacher_x": 2} if arguments["teacher_weight"] is None else {}
    return {"weight": 0, "bias": 0, "teacher_weight": 0, "teacher_bias": 0, **built}


FUSED_LINEAR_DIVERGENCE = OpRecord(
    formula=fused_linear_divergence,
    build=_sample_fused_divergence,
    options={**SOFTMAX, **HEAD, **COMPARISON, "built": (False, False, False, True, False)},
    per_token=("x", "teacher_x", "target"),
    bad=(
        *BAD,
        *BAD_HEAD,
        *BAD_COMPARISON,
        Bad("teacher_x", lambda x: x[:, :-1]),
        Bad("teacher_weight", narrower),
        Bad("teacher_bias", narrower),
    ),
    schemas="""
        fused_linear_divergence(Tensor x, Tensor weight, Tensor teacher_x, Tensor? teacher_weight,
            Tensor? target=None, float beta=0.5, float temperature=1.0, str reduction="mean",
            Tensor? bias=None, Tensor? teacher_bias=None, SymInt ignore_index=-100,
            float logit_scale=1.0, float teacher_logit_scale=1.0, float? softcap=None,
            float? teacher_softcap=None, SymInt memory_budget=1073741824, bool skip_ignored=False)
            -> Tensor
        linear_divergence_rows(Tensor x, Tensor weight, Tensor teacher_x, Tensor? teacher_weight,
            Tensor? bias, Tensor? teacher_bias, Tensor? target, float beta, SymInt ignore_index,
            float logit_scale, float teacher_logit_scale, float? softcap, float? teacher_softcap,
            SymInt memory_budget, bool skip_ignored, Tensor? whole) -> (Tensor, Tensor)
        linear_divergence_early(int needs, Tensor x, Tensor weight, Tensor teacher_x,
            Tensor? teacher_weight, Tensor? bias, Tensor? teacher_bias, Tensor? target, float beta,
            SymInt ignore_index, float logit_scale, float teacher_logit_scale, float? softcap,
            float? teacher_softcap, SymInt memory_budget, bool skip_ignored, Tensor? whole)
            -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)
        linear_divergence_rows_backward(Tensor grad_divergences, int needs, Tensor stats, Tensor x,
            Tensor weight, Tensor teacher_x, Tensor? teacher_weight, Tensor? bias,
            Tensor? teacher_bias, Tensor? target, float beta, SymInt ignore_index,
            float logit_scale, float teacher_logit_scale, float? softcap, float? teacher_softcap,
            SymInt memory_budget, bool skip_ignored) -> (Tensor?, Tensor?, Tensor?)
    """,
    shardings={**by_token("x", "teacher_x", "target"), "vocabulary": _by_vocabulary},
    odd_shapes=(
        OddShape(BF16, "contiguous", 1, 7, width=50257),
        OddShape(F16, "unaligned", 3, 7, width=1153, memory_budget=2**15, beta=1.0, **BOTH_CAPPED),
        OddShape(F32, "shifted", 3, 7, width=7, built=True, skip_ignored=True, beta=0.0),
    ),
    many_tiles=(dict(seq=7, width=5003),),
    full_tiles=(dict(BOTH_CAPPED, width=20001),),
    rowwise=False,
    gemm=True,
    rounds_like="x",
    labels="target",
    may_save=is_left_by_a_head,
    may_be_plain=("target",),
    all_reduces=_all_reduces,
)
