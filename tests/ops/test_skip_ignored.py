"""The loss head's `skip_ignored`. The generic tests draw it too, as one of the op's options."""

import pickle

import pytest
import torch

import liger_ops
from tests.support.checks import capture, check, run
from tests.support.inputs import Maker
from tests.support.op_table import OP

HEAD = OP["fused_linear_cross_entropy"]


def sample(device, scored, **options):
    """A head over 16 tokens, of which those at the flat indices `scored` have a label."""
    arguments = HEAD.sample(Maker(device), batch=2, seq=8, skip_ignored=True, **options)
    arguments["target"].fill_(-100).view(-1)[scored] = 3
    return arguments


def product_flops(arguments):
    """The profiler sees inside custom ops, where a dispatch mode does not."""
    names = ("aten::mm", "aten::addmm")
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, with_flops=True) as profile:
        run(HEAD.function, arguments, wanted=["x", "weight"])
    return sum(event.flops for event in profile.events() if event.name in names)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_products_are_spent_on_scored_tokens_only(reduction, backend, device):
    arguments = sample(device, [1, 2, 9, 15], reduction=reduction)
    assert product_flops({**arguments, "skip_ignored": False}) == 4 * product_flops(arguments) > 0


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("skip_ignored", [False, True])
def test_x_is_masked_once_and_only_if_it_still_has_ignored_tokens(
    skip_ignored, reduction, kernels, device
):
    arguments = {**sample(device, [1, 2, 9, 15], reduction=reduction), "skip_ignored": skip_ignored}
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, record_shapes=True) as profile:
        run(HEAD.function, arguments, wanted=["x", "weight"])
    # The tokens are flat inside the op, and a mask of rows is a column.
    masks = [e.input_shapes[:2] for e in profile.events() if e.name == "aten::where"]
    masked = [shape for mask, shape in masks if mask[1:] == [1]]
    assert masked == ([] if skip_ignored else [[16, arguments["x"].shape[-1]]])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("scored", [[], [15], list(range(16))], ids=["none", "one", "all"])
def test_any_number_of_scored_tokens(scored, reduction, backend, device):
    values = check(HEAD, sample(device, scored, reduction=reduction))
    assert values["gradient of x"].flatten(0, 1).any(1).nonzero().view(-1).tolist() == scored


def test_one_graph_takes_any_number_of_scored_tokens(device):
    compiled = torch.compile(HEAD.function, fullgraph=True, backend="aot_eager")
    run(compiled, sample(device, [0, 1]))
    with torch.compiler.set_stance("fail_on_recompile"):
        for scored in ([], [4], [3, 5, 7, 11]):
            arguments = sample(device, scored)
            torch.testing.assert_close(run(compiled, arguments), run(HEAD.function, arguments))


@pytest.mark.gpu
def test_a_cuda_graph_follows_labels_that_were_ignored_at_capture(kernels, device):
    arguments, upstream = sample(device, [2]), [torch.ones((), device=device)]
    run(HEAD.function, {**arguments, "skip_ignored": False}, upstream)
    graph, captured = capture(HEAD.function, arguments, upstream)
    arguments["target"].view(-1)[5:] = 7
    graph.replay()
    torch.testing.assert_close(captured, check(HEAD, arguments, upstream))


def test_a_module_pickled_without_the_option_still_runs(reference):
    module = liger_ops.nn.FusedLinearCrossEntropyLoss()
    del vars(module)["skip_ignored"]
    inputs = torch.randn(4, 8), torch.randn(9, 8), torch.tensor([1, -100, 3, 4])
    skipping = liger_ops.nn.FusedLinearCrossEntropyLoss(skip_ignored=True)
    torch.testing.assert_close(pickle.loads(pickle.dumps(module))(*inputs), skipping(*inputs))
