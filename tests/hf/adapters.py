"""Models with peft's adapters, and the LoRA ops that run in them."""

import copy
from collections import Counter

import peft
import pytest
import torch

import liger_ops
from tests.support.checks import Recorder

from .families import build
from .steps import assert_same, step

either_order = pytest.mark.parametrize("order", ["patch first", "patch last"])


def lora_config(targets="all-linear", **options):
    return peft.LoraConfig(
        **{"r": 4, "target_modules": targets, "init_lora_weights": False, **options}
    )


def lora(targets="all-linear", **options):
    config = lora_config(targets, task_type="CAUSAL_LM", **options)
    return lambda model: peft.get_peft_model(model, copy.deepcopy(config))


def changed_pair(name, order, change, options=None, **settings):
    """A stock model and a patched one. `change` edits each in place, or returns its replacement."""
    stock, patched = build(name, **settings), build(name, **settings)
    if order == "patch first":
        liger_ops.patch(patched, **options or {})
    models = []
    for model in (stock, patched):
        torch.manual_seed(1)
        result = change(model)
        models.append(result if isinstance(result, torch.nn.Module) else model)
    if order == "patch last":
        liger_ops.patch(models[1], **options or {})
    return models


def lora_calls(action):
    """Counts the forward ops: "mlp", or how many projections one took. "own" counts given bases."""
    counts = Counter()
    with Recorder() as recorder:
        action()
    for func, args, _, results in recorder.calls:
        if func is torch.ops.liger.lora_mlp.default:
            counts["mlp"] += 1
        elif func is torch.ops.liger.lora_projections.default:
            counts[sum(result is not None for result in results[1:])] += 1
            counts.update("own" for base in args[7::7] if base is not None)
    return counts


def seeded_step(model, inputs, autocast=None):
    torch.manual_seed(2)
    return step(model, inputs, autocast)


def compare_and_count(patched, stock, inputs):
    """Asserts that the two take the same step from one seed, and returns `lora_calls`."""
    found = []
    counts = lora_calls(lambda: found.append(seeded_step(patched, inputs)))
    assert_same(found[0], seeded_step(stock, inputs))
    return counts
