"""Each op as a user would write it in eager PyTorch, apart from the library's references.

On float64 inputs a formula gives the true value. In the dtype under test it gives the error
that the op is allowed to double.
"""

import itertools

import torch
import torch.nn.functional as F


def upcast(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _unit_rms(x, eps):
    return x / torch.sqrt((x * x).mean(-1, keepdim=True) + eps)


def rms_norm(x, weight=None, eps=1e-6, offset=0.0, casting_mode="llama"):
    n = _unit_rms(upcast(x), eps)
    if weight is None:
        return n.to(x.dtype)
    if casting_mode == "gemma":
        return (n * (offset + upcast(weight))).to(x.dtype)
    y = n.to(x.dtype) * (offset + weight)
    return y if casting_mode == "llama" else y.to(x.dtype)


def fused_add_rms_norm(x, residual, weight=None, eps=1e-6, offset=0.0, casting_mode="llama"):
    h = x + residual
    return rms_norm(h, weight, eps, offset, casting_mode), h


def layer_norm(x, weight=None, bias=None, eps=1e-5):
    wide = upcast(x)
    y = _unit_rms(wide - wide.mean(-1, keepdim=True), eps)
    if weight is not None:
        y = y * weight
    if bias is not None:
        y = y + bias
    return y.to(x.dtype)


def poly_norm(x, weight, bias, eps=1e-6):
    wide, weight = upcast(x), upcast(weight)
    terms = [w * _unit_rms(wide**power, eps) for w, power in zip(weight, (3, 2, 1), strict=True)]
    return (sum(terms) + upcast(bias).reshape(())).to(x.dtype)


def _rotate(x, cos, sin, interleaved):
    width = cos.shape[-1]
    turned, rest = x[..., :width], x[..., width:]
    if interleaved:
        partner = torch.stack([-turned[..., 1::2], turned[..., 0::2]], -1).flatten(-2)
    else:
        partner = torch.cat([-turned[..., width // 2 :], turned[..., : width // 2]], -1)
    return torch.cat([(turned * cos + partner * sin).to(x.dtype), rest], -1)


def rope(q, k, cos, sin, unsqueeze_dim=1, interleaved=False):
    if cos.ndim == 2:
        cos, sin = cos[None], sin[None]
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return _rotate(q, cos, sin, interleaved), _rotate(k, cos, sin, interleaved)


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


def qwen2vl_mrope(q, k, cos, sin, mrope_section, unsqueeze_dim=1):
    def select(table):
        pieces = table.split([*mrope_section, *mrope_section], -1)
        return torch.cat([piece[i % 3] for i, piece in enumerate(pieces)], -1)

    return rope(q, k, select(cos), select(sin), unsqueeze_dim)


def qk_norm_rope(
    q, k, q_weight, k_weight, cos, sin, eps=1e-6, offset=0.0, casting_mode="llama", unsqueeze_dim=1
):
    q = rms_norm(q, q_weight, eps, offset, casting_mode)
    k = rms_norm(k, k_weight, eps, offset, casting_mode)
    return rope(q, k, cos, sin, unsqueeze_dim)


def geglu(gate, up, approximate="tanh"):
    return F.gelu(gate, approximate=approximate) * up


def swiglu(gate, up):
    return F.silu(gate) * up


def embedding(weight, indices, padding_idx=None):
    if weight.shape[1] == 0:  # F.embedding's backward faults on a GPU
        return weight[indices]
    # Upcast, because eager sums 16-bit gradients in 16 bits on a CPU, which would excuse anything.
    return F.embedding(indices, upcast(weight), padding_idx).to(weight.dtype)


def _divide(total, count):
    """A mean that is 0, with zero gradients, when nothing was counted."""
    return total / torch.where(count == 0, 1, count) * (count != 0)


def varlen_attention(
    q, k, v, cu_seqlens, max_seqlen, causal=True, window=None, scale=None, sinks=None, padding=None
):
    """As model code writes eager attention, one document at a time."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    offsets, results = (
        cu_seqlens.tolist(),
        [(q + k + v + (0 if sinks is None else sinks.sum()))[:0]],
    )
    for start, end in itertools.pairwise(offsets):
        at = torch.arange(start, end, device=q.device)
        distance = at[:, None] - at
        visible = distance >= 0 if causal else distance == distance
        if window is not None:
            visible = visible & (distance.abs() < window)
        if padding is not None:
            visible = visible & ~(at[:, None] == padding).any(1)
        scores = upcast(torch.einsum("ihd,jhd->hij", q[start:end], k[start:end]) * scale)
        scores = torch.where(visible, scores, -1e30)
        if sinks is not None:
            column = sinks.to(scores.dtype)[:, None, None].expand(-1, end - start, 1)
            scores = torch.cat([scores, column], -1)
        weights = (scores.softmax(-1)[..., : end - start] * visible).to(q.dtype)
        results.append(torch.einsum("hij,jhd->ihd", weights, v[start:end]))
    return torch.cat(results).to(q.dtype)


def tvd(p, q, shift_labels=None, reduction="batchmean", ignore_index=-100):
    kept = torch.ones(len(p), dtype=torch.bool, device=p.device)
    if shift_labels is not None:
        kept = shift_labels != ignore_index
    distance = torch.where(kept[:, None], 0.5 * (upcast(p) - upcast(q)).abs(), 0)
    if reduction == "none":
        return distance
    if reduction == "sum":
        return distance.sum()
    return _divide(distance.sum(), kept.sum() * (p.shape[1] if reduction == "mean" else 1))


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
    surprise = -torch.log_softmax(z, -1)
    loss = weight[classes] * surprise.gather(-1, classes[..., None])[..., 0]
    if label_smoothing:
        loss = (1 - label_smoothing) * loss + label_smoothing * (surprise * weight).mean(-1)
    loss = torch.where(kept, loss, 0)
    z_loss = torch.where(kept, lse_square_scale * torch.logsumexp(z, -1) ** 2, 0)
    if reduction == "none":
        return loss + z_loss
    if reduction == "sum":
        return loss.sum() + z_loss.sum()
    return _divide(loss.sum(), (weight[classes] * kept).sum()) + _divide(z_loss.sum(), kept.sum())


def fused_linear_cross_entropy(
    x, weight, target, bias=None, ce_weight=None, logit_scale=1.0, **options
):
    options = {n: v for n, v in options.items() if n not in ("memory_budget", "skip_ignored")}
    return cross_entropy(logit_scale * F.linear(x, weight, bias), target, ce_weight, **options)
