"""Results and gradients against the eager formulas, over shapes, dtypes, strides and options."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.checks import check, runnable
from support.inputs import LAYOUTS, Maker
from support.op_table import OP, OPS, each_op

import liger_ops

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
# Activations and parameters. The unequal pairs are those that autocast makes.
DTYPES = [(F32, F32), (BF16, BF16), (F16, F16), (BF16, F32), (F64, F64), (F16, F32), (F32, BF16)]


def check_sample(op, device, dtypes, layouts, seed=0, **options):
    maker = Maker(device, *(runnable(dtype, device) for dtype in dtypes), layouts, seed)
    check(op, op.sample(maker, **options), upstream=maker)


@each_op()
def test_any_sample_meets_the_error_bound(op, backend, device):
    @given(
        dtypes=st.sampled_from(DTYPES),
        layouts=st.lists(st.sampled_from(list(LAYOUTS)), min_size=3, max_size=3),
        seed=st.integers(0, 2**16),
        batch=st.integers(1, 3),
        seq=st.sampled_from([5, 1, 2, 8, 13]),
        options=st.fixed_dictionaries({n: st.sampled_from(v) for n, v in op.options.items()}),
    )
    def holds(dtypes, layouts, seed, batch, seq, options):
        check_sample(op, device, dtypes, layouts, seed, batch=batch, seq=seq, **options)

    holds()


@pytest.mark.parametrize("layout", LAYOUTS)
@each_op()
def test_every_layout_dtype_and_option(op, layout, backend, device):
    """A few random draws can miss a value. These samples hold each one at least once."""
    i = list(LAYOUTS).index(layout)
    assert all(len(values) <= len(LAYOUTS) for values in (DTYPES, *op.options.values()))
    options = {name: values[i % len(values)] for name, values in op.options.items()}
    check_sample(op, device, DTYPES[i % len(DTYPES)], [layout], **options)


def test_every_public_op_has_a_record():
    public = {name for name in liger_ops.__all__ if hasattr(torch.ops.liger, name)}
    assert public == {op.name for op in OPS}


@pytest.mark.parametrize("leading", [(), (6,), (2, 1, 3, 2)], ids=str)
@each_op("rms_norm", "layer_norm", "poly_norm", "fused_add_rms_norm", "swiglu", "embedding")
def test_any_number_of_leading_dimensions(op, leading, backend, device):
    arguments = op.sample(Maker(device), batch=1, seq=torch.Size(leading).numel())
    for name in {"x", "residual", "gate", "up", "indices"} & arguments.keys():
        arguments[name] = arguments[name].reshape(leading + arguments[name].shape[2:])
    check(op, arguments)


@pytest.mark.parametrize("mode", ["llama", "gemma"])
def test_casting_modes_round_where_they_say(mode, backend, device):
    op = OP["rms_norm"]
    maker = Maker(device, runnable(BF16, device))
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


def test_tvd_has_no_gradient_where_the_distributions_agree(backend, device):
    arguments = OP["tvd"].sample(Maker(device))
    arguments["q"][:, ::2] = arguments["p"][:, ::2]
    assert not check(OP["tvd"], arguments)["gradient of p"][:, ::2].any()
