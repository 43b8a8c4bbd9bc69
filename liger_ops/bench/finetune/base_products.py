"""The frozen model's matrix products in a LoRA step, which no way of adding adapters avoids."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from liger_ops.bench.finetune.workloads import Workload


def base_products(model: Any, workload: Workload, batches: int) -> Callable[[], None]:
    """Returns what runs them for each batch: on its real tokens, or for the head its scored ones.

    Each weight makes its result and its input's gradient. A checkpoint makes each result again,
    but for a layer's last, which backward does not need.
    """
    # Each weight, its number of tokens, and whether its result is made again.
    products: list[tuple[Tensor, int, bool]] = []
    for index in range(batches):
        labels = [labels for _, labels in workload.conversations(index)]
        tokens, scored = sum(map(len, labels)), sum(int((row[1:] != -100).sum()) for row in labels)
        for layer in model.get_decoder().layers:
            weights = [m.base_layer.weight for m in layer.modules() if hasattr(m, "base_layer")]
            products += [(weight, tokens, weight is not weights[-1]) for weight in weights]
        products.append((model.get_output_embeddings().weight, scored, False))
    most, like = max(tokens for _, tokens, _ in products), products[0][0]
    widths = {weight.shape[1] for weight, _, _ in products}
    inputs = {width: like.new_empty((most, width)).normal_() for width in widths}

    @torch.no_grad()
    def run() -> None:
        for weight, tokens, is_recomputed in products:
            x = inputs[weight.shape[1]][:tokens]
            if is_recomputed:
                x @ weight.T
            x @ weight.T @ weight

    return run
