"""Plans are valid for any width, and depend on nothing but their arguments."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from liger_ops.kernels import planning
from liger_ops.kernels.device import DeviceProfile

PROFILES = [
    DeviceProfile(cores=132, staging_bytes=227 * 1024, bulk_prefetch=True),
    DeviceProfile(cores=28, threads_per_core=1536, staging_bytes=99 * 1024),
    DeviceProfile(cores=304, warp_size=64, max_programs=2**21),
]


def every_plan(profile, width, itemsize):
    yield planning.norm_forward(profile, width, itemsize)
    for inputs, sums in [(2, 0), (2, 1), (2, 2), (3, 0), (3, 1)]:
        yield planning.norm_backward(profile, width, itemsize, inputs, sums)
    yield planning.blocks(profile, width, itemsize)
    yield planning.blocks(profile, width, itemsize, True)
    yield planning.row_sums(profile, width, itemsize)
    yield planning.partial_sums(profile, width)
    yield planning.rotary(profile, width, width // 2, itemsize)
    yield planning.rotary_norm_backward(profile, width, width // 4, itemsize)
    yield planning.softmax(profile, width, itemsize, True)


@settings(max_examples=300)
@given(
    profile=st.sampled_from(PROFILES),
    width=st.integers(1, 300) | st.integers(1, 30000) | st.integers(1, 2**30),
    itemsize=st.sampled_from([2, 4, 8]),
)
@example(profile=PROFILES[0], width=1, itemsize=2)
def test_plans_can_be_compiled_and_launched(profile, width, itemsize):
    for T in every_plan(profile, width, itemsize):
        assert all(n.bit_count() == 1 for n in (T.piece, T.rows, T.warps)), T
        assert T.warps * profile.warp_size <= profile.max_threads, T
        assert 1 <= T.programs(2**40) <= profile.max_programs, T
        assert not T.prefetch or profile.bulk_prefetch, T
        assert not T.reread or T.rows == 1, T


@given(width=st.integers(1, 100000), sums=st.integers(0, 2))
def test_the_norms_scratch_is_bounded_by_the_programs(width, sums):
    T = planning.norm_backward(PROFILES[0], width, 2, 2, sums)
    assert T.programs(10**6) == T.programs(10**9) <= 12 * PROFILES[0].cores


@pytest.mark.parametrize("width", [768, 1152, 2560, 3584, 5120, 7168, 18432, 20000])
def test_rows_are_not_padded_to_a_power_of_two(width):
    T = planning.norm_forward(PROFILES[0], width, 2)
    assert width <= T.piece * T.pieces <= 1.2 * width


def test_a_row_too_wide_for_int32_columns_raises():
    with pytest.raises(NotImplementedError, match="at most 2"):
        planning.norm_forward(PROFILES[0], 2**31, 2)
