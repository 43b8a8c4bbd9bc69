"""Bad arguments raise before any launch, in the same words wherever the op runs."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.checks import tensors
from support.inputs import Maker
from support.op_table import OP, OPS, each_op

import liger_ops

BAD_CALLS = [
    pytest.param(op, bad, id=f"{op.name}-{i}-{bad.argument}")
    for op in OPS
    for i, bad in enumerate(op.bad)
]
INDICES = {
    "embedding": "indices",
    "cross_entropy": "target",
    "fused_linear_cross_entropy": "target",
}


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


@each_op()
def test_tensors_on_two_devices_raise(op, device):
    arguments = op.sample(Maker(device))
    other = "cpu" if device.type == "cuda" else "meta"
    for name, x in list(tensors(arguments).items())[1:]:
        with pytest.raises(ValueError, match=f"^{op.name}: .*{name}.*{other}"):
            op.function(**{**arguments, name: x.to(other)})


@each_op()
def test_a_missing_tensor_is_named(op, device):
    arguments = op.sample(Maker(device))
    for argument in op.raw.default._schema.arguments:
        if str(argument.type) == "Tensor":
            with pytest.raises(TypeError, match=f"^{op.name}: {argument.name} must be a tensor"):
                op.function(**{**arguments, argument.name: None})


@each_op("rms_norm", "poly_norm", "qk_norm_rope", "cross_entropy", "fused_linear_cross_entropy")
def test_an_option_that_wants_a_gradient_raises(op, device):
    arguments, trained = op.sample(Maker(device)), torch.tensor(0.5, requires_grad=True)
    options = [a.name for a in op.raw.default._schema.arguments if "float" in str(a.type)]
    assert options
    for name in options:
        with pytest.raises(TypeError, match=f"^{op.name}: {name} must be a number"):
            op.function(**{**arguments, name: trained})


def out_of_range(name, device, index):
    """The standard sample with one index just outside its table, at the end `index` names."""
    arguments = OP[name].sample(Maker(device))
    size = len(arguments["weight"])
    arguments[INDICES[name]][1, 3] = size if index == "high" else -1
    return arguments


@pytest.mark.parametrize("index", ["high", "negative"])
@each_op(*INDICES)
def test_index_out_of_range_raises_on_cpu(op, index, backend):
    with pytest.raises(IndexError):
        op.function(**out_of_range(op.name, "cpu", index))


# Each child takes seconds to start, so the three ops share the two ends of the range.
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "index"), list(zip(INDICES, ["negative", "high", "negative"], strict=True))
)
def test_index_out_of_range_trips_a_device_assert(name, index):
    """The assert ruins the CUDA context, so a child process takes it."""
    tests = Path(__file__).parents[1]
    script = f"""
import sys
sys.path[:0] = {[str(tests), str(tests.parent)]!r}
import torch
from ops.test_errors import OP, out_of_range
arguments = out_of_range({name!r}, "cuda", {index!r})
torch.cuda.synchronize()
print("calling", flush=True)
OP[{name!r}].function(**arguments)
torch.cuda.synchronize()
"""
    child = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    )
    assert "calling" in child.stdout, child.stderr
    assert child.returncode != 0
    # Whichever library next meets the ruined context reports it, but the driver prints the assert.
    assert "device-side assert" in child.stderr or "Assertion `" in child.stderr, child.stderr
