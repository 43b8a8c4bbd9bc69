"""A layer of experts. Here `width` is that of x."""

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

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu_squared": lambda x: F.relu(x) ** 2,
}
GPT_OSS = dict(transposed=True, interleaved=True, alpha=1.702, limit=7.0, up_offset=1.0)
FORMS = {
    "silu": {},
    "gpt-oss": GPT_OSS,
    "gelu": dict(activation="gelu"),
    "ungated": dict(activation="relu_squared", gated=False),
    "gelu_tanh": dict(activation="gelu_tanh", transposed=True),
    "ungated silu": dict(gated=False, transposed=True),
    "interleaved": dict(interleaved=True),
}


def _gate(h, activation="silu", gated=True, interleaved=False, alpha=1.0, limit=None, up_offset=0):
    function = ACTIVATIONS[activation] if alpha == 1 else lambda g: g * torch.sigmoid(alpha * g)
    if not gated:
        return function(h)
    gate, up = (h[..., ::2], h[..., 1::2]) if interleaved else h.tensor_split(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return function(gate) * (up + up_offset)


def moe_experts(x, gate_up, down, top_k_index, top_k_weights, transposed=False, **options):
    """Every expert takes every token, so that no shape depends on the routing."""

    def projection(name, weights):
        bias, a, b = (options.pop(name + part, None) for part in ("_bias", "_lora_a", "_lora_b"))
        scale = options.pop(f"{name}_lora_scale", 1.0)

        def apply(h, e):
            y = h @ (weights[e] if transposed else weights[e].T)
            if a is not None:
                y = y + h @ a[e].to(h.dtype).T @ b[e].to(h.dtype).T * scale
            return y if bias is None else (y + bias[e]).to(h.dtype)

        return apply

    first, second = projection("gate_up", gate_up), projection("down", down)
    total = 0
    for e in range(len(down)):
        weight = torch.where(top_k_index == e, top_k_weights, 0).unsqueeze(-1)
        y = second(_gate(first(x, e), **options), e)
        total = total + upcast((y.unsqueeze(-2) * weight).to(x.dtype)).sum(-2)
    return total.to(x.dtype)


def _sample(maker, batch, seq, width, inner, experts, top_k, form, with_bias, ranks, index_dtype):
    """`ranks` are those of the two adapters. Some indices mark another rank's expert."""
    options, inner = FORMS[form], inner if width else 0
    arguments = dict(x=maker.activation(batch, seq, width))
    outputs = inner * (1 + options.get("gated", True))
    sizes = {"gate_up": (outputs, width), "down": (width, inner)}
    for (name, (rows, columns)), rank in zip(sizes.items(), ranks, strict=True):
        shape = (columns, rows) if options.get("transposed") else (rows, columns)
        std = (columns or 1) ** -0.5
        arguments[name] = maker.activation(experts, *shape, std=std)
        if with_bias:
            arguments[f"{name}_bias"] = maker.param(experts, rows, std=0.5)
        if rank:
            arguments[f"{name}_lora_a"] = maker.param(experts, rank, columns, std=std)
            arguments[f"{name}_lora_b"] = maker.param(experts, rows, rank, std=rank**-0.5)
            arguments[f"{name}_lora_scale"] = 0.75 if name == "down" else 0.5
    return dict(
        arguments,
        top_k_index=maker.indices(batch, seq, top_k, size=experts + 1, dtype=index_dtype),
        top_k_weights=maker.param(batch, seq, top_k, mean=0.5, std=0.2),
        **options,
    )


def _is_preactivation(tensor, arguments):
    return tensor.shape == (*arguments["top_k_index"].shape, arguments["gate_up"].shape[1])


_ARGUMENTS = """
    Tensor x, Tensor gate_up, Tensor down, Tensor top_k_index, Tensor top_k_weights,
    str activation="silu", Tensor? gate_up_bias=None, Tensor? down_bias=None, bool gated=True,
    bool transposed=False, bool interleaved=False, float alpha=1.0, float? limit=None,
    float up_offset=0.0, Tensor? gate_up_lora_a=None, Tensor? gate_up_lora_b=None,
    float gate_up_lora_scale=1.0, Tensor? down_lora_a=None, Tensor? down_lora_b=None,
    float down_lora_scale=1.0"""
_PER_TOKEN = ("x", "top_k_index", "top_k_weights")
PLAIN = dict(with_bias=False, ranks=(0, 0))

MOE_EXPERTS = OpRecord(
    formula=moe_experts,
    build=_sample,
    options={
        "width": (64, 7, 160),
        "inner": (24, 67),
        "experts": (3, 1, 5),
        "top_k": (2, 3, 1),
        "form": tuple(FORMS),
        "with_bias": (True, True, False),
        "ranks": ((4, 0), (0, 0), (3, 16), (0, 0), (0, 40)),
        "index_dtype": (torch.int64, torch.int32),
    },
    per_token=_PER_TOKEN,
    bad=(
        Bad("x", as_integers, TypeError),
        Bad("gate_up", narrower),
        Bad("gate_up", lambda weight: weight[:, 1:]),
        Bad("gate_up", lambda weight: weight.double(), TypeError),
        Bad("down", lambda weight: weight[0]),
        Bad("down", lambda weight: weight[:0]),
        Bad("down", lambda weight: weight.mT),
        Bad("top_k_index", as_floats, TypeError),
        Bad("top_k_index", lambda index: index[:, 1:]),
        Bad("top_k_weights", narrower),
        Bad("top_k_weights", as_integers, TypeError),
        Bad("activation", "swish"),
        Bad("gate_up_bias", narrower),
        Bad("down_bias", lambda bias: bias[0]),
        Bad("limit", -1.0),
        Bad("gate_up_lora_a", narrower),
        Bad("gate_up_lora_a", as_integers, TypeError),
        Bad("gate_up_lora_b", narrower),
        Bad("gate_up_lora_b", None, TypeError),
    ),
    schemas=f"""
        moe_experts({_ARGUMENTS}) -> Tensor
        moe_experts_forward({_ARGUMENTS}) -> (Tensor, Tensor)
        moe_experts_backward(Tensor grad, int needs, Tensor preactivation, {_ARGUMENTS})
            -> ({", ".join(["Tensor?"] * 10)})
    """,
    shardings=by_token(*_PER_TOKEN),
    odd_shapes=(
        OddShape(BF16, "contiguous", 3, 47, width=72, inner=40, experts=5, form="gpt-oss"),
        OddShape(F16, "unaligned", 3, 47, width=263, inner=131, ranks=(3, 5)),
        OddShape(F32, "packed", 1, 7, width=7, top_k=3, form="ungated"),
    ),
    many_tiles=(dict(seq=100, width=72, **PLAIN),),
    ahead_of_time=(dict(width=512, inner=256, form="gpt-oss", ranks=(0, 0)),),
    gemm=True,
    needs_registers=True,
    rounds_like="x",
    indices="top_k_index",
    index_bound=lambda arguments: len(arguments["down"]) + 1,
    may_save=_is_preactivation,
)
