"""Patched experts under FSDP2 and transformers' expert parallelism match one stock process."""

import copy

import pytest
import transformers
from torch.distributed.fsdp import fully_shard

import liger_ops
from tests.distributed.sharded_checks import mesh_of
from tests.distributed.sharded_decoder import VOCABULARY, assert_trains_alike
from tests.distributed.test_sharded_training import loss_of, ops_run_by
from tests.hf.adapters import lora
from tests.hf.families import build

BACKWARD = "moe_experts_backward"


def mixture(name):
    """The balancing loss is left out, since it is no sum over the ranks' tokens."""
    return build(name, vocab_size=VOCABULARY, output_router_logits=False)


def check_fsdp(name, patch_first, unit):
    model = mixture(name)
    if unit == "layers with LoRA":
        weights = ["experts.gate_up_proj", "experts.down_proj"]
        model = lora(["q_proj"], target_parameters=weights)(model)
    twin = copy.deepcopy(model)
    if patch_first:
        liger_ops.patch(model)
    layers = model.get_decoder().layers
    experts = [layer.mlp.experts for layer in layers if unit == "experts"]
    for module in (*experts, *layers, model):
        fully_shard(module, mesh=mesh_of())
    if not patch_first:
        liger_ops.patch(model, strict=True, experts=True, lora=True)
    assert_trains_alike(model, loss_of(model, True), twin, loss_of(twin, False), mesh_of())
    assert BACKWARD in ops_run_by(model)


@pytest.mark.parametrize(
    ("name", "patch_first", "unit"),
    [
        ("qwen3_moe", True, "layers"),
        ("gpt_oss", False, "experts"),
        ("mixtral", True, "experts"),
        ("mixtral", False, "layers with LoRA"),
    ],
)
def test_fsdp(name, patch_first, unit, two):
    two.run(check_fsdp, name, patch_first, unit)


def check_expert_parallel(name, folder, options):
    from transformers.distributed import DistributedConfig

    twin, config = mixture(name), DistributedConfig(tp_size=2, **options)
    model = type(twin).from_pretrained(folder, distributed_config=config).train()
    experts = model.model.layers[0].mlp.experts
    assert experts.num_experts == len(experts.down_proj.to_local()) == 2
    report = liger_ops.patch(model)
    assert sum(entry.kind == "experts" for entry in report.replaced) == 2, report

    def summed(tokens, labels):
        return model(input_ids=tokens, labels=labels, num_items_in_batch=1).loss

    assert_trains_alike(model, summed, twin, loss_of(twin, False))
    assert BACKWARD in ops_run_by(model)
    liger_ops.unpatch(model)
    assert not ops_run_by(model)


@pytest.mark.parametrize(
    ("name", "exchange"),
    [("qwen3_moe", "all_to_all"), ("qwen3_moe", "all_reduce"), ("gpt_oss", "all_reduce")],
)
def test_expert_parallelism(name, exchange, two, tmp_path):
    options = {"ep_size": 2, "ep_implementation": exchange}
    if not hasattr(transformers.distributed.DistributedConfig, "ep_implementation"):
        if exchange == "all_to_all":
            pytest.skip("this release of transformers only sums the ranks' results")
        options = {"enable_expert_parallel": True}
    mixture(name).save_pretrained(tmp_path)
    two.run(check_expert_parallel, name, str(tmp_path), options)
