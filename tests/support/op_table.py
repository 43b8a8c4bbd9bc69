"""One record for each op. The generic tests run over OPS, so a new op needs only a record."""

import dataclasses
from collections.abc import Callable

import pytest
import torch

import liger_ops
from support import formulas
from support.inputs import Maker


@dataclasses.dataclass(frozen=True)
class Bad:
    """A bad call: the standard sample with `argument` replaced by `value`, or by `value(old)`."""

    argument: str
    value: object
    error: type[Exception] = ValueError

    def apply(self, arguments):
        old = arguments.get(self.argument)
        return {**arguments, self.argument: self.value(old) if callable(self.value) else self.value}


@dataclasses.dataclass(frozen=True)
class Op:
    name: str
    # (maker, batch, seq, **options) -> the op's arguments, by name.
    build: Callable[..., dict]
    # The values that tests draw from. The first of each makes the standard sample. Every new
    # width compiles kernels on a GPU, so keep these short.
    options: dict[str, tuple]
    bad: tuple[Bad, ...]
    # Results keep the order of their input's dimensions in memory.
    rotary: bool = False
    # The op holds a GEMM, whose operands share a dtype.
    gemm: bool = False
    # The argument to whose dtype the op may round between its stages. Wider results are no more
    # precise than that.
    rounds_like: str | None = None
    # The argument of a loss that weighs its classes.
    class_weights: str | None = None

    @property
    def function(self):
        return getattr(liger_ops, self.name)

    @property
    def raw(self):
        return getattr(torch.ops.liger, self.name)

    @property
    def formula(self):
        return getattr(formulas, self.name)

    def sample(self, maker: Maker, batch=2, seq=5, **options):
        standard = {name: values[0] for name, values in self.options.items()}
        return self.build(maker, batch, seq, **{**standard, **options})


def _norm_weight(m, width, present=True):
    return m.param(width, mean=1.0, std=0.5) if present else None


def _rms_norm(m, batch, seq, width, affine, **options):
    x = m.activation(batch, seq, width, mean=0.25)
    return dict(x=x, weight=_norm_weight(m, width, affine), **options)


def _fused_add_rms_norm(m, batch, seq, width, **options):
    return dict(_rms_norm(m, batch, seq, width, **options), residual=m.param(batch, seq, width))


def _layer_norm(m, batch, seq, width, affine, shifted, **options):
    bias = m.param(width) if shifted else None
    return dict(_rms_norm(m, batch, seq, width, affine, **options), bias=bias)


def _poly_norm(m, batch, seq, width, bias_shape, **options):
    x = m.activation(batch, seq, width, mean=0.25)
    return dict(x=x, weight=m.param(3, mean=0.5, std=0.25), bias=m.param(*bias_shape), **options)


def _heads(m, batch, seq, width, heads, unsqueeze_dim):
    shapes = [(batch, n, seq) if unsqueeze_dim == 1 else (batch, seq, n) for n in heads]
    return {"q": m.activation(*shapes[0], width), "k": m.activation(*shapes[1], width)}


def _table_rows(table, batch, seq):
    return {"per_sample": (batch, seq), "shared": (1, seq), "2d": (seq,)}[table]


def _rope(m, batch, seq, width, heads, table, partial, unsqueeze_dim, **options):
    # Unlike real tables, these differ in every column, so reading the wrong half shows.
    shape = (*_table_rows(table, batch, seq), max(2, width // 8 * 2) if partial else width)
    qk = _heads(m, batch, seq, width, heads, unsqueeze_dim)
    return dict(
        qk, cos=m.param(*shape), sin=m.param(*shape), unsqueeze_dim=unsqueeze_dim, **options
    )


def _qk_norm_rope(m, batch, seq, width, **options):
    weights = {"q_weight": _norm_weight(m, width), "k_weight": _norm_weight(m, width)}
    return dict(_rope(m, batch, seq, width, **options), **weights)


def _llama4_rope(m, batch, seq, width, heads, table, real):
    rows = {"long": (seq + 3,), "one_row": (1,)}.get(table) or _table_rows(table, batch, seq)
    qk = _heads(m, batch, seq, width, heads, unsqueeze_dim=2)
    if real:
        return dict(qk, freqs_cis=m.param(*rows, width))
    values = torch.view_as_complex(m.randn(*rows, width // 2, 2))
    return dict(qk, freqs_cis=m.place(values, torch.promote_types(m.dtype, torch.complex64)))


def _qwen2vl_mrope(m, batch, seq, width, heads, table, unsqueeze_dim):
    shape = (3, *_table_rows(table, batch, seq), width)
    time, height = width // 8, width // 6
    return dict(
        _heads(m, batch, seq, width, heads, unsqueeze_dim),
        cos=m.param(*shape),
        sin=m.param(*shape),
        mrope_section=[time, height, width // 2 - time - height],
        unsqueeze_dim=unsqueeze_dim,
    )


def _varlen_attention(m, batch, seq, width, heads, sunk, padded, longest=150, **options):
    """Each row holds a short document, an empty one, and then documents of `longest` tokens."""
    tokens, longest = batch * seq, min(seq, longest)
    cuts = [0, longest // 3, *range(longest // 3, seq, longest or 1)]
    offsets = torch.tensor([row * seq + cut for row in range(batch) for cut in cuts] + [tokens])
    row_ends = torch.arange(1, batch + 1) * seq - 1
    padding = {"ends": row_ends, "anywhere": torch.arange(0, tokens, 3)}.get(padded)
    q, k, v = (m.activation(tokens, count, width) for count in (*heads, heads[1]))
    if k.stride(0) == 0:  # With equal keys or values, the gradient of q is only rounding error.
        k, v = (x + m.activation(x.numel()).view(x.shape) for x in (k, v))
    return dict(
        q=q,
        k=k,
        v=v,
        cu_seqlens=m.place(offsets, torch.int32),
        max_seqlen=longest,
        sinks=m.param(heads[0]) if sunk else None,
        padding=None if padding is None or not tokens else m.place(padding, torch.int64),
        **options,
    )


def _gated(m, batch, seq, width, **options):
    shape = (batch, seq, width)
    return dict(gate=m.activation(*shape, std=2.0), up=m.param(*shape), **options)


def _embedding(m, batch, seq, width, rows, index_dtype, **options):
    weight = m.activation(rows, width)
    return dict(
        weight=weight, indices=m.indices(batch, seq, size=rows, dtype=index_dtype), **options
    )


def _tvd(m, batch, seq, width, labelled, ignore_index, **options):
    rows = batch * seq
    p = m.place(m.randn(rows, width).softmax(-1), m.dtype)
    q = m.place(m.randn(rows, width).softmax(-1), m.param_dtype)
    labels = m.indices(rows, size=width, ignore_index=ignore_index) if labelled else None
    return dict(p=p, q=q, shift_labels=labels, ignore_index=ignore_index, **options)


def _class_weights(m, classes, present):
    return m.place(0.5 + m.randn(classes).abs(), m.param_dtype) if present else None


def _cross_entropy(m, batch, seq, width, weighted, **options):
    return dict(
        logits=m.activation(batch, seq, width, std=2.0),
        target=m.indices(batch, seq, size=width, ignore_index=options["ignore_index"]),
        weight=_class_weights(m, width, weighted),
        **options,
    )


def _fused_linear_cross_entropy(m, batch, seq, width, hidden, biased, weighted, **options):
    x, weight = m.activation(batch, seq, hidden), m.activation(width, hidden, std=hidden**-0.5)
    if weight.stride(0) == 0:  # With equal rows, the gradient of x is only rounding error.
        weight = weight + m.activation(width * hidden, std=hidden**-0.5).view(width, hidden)
    return dict(
        x=x,
        weight=weight,
        target=m.indices(batch, seq, size=width, ignore_index=options["ignore_index"]),
        bias=m.activation(width) if biased else None,
        ce_weight=_class_weights(m, width, weighted),
        **options,
    )


def _narrower(x):
    return x[..., :-1]


def _integers(x):
    return x.long()


def _floats(x):
    return x.float()


WIDTHS = (64, 7, 160, 1153)
HEADS = {"width": (16, 6, 80), "heads": ((4, 2), (3, 3), (1, 5))}
ROPE = dict(
    HEADS, table=("per_sample", "shared", "2d"), partial=(False, False, True), unsqueeze_dim=(1, 2)
)
RMS = {"eps": (1e-6, 0.1), "offset": (0.0, 1.0), "casting_mode": ("llama", "gemma", "none")}
LOSS = {
    "width": (40, 7, 1153),
    "weighted": (True, False),
    "ignore_index": (-100, -100, 3),
    "reduction": ("mean", "none", "sum", "mean"),
    "label_smoothing": (0.0, 0.0, 0.1, 0.2, 1.0),
    "softcap": (None, 3.0, None),
    "lse_square_scale": (0.0, 0.0, 0.0, 0.05, 0.01),
}

BAD_RMS = (Bad("x", _integers, TypeError), Bad("weight", _narrower), Bad("casting_mode", "qwen"))
BAD_ROPE = (
    Bad("q", _integers, TypeError),
    Bad("k", lambda k: k[:1]),
    Bad("sin", lambda sin: sin[..., :-2]),
    Bad("unsqueeze_dim", 3),
)
BAD_GATED = (Bad("gate", _integers, TypeError), Bad("up", lambda up: up[:1]))
BAD_LOSS = (
    Bad("target", _narrower),
    Bad("target", _floats, TypeError),
    Bad("weight", _narrower),
    Bad("reduction", "batchmean"),
    Bad("label_smoothing", 1.5),
    Bad("softcap", 0.0),
)

OPS = (
    Op("rms_norm", _rms_norm, dict(RMS, width=WIDTHS, affine=(True,) * 4 + (False,)), BAD_RMS),
    Op(
        "layer_norm",
        _layer_norm,
        {
            "width": WIDTHS,
            "affine": (True, True, False),
            "shifted": (True, False),
            "eps": (1e-5, 0.1),
        },
        (Bad("x", _integers, TypeError), Bad("weight", _narrower), Bad("bias", lambda b: b[None])),
    ),
    Op(
        "poly_norm",
        _poly_norm,
        {"width": WIDTHS, "bias_shape": ((1,), ()), "eps": (1e-6, 1e-6, 0.1)},
        (
            Bad("x", _integers, TypeError),
            Bad("weight", _narrower),
            Bad("bias", lambda b: b.expand(2)),
        ),
    ),
    Op("rope", _rope, dict(ROPE, interleaved=(False, False, True, True)), BAD_ROPE, rotary=True),
    Op(
        "llama4_rope",
        _llama4_rope,
        dict(HEADS, table=("per_sample", "shared", "2d", "long", "one_row"), real=(False, True)),
        (
            Bad("k", lambda k: k[:1]),
            Bad("freqs_cis", _narrower),
            Bad("freqs_cis", lambda f: f[0, :2]),
        ),
        rotary=True,
    ),
    Op(
        "qwen2vl_mrope",
        _qwen2vl_mrope,
        dict(HEADS, table=("per_sample", "shared"), unsqueeze_dim=(1, 1, 2, 2)),
        (*BAD_ROPE, Bad("mrope_section", [2, 2, 2]), Bad("mrope_section", [4, 4])),
        rotary=True,
    ),
    Op(
        "geglu",
        _gated,
        {"width": WIDTHS, "approximate": ("tanh", "none", "none")},
        (*BAD_GATED, Bad("approximate", "sigmoid")),
    ),
    Op("swiglu", _gated, {"width": WIDTHS}, BAD_GATED),
    Op(
        "embedding",
        _embedding,
        {
            "width": WIDTHS,
            "rows": (11, 3),
            "index_dtype": (torch.int64, torch.int64, torch.int32),
            "padding_idx": (None, 1, -1),
        },
        (
            Bad("weight", lambda w: w[0]),
            Bad("indices", _floats, TypeError),
            Bad("padding_idx", 11),
        ),
    ),
    Op(
        "tvd",
        _tvd,
        {
            "width": (40, 7, 1153),
            "labelled": (True, True, False),
            "reduction": ("batchmean", "none", "sum", "mean"),
            "ignore_index": (-100, 3),
        },
        (
            Bad("q", _narrower),
            Bad("p", _integers, TypeError),
            Bad("shift_labels", _narrower),
            Bad("reduction", "max"),
        ),
    ),
    Op(
        "fused_add_rms_norm",
        _fused_add_rms_norm,
        dict(RMS, width=WIDTHS, affine=(True,) * 4 + (False,)),
        (*BAD_RMS, Bad("residual", lambda r: r[:1])),
    ),
    Op(
        "qk_norm_rope",
        _qk_norm_rope,
        dict(ROPE, **{**RMS, "casting_mode": ("llama", "gemma", "none", "llama")}),
        (*BAD_ROPE, Bad("k_weight", _narrower), Bad("casting_mode", "qwen")),
        rotary=True,
        rounds_like="q",
    ),
    Op(
        "cross_entropy",
        _cross_entropy,
        LOSS,
        (*BAD_LOSS, Bad("logits", _integers, TypeError)),
        class_weights="weight",
    ),
    Op(
        "fused_linear_cross_entropy",
        _fused_linear_cross_entropy,
        dict(
            LOSS,
            hidden=(16, 9),
            biased=(True, True, False),
            logit_scale=(1.0, 0.5, 1.0, 1.7),
            memory_budget=(2**30, 2**30, 2**13),
            skip_ignored=(False, True),
        ),
        (*BAD_LOSS, Bad("bias", _narrower), Bad("ce_weight", _narrower), Bad("memory_budget", 0)),
        gemm=True,
        rounds_like="x",
        class_weights="ce_weight",
    ),
    Op(
        "varlen_attention",
        _varlen_attention,
        {
            "width": (16, 8, 64, 6),
            "heads": ((4, 2), (3, 3), (6, 2), (4, 2), (2, 2), (5, 1)),
            "causal": (True, True, True, False, False),
            "window": (None, 2, 3),
            "scale": (None, 0.3),
            "sunk": (True, False, True, False, False),
            "padded": (None, None, "ends", "anywhere", None, "ends"),
        },
        (
            Bad("q", _integers, TypeError),
            Bad("k", _narrower),
            Bad("k", lambda k: k.double(), TypeError),
            Bad("v", lambda v: v[1:]),
            Bad("cu_seqlens", _integers, TypeError),
            Bad("cu_seqlens", lambda offsets: offsets[:0]),
            Bad("max_seqlen", -1),
            Bad("scale", float("nan")),
            Bad("sinks", _narrower),
            Bad("window", 0),
        ),
        gemm=True,
        rounds_like="q",
    ),
)
OP = {op.name: op for op in OPS}


def each_op(*names):
    """Parametrize a test's `op` over the named records, or over all of them."""
    return pytest.mark.parametrize("op", [OP[name] for name in names or OP], ids=lambda op: op.name)
