"""Families with gated norms, relu squared and newer rotary functions, on the device's kernels."""

import pytest
import torch

import liger_ops

from .census.models import build
from .families import batch
from .steps import assert_as_accurate, compare, step

pytestmark = pytest.mark.filterwarnings("error:patch. the stock code runs for (norms|gated|rotary)")

OPS = {
    "olmo_hybrid": {"gated_rms_norm"},
    "nemotron_h": {"gated_rms_norm", "relu_squared"},
    "nanochat": {"rope", "relu_squared"},
    "youtu": {"rope"},
    "gemma4_text": {"rope_single"},
    "gptj": {"rope_single"},
}
# Rounding could change which experts a token gets.
WITH_EXPERTS = {"nemotron_h"}


@pytest.mark.parametrize("name", OPS)
def test_steps_in_fp32_under_autocast_and_in_bf16(name, device):
    stock, patched = build(name).to(device), build(name).to(device)
    liger_ops.patch(patched)
    inputs = {**batch("plain", device), "use_cache": False}
    truth = compare(patched, stock, inputs)
    assert truth.ops >= OPS[name]
    for autocast in () if name in WITH_EXPERTS else (torch.bfloat16, None):
        dtype = torch.float32 if autocast else torch.bfloat16
        actual, expected = (step(model.to(dtype), inputs, autocast) for model in (patched, stock))
        assert actual.ops >= OPS[name]
        assert_as_accurate(actual, expected, truth)
