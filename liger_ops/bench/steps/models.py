"""Published architectures with random weights, and the batch that they are timed on."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Model:
    name: str
    model_type: str  # as in config.json
    config: dict[str, Any]

    @property
    def layers(self) -> int:
        return self.config["num_hidden_layers"]

    def shrunk(self, layers: int | None) -> "Model":
        """The same model with at most that many layers."""
        layers = min(layers or self.layers, self.layers)
        return replace(self, config={**self.config, "num_hidden_layers": layers})

    def build(self, device: torch.device) -> Any:
        """A bf16 model in training mode, with the same weights on every call."""
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(self.model_type, **copy.deepcopy(self.config))
        with device:
            model = AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, attn_implementation="sdpa"
            )
        # Draw the weights again, since a peer's modules may use up other random numbers.
        generator = torch.Generator(device).manual_seed(0)
        for _, parameter in sorted(model.named_parameters()):
            if parameter.ndim > 1:
                parameter.detach().normal_(std=config.initializer_range, generator=generator)
        return model.train()

    def batch(
        self, shape: tuple[int, int], padded: bool, device: torch.device
    ) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(self.config["vocab_size"], shape, generator=generator)
        batch = {"input_ids": ids, "labels": ids.clone()}
        if padded:
            rows, length = shape
            # The first row is full, and the lengths fall evenly towards half of it.
            lengths = length - torch.arange(rows) * length // (2 * rows)
            mask = torch.arange(length) < lengths[:, None]
            batch.update(attention_mask=mask.long(), labels=ids.masked_fill(~mask, -100))
        return {name: tensor.to(device) for name, tensor in batch.items()}


_LLAMA_3 = {
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
}
_MODELS = (
    Model(
        "Llama-3.2-1B",
        "llama",
        {
            **_LLAMA_3,
            "num_hidden_layers": 16,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "head_dim": 64,
            "max_position_embeddings": 131072,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500000.0,
                "factor": 32.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            },
            "tie_word_embeddings": True,
        },
    ),
    Model(
        "Llama-3-8B",
        "llama",
        {
            **_LLAMA_3,
            "num_hidden_layers": 8,  # of 32
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "head_dim": 128,
            "max_position_embeddings": 8192,
            "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
            "tie_word_embeddings": False,
        },
    ),
    Model(
        "Gemma-3-1B",
        "gemma3_text",
        {
            "vocab_size": 262144,
            "num_hidden_layers": 26,
            "hidden_size": 1152,
            "intermediate_size": 6912,
            "num_attention_heads": 4,
            "num_key_value_heads": 1,
            "head_dim": 256,
            "query_pre_attn_scalar": 256,
            "sliding_window": 512,
            "sliding_window_pattern": 6,
            "rms_norm_eps": 1e-6,
            "max_position_embeddings": 32768,
            "rope_parameters": {
                "full_attention": {"rope_type": "default", "rope_theta": 1000000.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
            },
            "tie_word_embeddings": True,
        },
    ),
    Model(
        "Qwen3-0.6B",
        "qwen3",
        {
            "vocab_size": 151936,
            "num_hidden_layers": 28,
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "rms_norm_eps": 1e-6,
            "max_position_embeddings": 40960,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
            "tie_word_embeddings": True,
        },
    ),
)
MODELS = {model.name: model for model in _MODELS}
QWEN3_MOE = Model(
    "Qwen3-30B-A3B",
    "qwen3_moe",
    {
        "vocab_size": 151936,
        "num_hidden_layers": 4,  # of 48
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 40960,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
        "tie_word_embeddings": False,
    },
)
