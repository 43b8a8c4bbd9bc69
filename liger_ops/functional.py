"""The ops as typed functions.

None of them writes to an argument, and all sum in fp32 or wider. Losses come back in fp32, or in
fp64 for fp64 inputs; a mean over no kept rows is 0.
"""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

import torch_library_defs as defs
from torch_library_defs.losses.linear import DEFAULT_MEMORY_BUDGET

CastingMode = Literal["llama", "gemma", "none"]
Reduction = Literal["none", "sum", "mean"]


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: CastingMode = "llama",
) -> Tensor:
    """`n * (offset + weight)` with `n = x / sqrt(mean(x ** 2) + eps)` over the last dimension.

    Args:
        weight: `[x.shape[-1]]`. Without it the result is `n`, whatever the offset.
        casting_mode: "llama" rounds `n` to x's dtype before the product, and returns the promotion
            of x's and weight's dtypes. "gemma" rounds once, at the end, to x's dtype. "none"
            returns x's dtype and promises no rounding points.
    """
    return defs.rms_norm.rms_norm(x, weight, eps, offset, casting_mode)


def fused_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: CastingMode = "llama",
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(h), h)` with `h = x + residual`, in one pass. x and residual have one shape."""
    return defs.rms_norm.fused_add_rms_norm(x, residual, weight, eps, offset, casting_mode)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`F.layer_norm` over the last dimension, in x's dtype whatever the parameters' are."""
    return defs.layer_norm.layer_norm(x, weight, bias, eps)


def poly_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-6) -> Tensor:
    """`weight[0] * n(x ** 3) + weight[1] * n(x ** 2) + weight[2] * n(x) + bias`, in x's dtype.

    `n` is `rms_norm` without a weight (arXiv 2411.03884). weight is `[3]`; bias is `[]` or `[1]`.
    """
    return defs.poly_norm.poly_norm(x, weight, bias, eps)


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    unsqueeze_dim: int = 1,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate(x) * sin` for q and for k, each keeping its dtype and order in memory.

    Args:
        q, k: `[B, H, S, D]` if `unsqueeze_dim` is 1, `[B, S, H, D]` if it is 2; H may differ.
        cos, sin: `[S, R]` or `[1 or B, S, R]`, R even and at most D. Later channels pass through.
        interleaved: `rotate` maps adjacent pairs `(a, b)` to `(-b, a)`, rather than halves.
    """
    return defs.rotary.rope(q, k, cos, sin, unsqueeze_dim, interleaved)


def llama4_rope(q: Tensor, k: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """Multiplies adjacent pairs of channels of q and k, as complex numbers, by `freqs_cis`.

    Args:
        q, k: `[B, S, H, D]`; H may differ.
        freqs_cis: complex `[S, D/2]` or `[1 or B, S, D/2]`, or real with a last dimension of D:
            the real parts, then the imaginary ones. A 2-D table may have more than S rows, and a
            single row serves every position.
    """
    return defs.rotary.llama4_rope(q, k, freqs_cis)


def qwen2vl_mrope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    mrope_section: Sequence[int],
    unsqueeze_dim: int = 1,
) -> tuple[Tensor, Tensor]:
    """`rope` with tables `[3, 1 or B, S, D]` for time, height and width.

    In each half of a head, `mrope_section` gives how many channels use each of the three, in that
    order. They sum to D/2.
    """
    return defs.rotary.qwen2vl_mrope(q, k, cos, sin, list(mrope_section), unsqueeze_dim)


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: CastingMode = "llama",
    unsqueeze_dim: int = 1,
) -> tuple[Tensor, Tensor]:
    """`rms_norm` over each head of q and k, with weights `[D]`, then `rope`, in one pass."""
    return defs.qk_norm_rope.qk_norm_rope(
        q, k, q_weight, k_weight, cos, sin, eps, offset, casting_mode, unsqueeze_dim
    )


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    padding: Tensor | None = None,
) -> Tensor:
    """Attention inside each document of a flat batch, in q's shape.

    Under autocast, q, k and v are cast as `F.scaled_dot_product_attention` casts them.

    Args:
        q, k, v: `[T, Hq, D]`, then `[T, Hk, D]` twice, with Hk dividing Hq.
        cu_seqlens: int32 `[N + 1]`, rising from 0 to T. Documents may be empty.
        max_seqlen: an upper bound on a document's length. A tight one is faster.
        window: a query sees so many keys, itself included; if not `causal`, in each direction.
        scale: multiplies the scores. The default is `D ** -0.5`.
        sinks: `[Hq]`, one more logit in each softmax, with no value.
        padding: the indices of tokens that no query sees. A query that sees nothing gives 0.
    """
    return defs.attention.varlen_attention(
        q, k, v, cu_seqlens, max_seqlen, causal, window, scale, sinks, padding
    )


def lora_linear(
    x: Tensor,
    weight: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    scale: float,
    bias: Tensor | None = None,
    dropout: float = 0.0,
    mask: Tensor | None = None,
) -> Tensor:
    """`F.linear(x, weight, bias) + scale * (x @ lora_a.T) @ lora_b.T`, in x's dtype.

    Under autocast every operand is cast as `F.linear` casts it. Otherwise the adapter runs in the
    wider of its dtype and x's.

    Args:
        weight, lora_a, lora_b: `[N, K]`, `[r, K]` and `[N, r]`, as peft holds them.
        dropout: the probability of `F.dropout` on the adapter's x. Pass 0 in evaluation.
        mask: bool, in x's shape: the elements that dropout keeps, in place of a random draw.
    """
    return defs.lora_linear.lora_linear(x, weight, lora_a, lora_b, scale, bias, dropout, mask)


def moe_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    activation: Literal["silu", "gelu", "gelu_tanh", "relu_squared"] = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gated: bool = True,
    transposed: bool = False,
    interleaved: bool = False,
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    gate_up_lora_a: Tensor | None = None,
    gate_up_lora_b: Tensor | None = None,
    gate_up_lora_scale: float = 1.0,
    down_lora_a: Tensor | None = None,
    down_lora_b: Tensor | None = None,
    down_lora_scale: float = 1.0,
) -> Tensor:
    """Each token's weighted sum of its experts' MLPs, `down(activation(gate) * up)`.

    Under autocast x and the weights are cast as `F.linear` casts them.

    Args:
        x: `[..., H]`.
        gate_up, down: `[E, 2I, H]` with the gate first, and `[E, H, I]`.
        top_k_index, top_k_weights: `[..., K]`. The index E marks another rank's expert, which
            adds nothing.
        gate_up_bias, down_bias: `[E, 2I]` and `[E, H]`.
        gated: if False, `gate_up` is `[E, I, H]` and the MLP is `down(activation(up))`.
        transposed: the weights are `[E, H, 2I]` and `[E, I, H]`.
        interleaved: gates and ups alternate, where otherwise they are two halves.
        alpha: makes SiLU `gate * sigmoid(alpha * gate)`.
        limit: first clamps the gate from above, and the up on both sides.
        up_offset: is added to the up after that.
        gate_up_lora_a, down_lora_a: `[E, r, inputs]` of that projection, transposed or not.
        gate_up_lora_b, down_lora_b: `[E, outputs, r]`. Adapters are cast to x's dtype.
    """
    return defs.experts.moe_experts(
        *(x, gate_up, down, top_k_index, top_k_weights, activation, gate_up_bias, down_bias),
        *(gated, transposed, interleaved, alpha, limit, up_offset),
        *(gate_up_lora_a, gate_up_lora_b, gate_up_lora_scale),
        *(down_lora_a, down_lora_b, down_lora_scale),
    )


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up` for equal shapes, in the promotion of their dtypes."""
    return defs.gated.swiglu(gate, up)


def geglu(gate: Tensor, up: Tensor, approximate: Literal["tanh", "none"] = "tanh") -> Tensor:
    """`gelu(gate) * up` for equal shapes, in the promotion of their dtypes; "none" is exact."""
    return defs.gated.geglu(gate, up, approximate)


def embedding(weight: Tensor, indices: Tensor, padding_idx: int | None = None) -> Tensor:
    """`F.embedding(indices, weight, padding_idx)`, with a deterministic gradient summed in fp32."""
    return defs.embedding.embedding(weight, indices, padding_idx)


def tvd(
    p: Tensor,
    q: Tensor,
    shift_labels: Tensor | None = None,
    reduction: Literal["none", "sum", "batchmean", "mean"] = "batchmean",
    ignore_index: int = -100,
) -> Tensor:
    """The total variation distance `abs(p - q) / 2` of `[N, V]` inputs.

    Args:
        shift_labels: `[N]`. Rows whose label is `ignore_index` count for nothing.
        reduction: "batchmean" divides the sum by the kept rows, and "mean" by V times as many.
    """
    return defs.tvd.tvd(p, q, shift_labels, reduction, ignore_index)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    lse_square_scale: float = 0.0,
) -> Tensor:
    """`F.cross_entropy` on upcast logits `[..., V]`, classes last, and class indices `[...]`.

    Args:
        softcap: replaces the logits z by `softcap * tanh(z / softcap)` first.
        lse_square_scale: adds this times the square of each kept row's log-sum-exp (the z-loss).
            Class weights do not apply to it: its mean is over the number of kept rows.
    """
    return defs.cross_entropy.cross_entropy(
        logits, target, weight, ignore_index, reduction, label_smoothing, softcap, lse_square_scale
    )


def fused_linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    lse_square_scale: float = 0.0,
    logit_scale: float = 1.0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    skip_ignored: bool = False,
) -> Tensor:
    """`cross_entropy(logit_scale * F.linear(x, weight, bias), target)` without all the logits.

    Under autocast, x, weight and bias are cast as `F.linear` casts them.

    Args:
        x: `[..., H]`, with `weight` `[V, H]` and `target` `[...]`.
        ce_weight: the class weights of `cross_entropy`.
        memory_budget: bytes of working memory, whatever the number of tokens. One token's logits
            are the least that is used.
        skip_ignored: spends no product on ignored tokens, but waits for the device to count them.
            While a CUDA graph is being captured, it does the full work instead.
    """
    return defs.linear_cross_entropy.fused_linear_cross_entropy(
        x,
        weight,
        target,
        bias,
        ce_weight,
        ignore_index,
        reduction,
        label_smoothing,
        softcap,
        lse_square_scale,
        logit_scale,
        memory_budget,
        skip_ignored,
    )


def fused_linear_log_probs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    skip_ignored: bool = False,
    trains_entropy: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's log-probability of its target, its entropy and its likeliest class.

    The distribution is `softmax(cap(logit_scale * F.linear(x, weight, bias)) / temperature)`. The
    first two results are differentiable. An ignored token gives 0, 0 and -1. The other arguments
    are as in `fused_linear_cross_entropy`.

    Args:
        trains_entropy: says that the entropy will get a gradient, which spares a frozen head one or
            two products. The gradients are right either way.
    """
    options = (ignore_index, logit_scale, softcap, temperature, memory_budget, skip_ignored)
    return defs.linear_log_probs.fused_linear_log_probs(
        x, weight, target, bias, *options, trains_entropy
    )


def divergence(
    logits: Tensor,
    teacher_logits: Tensor,
    target: Tensor | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
) -> Tensor:
    """`beta * KL(t || m) + (1 - beta) * KL(s || m)`, with `m = (1 - beta) * s + beta * t`.

    s and t are `softmax(cap(scale * logits) / temperature)` of the student's and the teacher's
    logits `[..., V]`. The teacher gets no gradient, and there is no factor of `temperature ** 2`.

    Args:
        target: `[...]`. It only marks the tokens to ignore.
        beta: 0 gives `KL(t || s)`, and 1 gives `KL(s || t)`.
        reduction: "mean" divides the sum by the number of kept tokens.
    """
    options = (target, beta, temperature, reduction, ignore_index)
    scalings = (logit_scale, teacher_logit_scale, softcap, teacher_softcap)
    return defs.divergence.divergence(logits, teacher_logits, *options, *scalings)


def fused_linear_divergence(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor | None,
    target: Tensor | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
    reduction: Reduction = "mean",
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    skip_ignored: bool = False,
) -> Tensor:
    """`divergence` of a student's linear head from a teacher's, without all the logits of either.

    Args:
        teacher_x: may be of another width than x. With no `teacher_weight`, it holds the logits.
        memory_budget, skip_ignored: as in `fused_linear_cross_entropy`.
    """
    options = (target, beta, temperature, reduction, bias, teacher_bias, ignore_index)
    scalings = (logit_scale, teacher_logit_scale, softcap, teacher_softcap)
    return defs.linear_divergence.fused_linear_divergence(
        x, weight, teacher_x, teacher_weight, *options, *scalings, memory_budget, skip_ignored
    )
