"""Every op on DTensors, in real processes. LIGER_TEST_2X2=1 adds a mesh of four."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import liger_ops
from tests.distributed.sharded_checks import (
    as_dtensor,
    assert_close,
    compare,
    distribute,
    mesh_of,
    sample,
)
from tests.support.checks import floating, run, tensors
from tests.support.op_table import OP, each_op
from tests.support.ranks import Ranks

HEAD = OP["fused_linear_cross_entropy"]
REPLICATED = {}


def last_sharding(op):
    return list(op.shardings)[-1]


def check_shardings(name):
    op = OP[name]
    for sharding, index in itertools.product(op.shardings, range(5)):
        arguments = sample(op, index)
        found, sent = compare(op, arguments, [sharding])
        if sharding == "vocabulary":  # test_sharded_head.py counts its collectives
            continue
        scalars = op.all_reduces(arguments, sharding, trains_class_weights=True)
        assert sent == [("all_reduce", 1)] * scalars, (sharding, index)
        if "gradient of weight" in found and "weight" not in op.sharded_dims(sharding, arguments):
            assert found["gradient of weight"].placements == (Partial(),)
        placement = found["result 0"].placements[0]
        assert placement.is_shard() if found["result 0"].dim() else placement.is_replicate()


@each_op()
def test_uneven_shards_need_no_communication_but_for_scalars(op, two):
    two.run(check_shardings, op.name)


def check_empty_and_frozen(name):
    op = OP[name]
    for sharding in op.shardings:
        compare(op, sample(op, batch=1, seq=1), [sharding])
    for wanted in ([], *([one] for one in floating(sample(op)))):
        compare(op, sample(op), [last_sharding(op)], wanted=wanted)
    _, sent = compare(op, sample(op), [REPLICATED])
    assert sent == []


@each_op()
def test_empty_shards_frozen_inputs_and_replicas(op, two):
    two.run(check_empty_and_frozen, op.name)


def check_other_shardings(name):
    op = OP[name]
    arguments = sample(op)
    for key, x in tensors(arguments).items():
        for dim in {0, x.dim() - 1} if not x.is_complex() else ():
            compare(op, arguments, [{key: dim}])


@each_op()
def test_any_other_layout_is_resharded(op, two):
    two.run(check_other_shardings, op.name)


def check_heads_of_one_group():
    op = OP["varlen_attention"]
    for heads in ((5, 1), (6, 3)):
        _, sent = compare(op, sample(op, heads=heads), ["heads"])
        assert sent


def test_attention_gathers_heads_whose_groups_the_ranks_would_split(two):
    two.run(check_heads_of_one_group)


def check_partial_inputs():
    op, mesh = OP["swiglu"], mesh_of()
    arguments = sample(op)
    gate = DTensor.from_local(arguments["gate"] * (0.25, 0.75)[dist.get_rank()], mesh, [Partial()])
    for placement in (Replicate(), Shard(1)):
        found = liger_ops.swiglu(gate, as_dtensor(arguments["up"], mesh, [placement]))
        assert_close(found, op.formula(**arguments), "swiglu", 1e-10)


def test_partial_inputs_are_summed_first(two):
    two.run(check_partial_inputs)


def check_plain_tensors(name):
    op = OP[name]
    for sharding, index in itertools.product(op.shardings, (0, 3)):
        arguments = sample(op, index)
        _, sent = compare(op, arguments, [sharding], plain=op.may_be_plain)
        if sharding != "vocabulary":
            assert sent == [("all_reduce", 1)] * (arguments.get("reduction", "none") != "none")
    if op.class_weights:
        for plain in op.may_be_plain:
            compare(op, sample(op), ["sequence"], plain=[plain])


@each_op(where=lambda op: op.may_be_plain)
def test_plain_tables_and_targets_count_as_replicated(op, two):
    two.run(check_plain_tensors, op.name)


def check_unused_result():
    op = OP["rope"]
    arguments = sample(op)
    placed = distribute(op, arguments, ["heads"], mesh_of())
    for given in (arguments, placed):
        given["cos"].requires_grad_()
        op.function(**given)[0].sum().backward()
    assert_close(placed["cos"].grad, arguments["cos"].grad, "cos", 1e-10)


def test_an_unused_result_needs_no_gradient(two):
    two.run(check_unused_result)


def check_errors():
    op, mesh = OP["rope"], mesh_of()
    placed = distribute(op, sample(op, seq=4), ["sequence"], mesh)
    with pytest.raises(ValueError, match="rope: cos must have shape"):
        op.function(**{**placed, "cos": placed["cos"].to_local(), "sin": placed["sin"].to_local()})
    trained = placed["cos"].full_tensor().requires_grad_()
    q, _ = op.function(**{**placed, "cos": trained})
    with pytest.raises(TypeError, match="cos must be a DTensor to get a gradient"):
        q.sum().backward()
    with pytest.raises(TypeError, match="rms_norm: weight must be a DTensor"):
        liger_ops.rms_norm(placed["q"], torch.ones(16))
    elsewhere = as_dtensor(torch.ones(16), mesh_of(1, 2), [Replicate()] * 2)
    with pytest.raises(ValueError, match="rms_norm: weight must be on"):
        liger_ops.rms_norm(placed["q"], elsewhere)
    arguments = sample(HEAD)
    arguments["target"][0, 0] = 40
    with pytest.raises(IndexError, match=r"target must lie in \[0, 40\)"):
        HEAD.function(**distribute(HEAD, arguments, ["vocabulary"], mesh))


def test_what_is_not_supported_raises(two):
    two.run(check_errors)


def check_strides(name):
    op = OP[name]
    heads = list(op.per_token)
    for sharding in (*op.shardings, dict.fromkeys(heads, 3)):
        arguments = sample(op, batch=4, seq=6, heads=(4, 4), layout="heads")
        found, _ = compare(op, arguments, [sharding], wanted=heads)
        for key, plain in run(op.function, arguments, wanted=heads).items():
            assert found[key].stride() == plain.stride()
            local = found[key].to_local()
            assert (local if plain.is_contiguous() else local.transpose(1, 2)).is_contiguous()


@each_op(where=lambda op: op.rotary)
def test_results_keep_the_order_in_memory(op, two):
    two.run(check_strides, op.name)


def check_kept_tokens(name):
    op = OP[name]
    for kept in (slice(0, 0), slice(-1, None)):
        arguments = sample(op)
        labels = arguments[op.labels]
        labels.fill_(-100).view(-1)[kept] = 2
        found, _ = compare(op, arguments, ["batch"], wanted=floating(arguments)[:2])
        assert (found["result 0"].full_tensor().any()) == (kept.start == -1)


@each_op(where=lambda op: op.labels)
def test_means_when_a_rank_keeps_no_token(op, two):
    two.run(check_kept_tokens, op.name)


def check_inference_mode(name):
    op = OP[name]
    with torch.inference_mode():
        compare(op, sample(op), [last_sharding(op)], wanted=[], function=op.function)


@each_op("rms_norm", "rope", "tvd", "cross_entropy", HEAD.name)
def test_inference_mode(op, two):
    two.run(check_inference_mode, op.name)


def check_kernels(name):
    assert liger_ops.implementation("cpu") == "triton-interpreter"
    op = OP[name]
    for index in (0, 3) if op is HEAD else (0,):
        compare(op, sample(op, index, seq=3), [last_sharding(op)])


@each_op("fused_add_rms_norm", "qk_norm_rope", "swiglu", "tvd", HEAD.name)
def test_kernels(op, two):
    two.run(check_kernels, op.name, kernels=True)


def check_compiled(name, sharding, seqs=(5,), dtype=torch.float64):
    op, graphs, sent = OP[name], [], []

    def count(graph, inputs):
        graphs.append(graph)
        targets = [str(node.target) for node in graph.graph.nodes]
        sent.extend(t.split(".")[1] for t in targets if "c10d" in t and "wait" not in t)
        return make_boxed_func(graph.forward)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=count, partition_fn=min_cut_rematerialization_partition)
    function = torch.compile(op.function, backend=backend, fullgraph=True)
    for seq in seqs:
        arguments = sample(op, 3, seq=seq, dtype=dtype)
        trained = [n for n in floating(arguments) if n not in ("ce_weight", "freqs_cis")]
        compare(op, arguments, [sharding], wanted=trained, function=function)
    assert graphs
    scalars = op.all_reduces(arguments, sharding, trains_class_weights=False)
    each = (2 if op is HEAD else 3) if sharding == "vocabulary" else scalars
    assert sent == ["all_reduce"] * each * len(seqs)


@each_op()
def test_compiled(op, two):
    two.run(check_compiled, op.name, last_sharding(op))


def test_compiled_for_any_sequence_length(two):
    two.run(check_compiled, "llama4_rope", "sequence", (5, 7))
    two.run(check_compiled, HEAD.name, "vocabulary", (5, 7), torch.bfloat16)


def check_warm_cache():
    op, mesh = OP["llama4_rope"], mesh_of()
    arguments = sample(op, seq=4, table="long", real=True)
    placed = distribute(op, arguments, ["sequence"], mesh)
    torch.compiler.reset()
    for turn in range(2):
        if turn == dist.get_rank():
            q, _ = torch.compile(op.function, fullgraph=True)(**placed)
        dist.barrier()
    assert_close(q, op.formula(**arguments)[0], "q", 1e-10)


def test_ranks_do_not_share_cached_graphs(two):
    """A graph holds its rank's offsets, and PyTorch's key tells ranks apart only by device."""
    two.run(check_warm_cache)


def check_two_dimensions(name, shape):
    op = OP[name]
    pairs = itertools.product(op.shardings, repeat=2)
    for index, shardings in enumerate(pairs):
        for variant_index in (index, 3):
            compare(op, sample(op, variant_index), shardings, mesh_of(*shape))


@each_op("llama4_rope", "tvd", HEAD.name)
def test_two_dimensional_mesh(op, two):
    two.run(check_two_dimensions, op.name, (1, 2))


@pytest.mark.skipif("LIGER_TEST_2X2" not in os.environ, reason="LIGER_TEST_2X2=1 starts 4 ranks")
def test_two_by_two_mesh():
    with Ranks(4) as four:
        for name in OP:
            four.run(check_two_dimensions, name, (2, 2))
