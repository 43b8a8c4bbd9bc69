"""Promises that only a GPU can test: graphs, streams, compiled variants and real huge tensors."""

import pytest
import torch

from tests.support.checks import (
    as_tuple,
    assert_identical,
    capture,
    check,
    floating,
    run,
    tensors,
    with_grad,
)
from tests.support.inputs import Maker
from tests.support.op_table import OP, each_op

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernels")]


def sample_with_upstream(op, device, seed=0):
    maker = Maker(device, op.kernel_dtype, seed=seed)
    arguments = op.sample(maker)
    return arguments, maker.upstream(as_tuple(op.formula(**arguments)))


@each_op()
def test_no_host_synchronisation(op, device):
    arguments, upstream = sample_with_upstream(op, device)
    expected = run(op.function, arguments, upstream)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run(op.function, arguments, upstream)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(actual, expected)


@each_op()
def test_cuda_graph_replays_on_new_values(op, device):
    """Capture runs on a side stream, so a kernel launched on the wrong stream fails here too."""
    arguments, upstream = sample_with_upstream(op, device)
    graph, captured = capture(op.function, arguments, upstream)

    fresh, fresh_upstream = sample_with_upstream(op, device, seed=1)
    if op.labels:
        fresh[op.labels].view(-1)[:5] = -100  # other rows are ignored, and more of them
    for name, x in tensors(arguments).items():
        x.copy_(fresh[name])
    for gradient, value in zip(upstream, fresh_upstream, strict=True):
        gradient.copy_(value)
    graph.replay()
    torch.testing.assert_close(captured, check(op, fresh, fresh_upstream))


@each_op()
def test_new_batch_sizes_and_lengths_compile_no_kernels(op, device):
    from liger_ops.kernels.runtime.launch import compiled_variants

    run(op.function, op.sample(Maker(device, op.kernel_dtype), batch=2, seq=5))
    before = compiled_variants()
    # Triton would by default specialize on sizes of 1 and on multiples of 16.
    for batch, seq in [(1, 1), (1, 16), (3, 7), (16, 32), (5, 1), (2, 1031), (4, 4096)]:
        run(op.function, op.sample(Maker(device, op.kernel_dtype), batch, seq))
    assert compiled_variants() == before > 0


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rms_norm", {"eps": 1e-3}),
        ("layer_norm", {"eps": 1.0}),
        ("cross_entropy", {"ignore_index": 1}),
    ],
)
def test_new_values_of_options_compile_no_kernels(name, options, device):
    from liger_ops.kernels.runtime.launch import compiled_variants

    op = OP[name]
    run(op.function, op.sample(Maker(device)))
    before = compiled_variants()
    check(op, op.sample(Maker(device), **options))
    assert compiled_variants() == before


@each_op()
def test_runs_on_the_device_of_its_tensors(op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(op, op.sample(Maker(torch.device("cuda", 1))))
    assert torch.cuda.current_device() == 0


def check_last_sample(op, device, batch, seq, **options):
    """Repeat one sample `batch` times, and compare the last with the first, in both passes."""
    small = op.sample(Maker(device, torch.bfloat16), 1, seq, **options)
    name = floating(small)[0]
    repeated = {
        key: x.expand(batch, *x.shape[1:]) for key, x in tensors(small).items() if x.ndim > 2
    }
    # Inputs of stride 0 take no memory, which leaves it to the results.
    arguments = with_grad({**small, **repeated}, [name])
    expected = check(op, small, [torch.ones_like(y) for y in as_tuple(op.formula(**small))], [name])
    results = as_tuple(op.function(**arguments))
    torch.testing.assert_close(results[0][-1:], expected["result 0"])
    size, total = results[0].numel(), sum(y.sum() for y in results)
    del results
    (gradient,) = torch.autograd.grad(total, arguments[name])
    torch.testing.assert_close(gradient[-1:], expected[f"gradient of {name}"])
    return size


def test_results_past_2_to_the_31(device):
    """Stores must not wrap either. One test holds all the cases, since each takes 4 to 8 GiB."""
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    batch = 2**31 // 4096 + 3
    assert check_last_sample(OP["rms_norm"], device, batch, 1, width=4096) > 2**31
    assert check_last_sample(OP["swiglu"], device, batch, 1, width=4096) > 2**31
    assert check_last_sample(OP["rope"], device, batch, 1, width=128, heads=(32, 1)) > 2**31
