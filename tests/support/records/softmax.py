"""softmax."""

from tests.support.inputs import BF16, F16, F32
from tests.support.records.record import WIDTHS, Bad, OddShape, OpRecord, as_integers, by_token


def softmax(x):
    return x.softmax(-1)


def _sample(maker, batch, seq, width, std):
    return dict(x=maker.activation(batch, seq, width, std=std))


def _cancelling(truth, upstream):
    """An upstream gradient that is constant along a row leaves x none at all."""
    terms = (truth["result 0"] * upstream[0]).abs()
    return {"gradient of x": terms.mean().item()} if terms.numel() else {}


SOFTMAX = OpRecord(
    formula=softmax,
    build=_sample,
    options={"width": WIDTHS, "std": (1.0, 3.0)},
    per_token=("x",),
    bad=(Bad("x", as_integers, TypeError), Bad("x", lambda x: x[0, 0, 0])),
    schemas="""
        softmax(Tensor x) -> Tensor
        softmax_backward(Tensor grad, Tensor y) -> Tensor
    """,
    shardings=by_token("x"),
    odd_shapes=(
        OddShape(BF16, "unaligned", 3, 37, width=197),
        OddShape(F32, "shifted", 1, 3, width=50257),
        OddShape(F16, "packed", 1, 3, width=32776),
    ),
    many_tiles=(dict(seq=7, width=4100), dict(seq=7, width=33000)),
    # The widest row in one tile, and one that programs share.
    ahead_of_time=(dict(width=32768), dict(width=50257)),
    full_tiles=(dict(width=2048), dict(width=20000)),
    cancelling=_cancelling,
    never_saves=("x",),
    saves_result=0,
)
