"""The `token-heads` suite: log-probabilities and distillation, beside their matrix products."""

import gc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import liger_ops
from liger_ops.bench import inductor
from liger_ops.bench.probe import Probe
from liger_ops.bench.products import beside_products
from liger_ops.bench.results import LIGER_KERNEL, OURS, Record

_BETA = 0.5


class Shape(NamedTuple):
    tokens: int
    hidden: int
    vocabulary: int
    teacher_hidden: int


# The heads of Qwen3-1.7B, Llama-3-8B, Qwen2.5-7B and Gemma-3-1B, each with a wider teacher.
SHAPES = (
    Shape(8192, 2048, 151936, 4096),
    Shape(4096, 4096, 128256, 8192),
    Shape(16384, 3584, 152064, 5120),
    Shape(8192, 1152, 262144, 2560),
)


class Kind(NamedTuple):
    name: str
    # The products of the student's size that it takes. A divergence adds the teacher's.
    products: int
    trains_head: bool = True
    holds_logits: bool = False
    distils: bool = False


KINDS = (
    Kind("log-probabilities, frozen head", 2, trains_head=False),
    Kind("log-probabilities, trained head", 4),
    Kind("log-probabilities, logits kept", 3, holds_logits=True),
    Kind("Jensen-Shannon distillation", 3, distils=True),
)
# Each takes x, the weight, and then the target or the teacher's x and weight. It returns the value
# that is differentiated, and then any by-products.
Head = Callable[..., Sequence[Tensor]]


def _log_probs(x: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    log_probs = F.linear(x, weight).float().log_softmax(-1)
    constant = log_probs.detach()
    entropy = -(constant.exp() * constant).sum(-1)
    return log_probs.gather(1, target[:, None])[:, 0], entropy, constant.argmax(-1)


def _divergence(x: Tensor, weight: Tensor, *teacher: Tensor) -> tuple[Tensor]:
    log_s, log_t = (F.linear(*head).float().log_softmax(-1) for head in ((x, weight), teacher))
    log_m = torch.lerp(log_s.exp(), log_t.exp(), _BETA).log()
    terms = torch.lerp(log_s.exp() * (log_s - log_m), log_t.exp() * (log_t - log_m), _BETA)
    return (terms.sum(-1).mean(),)


def _our_divergence(x: Tensor, weight: Tensor, *teacher: Tensor) -> tuple[Tensor]:
    return (liger_ops.fused_linear_divergence(x, weight, teacher[0], teacher[1], beta=_BETA),)


def _trl_log_probs(x: Tensor, weight: Tensor, target: Tensor) -> Sequence[Tensor]:
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE

    options = (1.0, _CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("entropy", "is_top1"))
    return ChunkedLogProbFunction.apply(x, weight, None, target, *options, None, None)[:2]


def _trl_divergence(x: Tensor, weight: Tensor, *teacher: Tensor) -> tuple[Tensor]:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    options = (_BETA, 1.0, 1.0, None, 1.0, None)
    return (ChunkedDivergenceFunction.apply(x, weight, None, *teacher, None, *options)[0].mean(),)


def _liger_divergence(chunked: bool, *heads: Tensor) -> tuple[Tensor]:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss
    from liger_kernel.transformers import LigerFusedLinearJSD

    labels = torch.zeros(len(heads[0]), dtype=torch.int64, device=heads[0].device)
    if chunked:
        loss = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=_BETA)
        return (loss(*heads, labels),)
    return (LigerFusedLinearJSD(_BETA)(*heads, labels),)


def heads(
    kind: Kind, shape: Shape, peers: bool = True, max_autotune: bool = False
) -> dict[str, Head]:
    found: dict[str, Head] = {}
    if kind.distils:
        found[OURS] = _our_divergence
    else:
        logits_bytes = 2 * shape.tokens * shape.vocabulary
        # The trained case must not hold the logits, and at the smallest shape 1 GiB would.
        budget = logits_bytes * 5 // 4 if kind.holds_logits else min(2**30, logits_bytes // 2)
        found[OURS] = partial(liger_ops.fused_linear_log_probs, memory_budget=budget)
    if not peers or kind.holds_logits:  # No peer has a budget, so they are as in the trained case.
        return found
    if find_spec("trl"):
        found["TRL"] = _trl_divergence if kind.distils else _trl_log_probs
    formula = _divergence if kind.distils else _log_probs
    found |= inductor.compiled("inductor", formula, max_autotune, fullgraph=True)
    if kind.distils and find_spec("liger_kernel"):
        found[LIGER_KERNEL] = partial(_liger_divergence, False)
        found[f"{LIGER_KERNEL}, chunked"] = partial(_liger_divergence, True)
    return found


@torch.no_grad()
def _products(kind: Kind, logits: Tensor, x: Tensor, weight: Tensor, *others: Tensor) -> None:
    """The case's matrix products and nothing else, each on all the tokens at once."""
    if kind.distils:
        torch.mm(others[0], others[1].T, out=logits)
    for _ in range(kind.products - 1 - kind.trains_head):
        torch.mm(x, weight.T, out=logits)
    logits @ weight
    if kind.trains_head:
        logits.T @ x


def measure_case(
    kind: Kind, shape: Shape, probe: Probe, peers: bool = True, max_autotune: bool = False
) -> Record:
    torch.manual_seed(0)
    tokens, hidden, vocabulary, teacher_hidden = shape
    randn = partial(torch.randn, device=probe.device, dtype=torch.bfloat16)
    x, weight = randn(tokens, hidden), randn(vocabulary, hidden) * (2 * hidden**-0.5)
    leaves = [x.requires_grad_(), *([weight.requires_grad_()] if kind.trains_head else [])]
    others = [torch.randint(vocabulary, (tokens,), device=probe.device)]
    upstream = randn(tokens).float()
    if kind.distils:
        scale = 2 * teacher_hidden**-0.5
        others = [randn(tokens, teacher_hidden), randn(vocabulary, teacher_hidden) * scale]
        upstream = upstream.new_ones(())

    def run(head: Head) -> list[Tensor]:
        value, *by_products = head(x, weight, *others)
        gradients = torch.autograd.grad(value, leaves, upstream.to(value.dtype))
        return [value.detach(), *(each.detach() for each in by_products[:1]), *gradients]

    compared = heads(kind, shape, peers, max_autotune)
    runs = {name: partial(run, head) for name, head in compared.items()}
    products = partial(_products, kind, x.new_empty(tokens, vocabulary), x, weight, *others)
    figures = beside_products(runs, products, probe, sum(leaf.nbytes for leaf in leaves))
    size = f"{tokens}x{hidden}x{vocabulary}" + (f", teacher {teacher_hidden}" * kind.distils)
    return {"op": kind.name, "case": size, **figures}


def measure(probe: Probe, max_autotune: bool = False) -> Iterator[Record]:
    for kind in KINDS:
        for shape in SHAPES:
            gc.collect()
            torch.cuda.empty_cache()
            # liger-kernel's divergences take long to compile, so only one shape has those peers.
            peers = not kind.distils or shape is SHAPES[0]
            yield measure_case(kind, shape, probe, peers, max_autotune)
