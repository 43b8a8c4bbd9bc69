"""Which implementation runs, and the switch between them."""

import pytest

import liger_ops


def test_implementation_names_what_runs(kernels, device):
    on_gpu = device.type == "cuda"
    assert liger_ops.implementation(device) == ("triton" if on_gpu else "triton-interpreter")
    assert liger_ops.implementation("meta") == "reference"


def test_switch_nests_and_survives_an_exception(kernels, device):
    fast = liger_ops.implementation(device)
    with pytest.raises(KeyError), liger_ops.use_reference():
        with liger_ops.use_reference(False):
            assert liger_ops.implementation(device) == fast
        assert liger_ops.implementation(device) == "reference"
        raise KeyError
    assert liger_ops.implementation(device) == fast


def test_switch_as_a_plain_call(kernels, device):
    liger_ops.use_reference()
    try:
        assert liger_ops.implementation(device) == "reference"
    finally:
        liger_ops.use_reference(False)
    assert liger_ops.implementation(device) != "reference"
