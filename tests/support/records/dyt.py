"""dyt."""

import torch

from tests.support.records.record import WIDTHS, Bad, OpRecord, as_integers, by_token, narrower


def dyt(x, alpha, weight=None, bias=None):
    y = torch.tanh(alpha.reshape(1) * x)
    if weight is not None:
        y = y * weight
    if bias is not None:
        y = y + bias
    return y.to(x.dtype)


def _sample(maker, batch, seq, width, alpha_shape, affine, biased):
    return dict(
        # Their means keep the sum that is alpha's gradient from cancelling.
        x=maker.activation(batch, seq, width, mean=1.0),
        alpha=maker.param(*alpha_shape, mean=0.5, std=0.1),
        weight=maker.param(width, mean=1.0, std=0.5) if affine else None,
        bias=maker.param(width) if biased else None,
    )


DYT = OpRecord(
    formula=dyt,
    build=_sample,
    options={
        "width": WIDTHS,
        "alpha_shape": ((1,), (1,), ()),
        "affine": (True,) * 4 + (False,),
        "biased": (True, False),
    },
    per_token=("x",),
    bad=(
        Bad("x", as_integers, TypeError),
        Bad("alpha", lambda alpha: alpha.expand(2)),
        Bad("weight", narrower),
        Bad("bias", lambda bias: bias[None]),
    ),
    schemas="""
        dyt(Tensor x, Tensor alpha, Tensor? weight=None, Tensor? bias=None) -> Tensor
        dyt_backward(Tensor grad, int needs, Tensor x, Tensor alpha, Tensor? weight=None,
            Tensor? bias=None) -> (Tensor?, Tensor?, Tensor?, Tensor?)
    """,
    shardings=by_token("x"),
)
