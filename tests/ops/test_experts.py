"""What is particular to `moe_experts`: its routings, its forms, and its choice of products."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import liger_ops
from tests.support.checks import assert_identical, check, record, run, runnable, with_grad
from tests.support.inputs import BF16, F16, F32, Maker
from tests.support.op_table import OP
from tests.support.records.experts import FORMS, PLAIN

EXPERTS = OP["moe_experts"]
# What becomes of a random routing over five experts.
ROUTINGS = {
    "all on one expert": lambda index: torch.full_like(index, 3),
    "first and last idle": lambda index: index.clamp(1, 3),
    "middle idle": lambda index: index % 2 * 4,
    "all on other ranks": lambda index: torch.full_like(index, 5),
}


def spoil_free_memory(device):
    """Makes what a GPU's allocator hands out next hold NaN, which shows any unwritten result."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        blocks = [torch.full((size,), torch.nan, device=device) for size in [2**24] + [2**17] * 32]
        del blocks


@pytest.fixture(params=["reference", "Triton products", "grouped_mm"])
def any_products(request, monkeypatch):
    """Takes each way at any size. Where `grouped_mm` is a loop, it is slow but gives the same."""
    if request.param == "reference":
        return request.getfixturevalue("reference")
    request.getfixturevalue("kernels")
    from liger_ops.kernels.experts import products

    monkeypatch.setattr(products, "has_grouped_mm", lambda *_: request.param == "grouped_mm")
    monkeypatch.setattr(products, "least_rows_of_grouped_mm", lambda *_: 0)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_uneven_routings(routing, any_products, device):
    maker = Maker(device, runnable(BF16, device))
    arguments = EXPERTS.sample(maker, 1, 70, experts=5, form="gpt-oss")
    index = arguments["top_k_index"] = ROUTINGS[routing](arguments["top_k_index"])
    spoil_free_memory(device)
    values = check(EXPERTS, arguments)
    idle = [expert for expert in range(5) if not (index == expert).any()]
    for name in ("gate_up", "down", "gate_up_bias", "down_bias", "gate_up_lora_b"):
        assert not values[f"gradient of {name}"][idle].any(), name


def test_what_is_not_chosen_may_hold_anything(backend, device):
    arguments = EXPERTS.sample(Maker(device), experts=5)
    index = arguments["top_k_index"].where(arguments["top_k_index"] != 2, 5)
    expected = run(EXPERTS.function, {**arguments, "top_k_index": index})
    for name in ("gate_up", "down", "gate_up_bias", "down_bias"):
        arguments[name][2] = torch.nan
    arguments["top_k_weights"][index == 5] = torch.nan
    assert_identical(run(EXPERTS.function, {**arguments, "top_k_index": index}), expected)


@pytest.mark.parametrize(("experts", "top_k", "seq"), [(70, 10, 30), (2, 1, 300), (3, 0, 4)])
def test_numbers_of_experts(experts, top_k, seq, backend, device):
    options = dict(width=8, inner=8, experts=experts, top_k=top_k, **PLAIN)
    check(EXPERTS, EXPERTS.sample(Maker(device), 1, seq, **options))


@pytest.mark.parametrize(("pairs", "experts"), [(1, 1), (513, 133), (17_000, 3)])
def test_the_sort_is_stable(pairs, experts, kernels, device):
    from liger_ops.kernels.experts.routing import route

    index = Maker(device).indices(pairs, size=experts + 1)
    routing, order = route(index[:, None], experts), index.argsort(stable=True)
    local = order[: (index < experts).sum()]
    assert routing.ends.tolist() == index.bincount(minlength=experts)[:experts].cumsum(0).tolist()
    assert routing.pairs[: len(local)].tolist() == local.tolist()
    assert routing.rows.tolist() == order.argsort().where(index < experts, -1).tolist()


@pytest.mark.parametrize("form", ["gpt-oss", "silu"])
def test_values_past_the_limit_and_at_it(form, backend, device):
    """Whole numbers make the products exact, so that rounding cannot move one across the limit."""
    arguments = EXPERTS.sample(Maker(device), seq=20, width=7, form=form, **PLAIN)
    arguments.update(x=arguments["x"].round(), gate_up=(4 * arguments["gate_up"]).round(), limit=2)
    check(EXPERTS, arguments)


@pytest.mark.parametrize(
    "option",
    [{"interleaved": True}, {"limit": 1.0}, {"up_offset": 1.0}, {"alpha": 2.0}],
    ids=str,
)
def test_options_that_would_do_nothing_are_refused(option):
    arguments = EXPERTS.sample(Maker("cpu"), form="ungated")
    with pytest.raises(ValueError, match=f"moe_experts: {next(iter(option))} must be"):
        liger_ops.moe_experts(**arguments, **option)


@pytest.mark.parametrize(("x_size", "down_size", "scale"), [(0.1, 3, 1e4), (0.03, 1, 1024)])
def test_small_router_weights_keep_fp16_in_range(x_size, down_size, scale, backend, device):
    maker = Maker(device, F16, F32)
    arguments = EXPERTS.sample(maker, experts=8, top_k=8, **PLAIN)
    arguments["x"] *= x_size
    arguments["gate_up"] *= 0.4
    arguments["down"] *= down_size
    arguments["top_k_weights"].fill_(1 / 8)
    check(EXPERTS, arguments, [maker.activation(2, 5, 64, std=scale)])


def test_autocast_casts_the_factors(backend, device):
    dtype, arguments = runnable(BF16, device), EXPERTS.sample(Maker(device))
    factors = {name: arguments[name].to(dtype) for name in ("x", "gate_up", "down")}
    with torch.autocast(device.type, dtype):
        actual = liger_ops.moe_experts(**arguments)
    assert torch.equal(actual, liger_ops.moe_experts(**{**arguments, **factors}))


@pytest.fixture
def products(kernels, monkeypatch):
    """Lists the grouped products that run."""
    from liger_ops.kernels.experts import products

    def noted(name, function):
        return lambda *args, **kwargs: seen.append(name) or function(*args, **kwargs)

    seen = []
    for name in ("project", "fill_weight_gradient"):
        monkeypatch.setattr(products, name, noted(name, getattr(products, name)))
    return seen


@pytest.mark.parametrize(
    ("wanted", "with_weights", "gradients"),
    [(None, 4, 2), (["x", "top_k_weights"], 4, 0), (["top_k_weights"], 3, 0), (["down"], 2, 1)],
)
def test_no_product_is_spent_on_what_is_frozen(wanted, with_weights, gradients, products, device):
    check(EXPERTS, EXPERTS.sample(Maker(device), **PLAIN), wanted=wanted)
    assert (products.count("project"), products.count("fill_weight_gradient")) == (
        with_weights,
        gradients,
    )


def test_a_checkpoint_does_not_repeat_the_down_projection(products, device):
    from liger_ops.kernels.activation_math import _form

    _form.cache_clear()  # Its first call runs autograd, which the checkpoint must not see.
    arguments = with_grad(EXPERTS.sample(Maker(device), **PLAIN))
    checkpoint(liger_ops.moe_experts, use_reentrant=False, **arguments).sum().backward()
    assert products.count("project") == 5


def test_backward_takes_any_split_of_the_tokens(kernels, device):
    """DTensor may shard backward in another way than forward."""
    arguments = EXPERTS.sample(Maker(device), **PLAIN)
    _, (backward, args, _, whole) = record(EXPERTS, arguments)
    half = backward(*(x[1:] if torch.is_tensor(x) and x.shape[:2] == (2, 5) else x for x in args))
    torch.testing.assert_close(half[:2], tuple(gradient[1:] for gradient in whole[:2]))


def test_one_graph_serves_any_routing(reference):
    torch.compiler.reset()
    compiled = torch.compile(liger_ops.moe_experts, fullgraph=True, backend="aot_eager")
    arguments = EXPERTS.sample(Maker("cpu"), experts=5)
    check(EXPERTS, arguments, function=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        for change in ROUTINGS.values():
            routed = {**arguments, "top_k_index": change(arguments["top_k_index"])}
            check(EXPERTS, routed, function=compiled)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("form", list(FORMS)[:2])
def test_full_tiles_repeat_and_never_wait_for_the_device(form, dtype, device):
    sizes = {"width": 520, "inner": 256, "experts": 9, "top_k": 3, "ranks": (16, 0)}
    maker = Maker(device, dtype)
    arguments = EXPERTS.sample(maker, 1, 1700, form=form, **sizes)
    arguments.update(limit=None)  # Rounding would move a few values across it.
    upstream = maker.upstream([arguments["x"]])
    spoil_free_memory(device)
    expected = check(EXPERTS, arguments, upstream)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = run(EXPERTS.function, arguments, upstream)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(again, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [24, 264])
@pytest.mark.parametrize("form", ["silu", "gelu_tanh"])
def test_tf32_is_used_where_it_is_allowed(form, width, device, matmul_flags):
    arguments = EXPERTS.sample(Maker(device), 1, 300, form=form, width=width, inner=128)
    exact = run(EXPERTS.function, arguments)
    matmul_flags.allow_tf32 = True
    rounded = run(EXPERTS.function, arguments)
    assert not torch.equal(rounded["result 0"], exact["result 0"])
    for name, value in exact.items():
        assert (rounded[name] - value).norm() <= 0.01 * value.norm(), name
