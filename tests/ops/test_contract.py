"""What every op promises beyond its formula. `check` also asserts that no input is written."""

import pytest
import torch

from tests.support.checks import (
    as_tuple,
    assert_identical,
    check,
    differentiable,
    floating,
    record,
    run,
    runnable,
    tensors,
    with_grad,
)
from tests.support.inputs import Maker
from tests.support.op_table import each_op


@each_op()
def test_backward_can_run_twice(op, backend, device):
    maker = Maker(device)
    arguments = with_grad(op.sample(maker))
    inputs = {name: arguments[name] for name in floating(arguments)}
    results = differentiable(op.function(**arguments))
    originals = {i: y.detach().clone() for i, y in enumerate(results)}
    upstream = maker.upstream(results)

    def backward():
        gradients = torch.autograd.grad(results, list(inputs.values()), upstream, retain_graph=True)
        return dict(zip(inputs, gradients, strict=True))

    first = backward()
    expected = {name: gradient.clone() for name, gradient in first.items()}
    for gradient in first.values():
        gradient.zero_()  # as an optimizer may: a gradient must not alias what was saved
    assert_identical(backward(), expected)
    assert_identical(dict(enumerate(results)), originals)


@each_op()
def test_each_input_alone_gets_its_gradient(op, backend, device):
    arguments = op.sample(Maker(device))
    for name in floating(arguments):
        check(op, arguments, wanted=[name])


# The loss heads compute gradients in forward, so their own tests count their GEMMs instead.
@each_op(where=lambda op: not op.gemm)
def test_unwanted_gradients_are_not_computed(op, backend, device):
    arguments = op.sample(Maker(device))
    for name in floating(arguments):
        calls = record(op, arguments, wanted=[name])
        computed = [
            tuple(gradient.shape)
            for func, _, _, results in calls
            if "backward" in func.name()
            for gradient in results
            if gradient is not None
        ]
        assert computed == [arguments[name].shape], name


@pytest.mark.parametrize("used", [0, 1])
@each_op(where=lambda op: len(op.raw.default._schema.returns) == 2)
def test_one_of_two_results_may_go_unused(op, used, backend, device):
    arguments = op.sample(Maker(device))
    wanted = ["qk"[used]] if op.rotary else list(op.per_token)
    check(
        op,
        arguments,
        wanted=wanted,
        function=lambda **a: op.function(**a)[used],
        formula=lambda **a: op.formula(**a)[used],
    )


@each_op()
def test_backward_keeps_only_inputs_and_row_statistics(op, backend, device):
    arguments = with_grad(op.sample(Maker(device)))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        results = as_tuple(op.function(**arguments))

    def buffer(x):
        return x.untyped_storage().data_ptr()

    allowed = {buffer(x) for name, x in tensors(arguments).items() if name not in op.never_saves}
    assert saved
    if op.saves_result is not None:
        assert buffer(results[op.saves_result]) in map(buffer, saved)
        allowed.add(buffer(results[op.saves_result]))
    extra = [x for x in saved if buffer(x) not in allowed and not op.may_save(x, arguments)]
    assert [x.shape for x in extra] == []


@each_op(where=lambda op: not op.gemm)
def test_autocast_to_the_other_16_bit_dtype_changes_nothing(op, backend, device):
    def autocast(**arguments):
        with torch.autocast(device.type, torch.bfloat16):
            return op.function(**arguments)

    arguments = op.sample(Maker(device, torch.float16))
    assert_identical(run(autocast, arguments), run(op.function, arguments))


@each_op(where=lambda op: not op.gemm)
def test_autocast_leaves_results_within_the_bound(op, backend, device):
    """16-bit activations meet fp32 parameters, and autocast must not round the op's insides."""
    dtype = runnable(torch.bfloat16, device)

    def autocast(**arguments):
        with torch.autocast(device.type, dtype):
            return op.function(**arguments)

    check(op, op.sample(Maker(device, dtype, torch.float32)), function=autocast)


@each_op()
def test_fp16_gradients_survive_a_loss_scale(op, backend, device):
    arguments = op.sample(Maker(device, torch.float16), seq=16)
    results = as_tuple(op.formula(**arguments))
    # A loss gets the scale itself, which fp16 cannot hold. Other ops get a large gradient.
    scale = 2.0**16 if results[0].ndim == 0 else 2.0**4
    check(op, arguments, upstream=[torch.full_like(y, scale) for y in results])
