"""Every module of the last release can still be imported by the path that it had then."""

import importlib

import pytest
import torch

from tests.support.fresh_process import python

RELEASED = {
    "liger_ops": """
        __main__ _cli backend devices functional nn
    """,
    "liger_ops.bench": """
        chart cli formulas measure ops peers probe progress results suites table trial warm
    """,
    "liger_ops.bench.steps": """
        models report runner tasks worker
    """,
    "liger_ops.compat": """
        cross_entropy embedding gated linear_cross_entropy model_norms norms options reports
        rotary tvd
    """,
    "liger_ops.demo": """
        cli model twin
    """,
    "liger_ops.distributed": """
        losses rules split vocabulary
    """,
    "liger_ops.hf": """
        attention classes embedding gated guards head norms patching plan probe report rotary
        source unbuilt
    """,
    "liger_ops.kernels": """
        buffered cross_entropy elementwise embedding functions gated head_parts launch
        norm_backward norm_forward norm_math norms partial_sums planning qk_norm_rope rotary
        rotary_math rows softmax_rows tiling tvd unnormalized_rows
    """,
    "torch_library_defs": """
        batching checks chunked_head compile_cache cross_entropy eager_dispatch embedding gated
        gradients head_slab labels layer_norm layout linear_cross_entropy op poly_norm precision
        qk_norm_rope rescale rms_norm rotary sharded softmax_rows tvd
    """,
}
# The modules that `torch_library_defs.__all__` listed, with the ops that each defined.
DEFINITIONS = {
    "cross_entropy": "cross_entropy cross_entropy_rows cross_entropy_rows_backward",
    "embedding": "embedding embedding_backward",
    "gated": "swiglu swiglu_backward geglu geglu_backward",
    "head_slab": "linear_cross_entropy_slab linear_cross_entropy_slab_backward",
    "layer_norm": "layer_norm layer_norm_backward",
    "linear_cross_entropy": """
        fused_linear_cross_entropy linear_cross_entropy_rows linear_cross_entropy_rows_backward
        linear_cross_entropy_total
    """,
    "poly_norm": "poly_norm poly_norm_backward",
    "qk_norm_rope": "qk_norm_rope qk_norm_rope_backward",
    "rescale": "rescale",
    "rms_norm": "rms_norm rms_norm_backward fused_add_rms_norm fused_add_rms_norm_backward",
    "rotary": """
        rope rope_backward llama4_rope llama4_rope_backward qwen2vl_mrope qwen2vl_mrope_backward
    """,
    "tvd": "tvd tvd_backward",
}


@pytest.mark.parametrize("package", RELEASED)
def test_every_released_module_imports(package):
    if package == "liger_ops.kernels":
        pytest.importorskip("triton")
    for name in RELEASED[package].split():
        module = importlib.import_module(f"{package}.{name}")
        assert getattr(importlib.import_module(package), name) is module


def test_an_old_path_may_be_the_first_import():
    printed = python("""
from torch_library_defs.linear_cross_entropy import DEFAULT_MEMORY_BUDGET
from liger_ops.hf.norms import __name__ as moved_to
print(DEFAULT_MEMORY_BUDGET, moved_to.startswith("liger_ops.hf.rules."))
""")
    assert printed.split() == [str(2**30), "True"]


@pytest.mark.parametrize("name", DEFINITIONS)
def test_the_listed_modules_still_hold_their_ops(name):
    assert name in importlib.import_module("torch_library_defs").__all__
    module = importlib.import_module(f"torch_library_defs.{name}")
    for op in DEFINITIONS[name].split():
        assert getattr(module, op).overload is getattr(torch.ops.liger, op).default
