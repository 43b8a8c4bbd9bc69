"""The losses. Here `width` is the number of classes."""

import torch
import torch.nn.functional as F

from tests.support.inputs import BF16, F16, F32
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

OPTIONS = {
    "width": (40, 7, 1153),
    "weighted": (True, False),
    "ignore_index": (-100, -100, 3),
    "reduction": ("mean", "none", "sum", "mean"),
    "label_smoothing": (0.0, 0.0, 0.1, 0.2, 1.0),
    "softcap": (None, 3.0, None),
    "lse_square_scale": (0.0, 0.0, 0.0, 0.05, 0.01),
}
BAD = (
    Bad("target", narrower),
    Bad("target", as_floats, TypeError),
    Bad("weight", narrower),
    Bad("reduction", "batchmean"),
    Bad("label_smoothing", 1.5),
    Bad("softcap", 0.0),
)
ALL_TERMS = dict(label_smoothing=0.1, softcap=3.0, lse_square_scale=0.01)
COSTLIEST = dict(ALL_TERMS, width=20001, lse_square_scale=0.1)
# The loss head takes its one-pass kernel only without class weights or a trained bias.
ONE_PASS = dict(weighted=False, biased=False)


def divide(total, count):
    """A mean that is 0, with zero gradients, when nothing was counted."""
    return total / torch.where(count == 0, 1, count) * (count != 0)


def tvd(p, q, shift_labels=None, reduction="batchmean", ignore_index=-100):
    kept = torch.ones(len(p), dtype=torch.bool, device=p.device)
    if shift_labels is not None:
        kept = shift_labels != ignore_index
    distance = torch.where(kept[:, None], 0.5 * (upcast(p) - upcast(q)).abs(), 0)
    if reduction == "none":
        return distance
    if reduction == "sum":
        return distance.sum()
    return divide(distance.sum(), kept.sum() * (p.shape[1] if reduction == "mean" else 1))


def _sample_tvd(maker, batch, seq, width, labelled, ignore_index, **options):
    rows = batch * seq
    p = maker.place(maker.randn(rows, width).softmax(-1), maker.dtype)
    q = maker.place(maker.randn(rows, width).softmax(-1), maker.param_dtype)
    labels = maker.indices(rows, size=width, ignore_index=ignore_index) if labelled else None
    return dict(p=p, q=q, shift_labels=labels, ignore_index=ignore_index, **options)


def _all_reduces_of_tvd(arguments, sharding, trains_class_weights):
    """The loss, and for a mean over labelled rows their count, in forward and in backward."""
    if arguments["reduction"] in ("none", "sum"):
        return int(arguments["reduction"] == "sum")
    return 3 if sharding == "batch" and arguments["shift_labels"] is not None else 1


TVD = OpRecord(
    formula=tvd,
    build=_sample_tvd,
    options={
        "width": (40, 7, 1153),
        "labelled": (True, True, False),
        "reduction": ("batchmean", "none", "sum", "mean"),
        "ignore_index": (-100, 3),
    },
    per_token=("p", "q", "shift_labels"),
    bad=(
        Bad("q", narrower),
        Bad("p", as_integers, TypeError),
        Bad("shift_labels", narrower),
        Bad("reduction", "max"),
    ),
    schemas="""
        tvd(Tensor p, Tensor q, Tensor? shift_labels=None, str reduction="batchmean",
            SymInt ignore_index=-100) -> Tensor
        tvd_backward(Tensor grad, int needs, Tensor p, Tensor q, Tensor? shift_labels=None,
            str reduction="batchmean", SymInt ignore_index=-100) -> (Tensor?, Tensor?)
        tvd_signs(Tensor p, Tensor q, Tensor? shift_labels, str reduction, SymInt ignore_index)
            -> (Tensor, Tensor)
        tvd_signs_backward(Tensor grad, int needs, Tensor signs, Tensor p, Tensor q,
            Tensor? shift_labels, str reduction, SymInt ignore_index) -> (Tensor?, Tensor?)
    """,
    shardings={"batch": {"p": 0, "q": 0, "shift_labels": 0}, "columns": {"p": 1, "q": 1}},
    odd_shapes=(
        OddShape(BF16, "contiguous", 3, 7, width=7, reduction="none"),
        OddShape(F32, "unaligned", 1, 5, width=50257),
        OddShape(BF16, "unaligned", 1, 5, width=2056),
    ),
    many_tiles=(dict(seq=7, width=5000),),
    ahead_of_time=(dict(width=1153),),
    full_tiles=(dict(width=4096, reduction="none"),),
    rowwise=False,
    labels="shift_labels",
    may_save=lambda tensor, arguments: 4 * tensor.nbytes == arguments["p"].numel(),
    vmap_loops=True,  # It reduces inside its kernel.
    may_be_plain=("shift_labels",),
    all_reduces=_all_reduces_of_tvd,
)


def cross_entropy(
    logits,
    target,
    weight=None,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    softcap=None,
    lse_square_scale=0.0,
):
    # Spelled out, since F.cross_entropy has no gradient for class weights.
    z = upcast(logits)
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    kept = target != ignore_index
    classes = torch.where(kept, target, 0).long()
    weight = z.new_ones(z.shape[-1]) if weight is None else weight.to(z.dtype)
    nll = -torch.log_softmax(z, -1)
    loss = weight[classes] * nll.gather(-1, classes[..., None])[..., 0]
    if label_smoothing:
        loss = (1 - label_smoothing) * loss + label_smoothing * (nll * weight).mean(-1)
    loss = torch.where(kept, loss, 0)
    z_loss = torch.where(kept, lse_square_scale * torch.logsumexp(z, -1) ** 2, 0)
    if reduction == "none":
        return loss + z_loss
    if reduction == "sum":
        return loss.sum() + z_loss.sum()
    return divide(loss.sum(), (weight[classes] * kept).sum()) + divide(z_loss.sum(), kept.sum())


def _class_weights(maker, classes, present):
    return maker.place(0.5 + maker.randn(classes).abs(), maker.param_dtype) if present else None


def _sample_cross_entropy(maker, batch, seq, width, weighted, **options):
    return dict(
        logits=maker.activation(batch, seq, width, std=2.0),
        target=maker.indices(batch, seq, size=width, ignore_index=options["ignore_index"]),
        weight=_class_weights(maker, width, weighted),
        **options,
    )


def _is_row_statistics(tensor, arguments):
    return tensor.numel() <= 3 * arguments["target"].numel()


def _all_reduces_of_cross_entropy(class_weights):
    def count(arguments, sharding, trains_class_weights):
        """The loss, and for a mean what it is divided by."""
        if arguments["reduction"] in ("none", "sum"):
            return int(arguments["reduction"] == "sum")
        return 2 if arguments[class_weights] is None else 3 + trains_class_weights

    return count


CROSS_ENTROPY = OpRecord(
    formula=cross_entropy,
    build=_sample_cross_entropy,
    options=OPTIONS,
    per_token=("logits", "target"),
    bad=(*BAD, Bad("logits", as_integers, TypeError)),
    schemas="""
        cross_entropy(Tensor logits, Tensor target, Tensor? weight=None, SymInt ignore_index=-100,
            str reduction="mean", float label_smoothing=0.0, float? softcap=None,
            float lse_square_scale=0.0) -> Tensor
        cross_entropy_rows(Tensor logits, Tensor target, Tensor? weight, SymInt ignore_index,
            float label_smoothing, float? softcap) -> (Tensor, Tensor, Tensor)
        cross_entropy_rows_backward(Tensor grad_losses, Tensor? grad_lse, int needs, Tensor lse,
            Tensor lse_low, Tensor logits, Tensor target, Tensor? weight, SymInt ignore_index,
            float label_smoothing, float? softcap) -> (Tensor?, Tensor?)
    """,
    shardings=by_token("logits", "target"),
    odd_shapes=(
        OddShape(F32, "shifted", 3, 7, width=7, reduction="none", **ALL_TERMS),
        OddShape(BF16, "contiguous", 1, 5, width=50257, weighted=False),
        OddShape(F16, "unaligned", 1, 5, width=20000, **ALL_TERMS),
    ),
    many_tiles=(dict(ALL_TERMS, seq=7, width=20001),),
    full_tiles=(COSTLIEST,),
    rowwise=False,
    indices="target",
    labels="target",
    class_weights="weight",
    may_save=_is_row_statistics,
    may_be_plain=("target", "weight"),
    all_reduces=_all_reduces_of_cross_entropy("weight"),
)


def fused_linear_cross_entropy(
    x, weight, target, bias=None, ce_weight=None, logit_scale=1.0, **options
):
    options = {n: v for n, v in options.items() if n not in ("memory_budget", "skip_ignored")}
    return cross_entropy(logit_scale * F.linear(x, weight, bias), target, ce_weight, **options)


def sample_head(maker, batch, seq, width, hidden):
    x, std = maker.activation(batch, seq, hidden), hidden**-0.5
    weight = maker.activation(width, hidden, std=std)
    if weight.stride(0) == 0:  # With equal rows, the gradient of x is only rounding error.
        weight = weight + maker.activation(width * hidden, std=std).view(width, hidden)
    return x, weight


def _sample_fused_linear_cross_entropy(
    maker, batch, seq, width, hidden, biased, weighted, **options
):
    x, weight = sample_head(maker, batch, seq, width, hidden)
    return dict(
        x=x,
        weight=weight,
        target=maker.indices(batch, seq, size=width, ignore_index=options["ignore_index"]),
        bias=maker.activation(width) if biased else None,
        ce_weight=_class_weights(maker, width, weighted),
        **options,
    )


def is_left_by_a_head(tensor, arguments):
    """Beside its rows' statistics, a head saves the gradients that it found, or logits that fit."""
    inputs = [x for x in arguments.values() if torch.is_tensor(x)]
    shapes = {x.shape for x in (*inputs, arguments["x"].flatten(0, 1))}
    tokens = arguments["x"].shape[:-1].numel()
    are_logits = tensor.dim() == 1 and tensor[2:].nbytes <= arguments["memory_budget"]
    return tensor.numel() <= 8 * tokens or tensor.shape in shapes or are_logits


FUSED_LINEAR_CROSS_ENTROPY = OpRecord(
    formula=fused_linear_cross_entropy,
    build=_sample_fused_linear_cross_entropy,
    options=dict(
        OPTIONS,
        hidden=(16, 9),
        biased=(True, True, False),
        logit_scale=(1.0, 0.5, 1.0, 1.7),
        memory_budget=(2**30, 2**30, 2**13),
        skip_ignored=(False, True),
    ),
    per_token=("x", "target"),
    bad=(*BAD, Bad("bias", narrower), Bad("ce_weight", narrower), Bad("memory_budget", 0)),
    schemas="""
        fused_linear_cross_entropy(Tensor x, Tensor weight, Tensor target, Tensor? bias=None,
            Tensor? ce_weight=None, SymInt ignore_index=-100, str reduction="mean",
            float label_smoothing=0.0, float? softcap=None, float lse_square_scale=0.0,
            float logit_scale=1.0, SymInt memory_budget=1073741824, bool skip_ignored=False)
            -> Tensor
        linear_cross_entropy_rows(Tensor x, Tensor weight, Tensor target, Tensor? bias,
            Tensor? ce_weight, SymInt ignore_index, float label_smoothing, float? softcap,
            float logit_scale, SymInt memory_budget, int predict=0, bool skip_ignored=False)
            -> (Tensor, Tensor, Tensor, Tensor?)
        linear_cross_entropy_rows_backward(Tensor grad_losses, Tensor? grad_lse, int needs,
            Tensor lse, Tensor lse_low, Tensor x, Tensor weight, Tensor target, Tensor? bias,
            Tensor? ce_weight, SymInt ignore_index, float label_smoothing, float? softcap,
            float logit_scale, SymInt memory_budget, bool skip_ignored=False,
            Tensor? built_logits=None) -> (Tensor?, Tensor?, Tensor?, Tensor?)
        linear_cross_entropy_early(int needs, Tensor x, Tensor weight, Tensor target, Tensor? bias,
            Tensor? ce_weight, SymInt ignore_index, float label_smoothing, float? softcap,
            float logit_scale, SymInt memory_budget, int predict=0, bool skip_ignored=False)
            -> (Tensor, Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)
        linear_cross_entropy_slab(SymInt first_class, SymInt classes, Tensor x, Tensor weight,
            Tensor target, Tensor? bias, Tensor? ce_weight, SymInt ignore_index,
            float label_smoothing, float? softcap, float logit_scale, SymInt memory_budget,
            int predict=0, bool skip_ignored=False)
            -> (Tensor, Tensor, Tensor, Tensor, Tensor?, Tensor?)
        linear_cross_entropy_slab_backward(Tensor grad_losses, Tensor? grad_lse, int needs,
            Tensor lse, Tensor lse_low, SymInt first_class, SymInt classes, Tensor x, Tensor weight,
            Tensor target, Tensor? bias, Tensor? ce_weight, SymInt ignore_index,
            float label_smoothing, float? softcap, float logit_scale, SymInt memory_budget,
            bool skip_ignored=False) -> (Tensor?, Tensor?, Tensor?, Tensor?)
        linear_cross_entropy_total(int needs, Tensor loss_scale, Tensor z_scale,
            float lse_square_scale, Tensor x, Tensor weight, Tensor target, Tensor? bias,
            Tensor? ce_weight, SymInt ignore_index, float label_smoothing, float? softcap,
            float logit_scale, SymInt memory_budget, int predict=0, bool skip_ignored=False)
            -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?)
        rescale(Tensor x, Tensor factor) -> Tensor
    """,
    shardings={**by_token("x", "target"), "vocabulary": {"weight": 0, "bias": 0}},
    odd_shapes=(
        OddShape(BF16, "contiguous", 1, 7, width=50257, weighted=False),
        OddShape(BF16, "contiguous", 1, 7, width=1160),
        # The scale spreads the logits enough for the one-pass kernel's rare branches.
        OddShape(F32, "contiguous", 1, 7, width=50257, logit_scale=40.0, **ONE_PASS),
        OddShape(
            F16,
            "unaligned",
            3,
            7,
            width=1153,
            hidden=9,
            reduction="none",
            memory_budget=2**15,
            **ALL_TERMS,
        ),
        OddShape(BF16, "unaligned", 3, 7, width=1160, skip_ignored=True),
    ),
    many_tiles=(
        dict(ALL_TERMS, seq=7, width=5003, weighted=False),
        dict(ONE_PASS, seq=7, width=5003),
    ),
    ahead_of_time=(dict(weighted=False), dict(ONE_PASS, width=50257)),
    full_tiles=(dict(COSTLIEST, weighted=False, logit_scale=0.5), dict(ONE_PASS, width=20001)),
    rowwise=False,
    gemm=True,
    rounds_like="x",
    indices="target",
    labels="target",
    class_weights="ce_weight",
    may_save=is_left_by_a_head,
    may_be_plain=("target", "ce_weight"),
    all_reduces=_all_reduces_of_cross_entropy("ce_weight"),
)
