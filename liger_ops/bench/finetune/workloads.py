"""Models, and the padded or packed batches of conversations that they are timed on."""

import itertools
import random
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from liger_ops.bench.steps.models import MODELS, QWEN3_MOE, Model

Batch = dict[str, Any]


def conversation_length(generator: random.Random, longest: int = 2048) -> int:
    """Log-normal, with a median of 600 tokens when the longest has 2,048."""
    length = min(max(generator.lognormvariate(6.4, 0.8), 32), 2048)
    return max(int(length * longest / 2048), 2)


def packed_lengths(generator: random.Random, tokens: int, longest: int = 2048) -> list[int]:
    lengths: list[int] = []
    while left := tokens - sum(lengths):
        lengths.append(min(conversation_length(generator, longest), left))
    return lengths


@dataclass(frozen=True)
class Workload:
    model: Model
    packed: bool = False
    lora: bool = False
    longest: int = 2048  # the most tokens in one conversation
    optimizer: bool = False  # whether a step ends with AdamW's

    @property
    def name(self) -> str:
        kind = "packed" if self.packed else "chat"
        return kind + ", LoRA" * self.lora + ", AdamW" * self.optimizer

    def conversations(self, index: int) -> list[tuple[Tensor, Tensor]]:
        """The tokens and labels of each conversation of a batch. Prompts are labelled -100."""
        generator, token_generator = random.Random(index), torch.Generator().manual_seed(index)
        if self.packed:
            lengths = packed_lengths(generator, 4 * self.longest, self.longest)
        else:
            lengths = [conversation_length(generator, self.longest) for _ in range(8)]
        conversations = []
        for length in lengths:
            ids = torch.randint(
                self.model.config["vocab_size"], (length,), generator=token_generator
            )
            prompt = max(int(length * generator.uniform(0.2, 0.6)), 1)
            conversations.append((ids, ids.masked_fill(torch.arange(length) < prompt, -100)))
        return conversations

    def batch(self, index: int, flattened: bool = False) -> Batch:
        """`flattened` is what a collator for FlashAttention makes: one row, and its offsets."""
        ids, labels = map(list, zip(*self.conversations(index), strict=True))
        lengths = [len(row) for row in ids]
        if not (self.packed or flattened):
            return {
                "input_ids": pad_sequence(ids, batch_first=True),
                "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
                "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
            }
        batch: Batch = {
            "input_ids": torch.cat(ids)[None],
            "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
            "labels": torch.cat(labels)[None],
        }
        if flattened:
            offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
            batch.update(cu_seq_lens_q=offsets, max_length_q=max(lengths))
        return batch

    def real_tokens(self, index: int) -> int:
        return sum(len(ids) for ids, _ in self.conversations(index))


_8B = MODELS["Llama-3-8B"]
_WHOLE_8B = replace(_8B, config={**_8B.config, "num_hidden_layers": 32})
WORKLOADS = (
    Workload(MODELS["Llama-3.2-1B"]),
    Workload(MODELS["Llama-3.2-1B"], packed=True),
    Workload(MODELS["Qwen3-0.6B"]),
    Workload(MODELS["Gemma-3-1B"], packed=True),
    Workload(QWEN3_MOE, packed=True),
    Workload(MODELS["Llama-3-8B"], lora=True),
    Workload(MODELS["Llama-3.2-1B"], lora=True),
    Workload(_WHOLE_8B, lora=True, optimizer=True),
)
