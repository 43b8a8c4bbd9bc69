"""Whole models under DDP, FSDP2 and tensor parallelism match one process running stock code."""

import copy
import os
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

import liger_ops
from tests.distributed.sharded_checks import Traffic, as_dtensor, compare, device_type, mesh_of
from tests.distributed.sharded_decoder import (
    BATCH,
    SEQ,
    VOCABULARY,
    WIDTH,
    assert_trains_alike,
    batch,
    decoder_and_twin,
    tensor_parallel,
)
from tests.support.checks import Recorder
from tests.support.doc_samples import documented
from tests.support.fresh_process import output_of
from tests.support.inputs import Maker
from tests.support.op_table import OP
from tests.support.ranks import Ranks


def compiled(model, backend, **options):
    torch.compiler.reset()
    return model if backend is None else torch.compile(model, backend=backend, **options)


def check_tensor_parallel(backend):
    model, *twin = decoder_and_twin()
    tensor_parallel(model, mesh_of())
    traffic = None if backend else Traffic()
    assert_trains_alike(model, compiled(model, backend, fullgraph=True), *twin, watch=traffic)
    if traffic and dist.get_world_size() == 2:
        tokens = BATCH * SEQ
        assert Counter(traffic.sent) == {
            # Before attention, the MLP and the head; then backward for two sums and the embedding.
            ("all_gather_into_tensor", tokens // 2 * WIDTH): 6,
            ("reduce_scatter_tensor", tokens * WIDTH): 5,
            ("all_reduce", tokens): 1,
            ("all_reduce", 3 * tokens): 1,
        }


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_tensor_and_sequence_parallel_decoder(backend, two):
    two.run(check_tensor_parallel, backend)


def check_fsdp_decoder(shape=None):
    model, *twin = decoder_and_twin()
    data = mesh_of(*shape)["dp"] if shape else mesh_of()
    if shape:
        tensor_parallel(model, mesh_of(*shape)["tp"])
    for module in (model.block, model):
        fully_shard(module, mesh=data)
    assert_trains_alike(model, model, *twin, data)


def test_fsdp_decoder(two):
    two.run(check_fsdp_decoder, kernels=True)


@pytest.mark.skipif("LIGER_TEST_2X2" not in os.environ, reason="LIGER_TEST_2X2=1 starts 4 ranks")
def test_fsdp_over_tensor_parallel_on_a_two_by_two_mesh():
    with Ranks(4) as four:
        four.run(check_fsdp_decoder, (2, 2))


def check_one_rank():
    assert liger_ops.implementation(device_type()).startswith("triton")
    check_fsdp_decoder()
    check_tensor_parallel(None)
    head = OP["fused_linear_cross_entropy"]
    maker = Maker(device_type(), torch.bfloat16 if device_type() == "cuda" else torch.float16)
    arguments = head.sample(maker, label_smoothing=0.1, softcap=3.0, lse_square_scale=0.01)
    compare(head, arguments, ["vocabulary"], wanted=["x", "weight", "bias"])


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kernels_under_fsdp_and_dtensor_on_one_rank(kind):
    """With NCCL on a GPU, and with gloo in the interpreter."""
    with Ranks(1, kind) as one:
        one.run(check_one_rank, kernels=True)


def llama(tied=False):
    """A tiny Llama, and a copy of it to keep as the stock model."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        tie_word_embeddings=tied,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).train()
    return model, copy.deepcopy(model)


def loss_of(model, fused):
    """The summed loss as a function of a batch, which asserts whether logits were built."""

    def summed(tokens, labels):
        output = model(input_ids=tokens, labels=labels, num_items_in_batch=1)
        assert (output.logits is None) == fused
        return output.loss

    return summed


def ops_run_by(model):
    with Recorder() as recorder:
        tokens, labels = batch()
        model(input_ids=tokens, labels=labels).loss.backward()
    model.zero_grad()
    return {func.name().removeprefix("liger::") for func, *_ in recorder.calls}


PATCHED = {"embedding", "rms_norm", "rope", "swiglu_linear", "linear_cross_entropy_total"}


def check_ddp(patch_first, tied, backend):
    model, twin = llama(tied)
    if patch_first:
        liger_ops.patch(model)
    wrapped = DistributedDataParallel(model)
    if not patch_first:
        liger_ops.patch(wrapped)
    traffic = None if backend else Traffic()
    run = loss_of(compiled(wrapped, backend), True)
    assert_trains_alike(model, run, twin, loss_of(twin, False), mesh_of(), traffic)
    if traffic:
        assert traffic.get_comm_counts()[torch.ops.c10d.allreduce_] == 1
        assert ops_run_by(wrapped) >= PATCHED


@pytest.mark.parametrize(
    ("patch_first", "tied", "backend"),
    [(True, False, None), (False, True, None), (True, True, "aot_eager")],
)
def test_ddp(patch_first, tied, backend, two):
    two.run(check_ddp, patch_first, tied, backend)


def shard(model, head, **options):
    """Applies FSDP2. `head` says which unit holds the LM head."""
    units = {
        "in the root": [],
        "tied": [],
        "alone": [model.model.embed_tokens, model.lm_head],
        "with the norm": [[model.model.norm, model.lm_head]],
        "tied in a group": [[model.model.embed_tokens, model.lm_head]],
    }[head]
    for unit in (*model.model.layers, *units, model):
        fully_shard(unit, mesh=mesh_of(), **options)


def check_fsdp(patch_first, head, backend=None):
    model, twin = llama(tied=head.startswith("tied"))
    stock = copy.deepcopy(model)
    if patch_first:
        liger_ops.patch(model)
    shard(model, head)
    if not patch_first:
        report = liger_ops.patch(model)
        assert not report.left, report
    traffic = None if backend else Traffic()
    run = loss_of(compiled(model, backend), True)
    assert_trains_alike(model, run, twin, loss_of(twin, False), mesh_of(), traffic)
    if backend:
        return
    assert ops_run_by(model) >= PATCHED
    shard(stock, head)
    with Traffic() as stock_traffic:
        loss_of(stock, False)(*batch()).backward()
    assert traffic.get_comm_counts() == stock_traffic.get_comm_counts() != {}
    liger_ops.unpatch(model)
    assert isinstance(model, FSDPModule) and not ops_run_by(model)
    assert_trains_alike(model, loss_of(model, False), twin, loss_of(twin, False), mesh_of())


@pytest.mark.parametrize("patch_first", [True, False], ids=["patch first", "shard first"])
@pytest.mark.parametrize(
    "head", ["in the root", "tied", "alone", "with the norm", "tied in a group"]
)
def test_fsdp_and_then_unpatch(patch_first, head, two):
    two.run(check_fsdp, patch_first, head)


@pytest.mark.parametrize(("patch_first", "head"), [(True, "alone"), (False, "tied")])
def test_fsdp_compiled(patch_first, head, two):
    two.run(check_fsdp, patch_first, head, "aot_eager")


def check_fsdp_with_lora(patch_first, backend):
    import peft

    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(llama()[0], config)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    twin = copy.deepcopy(model)
    if patch_first:
        liger_ops.patch(model)
    for unit in (*model.get_decoder().layers, model):
        fully_shard(unit, mesh=mesh_of())
    if not patch_first:
        liger_ops.patch(model, strict=True, lora=True)
    run = loss_of(compiled(model, backend), True)
    assert_trains_alike(model, run, twin, loss_of(twin, False), mesh_of())
    assert ops_run_by(model) >= {"lora_projections_backward", "lora_mlp_backward"}


@pytest.mark.parametrize(
    ("patch_first", "backend"), [(True, None), (False, None), (True, "aot_eager")]
)
def test_fsdp_with_lora(patch_first, backend, two):
    two.run(check_fsdp_with_lora, patch_first, backend)


def check_fsdp_in_16_bits(dtype):
    """In fp16, backward reads the head's weight again, after FSDP has freed it."""
    models = llama()
    liger_ops.patch(models[0])
    tokens, labels = batch()
    for model in models:
        shard(model, "alone", mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
        loss_of(model, model is models[0])(tokens, labels).backward()
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        error = (ours.grad - theirs.grad).full_tensor().norm() / theirs.grad.full_tensor().norm()
        assert error < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_fsdp_mixed_precision(dtype, two):
    two.run(check_fsdp_in_16_bits, dtype)


def check_tensor_parallel_llama(patch_first, fused, backend):
    model, twin = llama()
    if patch_first:
        liger_ops.patch(model)
    to_sequence = {"output_layouts": Shard(1), "use_local_output": False}
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate(), **to_sequence),
        "model.norm": SequenceParallel(),
        "model.layers.*.*_layernorm": SequenceParallel(),
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(input_layouts=Shard(1)),
        "model.layers.*.self_attn.o_proj": RowwiseParallel(**to_sequence),
        "model.layers.*.mlp.[gu]*_proj": ColwiseParallel(
            input_layouts=Shard(1), use_local_output=False
        ),
        "model.layers.*.mlp.down_proj": RowwiseParallel(**to_sequence),
    }
    if fused:
        model.lm_head.weight = nn.Parameter(as_dtensor(model.lm_head.weight, mesh_of(), [Shard(0)]))
    else:
        plan["lm_head"] = ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
    parallelize_module(model, mesh_of(), plan)
    if not patch_first:
        liger_ops.patch(model)
    assert_trains_alike(model, loss_of(compiled(model, backend), fused), twin, loss_of(twin, False))
    if backend is None:
        head = "linear_cross_entropy_total" if fused else "cross_entropy_rows"
        assert ops_run_by(model) >= {"rms_norm", "rope", "swiglu", head}


@pytest.mark.parametrize(
    ("patch_first", "fused", "backend"),
    [(True, True, None), (False, True, None), (False, False, None), (True, True, "aot_eager")],
)
def test_tensor_and_sequence_parallel_llama(patch_first, fused, backend, two):
    two.run(check_tensor_parallel_llama, patch_first, fused, backend)


def test_the_example_starts_with_torchrun():
    # As documented, but meeting on loopback rather than under the machine's name.
    flags = [word for word in documented("torchrun")[1:] if word != "--standalone"]
    launcher = "torch.distributed.run --local-addr 127.0.0.1"
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    script = f"{' '.join(flags)} --device cpu --steps 6 --layers 1 --seq 16"
    words = f"{launcher} {rendezvous} {script}".split()
    printed = output_of("-m", *words, GLOO_SOCKET_IFNAME="lo", LIGER_OPS_REFERENCE="1")
    losses = [float(line.split()[-1]) for line in printed.splitlines() if " loss " in line]
    assert len(losses) == 6 and losses[-1] < losses[0] - 0.5
