"""What the log-probabilities and the divergences promise beyond the contract of every op."""

import math

import pytest
import torch

import liger_ops
from tests.ops.test_losses import under_autocast
from tests.support.checks import as_tuple, check, in_float64, run, runnable, with_grad
from tests.support.inputs import Maker
from tests.support.op_table import OP, each_op
from torch_library_defs.losses.linear_log_probs import LogProbCall, evaluate
from torch_library_defs.losses.log_probs_math import TokenStats

LOG_PROBS, CROSS_ENTROPY = OP["fused_linear_log_probs"], OP["fused_linear_cross_entropy"]
PLAIN, FUSED = OP["divergence"], OP["fused_linear_divergence"]
each_divergence = each_op(PLAIN.name, FUSED.name)
each_beta = pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
# Samples of 24 tokens and 300 classes have fp32 logits of 30 KB.
SMALL_BUDGET = 2**14


def first(function):
    return lambda **arguments: as_tuple(function(**arguments))[0]


def products(function, arguments, wanted):
    """The matrix products of forward and backward, in units of the student's logits."""
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, record_shapes=True) as profile:
        run(function, arguments, wanted=wanted)
    names, total = ("aten::mm", "aten::addmm", "aten::addmm_"), 0
    for event in profile.events():
        if event.name in names and getattr(event.cpu_parent, "name", None) not in names:
            a, b = event.input_shapes[event.name != "aten::mm" :][:2]
            total += math.prod(a) * b[1]
    return total / (arguments["x"].numel() * len(arguments["weight"]))


def head(op, device, dtype=torch.float32, **options):
    extra = {"reduction": "none", "weighted": False} if op is CROSS_ENTROPY else {}
    options = {"width": 300, "hidden": 8, **extra, **options}
    return op.sample(Maker(device, runnable(dtype, device)), 2, 12, **options)


@pytest.mark.parametrize(
    ("wanted", "budget", "expected"),
    [
        ([], 2**30, 1),
        (["x"], SMALL_BUDGET, 2),
        (["x", "weight", "bias"], SMALL_BUDGET, 4),
        (["x", "weight", "bias"], 2**30, 3),
        (["x", "weight", "bias"], 24 * 320 * 4, 3),
        (["weight"], 2**30, 2),
    ],
    ids=["none", "frozen", "trained", "kept", "just kept", "frozen x"],
)
@each_op(LOG_PROBS.name, CROSS_ENTROPY.name)
def test_no_product_is_spent_that_is_not_needed(op, wanted, budget, expected, backend, device):
    arguments = head(op, device, memory_budget=budget)
    function, formula = first(op.function), first(op.formula)
    assert products(function, arguments, wanted) == expected
    check(op, arguments, wanted=wanted, function=function, formula=formula)


@pytest.mark.parametrize(
    ("hint", "budget", "expected"), [(False, 2**30, 4), (True, SMALL_BUDGET, 3), (True, 2**30, 2)]
)
def test_a_gradient_of_the_entropy_through_a_frozen_head(hint, budget, expected, backend, device):
    arguments = head(LOG_PROBS, device, memory_budget=budget, trains_entropy=hint)
    assert products(LOG_PROBS.function, arguments, ["x"]) == expected
    check(LOG_PROBS, arguments, wanted=["x"])


@pytest.mark.parametrize("budget", [SMALL_BUDGET, 2**30])
def test_only_the_entropy_is_used(budget, backend, device):
    function, formula = (
        lambda f=f, **a: f(**a)[1] for f in (LOG_PROBS.function, LOG_PROBS.formula)
    )
    check(
        LOG_PROBS, head(LOG_PROBS, device, memory_budget=budget), function=function, formula=formula
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("skip_ignored", [False, True])
@each_op(LOG_PROBS.name, CROSS_ENTROPY.name, FUSED.name)
def test_backward_by_slabs_of_classes(op, skip_ignored, dtype, kernels, device):
    """The budget holds neither the logits nor less than a tile of classes for all the tokens."""
    options = {"memory_budget": 3 * SMALL_BUDGET // 4, "skip_ignored": skip_ignored, "softcap": 3.0}
    options |= {"reduction": "none"} if op is FUSED else {}
    arguments = head(op, device, dtype, **options)
    expected = check(op, arguments)
    arguments["x"][arguments["target"] == -100] = torch.nan
    torch.testing.assert_close(run(op.function, arguments), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("wanted", "reduction", "expected"),
    [(["x"], "none", 4), (["x", "weight"], "mean", 5), (["x", "weight"], "none", 8)],
)
def test_products_of_the_divergence(wanted, reduction, expected, backend, device):
    """The teacher is twice as wide, so its logits count twice."""
    arguments = head(FUSED, device, reduction=reduction, memory_budget=2**16)
    assert products(FUSED.function, arguments, wanted) == expected


def test_a_16_bit_divergence_of_many_blocks(kernels, device):
    """The weight's gradient is then summed a slab at a time, with the teacher's logits for each."""
    check(FUSED, head(FUSED, device, torch.bfloat16, memory_budget=2**11))


@pytest.mark.parametrize("wanted", [["x"], ["x", "weight"]], ids=["frozen", "trained"])
@pytest.mark.parametrize("lead", [20.0, 60.0])
def test_a_near_certain_token_keeps_its_digits(lead, wanted, backend, device):
    maker = Maker(device)
    logits, target = maker.activation(3, 40), torch.tensor([0, 17, 39], device=device)
    logits[range(3), target] += lead
    arguments = {"x": logits, "weight": torch.eye(40, device=device), "target": target}
    found = run(first(LOG_PROBS.function), arguments, [torch.ones(3, device=device)], wanted)
    others = (logits.double() - logits[range(3), target, None]).exp()
    others[range(3), target] = 0
    gradient = -others / (1 + others.sum(1, keepdim=True))
    gradient[range(3), target] = -gradient.sum(1)
    close = {"rtol": 3e-5, "atol": 0, "check_dtype": False}
    torch.testing.assert_close(found["result 0"], -others.sum(1).log1p(), **close)
    torch.testing.assert_close(found["gradient of x"], gradient, **close)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("scale", "softcap"), [(1.0, None), (-1.7, 3.0), (30.0, None), (30.0, 80.0), (300.0, None)]
)
def test_one_pass_over_logits_of_any_spread(scale, softcap, dtype, kernels, device, request):
    """With a large scale, scores far above the target's make the kernel take a row again."""
    if (device.type, dtype, softcap) == ("cuda", torch.float32, 80.0):
        reason = "a known limit, in docs/token-losses.md: the error is 1.2 times the bound"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=False))
    options = {"width": 9003, "logit_scale": scale, "softcap": softcap, "biased": False}
    arguments = LOG_PROBS.sample(Maker(device, runnable(dtype, device)), 1, 8, **options)
    arguments["target"][0, 2] = LOG_PROBS.formula(**arguments)[2][0, 2]

    def without_entropy_gradient(function):
        return lambda **a: [y.detach() if i else y for i, y in enumerate(function(**a))]

    function, formula = map(without_entropy_gradient, (LOG_PROBS.function, LOG_PROBS.formula))
    check(LOG_PROBS, arguments, wanted=["x"], function=function, formula=formula)


@pytest.mark.parametrize("beta", [None, 0.0, 0.5, 1.0])
def test_a_gradient_that_is_differentiable_where_one_class_has_all_the_mass(beta, reference):
    """This takes autograd through the reference, whose sum of exponentials is then exactly 1."""
    x = torch.tensor([[20.0, 0, -1]] * 2, requires_grad=True)
    if beta is None:
        log_probs, entropy, _ = liger_ops.fused_linear_log_probs(
            x, torch.eye(3), torch.tensor([0, 1])
        )
        loss = (log_probs + entropy).sum()
    else:
        loss = liger_ops.divergence(x, torch.tensor([[0.0, 1, 2], [30, 0, 0]]), beta=beta)
    plain = torch.autograd.grad(loss, x, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, x, create_graph=True), plain)


@pytest.mark.parametrize("softcap", [None, 0.01])
@pytest.mark.parametrize("classes", [5, 20003])
def test_the_first_of_equally_likely_classes_is_predicted(classes, softcap, backend, device):
    """The soft cap rounds all large logits to one score, and must not decide."""
    bias = torch.linspace(-2, 1, classes, device=device)
    bias[[2, 3, classes - 1]] = 2
    x, weight = torch.ones(5, 1, device=device), torch.zeros(classes, 1, device=device)
    target = torch.tensor([0, 2, 3, classes - 1, -100], device=device)
    for states in (x, x.clone().requires_grad_()):
        found = liger_ops.fused_linear_log_probs(states, weight, target, bias, softcap=softcap)
        assert found[2].tolist() == [2, 2, 2, 2, -1]


def test_moments(backend, device):
    arguments = head(LOG_PROBS, device, width=1153, softcap=3.0, logit_scale=0.5)
    call = LogProbCall(*(arguments[name] for name in LogProbCall._fields[:7]), moments=1)
    stats = TokenStats.of(evaluate(call, temperature=0.7, trains_entropy=False).stats)
    z = 3 * torch.tanh(0.5 * torch.nn.functional.linear(call.x, call.weight, call.bias) / 3) / 0.7
    kept = call.target != -100
    torch.testing.assert_close(stats.mean_score, z.mean(-1) * kept)
    torch.testing.assert_close(stats.log_sum_squares, z.softmax(-1).square().sum(-1).log() * kept)


def without_classes(arguments, count):
    """The sample without its first classes."""
    axis = {"logits": -1, "teacher_logits": -1, "weight": 0, "bias": 0}
    axis |= {"teacher_weight": 0, "teacher_bias": 0}
    cut = {
        n: x.narrow(axis[n], count, x.shape[axis[n]] - count)
        for n, x in arguments.items()
        if n in axis
    }
    return {**arguments, **cut}


def test_masked_classes_have_no_probability(backend, device):
    arguments = LOG_PROBS.sample(Maker(device), batch=1, seq=3, width=20000)
    arguments["bias"][:18000] = -torch.inf
    arguments["target"][:] = torch.tensor([19999, -100, 18000])
    rest = without_classes(arguments, 18000) | {
        "target": arguments["target"].clamp(min=17900) - 18000
    }
    found, expected = run(LOG_PROBS.function, arguments), run(LOG_PROBS.formula, rest)
    for name in ("result 0", "result 1", "gradient of x"):
        torch.testing.assert_close(found[name], expected[name])
    assert not found["gradient of weight"][:18000].any()


@each_beta
@pytest.mark.parametrize("low", [-torch.inf, -500.0, torch.finfo(torch.float32).min])
@each_divergence
def test_classes_that_vanish_on_both_sides_count_for_nothing(op, low, beta, backend, device):
    arguments = op.sample(Maker(device), batch=1, seq=3, width=43, beta=beta, temperature=0.9)
    for name in ("bias", "teacher_bias") if op.gemm else ("logits", "teacher_logits"):
        arguments[name][..., :19] = low
    found, expected = run(op.function, arguments), run(op.formula, without_classes(arguments, 19))
    assert all(value.isfinite().all() for value in found.values())
    torch.testing.assert_close(found["result 0"], expected["result 0"])
    name = "gradient of bias" if op.gemm else "gradient of logits"
    torch.testing.assert_close(found[name][..., 19:], expected[name])
    assert not found[name][..., :19].any()


@pytest.mark.parametrize(
    ("beta", "side"),
    [(0.0, "teacher_logits"), (1.0, "logits"), (0.3, "logits"), (0.3, "teacher_logits")],
)
def test_a_class_that_one_side_lacks(beta, side, backend, device):
    arguments = PLAIN.sample(Maker(device), beta=beta)
    arguments[side][..., :9] = -1e3
    expected = run(PLAIN.formula, in_float64(arguments))
    arguments[side][..., :9] = -torch.inf
    torch.testing.assert_close(run(PLAIN.function, arguments), expected, check_dtype=False)


@each_beta
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@each_divergence
def test_a_student_equal_to_its_teacher_gives_zero(op, dtype, beta, backend, device):
    maker = Maker(device, runnable(dtype, device))
    arguments = op.sample(maker, width=1153, beta=beta, temperature=0.7, reduction="none")
    for name in ("x", "weight", "bias") if op.gemm else ("logits",):
        arguments[f"teacher_{name}"] = arguments[name]
    assert not any(value.any() for value in run(op.function, arguments).values())


@each_beta
@each_divergence
def test_nan_is_hidden_only_in_ignored_rows(op, beta, backend, device):
    arguments = op.sample(Maker(device), beta=beta, reduction="none")
    expected, ignored = run(op.function, arguments), arguments["target"] == -100
    for name in op.per_token[:2]:
        arguments[name][ignored] = torch.nan
    torch.testing.assert_close(run(op.function, arguments), expected, rtol=0, atol=0)
    for row, name in enumerate(op.per_token[:2]):
        arguments[name][row, 0, 0] = torch.nan
    assert op.function(**arguments)[:, 0].isnan().all()


@each_divergence
def test_the_teacher_is_constant(op, backend, device):
    arguments = op.sample(Maker(device))
    teacher = [name for name, x in arguments.items() if "teacher" in name and torch.is_tensor(x)]
    assert not op.function(**with_grad(arguments, teacher)).requires_grad


def test_an_upstream_nan_at_an_ignored_token_stays_out(backend, device):
    arguments = head(LOG_PROBS, device)
    upstream = torch.where(arguments["target"] == -100, torch.nan, 1.0)
    for wanted in (["x"], ["x", "weight"]):
        found = run(first(LOG_PROBS.function), arguments, [upstream], wanted)
        assert all(value.isfinite().all() for value in found.values())


@each_op(LOG_PROBS.name, PLAIN.name, FUSED.name)
@pytest.mark.parametrize("seq", [0, 3], ids=["no tokens", "all ignored"])
def test_nothing_to_score(op, seq, backend, device):
    arguments = op.sample(Maker(device), seq=seq, **({"skip_ignored": True} if op.gemm else {}))
    arguments["target"].fill_(-100)
    values = check(op, arguments)
    assert not any(value.any() for value in values.values() if value.is_floating_point())


@each_op(LOG_PROBS.name, FUSED.name)
def test_an_fp32_head_on_16_bit_states_computes_in_fp32(op, backend, device):
    arguments = head(op, device)
    arguments["x"] = arguments["x"].to(runnable(torch.bfloat16, device))

    def formula(x, weight, **others):
        return op.formula(x.to(weight.dtype), weight, **others)

    check(op, arguments, formula=formula, precision=torch.float32)


@each_op(LOG_PROBS.name, FUSED.name)
def test_autocast(op, backend, device):
    dtype = runnable(torch.bfloat16, device)
    function, formula = (under_autocast(f, device, dtype) for f in (op.function, op.formula))
    check(op, head(op, device), function=function, formula=formula, precision=dtype)


def test_one_graph_serves_logits_that_fit_and_logits_that_do_not(reference):
    torch.compiler.reset()
    compiled = torch.compile(first(LOG_PROBS.function), fullgraph=True, backend="aot_eager")
    for index, seq in enumerate((3, 100, 7)):
        arguments = LOG_PROBS.sample(Maker("cpu"), seq=seq, memory_budget=2**13)
        leaves = with_grad(arguments)
        for name in LOG_PROBS.per_token:
            torch._dynamo.mark_dynamic(leaves[name], 1, min=2, max=512)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            compiled(**leaves).sum().backward()
        expected = run(first(LOG_PROBS.formula), arguments, [torch.ones(2, seq)])
        torch.testing.assert_close(leaves["weight"].grad, expected["gradient of weight"])


@pytest.mark.gpu
@each_op(LOG_PROBS.name, FUSED.name)
def test_memory_follows_the_budget(op, kernels, device):
    maker, budget = Maker(device, torch.bfloat16), 2**26
    options = {"width": 32768, "hidden": 64, "memory_budget": budget}
    arguments = with_grad(op.sample(maker, 1, 8192, **options))
    for _ in range(2):  # cuBLAS takes its workspace on first use
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        first(op.function)(**arguments).sum().backward()
        peak = torch.cuda.max_memory_allocated() - before
    beside = 6 * (arguments["x"].numel() + arguments["weight"].numel()) + 128 * 8192
    assert peak - beside <= budget  # Whole logits take 8 budgets.


def test_modules_pass_their_options_on(reference):
    modules = {
        LOG_PROBS.name: liger_ops.nn.FusedLinearLogProbs,
        PLAIN.name: liger_ops.nn.DivergenceLoss,
        FUSED.name: liger_ops.nn.FusedLinearDivergenceLoss,
    }
    for name, module in modules.items():
        arguments = OP[name].sample(Maker("cpu"), **OP[name].variant(1))
        inputs = {key: x for key, x in arguments.items() if torch.is_tensor(x)}
        made = module(**{key: x for key, x in arguments.items() if key not in inputs})
        torch.testing.assert_close(made(**inputs), OP[name].formula(**arguments))
        assert "temperature=2.0" in repr(made) and not made.state_dict()
