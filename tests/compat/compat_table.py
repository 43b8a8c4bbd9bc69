"""One record for each way of calling an adapter. They also drive liger-kernel's own names."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from liger_ops import compat
from tests.compat import activation_calls, divergence_calls
from tests.compat.call import Call
from tests.support.op_table import OP, formulas

WIDTH, INNER = 64, 48
CONFIG = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "hidden_act": "silu",
    "hidden_activation": "silu",
    "mlp_multipliers": (0.5, 3.0),
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}


def config(**changes):
    return SimpleNamespace(**{**CONFIG, **changes})


def _inputs_of(op, *names, **options):
    """Some of the tensors of an op's standard sample."""

    def tensors(maker):
        sample = OP[op].sample(maker, **options)
        return {name: sample[name] for name in names}

    return tensors


def _experts_inputs(*names):
    """liger-kernel takes flat tokens, int32 indices, and no marker of another rank's expert."""

    def tensors(maker):
        sample = OP["moe_experts"].sample(maker, 1, 10, inner=INNER, experts=4)
        sample.update({name: sample[name][0] for name in OP["moe_experts"].per_token})
        sample["top_k_index"] = maker.randn(10, 4).topk(2).indices.int().to(maker.device)
        return {name: sample[name] for name in names}

    return tensors


def _rms(eps=1e-6, offset=0.0, mode="llama"):
    return lambda x, weight=None: formulas.rms_norm(x, weight, eps, offset, mode).to(x.dtype)


def _add_rms(*options):
    return lambda x, r, weight: (_rms(*options)(x + r, weight), x + r)


def _rope_inputs(table_width, rows=5, repeats=2, heads_dim=1):
    """q, k, cos and sin. The tables have equal halves, as in real models, unless `repeats` is 1."""

    def tensors(maker):
        q_shape, k_shape = (
            (2, heads, 5, 16) if heads_dim == 1 else (2, 5, heads, 16) for heads in (4, 2)
        )
        cos, sin = (maker.param(1, rows, table_width // repeats).tile(repeats) for _ in range(2))
        return {
            "q": maker.activation(*q_shape),
            "k": maker.activation(*k_shape),
            "cos": cos,
            "sin": sin,
        }

    return tensors


def _rope_of_pairs(pairs):
    return lambda q, k, *tables: formulas.rope(q, k, *(t[..., :pairs].tile(2) for t in tables))


def _vision_inputs(maker):
    q, k, cos, sin = _rope_inputs(16, heads_dim=2)(maker).values()
    return {"q": q[0], "k": k[0], "cos": cos[0], "sin": sin[0]}


def _vision_rope(q, k, cos, sin):
    return tuple(x[0] for x in formulas.rope(q[None], k[None], cos, sin, 2))


def _strided_call(columns, pairs, rotary_dim, seq_dim):
    """q and k are views of one fused projection, and only a table's first `pairs` columns count."""

    def tensors(maker):
        fused = maker.activation(*((5, 2), (2, 5))[seq_dim], 8, 16)
        cos, sin = (maker.param(5, columns) for _ in range(2))
        return {"q": fused[:, :, :4], "k": fused[:, :, 4:6], "cos": cos, "sin": sin}

    def formula(q, k, cos, sin):
        order = (1 - seq_dim, 2, seq_dim, 3)
        results = _rope_of_pairs(pairs)(q.permute(order), k.permute(order), cos, sin)
        return tuple(x.movedim((0, 1, 2, 3), order) for x in results)

    return Call("LigerStridedRopeFunction", tensors, formula, (rotary_dim, seq_dim))


def _mrope_inputs(maker):
    q, k, cos, sin = _inputs_of("qwen2vl_mrope", "q", "k", "cos", "sin")(maker).values()
    return {"q": q, "k": k, "cos": cos[..., :8].tile(2), "sin": sin[..., :8].tile(2)}


def _llama4_inputs(*shape):
    def tensors(maker):
        sample = _inputs_of("llama4_rope", "q", "k", "freqs_cis", table="2d")(maker)
        return {**sample, "freqs_cis": sample["freqs_cis"].view(shape)}

    return tensors


def _llama4_rope(q, k, table):
    return formulas.llama4_rope(q, k, table.view(5, 8))


def _changed(tensors, change, *names):
    """The same inputs, with `change` applied to those that are named."""
    return lambda maker: {n: change(x) if n in names else x for n, x in tensors(maker).items()}


def _llama4_of_real_pairs(q, k, table):
    return formulas.llama4_rope(q, k, torch.view_as_complex(table.reshape(5, 8, 2)))


def _mlp(activation, gate_scale=1.0, down_scale=1.0):
    def formula(x, gate_proj, up_proj, down_proj):
        gate, up = gate_scale * F.linear(x, gate_proj), F.linear(x, up_proj)
        return F.linear(activation(gate, up), down_proj) * down_scale

    return formula


def _flat(op, *names, **options):
    """liger-kernel's losses take a flat list of tokens."""

    def tensors(maker):
        sample = _inputs_of(op, *names, **options)(maker)
        return {
            n: x.flatten(0, 1) if n in ("logits", "x", "target") else x for n, x in sample.items()
        }

    return tensors


def _token_scaled_loss(x, weight, target, bias, ce_weight=None, z=0.0, smoothing=0.0, softcap=None):
    logits, kept = F.linear(x, weight, bias), target != -100
    nll = formulas.cross_entropy(logits, target, reduction="none", softcap=softcap)
    losses = formulas.cross_entropy(logits, target, ce_weight, -100, "none", smoothing, softcap, z)
    total = (losses * (-nll).exp().detach()).sum()
    return total / kept.sum() if ce_weight is None else total


def _loss(results):
    return results[0] if isinstance(results, tuple) else results.loss


X, NORM = _inputs_of("rms_norm", "x"), _inputs_of("rms_norm", "x", "weight")
ADD_NORM = _inputs_of("fused_add_rms_norm", "x", "residual", "weight")
LAYER = _inputs_of("layer_norm", "x", "weight", "bias")
SCALAR_POLY = _inputs_of("poly_norm", "x", "weight", "bias", bias_shape=())
GATED, TVD = _inputs_of("swiglu", "gate", "up"), _inputs_of("tvd", "p", "q", "shift_labels")
LOGITS = _flat("cross_entropy", "logits", "target")
WEIGHTED_LOGITS = _flat("cross_entropy", "logits", "target", "weight")
HEAD = _flat("fused_linear_cross_entropy", "x", "weight", "target", "bias")
WEIGHTED_HEAD = _flat("fused_linear_cross_entropy", "x", "weight", "target", "bias", "ce_weight")
WEIGHT_FIRST = _flat("fused_linear_cross_entropy", "weight", "x", "target", "bias")
GEMMA, SWIGLU, GEGLU = _rms(1e-6, 1.0, "gemma"), _mlp(formulas.swiglu), _mlp(formulas.geglu)
SECTIONS = [2, 2, 4]
# The values all differ, so that a test fails if an adapter swaps two options.
LOSS_OPTIONS = {
    "lse_square_scale": 0.01,
    "label_smoothing": 0.1,
    "reduction": "sum",
    "softcap": 3.0,
}
POSITIONAL_OPTIONS = (-100, *LOSS_OPTIONS.values())
EVERY_REPORT = {
    "return_z_loss": True,
    "return_token_accuracy": True,
    "return_predicted_tokens": True,
}


def _cross_entropy(*tensors):
    return formulas.cross_entropy(*tensors, **LOSS_OPTIONS)


def _linear_cross_entropy(*tensors):
    return formulas.fused_linear_cross_entropy(*tensors, **LOSS_OPTIONS)


CALLS = [
    *divergence_calls.CALLS,
    *activation_calls.CALLS,
    Call("LigerRMSNormFunction", NORM, _rms(0.1), (0.1,)),
    Call("LigerRMSNormFunction", NORM, _rms(0.1, 1.0, "gemma"), (0.1, 1.0, 1, False, True)),
    Call("LigerRMSNormFunction", NORM, _rms(0.1, 0.0, "none"), (0.1, 0.0, -1)),
    Call("liger_rms_norm", NORM, _rms(0.1, 1.0), (0.1, 1.0, "llama", False)),
    Call("liger_rms_norm", X, _rms(0.1), (None, 0.1)),
    Call("LigerRMSNorm", X, _rms(), init=(WIDTH,)),
    Call("LigerRMSNorm", X, _rms(0.1), init=(WIDTH, 0.1, 0.0, 0, "ones", True, None, False)),
    Call("LigerRMSNormForGemma", X, GEMMA, init=(WIDTH,)),
    Call("LigerRMSNormForGemma2", X, GEMMA, init=(WIDTH,)),
    Call("LigerRMSNormForGemma3", X, GEMMA, init=(WIDTH,)),
    Call("LigerRMSNormForQwen3Next", X, GEMMA, init=(WIDTH,)),
    Call("LigerRMSNormForMuseGlimmerTextCentered", X, GEMMA, init=(WIDTH,)),
    Call("LigerRMSNormForGemma4", X, _rms(mode="gemma"), init=(WIDTH,)),
    Call("LigerRMSNormForMuseGlimmer", X, _rms(mode="gemma"), init=(WIDTH,)),
    Call("LigerRMSNormForMuseGlimmer", X, _rms(), init=(None, 1e-6, 0.0, 1, "ones", False, False)),
    Call("LigerRMSNormForOlmo2", X, _rms(), init=(WIDTH,)),
    Call("LigerRMSNormForGlm4", X, _rms(0.1), init=(WIDTH, 0.1)),
    Call("LigerFusedAddRMSNormFunction", ADD_NORM, _add_rms(0.1), (0.1,)),
    Call("liger_fused_add_rms_norm", ADD_NORM, _add_rms(0.1, 1.0, "gemma"), (0.1, 1.0, "gemma")),
    Call(
        "LigerFusedAddRMSNorm",
        _inputs_of("fused_add_rms_norm", "x", "residual"),
        _add_rms(),
        init=(WIDTH,),
    ),
    Call("LigerLayerNormFunction", LAYER, lambda *t: formulas.layer_norm(*t, 0.1), (0.1,)),
    Call("liger_layer_norm", LAYER, formulas.layer_norm, (1e-5,)),
    Call("LigerLayerNorm", X, lambda x, **p: formulas.layer_norm(x, **p, eps=1e-6), init=(WIDTH,)),
    Call("LigerPolyNormFunction", SCALAR_POLY, formulas.poly_norm),
    Call("liger_poly_norm", SCALAR_POLY, lambda *t: formulas.poly_norm(*t, 0.1), (0.1, False)),
    Call("LigerPolyNorm", X, formulas.poly_norm, init=()),
    Call("LigerRopeFunction", _rope_inputs(16), formulas.rope),
    Call("LigerRopeFunction", _rope_inputs(8), formulas.rope, (None, 1, 8)),
    _strided_call(columns=4, pairs=4, rotary_dim=None, seq_dim=0),
    _strided_call(columns=16, pairs=8, rotary_dim=None, seq_dim=1),
    _strided_call(columns=8, pairs=4, rotary_dim=8, seq_dim=0),
    Call("liger_rope", _rope_inputs(8), formulas.rope),
    Call("liger_rope", _rope_inputs(16, repeats=1), _rope_of_pairs(4), (None, 1, 8)),
    Call("liger_rotary_pos_emb", _rope_inputs(16), formulas.rope, (torch.arange(5)[None],)),
    Call(
        "liger_rotary_pos_emb",
        _rope_inputs(16, rows=9),
        lambda q, k, cos, sin: formulas.rope(q, k, cos[:, :5], sin[:, :5]),
    ),
    Call("liger_rotary_pos_emb_gpt_oss", _rope_inputs(8, repeats=1), _rope_of_pairs(8)),
    Call("liger_rotary_pos_emb_vision", _vision_inputs, _vision_rope),
    Call("LigerLlama4RopeFunction", _llama4_inputs(5, 8), _llama4_rope),
    Call("liger_llama4_text_rotary_pos_emb", _llama4_inputs(1, 5, 8), _llama4_rope),
    Call("liger_llama4_vision_rotary_pos_emb", _llama4_inputs(5, 1, 8), _llama4_rope),
    Call("liger_llama4_vision_rotary_pos_emb", _llama4_inputs(1, 5, 1, 8), _llama4_rope),
    *(
        Call(
            "LigerLlama4RopeFunction",
            _changed(_llama4_inputs(5, 8), real, "freqs_cis"),
            _llama4_of_real_pairs,
        )
        for real in (torch.view_as_real, lambda table: torch.view_as_real(table).flatten(-2))
    ),
    Call(
        "liger_llama4_text_rotary_pos_emb",
        _changed(
            _llama4_inputs(1, 5, 8), lambda table: torch.cat((table, 2 * table), 1), "freqs_cis"
        ),
        lambda q, k, table: _llama4_rope(q, k, table[:, :5]),
    ),
    Call(
        "liger_rope",
        _changed(_rope_inputs(16), lambda table: table[:, None], "cos", "sin"),
        lambda q, k, cos, sin: formulas.rope(q, k, cos[:, 0], sin[:, 0]),
    ),
    Call(
        "liger_qwen2vl_mrope",
        _changed(
            _changed(_mrope_inputs, lambda x: x[:1], "q", "k"), lambda t: t[:, 0], "cos", "sin"
        ),
        lambda q, k, cos, sin: formulas.qwen2vl_mrope(q, k, cos[:, None], sin[:, None], SECTIONS),
        (SECTIONS,),
    ),
    *(
        Call(name, _mrope_inputs, lambda *t: formulas.qwen2vl_mrope(*t, SECTIONS), (SECTIONS,))
        for name in (
            "LigerQwen2VLMRopeFunction",
            "liger_qwen2vl_mrope",
            "liger_multimodal_rotary_pos_emb",
        )
    ),
    Call("LigerSiLUMulFunction", GATED, formulas.swiglu),
    Call("LigerSiLUMulFunction", GATED, lambda a, b: formulas.swiglu(0.5 * a, b) * 3, (0.5, 3.0)),
    Call("liger_swiglu", GATED, formulas.swiglu),
    Call("LigerGELUMulFunction", GATED, formulas.geglu),
    Call("liger_geglu", GATED, formulas.geglu),
    Call("LigerSwiGLUMLP", X, SWIGLU, init=(config(),)),
    Call("LigerQwen3MoeSwiGLUMLP", X, SWIGLU, init=(config(), 16)),
    Call("LigerSwiGLUMLPForMuseGlimmer", X, SWIGLU, init=(config(),)),
    Call("LigerHunyuanV1SwiGLUMLP", X, SWIGLU, init=(config(), 1, True)),
    Call("LigerFalconH1SwiGLUMLP", X, _mlp(formulas.swiglu, 0.5, 3.0), init=(config(),)),
    Call(
        "LigerPhi3SwiGLUMLP",
        X,
        lambda x, gate_up_proj, down_proj: SWIGLU(x, *gate_up_proj.chunk(2), down_proj),
        init=(config(),),
    ),
    Call(
        "LigerBlockSparseTop2MLP", X, lambda x, w1, w2, w3: SWIGLU(x, w1, w3, w2), init=(config(),)
    ),
    Call(
        "LigerFusedMoEFunction",
        _experts_inputs("x", "gate_up", "down", "top_k_index", "top_k_weights"),
        formulas.moe_experts,
    ),
    Call(
        "LigerExperts",
        _experts_inputs("x", "top_k_index", "top_k_weights"),
        lambda x, index, weights, gate_up_proj, down_proj: formulas.moe_experts(
            x, gate_up_proj, down_proj, index, weights
        ),
        init=(config(num_local_experts=4),),
    ),
    Call("LigerGEGLUMLP", X, GEGLU, init=(config(),)),
    Call("LigerGEGLUMLPForGemma4", X, GEGLU, init=(config(), 1)),
    Call("LigerGEGLUMLPForGemma4", X, GEGLU, init=(config(), 2)),
    Call(
        "LigerEmbeddingFunction", _inputs_of("embedding", "weight", "indices"), formulas.embedding
    ),
    Call(
        "LigerEmbedding",
        _inputs_of("embedding", "indices"),
        lambda indices, weight: formulas.embedding(weight, indices) * (indices != 10)[..., None],
        init=(11, WIDTH, 10),
    ),
    Call("LigerTVDLossFunction", TVD, formulas.tvd),
    Call("liger_tvd", TVD, lambda *t: formulas.tvd(*t, "mean")),
    Call("LigerTVDLoss", TVD, lambda *t: formulas.tvd(*t, "sum"), init=("sum",)),
    Call("LigerCrossEntropyFunction", LOGITS, formulas.cross_entropy, (None,), pick=_loss),
    Call(
        "LigerCrossEntropyFunction",
        WEIGHTED_LOGITS,
        _cross_entropy,
        (*POSITIONAL_OPTIONS, True, True, True),
        pick=_loss,
    ),
    Call("liger_cross_entropy", LOGITS, formulas.cross_entropy),
    Call(
        "liger_cross_entropy",
        _changed(LOGITS, lambda target: target[:, None], "target"),
        lambda logits, target: formulas.cross_entropy(logits, target[:, 0]),
    ),
    Call(
        "liger_fused_linear_cross_entropy",
        _changed(HEAD, lambda target: target[:, None], "target"),
        lambda x, w, target, bias: formulas.fused_linear_cross_entropy(x, w, target[:, 0], bias),
    ),
    Call(
        "liger_cross_entropy",
        WEIGHTED_LOGITS,
        _cross_entropy,
        (None, -100, None, "sum", 0.1, 0.01, 3.0, True),
        pick=_loss,
    ),
    Call("LigerCrossEntropyLoss", LOGITS, _cross_entropy, init=(None, *POSITIONAL_OPTIONS)),
    Call(
        "LigerFusedLinearCrossEntropyFunction",
        HEAD,
        formulas.fused_linear_cross_entropy,
        pick=_loss,
    ),
    Call(
        "LigerFusedLinearCrossEntropyFunction",
        WEIGHTED_HEAD,
        _linear_cross_entropy,
        (*POSITIONAL_OPTIONS, True, torch.float32, False, True, True, None, None, 2),
        pick=_loss,
    ),
    Call(
        "liger_fused_linear_cross_entropy", WEIGHTED_HEAD, _linear_cross_entropy, POSITIONAL_OPTIONS
    ),
    Call(
        "liger_fused_linear_cross_entropy",
        HEAD,
        _token_scaled_loss,
        (None, -100, 0.0, 0.0, "mean", None, False, None, True),
    ),
    Call(
        "liger_fused_linear_cross_entropy",
        WEIGHTED_HEAD,
        lambda *tensors: _token_scaled_loss(*tensors, 0.01, 0.1, 3.0),
        (*POSITIONAL_OPTIONS, False, None, True),
    ),
    Call(
        "LigerFusedLinearCrossEntropyLoss",
        WEIGHT_FIRST,
        lambda weight, x, *rest: _linear_cross_entropy(x, weight, *rest),
        init=(None, *POSITIONAL_OPTIONS, False, None, False, True),
        pick=_loss,
    ),
]

each_call = pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
APPLY_FUNCTIONS = sorted(name for name in compat.__all__ if name.startswith("apply_liger_kernel"))
ADAPTERS = sorted(
    set(compat.__all__) - {"CrossEntropyOutput", "AutoLigerKernelForCausalLM", *APPLY_FUNCTIONS}
)
