"""The sweep over blocks of logits, under a loss that is not a cross entropy: half their squares."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from tests.support.checks import in_float64, run
from tests.support.inputs import Maker
from tests.support.op_table import OP
from torch_library_defs.core.matmul import has_widening_product
from torch_library_defs.losses.sweep import LinearGrads, Sweep
from torch_library_defs.losses.tokens import Tokens

TOKENS, HIDDEN, CLASSES = 40, 4, 200


def layer(dtype, device):
    """Small whole numbers, so that every product and sum is exact even in 16 bits."""
    shapes = (TOKENS, HIDDEN), (CLASSES, HIDDEN), (CLASSES,)
    return [torch.randint(-1, 2, shape, device=device).to(dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("dtype", "budget", "in_slabs"),
    [(torch.float32, 2**30, False), (torch.float32, 2**12, False), (torch.float16, 2**11, True)],
    ids=["one block", "blocks", "slabs"],
)
def test_gradients_of_another_loss(dtype, budget, in_slabs, device):
    inputs = layer(dtype, device)
    leaves = [tensor.double().requires_grad_() for tensor in inputs]
    losses = F.linear(*leaves).square().sum(1) / 2
    found, slabs = torch.zeros_like(losses), set()

    # The logits are their own gradient, so neither function has to overwrite them.
    def first_visit(block):
        found[block.tokens] += block.logits.double().square().sum(1) / 2

    grads = LinearGrads(*map(torch.empty_like, inputs))
    sweep = Sweep(*inputs, budget, temporaries=0)
    sweep.backpropagate(grads, lambda block: slabs.add(block.first_class), first_visit)
    assert torch.equal(found, losses)
    for grad, expected in zip(grads, torch.autograd.grad(losses.sum(), leaves), strict=True):
        assert torch.equal(grad.double(), expected)
    assert len(slabs) > 1 if in_slabs else not slabs


@pytest.mark.parametrize(
    ("dtype", "capability", "fp16_accumulation", "available"),
    [
        (torch.float16, (7, 0), False, True),
        (torch.float16, (9, 0), True, False),
        (torch.bfloat16, (7, 5), False, False),
        (torch.bfloat16, (8, 0), True, True),
    ],
)
def test_cublas_is_asked_only_for_the_fp32_results_that_it_has(
    dtype, capability, fp16_accumulation, available, monkeypatch
):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    settings = SimpleNamespace(allow_fp16_accumulation=fp16_accumulation)
    monkeypatch.setattr(torch.backends.cuda, "matmul", settings)
    operand = SimpleNamespace(is_cuda=True, dtype=dtype, device="cuda:0")
    assert has_widening_product(operand) == available


@pytest.fixture
def sums_in_fp16():
    settings = torch.backends.cuda.matmul
    before, settings.allow_fp16_accumulation = settings.allow_fp16_accumulation, True
    yield
    settings.allow_fp16_accumulation = before


@pytest.mark.gpu
def test_an_fp16_head_of_many_blocks_under_fp16_accumulation(sums_in_fp16, kernels, device):
    head = OP["fused_linear_cross_entropy"]
    options = {"width": 256, "weighted": False, "reduction": "sum", "memory_budget": 2**15}
    arguments, one = (
        head.sample(Maker(device, torch.float16), 1, 1024, **options),
        torch.ones((), device=device),
    )
    found = run(head.function, arguments, [one])
    for name, truth in run(head.formula, in_float64(arguments), [one.double()]).items():
        # The other products sum in fp16, which loses a few bits.
        assert (found[name] - truth).norm() <= 2**-7 * truth.norm(), name


@pytest.mark.parametrize("budget", [2**11, 2**13], ids=["slabs", "fp32 copy"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_many_blocks_where_cublas_has_no_fp32_result(
    dtype, budget, sums_in_fp16, device, monkeypatch
):
    if dtype is torch.bfloat16:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    x, weight, _ = layer(dtype, device)
    x = x.repeat(4, 1)
    grads = LinearGrads(weight=torch.empty_like(weight))
    Sweep(x, weight, None, budget, temporaries=0).backpropagate(grads, lambda block: None)
    exact = F.linear(x.double(), weight.double()).t() @ x.double()
    assert torch.equal(grads.weight, exact.to(dtype))


def test_row_factors_are_applied_to_both_gradients(device):
    x, weight, _ = layer(torch.float32, device)
    factors = torch.arange(TOKENS, dtype=x.dtype, device=device)
    grads = LinearGrads(torch.empty_like(x), torch.empty_like(weight))
    sweep = Sweep(x, weight, None, 2**12, temporaries=0)
    assert sweep.can_scale_rows(grads)
    sweep.backpropagate(grads, lambda block: factors[block.tokens])
    grad_logits = F.linear(x, weight) * factors[:, None]
    assert torch.equal(grads.x, grad_logits @ weight)
    assert torch.equal(grads.weight, grad_logits.t() @ x)


def test_a_result_that_cannot_be_row_factors_is_refused(device):
    inputs = layer(torch.float32, device)
    sweep, grads = Sweep(*inputs, 2**12, temporaries=0), [*map(torch.empty_like, inputs)]
    with pytest.raises(AssertionError, match="row factors"):
        sweep.backpropagate(LinearGrads(*grads[:2]), lambda block: block.logits.mul_(2))
    # The bias's gradient would miss the factors.
    with pytest.raises(AssertionError, match="row factors"):
        sweep.backpropagate(LinearGrads(*grads), lambda block: block.logits.sum(1))


def test_skipped_tokens_get_zeros_and_the_others_their_places(device):
    target = torch.tensor([[3, -100], [-100, 0]], device=device)
    x = torch.randn(2, 2, HIDDEN, device=device)
    result = torch.full_like(x, torch.nan)
    with Tokens(target != -100, skip_ignored=True) as tokens:
        assert tokens.input(target).tolist() == [3, 0]
        tokens.result(result).copy_(tokens.input(x))
    assert torch.equal(result, x * (target != -100)[..., None])
