"""The rotary position embeddings. Here `width` is the size of a head."""

from functools import partial

import torch

from tests.support.inputs import BF16, F16, F32
from tests.support.records.norms import RMS_OPTIONS, norm_weight, rms_norm
from tests.support.records.record import (
    Bad,
    OddShape,
    OpRecord,
    as_integers,
    narrower,
    upcast,
)

HEAD_OPTIONS = {"width": (16, 6, 80), "heads": ((4, 2), (3, 3), (1, 5))}
ROPE_OPTIONS = dict(
    HEAD_OPTIONS,
    table=("per_sample", "shared", "2d"),
    partial=(False, False, True),
    unsqueeze_dim=(1, 2),
)
BAD = (
    Bad("q", as_integers, TypeError),
    Bad("k", lambda k: k[:1]),
    Bad("sin", lambda sin: sin[..., :-2]),
    Bad("unsqueeze_dim", 3),
)


def _sharded_dims(axis, arguments):
    """A table is sharded with q and k, unless it is broadcast along that axis or longer."""
    heads = arguments.get("unsqueeze_dim", 2)
    dim = {"batch": 0, "heads": heads, "sequence": 3 - heads}[axis]
    dims = {name: dim for name in ("q", "k", "x") if name in arguments}
    size = arguments[next(iter(dims))].shape[dim]
    if axis == "heads":
        return dims
    for name in {"cos", "sin", "freqs_cis"} & arguments.keys():
        table = arguments[name]
        table_dim = table.dim() - (3 if axis == "batch" else 2)
        if table_dim >= 0 and table.shape[table_dim] == size:
            dims[name] = table_dim
    return dims


RotaryRecord = partial(
    OpRecord,
    per_token=("q", "k"),
    shardings={axis: partial(_sharded_dims, axis) for axis in ("batch", "sequence", "heads")},
    full_tiles=(dict(width=512),),
    rowwise=False,
    may_be_plain=("cos", "sin"),
)


def _q_and_k(maker, batch, seq, width, heads, unsqueeze_dim):
    q_shape, k_shape = ((batch, n, seq) if unsqueeze_dim == 1 else (batch, seq, n) for n in heads)
    return {"q": maker.activation(*q_shape, width), "k": maker.activation(*k_shape, width)}


def _table_rows(table, batch, seq):
    return {"per_sample": (batch, seq), "shared": (1, seq), "2d": (seq,)}[table]


def rope_single(x, cos, sin, unsqueeze_dim=1, interleaved=False, deinterleave=False):
    if cos.ndim == 2:
        cos, sin = cos[None], sin[None]
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    width = cos.shape[-1]
    x_rot, x_pass = x[..., :width], x[..., width:]
    if deinterleave:
        x_rot = x_rot.unflatten(-1, (width // 2, 2)).mT.flatten(-2)
    if interleaved:
        rotated = torch.stack([-x_rot[..., 1::2], x_rot[..., 0::2]], -1).flatten(-2)
    else:
        rotated = torch.cat([-x_rot[..., width // 2 :], x_rot[..., : width // 2]], -1)
    return torch.cat([(x_rot * cos + rotated * sin).to(x.dtype), x_pass], -1)


def rope(q, k, cos, sin, unsqueeze_dim=1, interleaved=False, deinterleave=False):
    return tuple(rope_single(x, cos, sin, unsqueeze_dim, interleaved, deinterleave) for x in (q, k))


def _sample_rope(maker, batch, seq, width, heads, table, partial, unsqueeze_dim, **options):
    shape = (*_table_rows(table, batch, seq), max(2, width // 8 * 2) if partial else width)
    qk = _q_and_k(maker, batch, seq, width, heads, unsqueeze_dim)
    # Unlike real tables, these differ in every column, so reading the wrong half shows.
    cos, sin = maker.param(*shape), maker.param(*shape)
    return dict(qk, cos=cos, sin=sin, unsqueeze_dim=unsqueeze_dim, **options)


def _sample_with_pairing(maker, batch, seq, interleaved, deinterleave, **options):
    """The two exclude each other, so `interleaved` gives way."""
    pairing = dict(interleaved=interleaved and not deinterleave, deinterleave=deinterleave)
    return _sample_rope(maker, batch, seq, **pairing, **options)


ROPE = RotaryRecord(
    formula=rope,
    build=_sample_with_pairing,
    options=dict(
        ROPE_OPTIONS, interleaved=(False, False, True, True), deinterleave=(False, True, False)
    ),
    bad=BAD,
    schemas="""
        rope(Tensor q, Tensor k, Tensor cos, Tensor sin, int unsqueeze_dim=1,
            bool interleaved=False, bool deinterleave=False) -> (Tensor, Tensor)
        rope_backward(Tensor grad_q, Tensor grad_k, int needs, Tensor q, Tensor k, Tensor cos,
            Tensor sin, int unsqueeze_dim=1, bool interleaved=False, bool deinterleave=False)
            -> (Tensor?, Tensor?, Tensor?, Tensor?)
    """,
    odd_shapes=(
        OddShape(BF16, "heads", 3, 7, width=80, heads=(7, 3), table="shared"),
        OddShape(F16, "unaligned", 2, 5, width=42, heads=(3, 1), partial=True, unsqueeze_dim=2),
        OddShape(F32, "contiguous", 1, 3, width=200, heads=(71, 1), interleaved=True, table="2d"),
        OddShape(BF16, "packed", 2, 5, width=72, heads=(9, 1), deinterleave=True),
    ),
    many_tiles=(
        dict(seq=13, width=200, heads=(7, 3), partial=True),
        dict(seq=3, width=1030, interleaved=True),
    ),
    ahead_of_time=(dict(deinterleave=True),),
    full_tiles=(
        dict(width=512),
        dict(width=512, interleaved=True),
        dict(width=512, deinterleave=True),
    ),
)


def _sample_rope_single(maker, batch, seq, **options):
    arguments = _sample_with_pairing(maker, batch, seq, **options)
    del arguments["k"]
    return {"x": arguments.pop("q"), **arguments}


ROPE_SINGLE = RotaryRecord(
    formula=rope_single,
    build=_sample_rope_single,
    options=ROPE.options,
    per_token=("x",),
    bad=(
        Bad("x", as_integers, TypeError),
        Bad("x", lambda x: x[0]),
        Bad("cos", lambda cos: cos[:, :-1]),
        *BAD[2:],
    ),
    schemas="""
        rope_single(Tensor x, Tensor cos, Tensor sin, int unsqueeze_dim=1, bool interleaved=False,
            bool deinterleave=False) -> Tensor
        rope_single_backward(Tensor grad, int needs, Tensor x, Tensor cos, Tensor sin,
            int unsqueeze_dim=1, bool interleaved=False, bool deinterleave=False)
            -> (Tensor?, Tensor?, Tensor?)
    """,
    odd_shapes=(
        OddShape(BF16, "heads", 3, 7, width=80, heads=(7, 1), table="shared"),
        OddShape(F16, "unaligned", 2, 5, width=42, partial=True, deinterleave=True),
    ),
    many_tiles=(dict(seq=7, width=1030, deinterleave=True),),
)


def llama4_rope(q, k, freqs_cis):
    real, imag = (
        (freqs_cis.real, freqs_cis.imag) if freqs_cis.is_complex() else freqs_cis.chunk(2, -1)
    )
    if freqs_cis.ndim == 2:
        real, imag = real[None, : q.shape[1]], imag[None, : q.shape[1]]
    real, imag = upcast(real)[:, :, None], upcast(imag)[:, :, None]

    def multiply(x):
        a, b = upcast(x)[..., 0::2], upcast(x)[..., 1::2]
        return torch.stack([a * real - b * imag, a * imag + b * real], -1).flatten(-2).to(x.dtype)

    return multiply(q), multiply(k)


def _sample_llama4_rope(maker, batch, seq, width, heads, table, real):
    rows = {"long": (seq + 3,), "one_row": (1,)}.get(table) or _table_rows(table, batch, seq)
    qk = _q_and_k(maker, batch, seq, width, heads, unsqueeze_dim=2)
    if real:
        return dict(qk, freqs_cis=maker.param(*rows, width))
    values = torch.view_as_complex(maker.randn(*rows, width // 2, 2))
    return dict(
        qk, freqs_cis=maker.place(values, torch.promote_types(maker.dtype, torch.complex64))
    )


LLAMA4_ROPE = RotaryRecord(
    formula=llama4_rope,
    build=_sample_llama4_rope,
    options=dict(
        HEAD_OPTIONS, table=("per_sample", "shared", "2d", "long", "one_row"), real=(False, True)
    ),
    bad=(
        Bad("k", lambda k: k[:1]),
        Bad("freqs_cis", narrower),
        Bad("freqs_cis", lambda f: f[0, :2]),
    ),
    schemas="""
        llama4_rope(Tensor q, Tensor k, Tensor freqs_cis) -> (Tensor, Tensor)
        llama4_rope_backward(Tensor grad_q, Tensor grad_k, int needs, Tensor q, Tensor k,
            Tensor freqs_cis) -> (Tensor?, Tensor?, Tensor?)
    """,
    odd_shapes=(
        OddShape(BF16, "contiguous", 3, 7, width=6, heads=(5, 3), table="long"),
        OddShape(F16, "packed", 3, 5, width=80, real=True, table="one_row"),
    ),
    many_tiles=(dict(seq=33, width=128),),
    may_be_plain=("freqs_cis",),
)


def qwen2vl_mrope(q, k, cos, sin, mrope_section, unsqueeze_dim=1):
    def select(table):
        pieces = table.split([*mrope_section, *mrope_section], -1)
        return torch.cat([piece[i % 3] for i, piece in enumerate(pieces)], -1)

    return rope(q, k, select(cos), select(sin), unsqueeze_dim)


def _sample_qwen2vl_mrope(maker, batch, seq, width, heads, table, unsqueeze_dim):
    shape = (3, *_table_rows(table, batch, seq), width)
    time, height = width // 8, width // 6
    return dict(
        _q_and_k(maker, batch, seq, width, heads, unsqueeze_dim),
        cos=maker.param(*shape),
        sin=maker.param(*shape),
        mrope_section=[time, height, width // 2 - time - height],
        unsqueeze_dim=unsqueeze_dim,
    )


QWEN2VL_MROPE = RotaryRecord(
    formula=qwen2vl_mrope,
    build=_sample_qwen2vl_mrope,
    options=dict(HEAD_OPTIONS, table=("per_sample", "shared"), unsqueeze_dim=(1, 1, 2, 2)),
    bad=(*BAD, Bad("mrope_section", [2, 2, 2]), Bad("mrope_section", [4, 4])),
    schemas="""
        qwen2vl_mrope(Tensor q, Tensor k, Tensor cos, Tensor sin, SymInt[] mrope_section,
            int unsqueeze_dim=1) -> (Tensor, Tensor)
        qwen2vl_mrope_backward(Tensor grad_q, Tensor grad_k, int needs, Tensor q, Tensor k,
            Tensor cos, Tensor sin, SymInt[] mrope_section, int unsqueeze_dim=1)
            -> (Tensor?, Tensor?, Tensor?, Tensor?)
    """,
    odd_shapes=(
        OddShape(BF16, "heads", 3, 7, width=80, heads=(7, 1), table="shared"),
        OddShape(F32, "shifted", 2, 3, width=22, unsqueeze_dim=2),
    ),
    many_tiles=(dict(seq=131, width=80, heads=(7, 1)),),
)


def qk_norm_rope(
    q, k, q_weight, k_weight, cos, sin, eps=1e-6, offset=0.0, casting_mode="llama", unsqueeze_dim=1
):
    q = rms_norm(q, q_weight, eps, offset, casting_mode)
    k = rms_norm(k, k_weight, eps, offset, casting_mode)
    return rope(q, k, cos, sin, unsqueeze_dim)


def _sample_qk_norm_rope(maker, batch, seq, width, **options):
    weights = {"q_weight": norm_weight(maker, width), "k_weight": norm_weight(maker, width)}
    return dict(_sample_rope(maker, batch, seq, width, **options), **weights)


QK_NORM_ROPE = RotaryRecord(
    formula=qk_norm_rope,
    build=_sample_qk_norm_rope,
    options={**ROPE_OPTIONS, **RMS_OPTIONS, "casting_mode": ("llama", "gemma", "none", "llama")},
    bad=(*BAD, Bad("k_weight", narrower), Bad("casting_mode", "qwen")),
    schemas="""
        qk_norm_rope(Tensor q, Tensor k, Tensor? q_weight, Tensor? k_weight, Tensor cos, Tensor sin,
            float eps=1e-06, float offset=0.0, str casting_mode="llama", int unsqueeze_dim=1)
            -> (Tensor, Tensor)
        qk_norm_rope_backward(Tensor grad_q, Tensor grad_k, int needs, Tensor q, Tensor k,
            Tensor? q_weight, Tensor? k_weight, Tensor cos, Tensor sin, float eps=1e-06,
            float offset=0.0, str casting_mode="llama", int unsqueeze_dim=1)
            -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)
    """,
    odd_shapes=(
        OddShape(BF16, "heads", 3, 7, width=80, heads=(7, 3), table="shared"),
        OddShape(F16, "unaligned", 2, 5, width=42, partial=True, casting_mode="gemma"),
        OddShape(BF16, "shifted", 1, 5, width=134, heads=(3, 1)),
        OddShape(F32, "heads", 1, 3, width=1030, heads=(5, 1)),
    ),
    many_tiles=(
        dict(seq=33, width=128, heads=(5, 2)),
        dict(seq=33, width=72, heads=(3, 1)),
        dict(seq=7, width=510, partial=True),
        dict(seq=3, width=1030),
    ),
    full_tiles=(dict(width=512), dict(width=512, partial=True, offset=1.0)),
    rounds_like="q",
)
