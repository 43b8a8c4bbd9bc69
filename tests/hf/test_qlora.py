"""A quantised base keeps its own product, and gets the fused adapter."""

import peft
import pytest
import torch
import transformers

import liger_ops

from .adapters import compare_and_count, either_order, lora, seeded_step
from .families import batch, build
from .steps import Compiled, assert_same

pytestmark = pytest.mark.filterwarnings("error:patch")
# q, k and v, then o, then gate and up, then down.
CALLS = {3: 1, 2: 1, 1: 2, "own": 7}


def nf4(dtype):
    pytest.importorskip("bitsandbytes")
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )


def torchao_int8(dtype):
    quantization = pytest.importorskip("torchao.quantization")
    return transformers.TorchAoConfig(quantization.Int8WeightOnlyConfig())


each_library = pytest.mark.parametrize(
    "quantisation", [nf4, torchao_int8], ids=lambda f: f.__name__
)


@pytest.fixture
def quantised_pair(quantisation, device, tmp_path):
    build("llama", num_hidden_layers=1).save_pretrained(tmp_path)

    def load(dtype, order="patch last", prepare=False, **options):
        models = []
        for is_patched in (False, True):
            model = transformers.AutoModelForCausalLM.from_pretrained(
                tmp_path, dtype=dtype, quantization_config=quantisation(dtype), device_map=device
            )
            if prepare:
                model = peft.prepare_model_for_kbit_training(
                    model, gradient_checkpointing_kwargs={"use_reentrant": False}
                )
            if is_patched and order == "patch first":
                liger_ops.patch(model)
            torch.manual_seed(1)
            models.append(lora(r=8, **options)(model).train())
        if order == "patch last":
            report = liger_ops.patch(models[1], strict=True, lora=True)
            details = [entry.detail for entry in report.replaced if entry.kind == "lora"]
            assert len(details) == 7 and all("beside the product of" in text for text in details)
        return models

    return load


@each_library
@either_order
def test_an_fp32_step_is_pefts(quantised_pair, order, device):
    stock, patched = quantised_pair(torch.float32, order, lora_dropout=0.1)
    inputs = {**batch("packed", device), "use_cache": False}
    assert compare_and_count(patched, stock, inputs) == CALLS


@each_library
@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["plain", "autocast"])
def test_a_bf16_step_is_close_to_pefts(quantised_pair, quantisation, autocast, device):
    prepare = autocast is not None and quantisation is nf4  # This makes the norms fp32.
    stock, patched = quantised_pair(torch.bfloat16, prepare=prepare)
    inputs = {**batch("padded", device), "use_cache": False}
    actual, expected = (seeded_step(model, inputs, autocast) for model in (patched, stock))
    assert "lora_linear" in actual.ops and actual.values.keys() == expected.values.keys()
    for name, value in expected.values.items():
        assert actual.values[name].dtype == value.dtype
        assert (actual.values[name] - value).norm() <= 0.06 * value.norm(), name


@each_library
def test_a_quantised_model_compiles_and_merges(quantised_pair, device):
    stock, patched = quantised_pair(torch.float32)
    inputs = {**batch("padded", device), "use_cache": False}
    actual = seeded_step(Compiled(patched), inputs)
    assert_same(actual, seeded_step(stock, inputs))
    assert "lora_linear" in actual.ops
    merged = [model.merge_and_unload().eval() for model in (patched, stock)]
    with torch.no_grad():
        torch.testing.assert_close(*(m(**inputs).loss for m in merged), rtol=1e-4, atol=0)
