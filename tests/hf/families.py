"""Tiny models of each family, and batches for them. All have the same widths, to share kernels."""

import copy
from dataclasses import dataclass, field

import torch
import transformers

import liger_ops

VOCAB, WIDTH, WINDOW = 96, 64, 8
IMAGE, IMAGE_START = VOCAB - 1, VOCAB - 2

TOKENS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Weights this large make attention depend on positions, and take activations out of their
# linear range.
COMMON = {**TOKENS, "initializer_range": 0.15, "num_hidden_layers": 2}
DECODER = {
    **COMMON,
    "hidden_size": WIDTH,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
}
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
TOWER = {"depth": 1, "num_heads": 4, "patch_size": 2, "initializer_range": 0.15}
WIDE_TOWER = {**TOWER, "hidden_size": WIDTH, "out_hidden_size": WIDTH, "intermediate_size": 128}
BATCHED_EXPERTS = {"experts_implementation": "batched_mm"}

# Sets of ops that a family runs.
BASIC = {"embedding", "rms_norm", "fused_linear_cross_entropy"}
VARLEN = {"varlen_attention"}
LLAMA = BASIC | {"fused_add_rms_norm", "rope", "swiglu"}
QWEN3 = LLAMA - {"rope"} | {"qk_norm_rope"}
EXPERTS = {"moe_experts"}
GEMMA = LLAMA - {"swiglu"} | {"geglu"}


@dataclass(frozen=True)
class Family:
    name: str
    model_class: str
    ops: set
    """Exactly the ops that an eager training step runs on plain sequences."""
    config: dict = field(default_factory=dict)
    base: dict = field(default_factory=lambda: DECODER)
    vision: dict | None = None
    left: set = field(default_factory=set)
    """The kinds that the report lists as left."""
    to_compile: dict = field(default_factory=dict)
    """Settings without which the stock model does not compile to one graph."""


FAMILIES = [
    Family("llama", "LlamaForCausalLM", LLAMA),
    Family("mistral", "MistralForCausalLM", LLAMA | VARLEN, {"sliding_window": WINDOW}),
    Family("qwen2", "Qwen2ForCausalLM", LLAMA),
    Family("qwen3", "Qwen3ForCausalLM", QWEN3),
    Family("gemma", "GemmaForCausalLM", GEMMA),
    Family(
        "gemma2",
        "Gemma2ForCausalLM",
        GEMMA,
        {**SLIDING, "final_logit_softcapping": 3.0},
        left={"attention"},
    ),
    Family("gemma3", "Gemma3ForCausalLM", GEMMA - {"rope"} | {"qk_norm_rope"} | VARLEN, SLIDING),
    Family("phi3", "Phi3ForCausalLM", LLAMA, {"partial_rotary_factor": 0.5}),
    Family("olmo2", "Olmo2ForCausalLM", BASIC | {"rope", "swiglu"}),
    Family(
        "granite",
        "GraniteForCausalLM",
        LLAMA,
        {"logits_scaling": 4.0, "residual_multiplier": 0.5, "embedding_multiplier": 3.0},
    ),
    Family("smollm3", "SmolLM3ForCausalLM", LLAMA, {"no_rope_layer_interval": 2}),
    Family(
        "cohere",
        "CohereForCausalLM",
        BASIC - {"rms_norm"} | {"layer_norm", "rope", "swiglu"},
        {"logit_scale": 0.25},
    ),
    Family("glm4", "Glm4ForCausalLM", LLAMA),
    Family(
        "llama4",
        "Llama4ForCausalLM",
        LLAMA - {"rope"} | {"llama4_rope"},
        {
            "intermediate_size_mlp": 128,
            "num_local_experts": 4,
            "no_rope_layer_interval": 2,
            "attention_chunk_size": WINDOW,
        },
        left={"unpad", "experts"},
    ),
    Family(
        "mixtral",
        "MixtralForCausalLM",
        LLAMA - {"swiglu"} | EXPERTS,
        {**ROUTED, "num_local_experts": 4},
        to_compile=BATCHED_EXPERTS,
    ),
    Family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        QWEN3 - {"swiglu"} | EXPERTS,
        {**ROUTED, "num_experts": 4, "moe_intermediate_size": 128},
        to_compile=BATCHED_EXPERTS,
    ),
    Family(
        "gpt_oss",
        "GptOssForCausalLM",
        LLAMA - {"swiglu"} | VARLEN | EXPERTS,
        {**ROUTED, **SLIDING, "num_local_experts": 4, "max_position_embeddings": 131072},
        to_compile=BATCHED_EXPERTS,
    ),
    Family(
        "qwen2_vl",
        "Qwen2VLForConditionalGeneration",
        LLAMA | {"layer_norm"},
        MROPE,
        vision={**TOWER, "embed_dim": WIDTH, "hidden_size": WIDTH},
    ),
    Family(
        "qwen2_5_vl",
        "Qwen2_5_VLForConditionalGeneration",
        LLAMA,
        MROPE,
        vision={**WIDE_TOWER, "window_size": 8, "fullatt_block_indexes": [0]},
    ),
    Family(
        "qwen3_vl",
        "Qwen3VLForConditionalGeneration",
        QWEN3 | {"layer_norm", "rope"},
        MROPE,
        vision={**WIDE_TOWER, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    ),
    Family(
        "gpt2",
        "GPT2LMHeadModel",
        BASIC - {"rms_norm"} | {"layer_norm"},
        {"n_embd": WIDTH, "n_head": 4, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        base=COMMON,
        to_compile={"loss_type": "ForCausalLM"},
    ),
    Family(
        "bert",
        "BertForMaskedLM",
        {"embedding", "layer_norm", "fused_linear_cross_entropy"},
        {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    ),
]
FAMILY = {family.name: family for family in FAMILIES}


def randomise_vectors(model):
    """Norm weights start as ones and biases as zeros, which would hide a wrong use of either."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def fewest_layers(name):
    """The setting for one layer, or for two if the family has layers of two kinds."""
    differ = {"layer_types", "no_rope_layer_interval"} & FAMILY[name].config.keys()
    return {"num_hidden_layers": 2 if differ else 1}


def ops_on_uneven_batches(name):
    """The ops that an eager training step runs on a padded or packed batch."""
    stock_attention = "attention" in FAMILY[name].left
    return FAMILY[name].ops | (set() if stock_attention else VARLEN)


def build(name, device="cpu", loss_type=None, **settings):
    """A stock model in training mode. Equal arguments give equal weights."""
    family = FAMILY[name]
    model_class = getattr(transformers, family.model_class)
    config = copy.deepcopy({**family.base, **family.config, **settings})
    if family.vision:
        config = {
            "text_config": config,
            "vision_config": family.vision,
            "image_token_id": IMAGE,
            "vision_start_token_id": IMAGE_START,
        }
    torch.manual_seed(0)
    model = randomise_vectors(model_class(model_class.config_class(**config)))
    if loss_type:
        model.loss_type = loss_type
    return model.to(device).train()


def pair(name, device="cpu", **settings):
    """A stock model, and a patched one with the same weights."""
    stock, patched = build(name, device, **settings), build(name, device, **settings)
    liger_ops.patch(patched)
    return stock, patched


def batch(kind="plain", device="cpu", length=12):
    """Two rows of tokens: "plain", "padded" on either side, "packed", or with an "image" each."""
    generator = torch.Generator().manual_seed(length)
    ids = torch.randint(3, IMAGE_START, (2, length), generator=generator)
    labels, extra = ids.clone(), {}
    labels[0, :2] = -100
    if kind == "padded":
        mask = torch.ones_like(ids)
        mask[0, -3:] = mask[1, :2] = 0
        ids[mask == 0] = 0
        # The first real token is predicted from padding, which attends to nothing.
        labels[mask == 0] = labels[1, 2] = -100
        extra = {"attention_mask": mask}
    elif kind == "packed":
        rows = [torch.cat([torch.arange(cut), torch.arange(length - cut)]) for cut in (3, 7)]
        extra = {"position_ids": torch.stack(rows)}
        labels[extra["position_ids"] == 0] = -100
    elif kind == "image":
        ids[:, 1], ids[:, 2:6], labels[:, :6] = IMAGE_START, IMAGE, -100
        extra = {
            "pixel_values": torch.randn(32, 24, generator=generator),
            "image_grid_thw": torch.tensor([[1, 4, 4]] * 2),
            "mm_token_type_ids": (ids == IMAGE).int(),
        }
    else:
        assert kind == "plain"
    tensors = {"input_ids": ids, "labels": labels, **extra}
    inputs = {name: tensor.to(device) for name, tensor in tensors.items()}
    # transformers looks for packed sequences only when there is no cache.
    return {**inputs, "use_cache": False} if kind == "packed" else inputs


# Attention masks of three rows, with "#" for a real token. Some runs of padding exceed WINDOW.
PADDINGS = {
    "right": ["####################", "#######.............", "#..................."],
    "left": ["####################", ".............#######", "...................#"],
    "both sides": ["..################..", "....#####...........", "##########.........."],
    "holes": ["###..........#######", "..####...######.....", "#.#.#.#.#.#.#.#.#.#."],
    "empty row": ["....................", "############........", "...................."],
    "one token": ["....................", "....................", ".......#............"],
    "none": ["####################"] * 3,
}
EVERY_TOKEN = 3 * 20
# Which tokens have a label. "real pairs" are the real tokens that follow a real token.
LABELS = ("real tokens", "real pairs", "every position")


def labelled_positions(mask, labels):
    """Takes a boolean attention mask and one of LABELS."""
    return {
        "real tokens": mask.clone(),
        "real pairs": mask & mask.roll(1, 1),
        "every position": torch.ones_like(mask),
    }[labels]


def padded_batch(padding, labels, device="cpu"):
    """Takes a key of PADDINGS and one of LABELS.

    With "real tokens", padding predicts the token after it, as under the standard collators.
    """
    mask = torch.tensor([[mark == "#" for mark in row] for row in PADDINGS[padding]])
    ids = torch.randint(3, IMAGE_START, mask.shape, generator=torch.Generator().manual_seed(0))
    labelled = labelled_positions(mask, labels)
    if not labelled[:, 1:].any():  # The stock model's mean over no targets is NaN.
        labelled[2, 8] = True
    inputs = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(labelled, -100)}
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def right_padded():
    """A batch in which 28 tokens are real."""
    return padded_batch("right", "real tokens")
