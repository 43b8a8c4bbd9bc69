"""What `lora_linear` promises beyond the generic tests, and the inner ops that `patch` calls."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from tests.ops.test_derivatives import over_inputs
from tests.ops.test_properties import DTYPES, check_sample
from tests.support.checks import (
    as_tuple,
    assert_identical,
    assert_within_bound,
    check,
    floating,
    in_float64,
    record,
    run,
    runnable,
    widen,
    with_grad,
)
from tests.support.inputs import BF16, F16, F32, F64, LAYOUTS, Maker
from tests.support.op_table import OP, each_op
from tests.support.records.lora import slots_of
from torch_library_defs.core.op import OPS
from torch_library_defs.lora import split_mlp

LINEAR, MLP = OP["lora_linear"], OP["lora_mlp"]
each_inner_op = each_op("lora_projections", "lora_mlp")
each_lora_op = each_op("lora_linear", "lora_projections", "lora_mlp")
PLAIN = {"lora_linear": {"masked": False}, "lora_projections": {"own_base": ()}, "lora_mlp": {}}


def trained(arguments):
    return [name for name in floating(arguments) if name.startswith(("x", "lora"))]


def under_autocast(function, dtype, device):
    def call(**arguments):
        with torch.autocast(device.type, dtype):
            return function(**arguments)

    return call


@each_inner_op
def test_inner_ops_meet_the_error_bound(op, backend, device):
    @given(
        dtypes=st.sampled_from(DTYPES),
        layouts=st.lists(st.sampled_from(list(LAYOUTS)), min_size=3, max_size=3),
        seq=st.sampled_from([5, 2, 70]),
        options=st.fixed_dictionaries({n: st.sampled_from(v) for n, v in op.options.items()}),
    )
    def holds(dtypes, layouts, seq, options):
        check_sample(op, device, dtypes, layouts, seq=seq, **options)

    holds()
    for index in range(6):
        check_sample(op, device, DTYPES[index], ["contiguous"], **op.variant(index))


@each_inner_op
def test_each_input_of_an_inner_op_alone_gets_its_gradient(op, backend, device):
    arguments = op.sample(Maker(device))
    for name in floating(arguments):
        arguments_run = with_grad(arguments, [name])
        actual, expected = (
            torch.autograd.grad(
                sum(y.sin().sum() for y in as_tuple(f(**arguments_run))), arguments_run[name]
            )
            for f in (op.function, op.formula)
        )
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@each_inner_op
def test_second_derivatives_and_registration_of_inner_ops(op, reference):
    options = {"width": 3, "outputs": 2, "rank": 1, "masks": (True, False, False)}
    arguments = op.sample(Maker("cpu", F64), batch=1, seq=2, **options)
    assert torch.autograd.gradgradcheck(
        *over_inputs(op.function, with_grad(arguments)), fast_mode=True
    )
    for func, args, kwargs, _ in record(op, arguments):
        trains = "backward" not in func.name()
        args = tree_map_only(
            torch.Tensor, lambda x, t=trains: x.detach().requires_grad_(t and x.requires_grad), args
        )
        assert set(torch.library.opcheck(func, args, kwargs).values()) == {"SUCCESS"}


@pytest.mark.parametrize("variant", [0, 1])
def test_the_mlp_in_two_ops_is_the_same(variant, backend, device):
    def in_two(x, activation, **arguments):
        return split_mlp.gated_mlp(x, slots_of(arguments), activation)

    arguments = MLP.sample(Maker(device), **MLP.variant(variant))
    torch.testing.assert_close(run(in_two, arguments), run(MLP.function, arguments))
    for func, args, _, results in record(replace(MLP, inner=in_two), arguments)[:2]:
        (op,) = (op for op in OPS if op.overload is func)
        torch.testing.assert_close(results, as_tuple(op.decomposed(*args)), rtol=1e-4, atol=1e-4)


def test_an_unused_projection_gives_its_adapter_no_gradient(backend, device):
    op, gradients = OP["lora_projections"], []
    for function in (op.function, op.formula):
        arguments = with_grad(op.sample(Maker(device)))
        function(**arguments)[1].sin().sum().backward()
        gradients.append({name: arguments[name].grad for name in floating(arguments)})
    assert gradients[0]["lora_a"] is None
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_without_autocast_fp32_adapters_get_fp32_gradients(dtype, masked, backend, device):
    seq = 2000 if device.type == "cuda" else 40
    maker = Maker(device, dtype, F32)
    arguments = LINEAR.sample(maker, seq=seq, width=160, outputs=72, rank=16, masked=masked)
    upstream = maker.upstream([LINEAR.formula(**arguments)])
    actual = run(LINEAR.function, arguments, upstream)
    truth = run(LINEAR.formula, in_float64(arguments), [widen(upstream[0])])
    for name in ("gradient of lora_a", "gradient of lora_b"):
        assert actual[name].dtype == F32
        assert (actual[name] - truth[name]).norm() <= 4e-6 * truth[name].norm(), name


@pytest.mark.parametrize("x_dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("variant", [0, 1])
@each_lora_op
def test_fp32_adapters_under_autocast(op, variant, x_dtype, backend, device):
    dtype = runnable(BF16, device)
    maker = Maker(device, runnable(x_dtype, device), F32)
    arguments = op.sample(maker, seq=33, **{**op.variant(variant), "width": 64})
    function, formula = (under_autocast(f, dtype, device) for f in (op.function, op.formula))
    upstream = maker.upstream(as_tuple(formula(**arguments)))
    actual, eager = (run(f, arguments, upstream) for f in (function, formula))
    truth = run(op.formula, in_float64(arguments), list(map(widen, upstream)))
    for name, value in actual.items():
        assert_within_bound(value, eager[name], truth[name], name, dtype)


@pytest.mark.parametrize("autocast", [False, True])
@each_lora_op
def test_no_tokens_give_zero_gradients_in_16_bits(op, autocast, backend, device):
    arguments = op.sample(Maker(device, BF16, F32), seq=0)
    function = under_autocast(op.function, BF16, device) if autocast else op.function
    assert not any(value.any() for value in run(function, arguments).values())


@pytest.mark.parametrize("probability", [0.3, 1.0])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_dropout_draws_the_mask_that_peft_would(dtype, probability, backend, device):
    def as_peft(x, weight, lora_a, lora_b, scale, bias, dropout, mask):
        dropped = F.dropout(x.to(lora_a.dtype), dropout)
        term = F.linear(F.linear(dropped, lora_a), lora_b) * scale
        return (F.linear(x, weight, bias) + term).to(x.dtype)

    def seeded(function):
        torch.manual_seed(3)
        return run(function, arguments)

    arguments = LINEAR.sample(Maker(device, dtype, F32), seq=16, masked=False)
    arguments["dropout"] = probability
    actual, expected = seeded(LINEAR.function), seeded(as_peft)
    for name, value in expected.items():
        assert (actual[name] - value).norm() <= 2 * max(torch.finfo(dtype).eps, 1e-5) * value.norm()
    again = seeded(lambda x, **a: checkpoint(LINEAR.function, x, use_reentrant=False, **a))
    assert_identical(again, actual)
    differs = not torch.equal(LINEAR.function(**arguments), actual["result 0"])
    assert differs == (probability < 1)


def saved_sizes(op, arguments):
    """The sizes of the saved tensors that are not arguments."""
    arguments, saved = with_grad(arguments, trained(arguments)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        op.function(**arguments)
    return sorted(x.shape[-1] for x in saved if not any(x is y for y in arguments.values())), saved


def test_what_is_saved_under_autocast(backend, device):
    maker = Maker(device, runnable(BF16, device), F32)
    with torch.autocast(device.type, maker.dtype):
        assert saved_sizes(LINEAR, LINEAR.sample(maker, masked=False))[0] == [4]
        # The narrows, gate and up, but not their product.
        assert saved_sizes(MLP, MLP.sample(maker, outputs=40))[0] == [4 + 12 + 20, 40, 40]
        op = OP["lora_projections"]
        arguments = op.sample(maker)
        sizes, saved = saved_sizes(op, arguments)
    assert sizes == [4 + 12 + 20] and not any(x.shape == arguments["base_2"].shape for x in saved)


def aten_calls(action):
    """The name and the operands' shapes of each ATen op that runs, in the ops' bodies too."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        action()
    return [(event.name, event.input_shapes) for event in profile.events()]


def products_with(calls, shape):
    products = ("aten::addmm_", "aten::addmm", "aten::mm")
    shapes = (list(shape), list(shape)[::-1])
    return sum(name in products and any(s in shapes for s in sizes) for name, sizes in calls)


@each_op("lora_linear", "lora_projections")
def test_only_products_pass_over_the_activations(op, kernels, device):
    arguments = op.sample(Maker(device), batch=1, seq=37, with_bias=False, **PLAIN[op.name])
    leaves = with_grad(arguments, trained(arguments))
    upstream = Maker(device).upstream(as_tuple(op.formula(**arguments)))
    calls = aten_calls(lambda: torch.autograd.backward(op.function(**leaves), upstream))
    passes = ("aten::add", "aten::add_", "aten::mul", "aten::mul_", "aten::copy_", "aten::sum")
    assert not [call for call in calls if call[0] in passes and 37 in call[1][0]]
    # A frozen weight makes the result and the gradient of x, and has no gradient of its own.
    assert products_with(calls, arguments["weight"].shape) == 2


@pytest.mark.parametrize(("is_last", "products"), [(True, 1), (False, 2)])
@each_op("lora_linear", "lora_mlp")
def test_a_checkpoint_does_not_repeat_its_last_base_product(op, is_last, products, backend, device):
    def layer(**arguments):
        result = op.function(**arguments)
        return result + 1 if is_last else result.sin()

    arguments = op.sample(Maker(device), **PLAIN[op.name])
    wanted, found = trained(arguments), []
    recomputed = lambda **a: checkpoint(layer, use_reentrant=False, **a)  # noqa: E731
    calls = aten_calls(lambda: found.append(run(recomputed, arguments, wanted=wanted)))
    assert_identical(found[0], run(layer, arguments, wanted=wanted))
    transposed = list(arguments["weight_3" if op is MLP else "weight"].shape)[::-1]
    # In the MLP, the gradient of x takes two more operands of this shape.
    others = 2 if op is MLP else 0
    assert sum(n == "aten::addmm_" and s[2] == transposed for n, s in calls) == products + others


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("rank", [16, 64])
def test_an_mlp_of_a_real_size(rank, masked, autocast, kernels, device):
    options = {"width": 1024, "outputs": 3072, "rank": rank, "masks": (masked,) * 3}
    arguments = MLP.sample(Maker(device, BF16, F32), batch=1, seq=3001, with_bias=False, **options)
    function, formula = MLP.function, MLP.formula
    if autocast:
        function, formula = (under_autocast(f, BF16, device) for f in (function, formula))
    first = check(MLP, arguments, wanted=trained(arguments), function=function, formula=formula)
    assert_identical(run(function, arguments, wanted=trained(arguments)), first)
