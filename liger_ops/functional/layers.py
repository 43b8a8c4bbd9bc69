"""Whole layers: embeddings, attention, adapted projections and experts."""

from typing import Literal

from torch import Tensor

import torch_library_defs as defs


def embedding(weight: Tensor, indices: Tensor, padding_idx: int | None = None) -> Tensor:
    """`F.embedding(indices, weight, padding_idx)`, with a deterministic gradient summed in fp32."""
    return defs.embedding.embedding(weight, indices, padding_idx)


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
