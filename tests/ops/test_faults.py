"""Ordinary inputs on which fused kernels have been known to go wrong.

Those that concern every op are in test_contract.py (backward twice), test_shapes.py (width 65,537,
offsets past 2³¹), test_errors.py (indices out of range) and test_cuda.py (graphs, new row counts).
"""

import pytest
import torch

import liger_ops
from tests.support.checks import (
    as_tuple,
    assert_identical,
    check,
    floating,
    run,
    runnable,
    with_grad,
)
from tests.support.inputs import Maker
from tests.support.op_table import OP, each_op, formulas

each_loss = each_op(where=lambda op: "reduction" in op.options)


def test_gradient_shared_with_another_branch(backend, device):
    """An addition hands the same gradient tensor to both of its operands."""
    m = Maker(device)
    z, x, g = (m.activation(8, 64) for _ in range(3))
    original = g.clone()
    values = run(lambda z, x: 2 * z + liger_ops.rms_norm(x), {"z": z, "x": x}, [g])
    assert torch.equal(values["gradient of z"], 2 * original)
    assert torch.equal(g, original)


def test_rope_of_an_activation_that_autograd_saved(backend, device):
    """tanh keeps its result for backward, so rotating that in place corrupts dq."""

    def after_tanh(rope):
        return lambda q, **rest: rope(q.transpose(1, 2).tanh().transpose(1, 2), **rest)

    op, arguments = OP["rope"], OP["rope"].sample(Maker(device, layouts=["heads"]))
    check(op, arguments, function=after_tanh(op.function), formula=after_tanh(op.formula))


def test_cross_entropy_leaves_the_logits(backend, device):
    arguments = with_grad(OP["cross_entropy"].sample(Maker(device)))
    original = arguments["logits"].detach().clone()
    liger_ops.cross_entropy(**arguments).backward()
    assert torch.equal(arguments["logits"], original)


@pytest.mark.parametrize("outlier", [False, True])
def test_poly_norm_powers_do_not_overflow_fp16(outlier, backend, device):
    arguments = OP["poly_norm"].sample(Maker(device, torch.float16), 1, 4, width=8192)
    if outlier:
        arguments["x"][0, 2, 100] = 41  # its cube is past fp16's largest value
    check(OP["poly_norm"], arguments)


@pytest.mark.parametrize("shape", [(), (1,)], ids=str)
def test_poly_norm_bias_gradient_has_the_shape_of_the_bias(shape, backend, device):
    values = check(OP["poly_norm"], OP["poly_norm"].sample(Maker(device), bias_shape=shape))
    assert values["gradient of bias"].shape == shape


def test_rms_norm_without_casting_still_sums_in_fp32(backend, device):
    x = Maker(device, torch.float16).activation(4, 4096, std=5.0)
    y = check(OP["rms_norm"], {"x": x, "casting_mode": "none"})["result 0"]
    assert (y.float().square().mean(-1) - 1).abs().max() < 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_layer_norm_of_rows_far_from_zero(dtype, backend, device):
    m = Maker(device, runnable(dtype, device))
    x = m.activation(64, 1024, mean=50.0)
    check(OP["layer_norm"], {"x": x, "weight": m.param(1024), "bias": m.param(1024)})


@pytest.mark.parametrize("real", [False, True], ids=["complex", "real"])
def test_llama4_rope_gives_each_sample_its_table(real, backend, device):
    op = OP["llama4_rope"]
    check(op, op.sample(Maker(device), batch=3, table="per_sample", real=real))


@pytest.mark.parametrize("unsqueeze_dim", [1, 2])
def test_rope_reads_both_halves_of_its_tables(unsqueeze_dim, backend, device):
    # With as many heads as positions, mistaking one for the other raises nothing.
    op = OP["rope"]
    check(op, op.sample(Maker(device), seq=4, heads=(4, 4), unsqueeze_dim=unsqueeze_dim))


def test_rope_passes_the_channels_past_its_tables(backend, device):
    arguments = OP["rope"].sample(Maker(device), width=128, partial=True)
    assert arguments["cos"].shape[-1] == 32
    values = check(OP["rope"], arguments)
    assert torch.equal(values["result 0"][..., 32:], arguments["q"][..., 32:])
    assert torch.equal(values["result 1"][..., 32:], arguments["k"][..., 32:])


def test_mrope_broadcasts_its_tables_over_the_batch(backend, device):
    op = OP["qwen2vl_mrope"]
    check(op, op.sample(Maker(device), batch=2, table="shared"))


@each_op("swiglu", "geglu")
def test_gate_and_up_do_not_broadcast(op, backend, device):
    with pytest.raises(ValueError, match=r"(?=.*8, 64)(?=.*1, 64)"):
        op.function(torch.ones(8, 64, device=device), torch.ones(1, 64, device=device))


def test_embedding_counts_a_repeated_index_exactly(backend, device):
    dtype = runnable(torch.bfloat16, device)  # bf16 stops counting at 256, and fp16 at 2048
    arguments = {
        "weight": Maker(device, dtype).activation(8, 64),
        "indices": torch.full((4096,), 5, device=device),
    }
    ones = torch.ones(4096, 64, dtype=dtype, device=device)
    expected = torch.zeros_like(arguments["weight"])
    expected[5] = 4096
    assert torch.equal(run(liger_ops.embedding, arguments, [ones])["gradient of weight"], expected)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@each_loss
def test_every_label_ignored(op, reduction, backend, device):
    arguments = op.sample(Maker(device), reduction=reduction)
    arguments[op.labels].fill_(-100)
    assert not any(value.any() for value in check(op, arguments).values())


def test_norm_of_no_rows_has_a_zero_weight_gradient(backend, device):
    arguments = OP["rms_norm"].sample(Maker(device), batch=3, seq=0, width=2520)
    values = run(liger_ops.rms_norm, arguments)
    assert values["result 0"].shape == (3, 0, 2520)
    assert torch.equal(values["gradient of weight"], torch.zeros(2520, device=device))


def test_fp16_cross_entropy_does_not_underflow_before_the_loss_scale(backend, device):
    # A probability over the row count must fall below fp16's smallest value, 6e-8.
    rows, classes = (4096, 32768) if device.type == "cuda" else (32, 32768)
    logits = torch.randn(rows, classes, dtype=torch.float16, device=device)
    if device.type == "cpu":
        logits *= 3
    arguments = {"logits": logits, "target": torch.randint(classes, (rows,), device=device)}
    scale = [torch.tensor(65536.0, device=device)]

    def zeros(function):
        return (run(function, arguments, scale)["gradient of logits"] == 0).float().mean().item()

    # A handful of values lie on the boundary between rounding up and down.
    assert zeros(liger_ops.cross_entropy) <= zeros(formulas.cross_entropy) + 1e-5


@each_loss
def test_each_token_takes_its_own_upstream_gradient(op, backend, device):
    arguments = op.sample(Maker(device), reduction="none")
    loss = op.formula(**arguments)
    check(op, arguments, [torch.arange(loss.numel(), device=device).view(loss.shape).float()])


@pytest.mark.parametrize("stride", [0, 2])
@each_op()
def test_strided_upstream_gradient(op, stride, backend, device):
    options = {"reduction": "none"} if "reduction" in op.options else {}
    arguments = op.sample(Maker(device), **options)
    results = as_tuple(op.formula(**arguments))
    if stride == 0:  # as the backward of .sum() makes
        upstream = [y.new_ones(()).expand(y.shape) for y in results]
    else:
        upstream = Maker(device, layouts=["every_other"]).upstream(results)
    check(op, arguments, upstream)


@each_op("rms_norm", "swiglu", "fused_add_rms_norm", "fused_linear_cross_entropy")
def test_second_order_gradient(op, backend, device):
    arguments = op.sample(Maker(device, torch.float64))

    def gradient_penalty(function):
        def penalty(**leaves):
            loss = sum(y.sin().sum() for y in as_tuple(function(**leaves)))
            inputs = [leaves[name] for name in floating(leaves)]
            return sum(
                g.square().sum() for g in torch.autograd.grad(loss, inputs, create_graph=True)
            )

        return run(penalty, arguments)

    torch.testing.assert_close(gradient_penalty(op.function), gradient_penalty(op.formula))


def test_residual_around_a_norm_under_inductor(kernels, device):
    op = OP["rms_norm"]
    compiled = torch.compile(lambda x, weight: x + liger_ops.rms_norm(x, weight), fullgraph=True)
    arguments = {"x": Maker(device).activation(8, 64), "weight": Maker(device, seed=2).param(64)}
    first = check(
        op, arguments, function=compiled, formula=lambda x, weight: x + op.formula(x, weight)
    )
    assert_identical(run(compiled, arguments), first)


@pytest.mark.parametrize("mode", ["llama", "gemma"])
def test_casting_modes_round_where_they_say(mode, backend, device):
    op = OP["rms_norm"]
    maker = Maker(device, runnable(torch.bfloat16, device))
    arguments = op.sample(maker, seq=16, casting_mode=mode)
    y = op.function(**arguments)

    def share_equal(casting_mode):
        return (y == op.formula(**{**arguments, "casting_mode": casting_mode})).float().mean()

    # An fp32 sum in another order moves a rare value across a rounding boundary.
    assert share_equal(mode) > 0.99
    assert share_equal({"llama": "gemma", "gemma": "llama"}[mode]) < 0.9


@each_op("swiglu", "geglu")
def test_gates_far_from_zero_stay_finite(op, backend, device):
    arguments = op.sample(Maker(device), batch=1, seq=1)
    arguments["gate"][0, 0, :8] = torch.tensor([-6e4, -200, -90, -20, 0, 20, 90, 200])
    check(op, arguments)


@each_op("rms_norm", "layer_norm", "poly_norm")
def test_rows_of_zeros(op, backend, device):
    arguments = op.sample(Maker(device))
    arguments["x"][0, 1] = 0
    check(op, arguments)


@pytest.mark.parametrize("labelled", [False, True])
def test_tvd_keeps_the_same_signs_by_either_route(labelled, kernels, device):
    """Backward may run the kernel on what the reference's forward has saved."""
    arguments = OP["tvd"].sample(Maker(device), labelled=labelled)
    p, q, labels = (arguments[name] for name in ("p", "q", "shift_labels"))
    q[:, ::3], q[0, 1] = p[:, ::3], torch.nan
    _, signs = torch.ops.liger.tvd_signs(p, q, labels, "sum", -100)
    with liger_ops.use_reference():
        assert torch.equal(torch.ops.liger.tvd_signs(p, q, labels, "sum", -100)[1], signs)
        loss = liger_ops.tvd(p.requires_grad_(), q, labels, "sum")
    assert torch.equal(loss.grad_fn.saved_tensors[0], signs)
    kept = 1 if labels is None else (labels != -100)[:, None]
    expected = 0.5 * (p - q).detach().nan_to_num().sign() * kept
    assert torch.equal(torch.autograd.grad(loss, p)[0], expected)


def test_tvd_names_a_missing_input_when_the_other_is_trained():
    with pytest.raises(TypeError, match="tvd: p must be a tensor"):
        liger_ops.tvd(None, torch.rand(2, 8, requires_grad=True))


def test_tvd_has_no_gradient_where_the_distributions_agree(backend, device):
    arguments = OP["tvd"].sample(Maker(device))
    arguments["q"][:, ::2] = arguments["p"][:, ::2]
    assert not check(OP["tvd"], arguments)["gradient of p"][:, ::2].any()
