"""liger-kernel 0.8.7's names, argument orders and defaults, as thin adapters over the ops.

Hints that cannot change a result (`in_place`, `row_mode`, `BLOCK_SIZE`, `chunk_mem_const`) are
accepted and ignored. A `Liger*Function` has only `apply`: the ops bring their own gradients.
"""

from typing import TYPE_CHECKING, Any

from .cross_entropy import LigerCrossEntropyFunction, LigerCrossEntropyLoss, liger_cross_entropy
from .divergence import (
    LigerFusedLinearJSD,
    LigerFusedLinearJSDFunction,
    LigerFusedLinearKLDivFunction,
    LigerFusedLinearKLDivLoss,
    LigerJSD,
    LigerJSDFunction,
    LigerKLDIVLoss,
    LigerKLDivLossFunction,
    liger_fused_linear_jsd,
    liger_fused_linear_kl_div,
    liger_jsd,
    liger_kl_div,
)
from .embedding import LigerEmbedding, LigerEmbeddingFunction
from .experts import LigerExperts, LigerFusedMoEFunction
from .gated import (
    LigerBlockSparseTop2MLP,
    LigerFalconH1SwiGLUMLP,
    LigerGEGLUMLP,
    LigerGEGLUMLPForGemma4,
    LigerGELUMulFunction,
    LigerHunyuanV1SwiGLUMLP,
    LigerPhi3SwiGLUMLP,
    LigerQwen3MoeSwiGLUMLP,
    LigerSiLUMulFunction,
    LigerSwiGLUMLP,
    LigerSwiGLUMLPForMuseGlimmer,
    liger_geglu,
    liger_swiglu,
)
from .linear_cross_entropy import (
    LigerFusedLinearCrossEntropyFunction,
    LigerFusedLinearCrossEntropyLoss,
    liger_fused_linear_cross_entropy,
)
from .model_norms import (
    LigerRMSNormForGemma,
    LigerRMSNormForGemma2,
    LigerRMSNormForGemma3,
    LigerRMSNormForGemma4,
    LigerRMSNormForGlm4,
    LigerRMSNormForMuseGlimmer,
    LigerRMSNormForMuseGlimmerTextCentered,
    LigerRMSNormForOlmo2,
    LigerRMSNormForQwen3Next,
)
from .norms import (
    LigerFusedAddRMSNorm,
    LigerFusedAddRMSNormFunction,
    LigerLayerNorm,
    LigerLayerNormFunction,
    LigerPolyNorm,
    LigerPolyNormFunction,
    LigerRMSNorm,
    LigerRMSNormFunction,
    liger_fused_add_rms_norm,
    liger_layer_norm,
    liger_poly_norm,
    liger_rms_norm,
)
from .patching import APPLY_FUNCTIONS, AutoLigerKernelForCausalLM
from .reports import CrossEntropyOutput
from .rotary import (
    LigerLlama4RopeFunction,
    LigerQwen2VLMRopeFunction,
    LigerRopeFunction,
    LigerStridedRopeFunction,
    liger_llama4_text_rotary_pos_emb,
    liger_llama4_vision_rotary_pos_emb,
    liger_multimodal_rotary_pos_emb,
    liger_qwen2vl_mrope,
    liger_rope,
    liger_rotary_pos_emb,
    liger_rotary_pos_emb_gpt_oss,
    liger_rotary_pos_emb_vision,
)
from .tvd import LigerTVDLoss, LigerTVDLossFunction, liger_tvd

__all__ = [
    "AutoLigerKernelForCausalLM",
    "CrossEntropyOutput",
    "LigerBlockSparseTop2MLP",
    "LigerCrossEntropyFunction",
    "LigerCrossEntropyLoss",
    "LigerEmbedding",
    "LigerEmbeddingFunction",
    "LigerExperts",
    "LigerFalconH1SwiGLUMLP",
    "LigerFusedAddRMSNorm",
    "LigerFusedAddRMSNormFunction",
    "LigerFusedLinearCrossEntropyFunction",
    "LigerFusedLinearCrossEntropyLoss",
    "LigerFusedLinearJSD",
    "LigerFusedLinearJSDFunction",
    "LigerFusedLinearKLDivFunction",
    "LigerFusedLinearKLDivLoss",
    "LigerFusedMoEFunction",
    "LigerGEGLUMLP",
    "LigerGEGLUMLPForGemma4",
    "LigerGELUMulFunction",
    "LigerHunyuanV1SwiGLUMLP",
    "LigerJSD",
    "LigerJSDFunction",
    "LigerKLDIVLoss",
    "LigerKLDivLossFunction",
    "LigerLayerNorm",
    "LigerLayerNormFunction",
    "LigerLlama4RopeFunction",
    "LigerPhi3SwiGLUMLP",
    "LigerPolyNorm",
    "LigerPolyNormFunction",
    "LigerQwen2VLMRopeFunction",
    "LigerQwen3MoeSwiGLUMLP",
    "LigerRMSNorm",
    "LigerRMSNormForGemma",
    "LigerRMSNormForGemma2",
    "LigerRMSNormForGemma3",
    "LigerRMSNormForGemma4",
    "LigerRMSNormForGlm4",
    "LigerRMSNormForMuseGlimmer",
    "LigerRMSNormForMuseGlimmerTextCentered",
    "LigerRMSNormForOlmo2",
    "LigerRMSNormForQwen3Next",
    "LigerRMSNormFunction",
    "LigerRopeFunction",
    "LigerSiLUMulFunction",
    "LigerStridedRopeFunction",
    "LigerSwiGLUMLP",
    "LigerSwiGLUMLPForMuseGlimmer",
    "LigerTVDLoss",
    "LigerTVDLossFunction",
    "liger_cross_entropy",
    "liger_fused_add_rms_norm",
    "liger_fused_linear_cross_entropy",
    "liger_fused_linear_jsd",
    "liger_fused_linear_kl_div",
    "liger_geglu",
    "liger_jsd",
    "liger_kl_div",
    "liger_layer_norm",
    "liger_llama4_text_rotary_pos_emb",
    "liger_llama4_vision_rotary_pos_emb",
    "liger_multimodal_rotary_pos_emb",
    "liger_poly_norm",
    "liger_qwen2vl_mrope",
    "liger_rms_norm",
    "liger_rope",
    "liger_rotary_pos_emb",
    "liger_rotary_pos_emb_gpt_oss",
    "liger_rotary_pos_emb_vision",
    "liger_swiglu",
    "liger_tvd",
]

# The `apply_liger_kernel_to_*` functions are made from a table, which a type checker cannot read.
globals().update(APPLY_FUNCTIONS)
__all__ += APPLY_FUNCTIONS
if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
