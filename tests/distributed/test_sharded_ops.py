"""Every op on DTensors, in real processes. LIGER_TEST_2X2=1 adds a mesh of four."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func
from support.checks import floating, run, tensors
from support.inputs import Maker
from support.op_table import OP, each_op
from support.ranks import Ranks
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import liger_ops
from distributed.sharded_checks import assert_close, compare, distribute, mesh_of, spread, variant
from distributed.sharded_table import LAYOUTS, TESTED_UNDER_DTENSOR
from torch_library_defs.losses.linear_cross_entropy import loss_lse_and_predictions

HEAD = OP["fused_linear_cross_entropy"]
LOSSES = ("tvd", "cross_entropy", HEAD.name)
ROTARY = [name for name, op in OP.items() if op.rotary]
MAY_BE_PLAIN = ("cos", "sin", "freqs_cis", "indices", "target", "shift_labels", "ce_weight")


@pytest.fixture(scope="module")
def two():
    with Ranks(2) as ranks:
        yield ranks


def sample(op, index=0, batch=3, seq=5, dtype=torch.float64, memory="contiguous", **options):
    """Three rows of five tokens split unevenly over two ranks."""
    maker = Maker("cpu", dtype, layouts=[memory])
    return op.sample(maker, batch, seq, **{**variant(op, index), **options})


def test_every_op_is_in_the_table():
    assert OP.keys() == TESTED_UNDER_DTENSOR


def scalars_summed(op, arguments, layout, trains_class_weights=True):
    """The loss, and for a mean what it is divided by."""
    reduction = arguments.get("reduction", "none")
    if reduction in ("none", "sum"):
        return int(reduction == "sum")
    if op.name == "tvd":
        return 3 if layout == "batch" and arguments["shift_labels"] is not None else 1
    return 2 if arguments[op.class_weights] is None else 3 + trains_class_weights


def check_layouts(name):
    op = OP[name]
    for layout, index in itertools.product(LAYOUTS[name], range(5)):
        arguments = sample(op, index)
        found, sent = compare(op, arguments, [layout])
        if layout == "vocabulary":
            continue
        assert sent == [("all_reduce", 1)] * scalars_summed(op, arguments, layout), (layout, index)
        if layout != "columns" and "gradient of weight" in found:
            assert found["gradient of weight"].placements == (Partial(),)
        placement = found["result 0"].placements[0]
        assert placement.is_shard() if found["result 0"].dim() else placement.is_replicate()


@each_op()
def test_uneven_shards_need_no_communication_but_for_scalars(op, two):
    two.run(check_layouts, op.name)


def check_empty_and_frozen(name):
    op = OP[name]
    for layout in LAYOUTS[name]:
        compare(op, sample(op, batch=1, seq=1), [layout])
    for wanted in ([], *([one] for one in floating(sample(op)))):
        compare(op, sample(op), [LAYOUTS[name][-1]], wanted=wanted)
    assert compare(op, sample(op), ["replicated"])[1] == []


@each_op()
def test_empty_shards_frozen_inputs_and_replicas(op, two):
    two.run(check_empty_and_frozen, op.name)


def check_other_layouts(name):
    op = OP[name]
    arguments = sample(op)
    for key, x in tensors(arguments).items():
        for dim in {0, x.dim() - 1} if not x.is_complex() else ():
            compare(op, arguments, [{key: dim}])


@each_op()
def test_any_other_layout_is_resharded(op, two):
    two.run(check_other_layouts, op.name)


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
        found = liger_ops.swiglu(gate, spread(arguments["up"], mesh, [placement]))
        assert_close(found, op.formula(**arguments), "swiglu", 1e-10)


def test_partial_inputs_are_summed_first(two):
    two.run(check_partial_inputs)


def check_plain_companions(name):
    op = OP[name]
    for layout, index in itertools.product(LAYOUTS[name], (0, 3)):
        arguments = sample(op, index)
        _, sent = compare(op, arguments, [layout], plain=(*MAY_BE_PLAIN, op.class_weights))
        if layout != "vocabulary":
            assert sent == [("all_reduce", 1)] * (arguments.get("reduction", "none") != "none")
    if op.class_weights:
        for plain in ("target", op.class_weights):
            compare(op, sample(op), ["sequence"], plain=[plain])


@each_op(*ROTARY, *LOSSES, "embedding")
def test_plain_tables_and_targets_count_as_replicated(op, two):
    two.run(check_plain_companions, op.name)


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
    elsewhere = spread(torch.ones(16), mesh_of(1, 2), [Replicate()] * 2)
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
    for layout in (*LAYOUTS[name], {"q": 3, "k": 3}):
        arguments = sample(op, batch=4, seq=6, heads=(4, 4), memory="heads")
        found, _ = compare(op, arguments, [layout], wanted=["q", "k"])
        for key, plain in run(op.function, arguments, wanted=["q", "k"]).items():
            assert found[key].stride() == plain.stride()
            local = found[key].to_local()
            assert (local if plain.is_contiguous() else local.transpose(1, 2)).is_contiguous()


@each_op(*ROTARY)
def test_results_keep_the_order_in_memory(op, two):
    two.run(check_strides, op.name)


def check_kept_tokens(name):
    op = OP[name]
    for kept in (slice(0, 0), slice(-1, None)):
        arguments = sample(op)
        labels = arguments["shift_labels" if name == "tvd" else "target"]
        labels.fill_(-100).view(-1)[kept] = 2
        found, _ = compare(op, arguments, ["batch"], wanted=floating(arguments)[:2])
        assert (found["result 0"].item() > 0) == (kept.start == -1)


@each_op(*LOSSES)
def test_means_when_a_rank_keeps_no_token(op, two):
    two.run(check_kept_tokens, op.name)


def check_inference_mode(name):
    op = OP[name]
    with torch.inference_mode():
        compare(op, sample(op), [LAYOUTS[name][-1]], wanted=[], function=op.function)


@each_op("rms_norm", "rope", *LOSSES)
def test_inference_mode(op, two):
    two.run(check_inference_mode, op.name)


def check_head_options(layout, indices, dtype=torch.float64):
    """Frozen class weights send a sum or a mean through the op that finds gradients early."""
    for index in indices:
        arguments = sample(HEAD, index, dtype=dtype, memory_budget=2**11 if index % 2 else 2**30)
        trained = [name for name in floating(arguments) if name != "ce_weight"]
        found, sent = compare(HEAD, arguments, [layout], wanted=trained)
        if layout == "vocabulary":
            assert sent == [("all_reduce", 15), ("all_reduce", 3 * 15)]
            assert found["gradient of weight"].placements == (Shard(0),)
            assert found["gradient of x"].placements == (Partial(),)
        else:
            assert sent == [("all_reduce", 1)] * scalars_summed(HEAD, arguments, layout, False)
            assert found["gradient of weight"].placements == (Partial(),)


@pytest.mark.parametrize("layout", ["sequence", "vocabulary"])
def test_head_gathers_neither_weight_nor_logits(layout, two):
    two.run(check_head_options, layout, range(12))


def test_vocabulary_in_16_bits(two):
    two.run(check_head_options, "vocabulary", (0, 3), torch.bfloat16)
    two.run(check_head_options, "vocabulary", (0, 3), torch.float16, kernels=True)


def check_vocabulary_corners():
    compare(HEAD, sample(HEAD, width=1, label_smoothing=0.1), ["vocabulary"])
    compare(HEAD, sample(HEAD, batch=0), ["vocabulary"], wanted=["x", "weight"])
    masked = sample(HEAD)
    masked["bias"][20:] = -torch.inf
    masked["target"].clamp_(max=19)
    compare(HEAD, masked, ["vocabulary"], wanted=["x", "weight", "bias"])
    # Sequence parallelism: one mesh dimension shards both x and the weight.
    arguments = sample(HEAD, seq=4, weighted=False)
    _, sent = compare(HEAD, arguments, [{"x": 1, "weight": 0, "bias": 0}])
    assert sent == [("all_gather_into_tensor", 3 * 2 * 16), ("all_reduce", 12), ("all_reduce", 36)]


@pytest.mark.parametrize("kernels", [False, True], ids=["reference", "kernels"])
def test_vocabulary_with_empty_or_masked_slabs_and_a_sharded_sequence(kernels, two):
    two.run(check_vocabulary_corners, kernels=kernels)


def check_predictions():
    for scale, width in ((1.0, 7), (-1.0, 7), (1.0, 1)):
        arguments = sample(HEAD, width=width, logit_scale=scale)
        placed = distribute(HEAD, arguments, ["vocabulary"], mesh_of())
        _, lse, predicted = loss_lse_and_predictions(**arguments, predict=True)
        _, found_lse, found = loss_lse_and_predictions(**placed, predict=True)
        assert torch.equal(found.full_tensor(), predicted)
        assert_close(found_lse, lse, "lse", 1e-10)


def test_vocabulary_predictions(two):
    two.run(check_predictions)


def check_memory():
    budget = 2**17
    arguments = sample(HEAD, 3, batch=4, seq=10, width=1024, hidden=4, memory_budget=budget)
    placed = distribute(HEAD, arguments, ["vocabulary"], mesh_of())
    placed["weight"].requires_grad_()
    with torch.profiler.profile(profile_memory=True) as profile:
        HEAD.function(**placed).backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= budget < 4 * 10 * 512 * 8


def test_vocabulary_keeps_to_the_memory_budget(two):
    two.run(check_memory)


def check_kernels(name):
    assert liger_ops.implementation("cpu") == "triton-interpreter"
    op = OP[name]
    for index in (0, 3) if op is HEAD else (0,):
        compare(op, sample(op, index, seq=3), [LAYOUTS[name][-1]])


@each_op("fused_add_rms_norm", "qk_norm_rope", "swiglu", "tvd", HEAD.name)
def test_kernels(op, two):
    two.run(check_kernels, op.name, kernels=True)


def check_compiled(name, layout, seqs=(5,), dtype=torch.float64):
    op, sent = OP[name], []

    def count(graph, inputs):
        targets = [str(node.target) for node in graph.graph.nodes]
        sent.extend(t.split(".")[1] for t in targets if "c10d" in t and "wait" not in t)
        return make_boxed_func(graph.forward)

    torch.compiler.reset()
    function = torch.compile(op.function, backend=aot_autograd(fw_compiler=count), fullgraph=True)
    for seq in seqs:
        arguments = sample(op, 3, seq=seq, dtype=dtype)
        trained = [n for n in floating(arguments) if n not in ("ce_weight", "freqs_cis")]
        compare(op, arguments, [layout], wanted=trained, function=function)
    each = 2 if layout == "vocabulary" else scalars_summed(op, arguments, layout, False)
    assert sent == ["all_reduce"] * each * len(seqs)


@each_op()
def test_compiled(op, two):
    two.run(check_compiled, op.name, LAYOUTS[op.name][-1])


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
    pairs = itertools.product(LAYOUTS[name], repeat=2)
    for index, layouts in enumerate(pairs):
        for variant_index in (index, 3):
            compare(op, sample(op, variant_index), layouts, mesh_of(*shape))


@each_op("llama4_rope", "tvd", HEAD.name)
def test_two_dimensional_mesh(op, two):
    two.run(check_two_dimensions, op.name, (1, 2))


@pytest.mark.skipif("LIGER_TEST_2X2" not in os.environ, reason="LIGER_TEST_2X2=1 starts 4 ranks")
def test_two_by_two_mesh():
    with Ranks(4) as four:
        for name in OP:
            four.run(check_two_dimensions, name, (2, 2))
