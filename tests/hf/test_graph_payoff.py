"""The choice to keep CUDA graphs, on made-up timings."""

import pytest

from liger_ops.hf.rules.cuda_graphs.payoff import Payoff, Timing

HOST_MS = 30


def ordinary(tokens, host_backward_ms=0):
    """The device takes 1 ms a token for forward, and 2 for backward, unless the host is slower."""
    return Timing(False, tokens, HOST_MS, max(tokens, HOST_MS), max(2 * tokens, host_backward_ms))


def replayed(tokens):
    return Timing(True, tokens, 5, 1.05 * tokens, 2.1 * tokens)


def verdict(*timings):
    payoff = Payoff()
    for timing in timings:
        payoff.add(timing)
    return payoff.pays


def test_a_trial_starts_once_the_device_has_waited_four_times():
    assert verdict(*map(ordinary, (20, 50, 20, 20))) is None
    assert verdict(*map(ordinary, (20, 50, 20, 20, 20))) is True


@pytest.mark.parametrize("timing", [ordinary(50), Timing(False, 10, HOST_MS, 10, 20)])
def test_there_is_no_trial_if_the_device_never_waits(timing):
    assert verdict(*[timing] * 31) is None
    assert verdict(*[timing] * 32) is False


def test_a_late_run_of_small_batches_starts_no_trial():
    assert verdict(*map(ordinary, [50] * 20 + [20] * 12)) is False


@pytest.mark.parametrize("later_tokens", [10, 29, 80])
@pytest.mark.parametrize(
    ("first", "pays"),
    [(ordinary(15), True), (ordinary(29), False), (ordinary(29, host_backward_ms=75), True)],
    ids=["waits in forward", "hardly waits", "waits in backward"],
)
def test_a_trial_is_judged_on_the_time_for_each_token(first, later_tokens, pays):
    assert verdict(*[first] * 4, *[replayed(later_tokens)] * 8) is pays
