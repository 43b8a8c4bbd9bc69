"""What every op promises beyond its formula. `check` also asserts that no input is written."""

import pytest
import torch
from support.checks import (
    as_tuple,
    assert_identical,
    check,
    floating,
    record,
    run,
    runnable,
    tensors,
    with_grad,
)
from support.inputs import Maker
from support.op_table import OP, OPS, each_op
from torch.utils.checkpoint import checkpoint

from liger_ops.devices import profile_of

NORMS = ("rms_norm", "layer_norm", "poly_norm", "fused_add_rms_norm")
ROTARY = [op.name for op in OPS if op.rotary]
LOSSES = ("cross_entropy", "fused_linear_cross_entropy")


@each_op()
def test_backward_can_run_twice(op, backend, device):
    maker = Maker(device)
    arguments = with_grad(op.sample(maker))
    inputs = {name: arguments[name] for name in floating(arguments)}
    results = as_tuple(op.function(**arguments))
    originals = {i: y.detach().clone() for i, y in enumerate(results)}
    upstream = maker.upstream(results)

    def backward():
        gradients = torch.autograd.grad(results, list(inputs.values()), upstream, retain_graph=True)
        return dict(zip(inputs, gradients, strict=True))

    first = backward()
    expected = {name: gradient.clone() for name, gradient in first.items()}
    for gradient in first.values():
        gradient.zero_()  # as an optimizer may: a gradient must not alias what was saved
    assert_identical(backward(), expected)
    assert_identical(dict(enumerate(results)), originals)


@each_op()
def test_each_input_alone_gets_its_gradient(op, backend, device):
    arguments = op.sample(Maker(device))
    for name in floating(arguments):
        check(op, arguments, wanted=[name])


@each_op(*(name for name in OP if name not in LOSSES))
def test_unwanted_gradients_are_not_computed(op, backend, device):
    arguments = op.sample(Maker(device))
    for name in floating(arguments):
        calls = record(op, arguments, wanted=[name])
        computed = [
            tuple(gradient.shape)
            for func, _, _, results in calls
            if "backward" in func.name()
            for gradient in results
            if gradient is not None
        ]
        # No backward op runs where the formula is plain PyTorch, as that of a table may be.
        assert computed in ([], [arguments[name].shape]), name


@pytest.mark.parametrize("used", [0, 1])
@each_op("fused_add_rms_norm", *ROTARY)
def test_one_of_two_results_may_go_unused(op, used, backend, device):
    arguments = op.sample(Maker(device))
    wanted = ["qk"[used]] if op.rotary else ["x", "residual"]
    check(
        op,
        arguments,
        wanted=wanted,
        function=lambda **a: op.function(**a)[used],
        formula=lambda **a: op.formula(**a)[used],
    )


@each_op()
def test_backward_keeps_only_inputs_and_row_statistics(op, backend, device):
    batch, seq = 2, 5
    arguments = with_grad(op.sample(Maker(device), batch, seq))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        results = as_tuple(op.function(**arguments))
    allowed = dict(tensors(arguments))
    if op.name == "fused_add_rms_norm":
        del allowed["x"], allowed["residual"]
        allowed["h"] = results[1]
    if op.name == "varlen_attention":
        allowed["result"] = results[0]
        saved = [x for x in saved if x.shape != (arguments["q"].shape[1], batch * seq)]
    buffers = {x.untyped_storage().data_ptr() for x in allowed.values()}
    extra = [x for x in saved if x.untyped_storage().data_ptr() not in buffers]
    if op.name in LOSSES:
        extra = [x for x in extra if x.numel() > 3 * batch * seq]
    if op.name == LOSSES[1]:  # It finds its gradients while it has the logits, and keeps those.
        shapes = {x.shape for x in allowed.values()} | {arguments["x"].flatten(0, 1).shape}
        extra = [x for x in extra if x.shape not in shapes]
    assert saved
    assert [x.shape for x in extra] == []


@each_op()
def test_activation_checkpointing_changes_nothing(op, backend, device):
    arguments = op.sample(Maker(device))
    recomputed = run(lambda **a: checkpoint(op.function, use_reentrant=False, **a), arguments)
    assert_identical(recomputed, run(op.function, arguments))


@each_op()
def test_inference_mode_gives_the_same_results(op, backend, device):
    with torch.inference_mode():
        check(op, op.sample(Maker(device)), wanted=[])


@each_op()
@pytest.mark.parametrize("only_first", [False, True])
def test_backward_in_inference_mode_gives_the_same_gradients(op, only_first, backend, device):
    maker = Maker(device)
    arguments = op.sample(maker)
    wanted = list(floating(arguments))[: 1 if only_first else None]
    arguments = with_grad(arguments, wanted)
    results = as_tuple(op.function(**arguments))
    upstream = maker.upstream(results)

    def backward():
        inputs, given = [arguments[name] for name in wanted], [g.clone() for g in upstream]
        gradients = torch.autograd.grad(results, inputs, given, retain_graph=True)
        return dict(zip(wanted, gradients, strict=True))

    expected = backward()
    with torch.inference_mode():
        assert_identical(backward(), expected)


@each_op(*(op.name for op in OPS if not op.gemm))
def test_autocast_to_the_other_16_bit_dtype_changes_nothing(op, backend, device):
    def autocast(**arguments):
        with torch.autocast(device.type, torch.bfloat16):
            return op.function(**arguments)

    arguments = op.sample(Maker(device, torch.float16))
    assert_identical(run(autocast, arguments), run(op.function, arguments))


@each_op(*(op.name for op in OPS if not op.gemm))
def test_autocast_leaves_results_within_the_bound(op, backend, device):
    """16-bit activations meet fp32 parameters, and autocast must not round the op's insides."""
    dtype = runnable(torch.bfloat16, device)

    def autocast(**arguments):
        with torch.autocast(device.type, dtype):
            return op.function(**arguments)

    check(op, op.sample(Maker(device, dtype, torch.float32)), function=autocast)


@each_op()
def test_fp16_gradients_survive_a_loss_scale(op, backend, device):
    arguments = op.sample(Maker(device, torch.float16), seq=16)
    results = as_tuple(op.formula(**arguments))
    # A loss gets the scale itself, which fp16 cannot hold. Other ops get a large gradient.
    scale = 2.0**16 if results[0].ndim == 0 else 2.0**4
    check(op, arguments, upstream=[torch.full_like(y, scale) for y in results])


@each_op()
def test_many_rows_are_right_and_deterministic(op, kernels, device):
    """Enough rows that each program of a persistent grid loops, and programs could race."""
    seq = 8191 if device.type == "cuda" else 101
    arguments = op.sample(Maker(device), batch=3, seq=seq)
    first = check(op, arguments)
    for _ in range(3 if device.type == "cuda" else 1):
        assert_identical(run(op.function, arguments), first)


@pytest.mark.parametrize(("batch", "seq"), [(3, 0), (0, 5)])
@each_op()
def test_no_rows(op, batch, seq, backend, device):
    values = check(op, op.sample(Maker(device), batch, seq))
    assert not any(value.any() for value in values.values())


@each_op(*NORMS, "swiglu", "geglu", "embedding")
def test_no_columns(op, backend, device):
    values = check(op, op.sample(Maker(device), width=0))
    assert not any(value.any() for value in values.values())


@each_op(*NORMS, "swiglu", "embedding")
def test_one_column(op, backend, device):
    # With a small eps a norm of one value is constant, and its gradient is all rounding error.
    options = {"eps": 1.0} if "eps" in op.options else {}
    check(op, op.sample(Maker(device), seq=16, width=1, **options))


@pytest.mark.parametrize("width", [1, 2, 3])
@each_op("rms_norm", "layer_norm", "poly_norm")
def test_rows_whose_gradient_almost_cancels(op, width, kernels, device):
    for seed in range(10):
        check(op, op.sample(Maker(device, seed=seed), width=width))


@each_op(*NORMS)
def test_narrow_rows_in_bf16(op, kernels, device):
    """Not through `check`, whose bound the interpreter misses: it truncates to bf16."""
    arguments = op.sample(Maker(device, torch.bfloat16), width=7)
    ours, eager = (run(function, arguments) for function in (op.function, op.formula))
    for name, value in eager.items():
        assert (ours[name] - value).norm() <= 0.03 * value.norm(), name


@pytest.mark.parametrize("width", [5120, 20000, 65537])
@each_op(*NORMS)
def test_wide_norms(op, width, kernels, device):
    dtype = torch.float32 if width == 65537 else runnable(torch.bfloat16, device)
    check(op, op.sample(Maker(device, dtype), batch=1, seq=3, width=width))


@pytest.mark.parametrize("wanted", [["x"], ["x", "weight"], None], ids=str)
@pytest.mark.parametrize("width", [6140, 9001])
@each_op("layer_norm")
def test_a_program_gives_each_wide_row_its_own_mean(op, width, wanted, kernels, device):
    rows = 2 * profile_of(device).cores + 1
    arguments = op.sample(Maker(device), batch=1, seq=rows, width=width)
    arguments["x"] += torch.arange(rows, device=device)[:, None] % 7 - 3
    check(op, arguments, wanted=wanted)


@each_op("swiglu", "geglu", "embedding", "tvd", "cross_entropy")
def test_wide_rows(op, kernels, device):
    check(op, op.sample(Maker(device), batch=1, seq=3, width=65537))


@pytest.mark.parametrize(
    ("width", "heads"), [(128, (32, 8)), (256, (71, 1)), (72, (5, 3))], ids=str
)
@each_op(*ROTARY)
def test_heads_of_real_models(op, width, heads, kernels, device):
    maker = Maker(device, runnable(torch.bfloat16, device), layouts=["heads"])
    check(op, op.sample(maker, batch=1, seq=3, width=width, heads=heads), upstream=maker)


@each_op("rms_norm", "swiglu", "geglu", *ROTARY)
def test_the_usual_views_are_read_in_place(op, kernels, device):
    arguments = op.sample(Maker(device, layouts=["heads" if op.rotary else "packed"]))
    first = next(iter(arguments.values()))
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        op.function(**arguments)
    # The interpreter copies whole buffers, which are flat.
    shapes = [
        e.input_shapes[0] for e in profile.events() if e.name in ("aten::clone", "aten::copy_")
    ]
    assert [s for s in shapes if len(s) > 1 and torch.Size(s).numel() == first.numel()] == []


def spread_out(arguments, dim, buffer):
    """Move the fp16 tensors into `buffer`, with the last index of `dim` past element 2³¹."""
    moved, offset = {}, 0
    for name, x in tensors(arguments).items():
        if x.dtype == torch.float16 and x.ndim > dim + 1 and x.shape[dim] > 2:
            strides = list(x.stride())
            strides[dim] = 2**31 // (x.shape[dim] - 1) // 16 * 16 + 16
            moved[name] = buffer.as_strided(x.shape, strides, offset).copy_(x)
            offset += (x.numel() + 15) // 16 * 16
    assert moved
    return {**arguments, **moved}


# Each buffer takes 4 GiB on a GPU, and on a CPU only the pages that are touched.
@pytest.mark.parametrize(
    "names",
    [NORMS, ROTARY, LOSSES, [name for name in OP if name not in (*NORMS, *ROTARY, *LOSSES)]],
    ids=["norms", "rotary", "losses", "others"],
)
def test_offsets_past_2_to_the_31(names, kernels, device):
    buffer = torch.empty(2**31 + 2**16, dtype=torch.float16, device=device)
    for op in map(OP.get, names):
        options = {"seq": 3, "heads": (3, 3)} if op.rotary else {"seq": 1}
        if op.name == "embedding":
            options["index_dtype"] = torch.int32
        arguments = op.sample(Maker(device, torch.float16), batch=3, **options)
        dense = check(op, arguments)
        for dim in range(3 if op.rotary else 1):
            far = run(op.function, spread_out(arguments, dim, buffer))
            for name in dense:
                torch.testing.assert_close(far[name], dense[name], msg=f"{op.name}: {name}")
