"""varlen_attention: a composite over `varlen_attention_forward`, which keeps the log-sum-exps."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import blockwise_attention
from .blockwise_attention import Attention
from .core import checks, gradients
from .core.axes import Axes
from .core.layout import empty_like
from .core.op import Composite, Op
from .core.precision import autocast, compute_dtype
from .core.torch_internals import assert_on_device

NAME = "varlen_attention"
MALFORMED = "rise from 0 to the number of tokens, in steps of at most max_seqlen"

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens, SymInt max_seqlen, bool causal=True, "
    "SymInt? window=None, float? scale=None, Tensor? sinks=None, Tensor? padding=None"
)
_WRT = ("q", "k", "v", "sinks")
# Tokens attend to each other, so only the heads are independent.
_BY_TOKEN, _BY_HEAD = (None, "heads", None), ("heads", None)
_AXES = Axes(
    {
        **dict.fromkeys(("q", "k", "v", "grad", "out"), _BY_TOKEN),
        "sinks": ("heads",),
        "lse": _BY_HEAD,
    },
    may_be_plain=("cu_seqlens", "padding"),
)


def _check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    checks.floating("q", q)
    checks.rank("q", q, 3, "[T, Hq, D]")
    checks.floating_on_device("k", k, q)
    checks.rank("k", k, 3, "[T, Hk, D]")
    checks.shape("k", k, (q.shape[0], k.shape[1], q.shape[2]), "the tokens and head size of q")
    checks.floating_like("v", v, "k", k)
    if q.shape[1] != k.shape[1] and (k.shape[1] == 0 or q.shape[1] % k.shape[1]):
        checks.reject("k", f"have a number of heads that divides q's {q.shape[1]}", k.shape[1])
    for name, tensor in (("k", k), ("v", v)):
        if tensor.dtype is not q.dtype:
            checks.reject(name, f"be {q.dtype} like q, outside autocast", tensor.dtype, TypeError)


def _check(call: Attention) -> None:
    _check_heads(call.q, call.k, call.v)
    if call.cu_seqlens.dtype is not torch.int32:
        checks.reject("cu_seqlens", "be int32", call.cu_seqlens.dtype, TypeError)
    checks.on_device("cu_seqlens", call.cu_seqlens, call.q)
    if call.cu_seqlens.dim() != 1 or call.cu_seqlens.shape[0] == 0:
        checks.reject("cu_seqlens", "have shape [N + 1] for N documents", call.cu_seqlens.shape)
    checks.not_negative("max_seqlen", call.max_seqlen)
    if call.window is not None and call.window < 1:
        checks.reject("window", "be at least 1, or None", call.window)
    if call.sinks is not None:
        checks.floating_on_device("sinks", call.sinks, call.q)
        checks.shape("sinks", call.sinks, call.q.shape[1:2], "the heads of q")
    if call.padding is not None:
        checks.indices("padding", call.padding, call.q)
        checks.rank("padding", call.padding, 1, "[P]")


def _well_formed(call: Attention) -> Tensor:
    offsets, tokens = call.cu_seqlens.long(), call.q.shape[0]
    lengths = offsets.diff()
    fit = ((lengths >= 0) & (lengths <= call.max_seqlen)).all()
    return fit & (offsets[0] == 0) & (offsets[-1] == tokens)


def _check_values(call: Attention) -> None:
    if call.q.is_cpu and not _well_formed(call):
        limits = f"({call.q.shape[0]} tokens, max_seqlen {call.max_seqlen})"
        checks.reject("cu_seqlens", f"{MALFORMED} {limits}", call.cu_seqlens)
    if call.padding is not None:
        checks.indices_in_range("padding", call.padding, call.q.shape[0])


def assert_padding_in_range(call: Attention) -> None:
    if call.padding is not None and call.padding.shape[0]:
        inside = (call.padding >= 0) & (call.padding < call.q.shape[0])
        assert_on_device(inside.all(), f"{NAME}: an index in padding is out of range")


def _allocate(call: Attention) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = call.q.shape
    return empty_like(call.q), call.q.new_empty((heads, tokens), dtype=compute_dtype(call.q))


def _portable_forward(results: tuple[Tensor, Tensor], call: Attention) -> None:
    assert_on_device(_well_formed(call), f"{NAME}: cu_seqlens must {MALFORMED}")
    assert_padding_in_range(call)
    for result, value in zip(results, blockwise_attention.forward(call), strict=True):
        result.copy_(value)


varlen_attention_forward = Op(
    f"{NAME}_forward({_ARGUMENTS}) -> (Tensor, Tensor)",
    bind=(Attention,),
    check=_check,
    check_values=_check_values,
    allocate=_allocate,
    reference=blockwise_attention.forward,
    kernel=_portable_forward,
    axes=_AXES._replace(results=("q", _BY_HEAD)),
    public_name=NAME,
)


class Upstream(NamedTuple):
    """What the backward op takes beside the forward's arguments."""

    grad: Tensor
    needs: int
    out: Tensor
    lse: Tensor


def _check_backward(upstream: Upstream, call: Attention) -> None:
    _check(call)
    q = call.q
    checks.gradient("grad", upstream.grad, q.shape, q)
    checks.gradient("out", upstream.out, q.shape, q)
    checks.gradient("lse", upstream.lse, (q.shape[1], q.shape[0]), q)


def _allocate_backward(upstream: Upstream, call: Attention) -> gradients.Gradients:
    return gradients.allocate_needed(upstream.needs, call.q, call.k, call.v, call.sinks)


def _reference_backward(upstream: Upstream, call: Attention) -> gradients.Gradients:
    forward = blockwise_attention.forward
    return gradients.differentiate_fields(forward, call, _WRT, upstream.needs, (upstream.grad,))


def _portable_backward(results: gradients.Gradients, upstream: Upstream, call: Attention) -> None:
    blockwise_attention.backward(results, upstream.grad, call)


varlen_attention_backward = Op(
    f"{NAME}_backward(Tensor grad, int needs, Tensor out, Tensor lse, {_ARGUMENTS})"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    bind=(Upstream, Attention),
    check=_check_backward,
    check_values=lambda upstream, call: _check_values(call),
    allocate=_allocate_backward,
    reference=_reference_backward,
    kernel=_portable_backward,
    axes=_AXES._replace(gradients=_WRT),
)
gradients.register_with_saved_results(
    varlen_attention_forward, varlen_attention_backward, _WRT, saves_first=True
)


def _attend(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    out, _lse = varlen_attention_forward(autocast(q), autocast(k), autocast(v), *options)
    return out


varlen_attention = Composite(f"{NAME}({_ARGUMENTS}) -> Tensor", body=_attend)
