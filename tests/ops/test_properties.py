"""Results and gradients against the eager formulas, over shapes, dtypes, strides and options."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.checks import check, runnable
from tests.support.inputs import BF16, F16, F32, F64, LAYOUTS, Maker
from tests.support.op_table import each_op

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
    check_sample(op, device, DTYPES[i % len(DTYPES)], [layout], **op.variant(i))
