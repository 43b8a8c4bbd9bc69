"""What the two cross entropies promise beyond the contract of every op."""

import pytest
import torch
import torch.nn.functional as F

import liger_ops
from tests.support.checks import (
    assert_identical,
    assert_within_bound,
    check,
    in_float64,
    record,
    run,
    runnable,
    with_grad,
)
from tests.support.inputs import Maker
from tests.support.op_table import OP, each_op, formulas

PLAIN, FUSED = OP["cross_entropy"], OP["fused_linear_cross_entropy"]
each_cross_entropy = each_op(PLAIN.name, FUSED.name)


def count_gemms(action):
    """Matrix products made by `action`. The profiler sees inside custom ops; a mode does not."""
    names = ("aten::mm", "aten::addmm", "aten::addmm_")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        action()
    return sum(
        event.name in names and getattr(event.cpu_parent, "name", None) not in names
        for event in profile.events()
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weighted", [False, True])
def test_agrees_with_torch(weighted, smoothing, reduction, reference, device):
    options = {"weighted": weighted, "label_smoothing": smoothing, "reduction": reduction}
    arguments = PLAIN.sample(Maker(device, torch.float64), **options)

    def torch_loss(logits, target, softcap, lse_square_scale, **rest):
        return F.cross_entropy(logits.transpose(1, 2), target, **rest)

    expected = run(torch_loss, arguments, wanted=["logits"])
    torch.testing.assert_close(run(PLAIN.function, arguments, wanted=["logits"]), expected)
    torch.testing.assert_close(run(PLAIN.formula, arguments, wanted=["logits"]), expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@each_cross_entropy
def test_all_options_at_once(op, reduction, backend, device):
    options = {
        "label_smoothing": 0.1,
        "softcap": 2.0,
        "lse_square_scale": 0.05,
        "reduction": reduction,
    }
    if op.gemm:
        options.update(logit_scale=1.7, memory_budget=2**12)
    check(op, op.sample(Maker(device), seq=9, **options))


@each_cross_entropy
def test_vocabulary_of_gpt2(op, kernels, device):
    maker = Maker(device, runnable(torch.bfloat16, device))
    check(op, op.sample(maker, batch=1, seq=3, width=50257, weighted=False))


@pytest.mark.parametrize("classes", [40, 20000])
@each_cross_entropy
def test_masked_classes(op, classes, backend, device):
    """Logits of -inf, so many that an online softmax may see nothing else in its first blocks."""
    arguments = op.sample(Maker(device), batch=1, seq=3, width=classes, weighted=False)
    masked, name = classes * 9 // 10, "bias" if op.gemm else "logits"
    arguments[name][..., :masked] = -torch.inf
    arguments["target"][:] = torch.tensor([classes - 1, -100, masked])
    assert not check(op, arguments)[f"gradient of {name}"][..., :masked].any()


def test_large_logits(backend, device):
    arguments = PLAIN.sample(Maker(device))
    arguments["logits"] = arguments["logits"] * 300
    check(PLAIN, arguments)


def test_ignored_rows_may_hold_anything(backend, device):
    arguments = PLAIN.sample(Maker(device))
    expected = run(PLAIN.function, arguments)
    arguments["logits"][arguments["target"] == -100] = -torch.inf
    torch.testing.assert_close(run(PLAIN.function, arguments), expected, rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@each_cross_entropy
def test_no_tokens(op, reduction, backend, device):
    values = check(op, op.sample(Maker(device), seq=0, reduction=reduction))
    assert not any(value.any() for value in values.values())


@pytest.mark.parametrize("leading", [(), (6,), (2, 1, 3)], ids=str)
@each_cross_entropy
def test_any_number_of_leading_dimensions(op, leading, backend, device):
    arguments = op.sample(Maker(device), 1, torch.Size(leading).numel(), reduction="none")
    for name in op.per_token:
        arguments[name] = arguments[name].reshape(leading + arguments[name].shape[2:])
    check(op, arguments)


def test_preference_loss_on_log_probabilities(backend, device):
    """As DPO does: the upstream gradient differs in size and sign from token to token."""

    def preference(loss):
        def objective(**arguments):
            chosen, rejected = -loss(**arguments).sum(-1)
            return -F.logsigmoid(0.1 * (chosen - rejected))

        return run(objective, sample)

    sample = FUSED.sample(Maker(device, torch.float64), reduction="none", memory_budget=2**12)
    torch.testing.assert_close(preference(FUSED.function), preference(FUSED.formula))


def test_no_gradient_is_computed_under_no_grad(backend, device):
    arguments = with_grad(FUSED.sample(Maker(device)))
    with torch.no_grad():
        assert count_gemms(lambda: FUSED.function(**arguments)) == 1


@pytest.mark.parametrize(
    ("wanted", "gemms"), [([], 1), (["x"], 2), (["weight"], 2), (["x", "weight"], 3)], ids=str
)
def test_frozen_operands_save_their_gemm(wanted, gemms, backend, device):
    arguments = FUSED.sample(Maker(device))
    assert count_gemms(lambda: run(FUSED.function, arguments, wanted=wanted)) == gemms


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_frozen_head_gets_no_buffer_for_its_gradient(reduction, backend, device):
    arguments = FUSED.sample(Maker(device), reduction=reduction)
    calls = record(FUSED, arguments, wanted=["x"])
    shapes = [y.shape for *_, results in calls for y in results if y is not None]
    assert {arguments["x"].shape, arguments["x"].flatten(0, 1).shape} & set(shapes)
    assert arguments["weight"].shape not in shapes


def under_autocast(function, device, dtype):
    def wrapped(**arguments):
        # Autocast leaves float64 alone, so the formula still gives the true value.
        with torch.autocast(device.type, dtype):
            return function(**arguments)

    return wrapped


@pytest.mark.parametrize("x_is_fp32", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_head_follows_autocast(dtype, x_is_fp32, backend, device):
    dtype = runnable(dtype, device)
    arguments = FUSED.sample(Maker(device), reduction="mean" if x_is_fp32 else "none")
    if not x_is_fp32:
        arguments["x"] = arguments["x"].to(dtype)
    function, formula = (under_autocast(f, device, dtype) for f in (FUSED.function, FUSED.formula))
    values = check(FUSED, arguments, function=function, formula=formula, precision=dtype)
    # Computing in fp32 would meet the bound as well, at a fraction of the speed.
    rounded = {name: arguments[name].to(dtype) for name in ("x", "weight", "bias")}
    assert torch.equal(values["result 0"], FUSED.function(**{**arguments, **rounded}))


def test_head_of_two_dtypes_raises_outside_autocast(backend, device):
    arguments = FUSED.sample(Maker(device))
    with pytest.raises(TypeError, match=r"float16.*float32|float32.*float16"):
        FUSED.function(**{**arguments, "x": arguments["x"].half()})


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_fp16_gradients_survive_a_grad_scaler(reduction, backend, device):
    """Unscaled, these gradients lie below fp16's normal range, or below all of it."""
    tokens = 2048 if device.type == "cuda" else 48
    options = {"width": 1153, "weighted": False, "reduction": reduction}
    arguments = FUSED.sample(Maker(device), batch=1, seq=tokens, **options)
    arguments["x"] = arguments["x"] * 2**-10
    names = ["x", "weight", "bias"]

    def gradients(function, arguments):
        leaves = with_grad(arguments, names)
        optimizer = torch.optim.SGD([leaves[name] for name in names])
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**16)
        scaler.scale(under_autocast(function, device, torch.float16)(**leaves).mean()).backward()
        scaler.unscale_(optimizer)
        return {name: leaves[name].grad for name in names}

    actual, eager = gradients(FUSED.function, arguments), gradients(FUSED.formula, arguments)
    truth = gradients(FUSED.formula, in_float64(arguments))
    for name in names:
        assert_within_bound(actual[name], eager[name], truth[name], name, torch.float16)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    ("tokens", "chunks", "hidden"),
    [
        (128, 1, 16),
        (128, 8, 16),
        (256, 32, 2),  # the budget has room for a dW in fp32
        (64, 64, 2),  # and here it has not
        pytest.param(8192, 64, 32, marks=pytest.mark.gpu),
        pytest.param(8192, 64, 256, marks=pytest.mark.gpu),
    ],
)
def test_weight_gradient_error_does_not_grow_with_chunks(
    tokens, chunks, hidden, reduction, kernels, device
):
    """Summing the chunks' dW in 16 bits would round once for each chunk."""
    classes = 256
    maker = Maker(device, runnable(torch.bfloat16, device))
    options = {"width": classes, "hidden": hidden, "weighted": False, "reduction": reduction}
    budget = tokens // chunks * classes * maker.dtype.itemsize
    arguments = FUSED.sample(maker, 1, tokens, memory_budget=budget, **options)
    assert count_gemms(lambda: FUSED.function(**arguments)) == chunks
    upstream = Maker(device, seed=1).upstream([FUSED.formula(**arguments)])
    name = "gradient of weight"
    ours = check(FUSED, arguments, upstream)[name].double()

    # The bound's units in the last place would hide dozens of roundings, so allow an eighth of one.
    eager = run(FUSED.formula, arguments, upstream)[name].double()
    truth = run(FUSED.formula, in_float64(arguments), upstream)[name]
    slack = torch.finfo(maker.dtype).eps / 8 * truth.abs().mean()
    assert (ours - truth).abs().mean() <= 2 * (eager - truth).abs().mean() + slack


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_memory_follows_the_budget_and_not_the_tokens(reduction, kernels, device):
    hidden, classes, budget = 64, 32768, 2**26

    def working_memory(tokens):
        x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device=device, requires_grad=True)
        weight = torch.randn(classes, hidden, dtype=x.dtype, device=device, requires_grad=True)
        target = torch.randint(classes, (tokens,), device=device)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        liger_ops.fused_linear_cross_entropy(
            x, weight, target, reduction=reduction, memory_budget=budget
        ).sum().backward()
        peak = torch.cuda.max_memory_allocated() - before
        # Beside the budget: the gradients, their sums in fp32, and a few numbers for each token.
        return peak - 6 * (x.numel() + weight.numel()) - 64 * tokens

    working_memory(4096)  # cuBLAS takes its workspace on first use
    assert working_memory(4096) <= budget  # whole logits take 4 budgets
    assert working_memory(32768) <= budget  # and here 32


@pytest.mark.parametrize("ignore_index", [2**32, 2**40 + 1, -(2**63)])
@each_op(where=lambda op: op.labels)
def test_ignore_index_does_not_wrap_onto_int32_labels(op, ignore_index, backend, device):
    arguments = op.sample(Maker(device))
    name = op.labels
    labels = torch.arange(arguments[name].numel(), device=device).view_as(arguments[name]) % 2
    expected = run(op.function, {**arguments, name: labels, "ignore_index": -100})
    narrow = {**arguments, name: labels.int(), "ignore_index": ignore_index}
    assert_identical(run(op.function, narrow), expected)


def test_smoothing_with_a_target_masked_by_a_huge_negative_logit(backend, device):
    logits, target = torch.randn(2, 64, device=device), torch.tensor([0, 1], device=device)
    logits[0, 0] = -1e38
    options = {"reduction": "none", "label_smoothing": 0.1}
    expected = F.cross_entropy(logits, target, **options)
    torch.testing.assert_close(liger_ops.cross_entropy(logits, target, **options), expected)


def test_defaults_agree_with_torch(backend, device):
    m = Maker(device, torch.float64)
    x, weight, target = m.activation(7, 5), m.activation(11, 5), m.indices(7, size=11)
    expected = F.cross_entropy(F.linear(x, weight), target)
    torch.testing.assert_close(liger_ops.fused_linear_cross_entropy(x, weight, target), expected)
    torch.testing.assert_close(formulas.fused_linear_cross_entropy(x, weight, target), expected)


@each_cross_entropy
def test_a_mean_over_targets_of_no_weight_is_zero_under_smoothing(op, backend, device):
    arguments = op.sample(Maker(device), label_smoothing=0.2)
    arguments[op.class_weights][arguments["target"].clamp(min=0)] = 0
    for wanted in (None, list(arguments)[:1]):
        assert not any(value.any() for value in run(op.function, arguments, None, wanted).values())
