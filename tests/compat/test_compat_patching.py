"""liger-kernel's ways to patch a model: which ops then run, and that the step is the stock one."""

import pickle

import pytest
import torch

from liger_ops import compat
from liger_ops.compat import AutoLigerKernelForCausalLM, apply_liger_kernel_to_llama
from tests.support.fresh_process import python

pytest.importorskip("transformers")

from tests.hf.families import FAMILY, GEMMA, LLAMA, batch, build
from tests.hf.steps import FUSED_LOSS, compare

pytestmark = pytest.mark.usefixtures("reference")

RMS_NORMS = {"rms_norm", "fused_add_rms_norm"}
WITH_LOGITS = LLAMA - {FUSED_LOSS} | {"cross_entropy"}


def step_of(model, family):
    return compare(model.train(), build(family), batch())


@pytest.mark.parametrize(
    ("function", "family", "keywords", "ops"),
    [
        ("llama", "llama", {}, LLAMA),
        ("llama", "llama", {"rope": False}, LLAMA - {"rope"}),
        ("llama", "llama", {"rms_norm": False}, LLAMA - RMS_NORMS),
        ("llama", "llama", {"swiglu": False}, LLAMA - {"swiglu"}),
        ("llama", "llama", {FUSED_LOSS: False}, LLAMA - {FUSED_LOSS}),
        ("llama", "llama", {"cross_entropy": True, FUSED_LOSS: False}, WITH_LOGITS),
        ("gemma", "gemma", {"geglu": False}, GEMMA - {"geglu"}),
        ("gemma3_text", "gemma3", {}, FAMILY["gemma3"].ops),
        ("granite", "granite", {}, WITH_LOGITS),
        ("granite", "granite", {"cross_entropy": False, FUSED_LOSS: True}, LLAMA),
        ("glm4", "glm4", {}, LLAMA - {"rope"}),
        ("glm4", "glm4", {"rope": True}, LLAMA),
        ("qwen2_vl", "qwen2_vl", {"layer_norm": False}, LLAMA - RMS_NORMS),
        # The family sets only the arguments and their defaults, so a Llama can stand in.
        ("gemma4", "llama", {}, LLAMA - {"rope"}),
        ("llava", "llama", {"swiglu": False}, LLAMA - {"swiglu"}),
    ],
    ids=lambda value: "ops" if isinstance(value, set) else str(value),
)
def test_keywords_choose_the_ops(function, family, keywords, ops):
    model = build(family)
    getattr(compat, f"apply_liger_kernel_to_{function}")(model=model, **keywords)
    step = step_of(model, family)
    assert step.ops == ops
    assert (step.output.logits is None) == (FUSED_LOSS in ops)


def test_arguments_may_be_positional_and_the_report_is_returned():
    model = build("llama")
    report = apply_liger_kernel_to_llama(False, True, False, True, False, model)
    assert step_of(model, "llama").ops == WITH_LOGITS - {"rope", "swiglu"}
    assert "norms" in {entry.kind for entry in report.replaced}


def test_without_a_model_the_error_has_the_line_to_write():
    with pytest.raises(TypeError, match=r"call apply_liger_kernel_to_llama\(rope=False, model=mod"):
        apply_liger_kernel_to_llama(False)
    with pytest.raises(TypeError, match=r"call apply_liger_kernel_to_llama\(model=model\)$"):
        apply_liger_kernel_to_llama(build("llama"))


@pytest.mark.parametrize(
    ("function", "keywords", "error", "message"),
    [
        ("llama", {"geglu": True}, TypeError, "unexpected keyword argument 'geglu'"),
        ("llava", {"rmsnorm": True}, TypeError, "unexpected keyword argument 'rmsnorm'"),
        ("llama", {"cross_entropy": True}, ValueError, "both on"),
    ],
)
def test_bad_keywords_raise_and_change_nothing(function, keywords, error, message):
    model, name = build("llama"), f"apply_liger_kernel_to_{function}"
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        getattr(compat, name)(model=model, **keywords)
    assert not step_of(model, "llama").ops


def test_the_functions_can_be_pickled():
    assert pickle.loads(pickle.dumps(apply_liger_kernel_to_llama)) is apply_liger_kernel_to_llama


def test_from_pretrained_takes_the_kinds_and_passes_on_the_rest(tmp_path):
    build("llama").save_pretrained(tmp_path)
    model, info = AutoLigerKernelForCausalLM.from_pretrained(
        tmp_path, rope=False, geglu=False, max_position_embeddings=99, output_loading_info=True
    )
    assert not info["missing_keys"] and model.config.max_position_embeddings == 99
    assert step_of(model, "llama").ops == LLAMA - {"rope"}
    assert step_of(AutoLigerKernelForCausalLM.from_pretrained(tmp_path), "llama").ops == LLAMA
    with pytest.raises(TypeError, match="rmsnorm"):
        AutoLigerKernelForCausalLM.from_pretrained(tmp_path, rmsnorm=False)


@pytest.mark.parametrize(
    ("family", "keywords", "ops"),
    [
        ("gemma", {"geglu": False}, GEMMA - {"geglu"}),
        ("granite", {}, WITH_LOGITS),
        # liger-kernel has no function for this one.
        ("gpt2", {"layer_norm": False}, FAMILY["gpt2"].ops - {"layer_norm"}),
    ],
    ids=["gemma", "granite", "gpt2"],
)
def test_from_config_follows_the_family(family, keywords, ops):
    stock = build(family)
    model = AutoLigerKernelForCausalLM.from_config(stock.config, dtype=torch.float32, **keywords)
    model.load_state_dict(stock.state_dict())
    assert step_of(model, family).ops == ops


def test_importing_them_does_not_import_transformers():
    python("""
import sys
from liger_ops.compat import AutoLigerKernelForCausalLM, apply_liger_kernel_to_qwen3
assert "transformers" not in sys.modules
""")
