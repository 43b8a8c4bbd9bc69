"""A case's inputs, one implementation run on them, and the check of its results."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from liger_ops.bench.results import LIGER_KERNEL
from liger_ops.bench.single_ops import peers
from liger_ops.bench.single_ops.ops import OPS
from liger_ops.bench.single_ops.record import Case, Maker

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Limits on the relative L2 error. They admit a peer that sums in 16 bits; a wrong one is near 1.
TOLERANCES = {"bf16": 5e-2, "fp16": 2e-2, "fp32": 2e-3}
_LOSS_CHUNK_ROWS = 1024
_ERROR_CHUNK_ELEMENTS = 2**26


def _leaves(args: Sequence[Any]) -> list[Tensor]:
    return [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]


def _copy(arg: Any, dtype: torch.dtype | None = None) -> Any:
    """A new leaf with the same strides, if `arg` is a floating tensor."""
    if not isinstance(arg, Tensor) or not arg.is_floating_point():
        return arg
    return arg.detach().to(dtype or arg.dtype, copy=True).requires_grad_(arg.requires_grad)


@dataclass
class Inputs:
    case: Case
    args: list[Any]
    upstream: list[Tensor]
    """The gradient of each result."""


def make_inputs(case: Case, device: torch.device) -> Inputs:
    torch.manual_seed(0)
    op, make = OPS[case.op], Maker(device, DTYPES[case.dtype])
    args = op.inputs(make, case.shape)
    if op.row_args:
        upstream = [torch.ones((), device=device)]  # as in loss.backward()
    elif op.result_shape:
        upstream = [make.normal(*op.result_shape(case.shape))]
    else:
        # Result i has the shape of argument i, and its gradient gets that argument's strides.
        upstream = [torch.randn_like(arg) for arg in args[: op.results]]
    return Inputs(case, args, upstream)


class Trial:
    """One implementation on one case. Each run is `prepare`, `forward`, then `backward`."""

    def __init__(
        self, implementation: str, inputs: Inputs, built: Callable[..., Any] | None = None
    ) -> None:
        self._function = built or peers.build(implementation, inputs.case.op)
        self._args, self._upstream = inputs.args, inputs.upstream
        self._restore: list[tuple[Tensor, Tensor]] = []
        if implementation == LIGER_KERNEL:  # it overwrites inputs and upstream gradients
            self._args = [_copy(arg) for arg in inputs.args]
            self._upstream = [_copy(gradient) for gradient in inputs.upstream]
            self._restore = [
                *zip(_leaves(self._args), _leaves(inputs.args), strict=True),
                *zip(self._upstream, inputs.upstream, strict=True),
            ]
        self.leaves = _leaves(self._args)
        self.results: list[Tensor] = []
        self.gradients: Sequence[Tensor] = ()

    def prepare(self) -> None:
        self.results, self.gradients = [], ()
        with torch.no_grad():
            for copy, original in self._restore:
                copy.copy_(original)

    def forward(self) -> None:
        self.results = peers.as_list(self._function(*self._args))

    def backward(self) -> None:
        # .backward() could add a copy as it accumulates into .grad, and retain_graph would stop
        # Inductor from reusing saved buffers.
        self.gradients = torch.autograd.grad(self.results, self.leaves, self._upstream)


def expected(inputs: Inputs) -> list[Tensor]:
    """The results and then the gradients of the eager formula, in fp32."""
    op = OPS[inputs.case.op]
    if op.row_args:
        return _expected_loss(inputs)
    args = [_copy(arg, torch.float32) for arg in inputs.args]
    results = peers.as_list(op.eager(*args))
    upstream = [gradient.float() for gradient in inputs.upstream]
    gradients = torch.autograd.grad(results, _leaves(args), upstream)
    return [tensor.detach() for tensor in (*results, *gradients)]


def _expected_loss(inputs: Inputs) -> list[Tensor]:
    """As `expected`, a few rows at a time, since fp32 logits can fill the card.

    The inputs keep their dtype: the formulas upcast by themselves, after any GEMM.
    """
    op, (total_rows, *_) = OPS[inputs.case.op], inputs.case.shape
    args = inspect.signature(op.eager).bind(*inputs.args).arguments
    loss = torch.zeros_like(inputs.upstream[0])
    sums = {
        name: torch.zeros_like(arg, dtype=torch.float32)
        for name, arg in args.items()
        if arg.requires_grad
    }
    for start in range(0, total_rows, _LOSS_CHUNK_ROWS):
        rows = slice(start, min(start + _LOSS_CHUNK_ROWS, total_rows))
        chunk = {name: arg[rows] if name in op.row_args else arg for name, arg in args.items()}
        part = op.eager(**chunk) * ((rows.stop - rows.start) / total_rows)
        loss += part.detach()
        gradients = torch.autograd.grad(part, [chunk[name] for name in sums])
        for (name, total), gradient in zip(sums.items(), gradients, strict=True):
            (total[rows] if name in op.row_args else total).add_(gradient)
    return [loss, *sums.values()]


@torch.no_grad()
def _relative_error(actual: Tensor, wanted: Tensor) -> Tensor:
    if actual.shape != wanted.shape:
        raise ValueError(f"shape {list(actual.shape)}, expected {list(wanted.shape)}")
    actual, wanted = torch.atleast_1d(actual, wanted)
    rows = max(1, _ERROR_CHUNK_ELEMENTS // wanted[0].numel())
    pairs = zip(actual.split(rows), wanted.split(rows), strict=True)
    distance = torch.stack([(a - w).norm() for a, w in pairs]).norm()
    return distance / wanted.norm().clamp_min(1e-30)


def largest_error(trial: Trial, wanted: list[Tensor]) -> float:
    """Run once, and return the largest relative L2 error of any result or gradient."""
    trial.prepare()
    trial.forward()
    count = len(trial.results)
    # Results are compared first, because a peer's backward may overwrite them.
    errors = [_relative_error(*pair) for pair in zip(trial.results, wanted[:count], strict=True)]
    trial.backward()
    errors += [_relative_error(*pair) for pair in zip(trial.gradients, wanted[count:], strict=True)]
    return torch.stack(errors).max().item()
