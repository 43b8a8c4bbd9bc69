"""group_norm. A token is a sample here, and `width` is the positions in each of its channels."""

import torch

from tests.support.inputs import BF16, F16, F32, F64
from tests.support.records.record import Bad, OddShape, OpRecord, as_integers, narrower, upcast


def group_norm(x, num_groups, weight=None, bias=None, eps=1e-5):
    groups = upcast(x).unflatten(1, (num_groups, x.shape[1] // num_groups))
    dims = tuple(range(2, groups.ndim))
    centered = groups - groups.mean(dims, keepdim=True)
    y = centered / torch.sqrt((centered * centered).mean(dims, keepdim=True) + eps)
    y = y.flatten(1, 2).movedim(1, -1)
    if weight is not None:
        y = y * weight
    if bias is not None:
        y = y + bias
    return y.movedim(-1, 1).to(x.dtype)


def _sample(maker, batch, seq, width, grouping, affine, biased, eps, height=None, last=False):
    channels, groups = grouping
    if last:
        x = maker.activation(batch * seq, height or 1, width, channels, mean=0.25).movedim(-1, 1)
    else:
        x = maker.activation(batch * seq, channels, *filter(None, [height]), width, mean=0.25)
    weight = maker.param(channels, mean=1.0, std=0.5) if affine else None
    bias = maker.param(channels) if biased else None
    return dict(x=x, num_groups=groups, weight=weight, bias=bias, eps=eps)


GROUP_NORM = OpRecord(
    formula=group_norm,
    build=_sample,
    options={
        "width": (16, 7, 49, 160),
        "grouping": ((4, 2), (3, 1), (3, 3)),
        "affine": (True,) * 4 + (False,),
        "biased": (True, False),
        "eps": (1e-5, 0.1),
        "height": (None, 2),
        "last": (False, False, True),
    },
    per_token=("x",),
    bad=(
        Bad("x", as_integers, TypeError),
        Bad("x", lambda x: x[0, 0]),
        Bad("num_groups", 3),
        Bad("num_groups", 0),
        Bad("weight", narrower),
        Bad("bias", lambda bias: bias[None]),
    ),
    schemas="""
        group_norm(Tensor x, int num_groups, Tensor? weight=None, Tensor? bias=None,
            float eps=1e-05) -> Tensor
        group_norm_backward(Tensor grad, int needs, Tensor x, int num_groups, Tensor? weight=None,
            Tensor? bias=None, float eps=1e-05) -> (Tensor?, Tensor?, Tensor?)
    """,
    shardings={"batch": {"x": 0}},
    odd_shapes=(
        OddShape(BF16, "shifted", 1, 3, width=49, grouping=(6, 2)),
        OddShape(F16, "contiguous", 1, 1, width=7001, grouping=(6, 1)),
        OddShape(F64, "contiguous", 1, 1, width=4100, grouping=(3, 1)),
        OddShape(F32, "contiguous", 1, 2, width=37, grouping=(70, 7), last=True),
    ),
    many_tiles=(dict(seq=4, width=33), dict(seq=6, width=41, last=True)),
    ahead_of_time=(dict(width=65544), dict(width=64, grouping=(320, 32), last=True)),
    full_tiles=(dict(width=512), dict(width=30000), dict(width=64, grouping=(320, 32), last=True)),
    rowwise=False,
)
