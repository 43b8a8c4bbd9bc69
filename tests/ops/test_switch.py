"""Which implementation runs, and the switch between them."""

import pytest

import liger_ops
from tests.support.checks import run
from tests.support.fresh_process import python
from tests.support.inputs import Maker
from tests.support.op_table import each_op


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


def test_switch_as_a_decorator_raises_and_stays_off(kernels, device):
    with pytest.raises(TypeError, match="no decorator"):
        liger_ops.use_reference(print)
    with pytest.raises(TypeError, match="no decorator"):
        liger_ops.use_reference()(print)
    assert liger_ops.implementation(device) != "reference"


@pytest.fixture
def interpreter(interpreted):
    """The class whose `run` launches a kernel in Triton's interpreter."""
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction


@each_op()
def test_both_passes_launch_kernels_unless_switched(op, interpreter, monkeypatch):
    launches, launch = [], interpreter.run
    monkeypatch.setattr(interpreter, "run", lambda *a, **k: launches.append(a) or launch(*a, **k))

    def count(wanted):
        launches.clear()
        run(op.function, op.sample(Maker("cpu")), wanted=wanted)
        return len(launches)

    assert 0 < count(wanted=[]) < count(wanted=None)
    with liger_ops.use_reference():
        assert count(wanted=None) == 0


@each_op()
def test_a_failing_kernel_does_not_fall_back(op, interpreter, monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("the launch failed")

    monkeypatch.setattr(interpreter, "run", fail)
    with pytest.raises(RuntimeError, match="the launch failed"):
        op.function(**op.sample(Maker("cpu")))


def test_references_serve_without_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch, liger_ops
assert liger_ops.implementation("cuda") == liger_ops.implementation("cpu") == "reference"
x = torch.randn(2, 4, requires_grad=True)
liger_ops.cross_entropy(liger_ops.rms_norm(x), torch.tensor([0, 1])).backward()
assert x.grad.isfinite().all()
"""
    python(script)
