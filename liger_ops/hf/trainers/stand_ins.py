"""The ops behind the interfaces of TRL's two chunked autograd functions."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_library_defs.core.precision import product_dtype
from torch_library_defs.core.torch_internals import hidden_from_dynamo
from torch_library_defs.losses import linear_divergence, linear_log_probs
from torch_library_defs.losses.divergence_math import DivergenceStats
from torch_library_defs.losses.log_probs_math import TokenStats

from ..engine import bindings, fallback
from ..engine.class_swap import wrappers

# No target of TRL's is ignored by the time that it reaches the function.
_NO_CLASS = -(2**31)


def is_from(method: Any, *modules: str) -> bool:
    """Whether the method and all its decorators are from modules whose names begin with these."""
    return all(bindings.module_of(each).startswith(modules) for each in wrappers(method))


def with_globals(function: Any, **replaced: Any) -> Callable[..., Any]:
    """A private copy of a function, for which some of its module's names mean something else."""
    namespace: dict[str, Any] = {}
    # Dynamo stores graphs by code object, and they refer to the globals that they were traced with.
    copy = FunctionType(
        function.__code__.replace(), namespace, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__

    @hidden_from_dynamo
    def follow_module() -> None:
        namespace.update(function.__globals__, **replaced)
        # Given a module's name, Dynamo would look the globals up in that module.
        del namespace["__name__"]

    def call(*args: Any, **kwargs: Any) -> Any:
        follow_module()
        return copy(*args, **kwargs)

    follow_module()
    return call


def compacts(stock: Callable[[torch.device], bool]) -> Callable[[torch.device], bool]:
    """TRL drops the ignored tokens only where it has Triton. We spend no product on them on CPU."""
    return lambda device: device.type == "cpu" or stock(device)


class _IfSummed(torch.autograd.Function):
    """Passes the values on. If all get the same gradient, their total gets it in their place."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, total: Tensor, stand_in: "StandIn") -> Tensor:
        ctx.stand_in = stand_in
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        if not torch.is_grad_enabled() and bool((grad == grad[:1]).all()):
            return None, grad[:1].sum(), None
        ctx.stand_in.expects_sum = False
        return grad, None, None


def _layer(x: Tensor, *parameters: Any, vocab_size: int | None) -> list[Any]:
    """TRL computes in autocast's dtype, or else in that of the hidden states."""
    dtype = product_dtype(x)

    def scored_rows(parameter: Tensor) -> Tensor:
        is_padded = vocab_size is not None and vocab_size < len(parameter)
        rows = parameter[:vocab_size] if is_padded else parameter
        # ZeRO-3 takes a gathered parameter apart again before backward, so that needs a copy.
        return rows.to(dtype, copy=hasattr(parameter, "ds_id"))

    return [x.to(dtype), *(None if p is None else scored_rows(p) for p in parameters)]


class StandIn:
    """Takes the place of the autograd function that `namespace` has under `NAME`.

    Its guesses about the loss decide only how many products are spent, and correct themselves.
    """

    NAME: ClassVar[str]

    def __init__(self, namespace: dict[str, Any], memory_budget: int, expects_sum: bool) -> None:
        self.memory_budget, self.expects_sum = memory_budget, expects_sum
        self._namespace, self._probed = namespace, self._code(namespace[self.NAME])
        self._signature = inspect.signature(namespace[self.NAME].forward)
        self._bindings = bindings.reach(*self._probed[1:], numbers=False).key

    @staticmethod
    def _code(function: Any) -> tuple[Any, ...]:
        return function, getattr(function, "forward", None), getattr(function, "backward", None)

    def compute(self, *args: Any, **arguments: Any) -> Any:
        """Takes the function's arguments by name. Returns its results, or a reason to call it."""
        raise NotImplementedError

    def knows_arguments(self) -> bool:
        """An older release of TRL lacks the last ones, which have defaults in `compute`."""
        own = inspect.signature(self.compute).parameters
        stock = list(self._signature.parameters)[1:]
        return list(own)[: len(stock)] == stock

    @hidden_from_dynamo
    def apply(self, *args: Any) -> Any:
        stock = self._namespace[self.NAME]
        if self._code(stock) != self._probed:
            found = bindings.replaced(self.NAME, stock, "call patch_trainer again, or undo that")
        elif not (found := bindings.first_change(self._bindings)):
            bound = self._signature.bind(None, *args)
            bound.apply_defaults()
            found = self.compute(*bound.args[1:])
        if isinstance(found, str):
            fallback.warn("loss_head", found)
            return stock.apply(*args)
        return found

    def _values(self, values: Tensor, total: Tensor | None) -> Tensor:
        return values if total is None else _IfSummed.apply(values, total, self)


class LogProbs(StandIn):
    NAME = "_ChunkedLogProbFunction"
    trains_entropy = False

    def _note_entropy_gradient(self, grad: Tensor | None) -> None:
        self.trains_entropy |= grad is not None

    def compute(  # type: ignore[override]
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None,
        logit_scale: float,
        outputs: tuple[str, ...],
        support_ids: Tensor | None,
        score_ids: Tensor | None,
        vocab_size: int | None = None,
    ) -> Any:
        if support_ids is not None or score_ids is not None:
            return "the call passes support_ids or score_ids; only TRL's head takes those"
        if reason := fallback.unsupported(hidden, weight, bias):
            return reason
        hidden, weight, bias = _layer(hidden, weight, bias, vocab_size=vocab_size)
        call = linear_log_probs.LogProbCall(
            *(hidden, weight, targets, bias, _NO_CLASS),
            *(logit_scale, final_logit_softcapping, self.memory_budget),
            moments=int("mean_logits" in outputs or "log_sum_sq_probs" in outputs),
        )
        found = linear_log_probs.evaluate(call, temperature, self.trains_entropy, self.expects_sum)
        if found.entropy.requires_grad:
            found.entropy.register_hook(self._note_entropy_gradient)
        stats = TokenStats.of(found.stats)
        optional = {
            "entropy": found.entropy,
            "log_sum_sq_probs": stats.log_sum_squares,
            "mean_logits": stats.mean_score,
            "is_top1": found.predicted == targets,
        }
        asked = (value if name in outputs else None for name, value in optional.items())
        return self._values(found.log_probs, found.total), *asked, None


class Divergence(StandIn):
    NAME = "ChunkedDivergenceFunction"

    def compute(  # type: ignore[override]
        self,
        student_hidden: Tensor,
        student_weight: Tensor,
        student_bias: Tensor | None,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None,
        beta: float,
        temperature: float,
        student_logit_scale: float,
        student_final_logit_softcapping: float | None,
        teacher_logit_scale: float,
        teacher_final_logit_softcapping: float | None,
        vocab_size: int | None = None,
    ) -> Any:
        from trl.trainer.utils import maybe_gather_lm_head_ctx

        gathered: Any = maybe_gather_lm_head_ctx
        student = (student_hidden, student_weight, student_bias)
        teacher = (teacher_hidden, teacher_weight, teacher_bias)
        if reason := fallback.unsupported(*student, *teacher):
            return reason
        with gathered(student_weight, student_bias), gathered(teacher_weight, teacher_bias):
            x, weight, bias = _layer(*student, vocab_size=vocab_size)
            teacher_x, teacher_weight, teacher_bias = _layer(*teacher, vocab_size=vocab_size)
        call = linear_divergence.DivergenceCall(
            *(x, weight, teacher_x, teacher_weight, bias, teacher_bias),
            beta=beta,
            logit_scale=student_logit_scale,
            teacher_logit_scale=teacher_logit_scale,
            softcap=student_final_logit_softcapping,
            teacher_softcap=teacher_final_logit_softcapping,
            memory_budget=self.memory_budget,
        )
        found = linear_divergence.evaluate(call, temperature, self.expects_sum)
        return self._values(found.divergences, found.total), DivergenceStats.of(found.stats).entropy
