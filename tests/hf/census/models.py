"""The families of the installed transformers, and a tiny model of each."""

import copy
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..families import batch
from .batches import TRACES
from .shrink import shrink

NAMES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MOST_ELEMENTS = 5_000_000
# A trace takes four times as long as a family's eager steps together, so by default only these
# run. Each family stands for a design, and gets the batches that bear on it.
TRACED_BY_DEFAULT = {
    "llama": list(TRACES),
    "gemma3_text": ["plain", "padded", "packed"],  # Windows, and norms of q and k.
    "qwen3_moe": ["plain", "padded", "packed"],  # Experts, and a balancing loss.
    "mistral": ["cached"],  # A window in every layer, which the cache knows of.
    "doge": ["cached"],  # An attention that reads its mask.
    "gpt2": ["padded", "packed"],  # Learned positions.
    "gpt_oss": ["padded"],  # Attention sinks.
    "gemma2": ["padded"],  # Softcaps.
    "llama4_text": ["plain"],  # Chunked attention, and complex rotations.
    "deepseek_v3": ["packed"],  # Latent attention.
    "phi3": ["packed"],  # Joined projections.
    "cohere": ["plain"],  # Parallel blocks, and a scale on the logits.
    "lfm2": ["padded"],  # Convolutions between the attention layers.
    "bamba": ["cached"],  # A state space in the first layer, and so another kind of cache.
    "gemma3": ["padded"],  # A multimodal model around the decoder.
    "opt": ["padded"],  # Positions that come from the mask.
    "bloom": ["padded"],  # ALiBi, and an attention of its own.
    "bert": ["padded"],  # A larger head, and layers in a child of the decoder.
}
# On some releases, their stock models compute something else when traced.
STOCK_TRACED_BY_DEFAULT = {"doge"}


class TooLargeError(Exception):
    pass


def model_class(name):
    return getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name])


def offline():
    """Some families look for kernels or backbones on the Hub."""
    return mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def _small_config(cls, spare_layers):
    config = shrink(cls.config_class(), spare_layers)
    with torch.device("meta"):
        empty = cls(config)
    elements = sum(tensor.numel() for tensor in (*empty.parameters(), *empty.buffers()))
    if elements > MOST_ELEMENTS:
        raise TooLargeError(f"{elements} elements")
    return config


@torch.no_grad()
def _randomise(model):
    for parameter in filter(torch.is_floating_point, model.parameters()):
        if parameter.dim() > 1:
            # Weights this large make attention depend on positions, and take activations out of
            # their linear range. Some families would start a router or a projection at zero.
            parameter.normal_(std=0.15)
        else:
            # Norm weights start as ones and biases as zeros, which would hide a wrong use.
            size = parameter.abs().max().clamp(max=1).item() or 1
            parameter.add_(0.3 * size * torch.randn_like(parameter))


def build(name):
    """A stock model in training mode, with the same weights every time."""
    cls = model_class(name)
    with offline():
        try:
            config = _small_config(cls, spare_layers=0)
        except Exception:  # Layers that share weights, or run in a loop, need one more.
            config = _small_config(cls, spare_layers=1)
        torch.manual_seed(0)
        model = cls(config)
    _randomise(model)
    # transformers guesses this from the class's name, with a warning that breaks a graph.
    model.loss_type = model.loss_type or "ForCausalLM"
    if getattr(config, "output_router_logits", False):
        try:
            copy.deepcopy(model)(**batch(), use_cache=False)
        except Exception:  # The stock balancing loss of some families fails.
            model.config.output_router_logits = False
    return model.train()
