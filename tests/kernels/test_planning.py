"""Plans stay within their device's limits for any width, and depend only on their arguments."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.profiles import KB, PROFILES

pytest.importorskip("triton")

from liger_ops import DeviceProfile
from liger_ops.kernels import dyt, gated
from liger_ops.kernels.embedding import plans as embedding
from liger_ops.kernels.group_norm import plans as groups
from liger_ops.kernels.losses import plans as losses
from liger_ops.kernels.norms import plans as norms
from liger_ops.kernels.rotary import plans as rotary
from liger_ops.kernels.rotary.rotary_math import Rotation
from liger_ops.kernels.runtime import elementwise, partial_sums
from liger_ops.kernels.runtime.tiling import ceil_div, next_power_of_2, vector_in
from liger_ops.kernels.softmax import plans as softmax

HOPPER = PROFILES["sm_90"]
WIDTHS = st.integers(1, 300) | st.integers(1, 30000) | st.integers(1, 2**30)
# What a user might register.
OTHER_PROFILES = st.builds(
    DeviceProfile,
    cores=st.integers(1, 400),
    warp_size=st.sampled_from([1, 16, 32, 64]),
    max_threads=st.sampled_from([64, 256, 1024]),
    max_programs=st.integers(1, 2**31 - 1),
    registers_per_core=st.sampled_from([0, 32768, 131072]),
    staging_bytes=st.integers(0, 256 * KB),
    bulk_prefetch=st.booleans(),
    buffer_bytes=st.just(0) | st.integers(41 * KB, 2048 * KB) | st.just(2**30),
    buffer_margin=st.floats(0.8, 0.9),
    float64=st.booleans(),
)


def every_plan(profile, width, itemsize, pairs):
    """Each plan, with the columns that it holds at once and the values live for each element."""

    def norm(T, values):
        return T, T.piece if T.stream else T.piece * T.pieces, values

    def heads(T, values, pieces=1):
        rest = width - 2 * pairs
        rest = rest and min(next_power_of_2(rest), rotary.widest_head(profile))
        return T, T.heads * (2 * pieces * T.piece + rest), values

    yield norm(norms.forward(profile, width, itemsize), norms.FORWARD_LIVE_VALUES)
    for inputs, sums in [(2, 0), (2, 1), (2, 2), (3, 0), (3, 1)]:
        T = norms.backward(profile, width, itemsize, inputs, sums)
        yield norm(T, norms.BACKWARD_LIVE_VALUES)
        if T := norms.split_backward(profile, width, itemsize, inputs, sums):
            assert norms.team_size(T) <= min(T.peers, profile.cores, T.programs(2**40)), T
            yield T, T.loads * T.piece, norms.BACKWARD_LIVE_VALUES
    yield norm(norms.gated_forward(profile, width, itemsize), norms.GATED_FORWARD_LIVE_VALUES)
    T = norms.gated_backward(profile, width, max(itemsize, 4), *[itemsize] * 3)
    yield norm(T, norms.GATED_BACKWARD_LIVE_VALUES)
    rotation = Rotation(pairs, rest=int(width > 2 * pairs))
    for all_heads in (12, 40):
        T, _ = rotary.rotation(profile, width, rotation, itemsize, all_heads)
        yield heads(T, rotary.LIVE_VALUES)
    if width <= rotary.widest_head(profile):
        for plan, values in [
            (rotary.norm_forward, rotary.LIVE_VALUES),
            (rotary.norm_backward, rotary.NORM_BACKWARD_LIVE_VALUES),
        ]:
            T = plan(profile, width, pairs, itemsize)
            yield heads(T, values, ceil_div(pairs, T.piece))  # qk_norm_rope holds a whole head
    piece, vector = softmax.piece_for(width), vector_in(width, itemsize)
    T = softmax.held(profile, piece, ceil_div(width, piece), vector, itemsize)
    yield norm(T or softmax.split(profile, vector), softmax.LIVE_VALUES)
    T, steps, count = groups.channels_first(profile, pairs % 50 + 1, width, vector, itemsize)
    assert steps and count <= (T.peers or 1), T
    yield norm(T, groups.LIVE_VALUES)
    for T, values in [
        (groups.channels_last(profile, width, itemsize, 2), groups.LIVE_VALUES),
        (groups.merge(profile), groups.LIVE_VALUES),
        (dyt.plan(profile, width, itemsize, False), dyt.LIVE_VALUES),
        (dyt.plan(profile, width, itemsize, True), dyt.LIVE_VALUES),
        (elementwise.plan_blocks(profile, width, itemsize), elementwise.LIVE_VALUES),
        (elementwise.plan_blocks(profile, width, itemsize, True), elementwise.LIVE_VALUES),
        (elementwise.plan_blocks(profile, width, itemsize, vectors=4), elementwise.LIVE_VALUES),
        (gated.plan(profile, width, itemsize), gated.LIVE_VALUES),
        (embedding.row_sums(profile, width, itemsize), embedding.LIVE_VALUES),
        (embedding.ranks(profile, 128), embedding.LIVE_VALUES),
        (partial_sums.plan(profile, width), partial_sums.LIVE_VALUES),
        (losses.logit_rows(profile, width, itemsize, False), losses.CROSS_ENTROPY_VALUES),
        (losses.logit_rows(profile, width, itemsize, True), losses.CROSS_ENTROPY_VALUES),
        (losses.log_prob_rows(profile, width, itemsize, 1, True), losses.LOG_PROB_VALUES),
        (losses.log_prob_rows(profile, width, itemsize, 2, True), losses.LOG_PROB_VALUES),
        (losses.divergence_rows(profile, width, itemsize), losses.DIVERGENCE_VALUES),
    ]:
        yield T, T.piece, values


@pytest.mark.parametrize("name", [*PROFILES, "any other"])
@settings(max_examples=200)
@given(data=st.data(), width=WIDTHS, itemsize=st.sampled_from([2, 4, 8]))
def test_no_plan_exceeds_its_budget_or_its_grid(name, data, width, itemsize):
    profile = PROFILES.get(name) or data.draw(OTHER_PROFILES)
    pairs = data.draw(st.just(width // 2) | st.integers(0, width // 2))
    for T, columns, values in every_plan(profile, width, itemsize, pairs):
        threads = T.warps * profile.warp_size
        assert all(n.bit_count() == 1 for n in (T.piece, T.rows, T.warps)), T
        assert threads <= profile.max_threads, T
        assert 1 <= T.programs(2**40) <= profile.max_programs, T
        assert T.registers * threads <= profile.registers_per_core, T
        # The loads of two inputs or more are staged.
        staged = (T.stages - 1) * 2 * T.rows * columns * itemsize
        assert staged <= profile.staging_bytes, T
        assert not T.prefetch or profile.bulk_prefetch, T
        assert not T.reread or T.rows == 1, T
        if profile.buffer_bytes:
            assert 4 * T.rows * T.piece <= 2**20, "Triton's largest tensor"
            live = T.rows * columns * values * (8 if profile.float64 else 4)
            assert live <= T.live_bytes <= profile.buffer_margin * profile.buffer_bytes, T


@given(width=WIDTHS)
def test_ascend_launches_no_more_programs_than_vector_cores(width):
    for T, _, _ in every_plan(DeviceProfile.ascend(40), width, 2, width // 2):
        assert T.programs(10**6) == 40


def test_a_larger_buffer_takes_larger_tiles():
    small = PROFILES["ascend"]
    large = replace(small, buffer_bytes=4 * small.buffer_bytes)
    assert (
        elementwise.plan_blocks(large, 128, 2).rows
        == 4 * elementwise.plan_blocks(small, 128, 2).rows
    )
    assert norms.forward(small, 8192, 2).stream
    assert not norms.forward(large, 8192, 2).stream


@given(width=st.integers(1, 100000), sums=st.integers(0, 2))
def test_the_norms_scratch_is_bounded_by_the_programs(width, sums):
    for profile in PROFILES.values():
        T = norms.backward(profile, width, 2, 2, sums)
        assert T.programs(10**6) == T.programs(10**9) <= 12 * profile.cores


@pytest.mark.parametrize("width", [80, 96, 160, 768, 1152, 2560, 3584, 5120, 7168, 18432, 20000])
def test_rows_are_not_padded_to_a_power_of_two(width):
    T = norms.forward(HOPPER, width, 2)
    assert width <= T.piece * T.pieces <= 1.2 * width


def test_a_row_too_wide_for_int32_columns_raises():
    with pytest.raises(NotImplementedError, match="at most 2"):
        norms.forward(HOPPER, 2**31, 2)
