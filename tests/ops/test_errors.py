"""Bad arguments raise before any launch, in the same words wherever the op runs."""

import itertools

import pytest
import torch

import liger_ops
from tests.support.checks import tensors
from tests.support.doc_samples import ROOT
from tests.support.fresh_process import run_python
from tests.support.inputs import Maker
from tests.support.op_table import OP, OPS, each_op

BAD_CALLS = [
    pytest.param(op, bad, id=f"{op.name}-{i}-{bad.argument}")
    for op in OPS
    for i, bad in enumerate(op.bad)
]

INDEXED = [op.name for op in OPS if op.indices]


def arguments_of_type(op, *types):
    return [a.name for a in op.raw.default._schema.arguments if str(a.type) in types]


def float_options(op):
    return arguments_of_type(op, "float", "Optional[float]")


def message(function, op, bad, device):
    with pytest.raises(bad.error) as caught:
        function(**bad.apply(op.sample(Maker(device))))
    return str(caught.value)


@pytest.mark.parametrize(("op", "bad"), BAD_CALLS)
def test_bad_arguments_raise_alike_everywhere(op, bad, device):
    text = message(op.function, op, bad, device)
    assert text.startswith(f"{op.name}: ")
    assert bad.argument in text.removeprefix(op.name)
    assert message(op.raw, op, bad, device) == text
    assert message(op.raw, op, bad, "meta") == text
    with liger_ops.use_reference():
        assert message(op.function, op, bad, device) == text


@each_op()
def test_bad_arguments_raise_under_compile(op, device):
    for bad in (op.bad[0], op.bad[-1]):
        text = message(op.function, op, bad, device)
        torch.compiler.reset()
        compiled = torch.compile(lambda **a: op.function(**a), backend="eager", fullgraph=True)
        with pytest.raises((bad.error, RuntimeError)) as caught:  # Dynamo wraps it
            compiled(**bad.apply(op.sample(Maker(device))))
        assert text in str(caught.value).replace("\\'", "'")


@each_op(where=lambda op: len(tensors(op.sample(Maker("cpu")))) > 1)
def test_tensors_on_two_devices_raise(op, device):
    arguments = op.sample(Maker(device))
    other = "cpu" if device.type == "cuda" else "meta"
    for name, x in list(tensors(arguments).items())[1:]:
        with pytest.raises(ValueError, match=f"^{op.name}: .*{name}.*{other}"):
            op.function(**{**arguments, name: x.to(other)})


@each_op()
def test_a_missing_tensor_is_named(op, device):
    arguments, required = op.sample(Maker(device)), arguments_of_type(op, "Tensor")
    assert required
    for name in required:
        with pytest.raises(TypeError, match=f"^{op.name}: {name} must be a tensor"):
            op.function(**{**arguments, name: None})


@each_op(where=float_options)
def test_an_option_that_wants_a_gradient_raises(op, device):
    arguments, trained = op.sample(Maker(device)), torch.tensor(0.5, requires_grad=True)
    for name in float_options(op):
        with pytest.raises(TypeError, match=f"^{op.name}: {name} must be a number"):
            op.function(**{**arguments, name: trained})


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e39, -1e39])
@each_op(where=float_options)
def test_an_option_that_is_not_finite_in_fp32_raises(op, value, device):
    for where, name in itertools.product((device, "meta"), float_options(op)):
        with pytest.raises(ValueError, match=f"^{op.name}: {name} must be finite in float32"):
            op.function(**{**op.sample(Maker(where)), name: value})


def divisors(op):
    return sorted({"eps", "softcap"}.intersection(float_options(op)))


@pytest.mark.parametrize("value", [1e-40, 1e-50])
@each_op(where=divisors)
def test_a_divisor_that_underflows_in_fp32_raises(op, value, device):
    for name in divisors(op):
        with pytest.raises(ValueError, match=f"^{op.name}: {name} must not underflow"):
            op.function(**{**op.sample(Maker(device)), name: value})


@each_op(where=float_options)
def test_symbolic_options_are_traced_and_checked(op, reference, device):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda **a: op.function(**a), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for value in (0.25, 0.5):
        arguments = op.sample(Maker(device)) | dict.fromkeys(float_options(op), value)
        torch.testing.assert_close(compiled(**arguments), op.function(**arguments))
    name = float_options(op)[-1]
    with pytest.raises((ValueError, RuntimeError), match=f"{name} must be finite in float32"):
        compiled(**{**arguments, name: 1e39})


def out_of_range(name, device, index):
    """The standard sample with one index just past its table ("high"), or just before it."""
    arguments = OP[name].sample(Maker(device))
    size = OP[name].index_bound(arguments)
    arguments[OP[name].indices][1, 3] = size if index == "high" else -1
    return arguments


@pytest.mark.parametrize("index", ["high", "negative"])
@each_op(where=lambda op: op.indices)
def test_index_out_of_range_raises_on_cpu(op, index, backend):
    with pytest.raises(IndexError):
        op.function(**out_of_range(op.name, "cpu", index))


CALL_OUT_OF_RANGE = """
import sys, torch
from tests.ops.test_errors import OP, out_of_range
name, index = sys.argv[1:]
arguments = out_of_range(name, "cuda", index)
torch.cuda.synchronize()
print("calling", flush=True)
OP[name].function(**arguments)
torch.cuda.synchronize()
"""


# Each child takes seconds to start, so the ops take turns at the two ends of the range.
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "index"), list(zip(INDEXED, itertools.cycle(["negative", "high"])))
)
def test_index_out_of_range_trips_a_device_assert(name, index):
    """The assert ruins the CUDA context, so a child process takes it."""
    child = run_python("-c", CALL_OUT_OF_RANGE, name, index, directory=ROOT / "tests")
    assert "calling" in child.stdout, child.stderr
    assert child.returncode != 0
    # Whichever library next meets the ruined context reports it, but the driver prints the assert.
    assert "device-side assert" in child.stderr or "Assertion `" in child.stderr, child.stderr
