"""The methods of TRL's `DistillationTrainer`, with our divergence and without padding."""

import inspect
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_library_defs.losses.linear import DEFAULT_MEMORY_BUDGET

from ..engine import probe
from .scoring import probe_parameter, request_for
from .stand_ins import Divergence, compacts, is_from, with_globals

_MODULE = "trl.trainer.distillation_trainer"
_LOSS = "_chunked_divergence_loss"
_METHODS = ("compute_loss", "_compute_loss", "_get_last_hidden_state")


def is_distillation(trainer: Any) -> bool:
    return any(cls.__module__ == _MODULE for cls in type(trainer).__mro__)


def _our_loss(namespace: dict[str, Any], head: Divergence) -> Callable[..., Any]:
    names = {head.NAME: head, "_use_triton": compacts(namespace["_use_triton"])}
    probed, ours = namespace[_LOSS], with_globals(namespace[_LOSS], **names)

    def loss(*args: Any, **kwargs: Any) -> Any:
        return (ours if namespace[_LOSS] is probed else namespace[_LOSS])(*args, **kwargs)

    return loss


def why_not_equivalent(trainer: Any) -> str:
    """Runs TRL's loss on a sample, as it is and with our head."""
    methods = [getattr(trainer, name, None) for name in _METHODS]
    if None in methods:
        return "this release of TRL distils in a way that is not recognised"
    for name, method in zip(_METHODS, methods, strict=True):
        if not is_from(method, _MODULE, "trl.extras."):
            return f"{type(trainer).__name__} has a {name} of its own"
    namespace = trainer._compute_loss.__func__.__globals__
    needed = {_LOSS, Divergence.NAME, "_use_triton"}
    if namespace["__name__"] != _MODULE or not needed <= namespace.keys():
        return "this release of TRL distils in a way that is not recognised"
    takes_vocab_size = "vocab_size" in inspect.signature(namespace[_LOSS]).parameters

    def run(ours: bool, beta: float, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor]:
        loss = namespace[_LOSS]
        if ours:
            head = Divergence(namespace, DEFAULT_MEMORY_BUDGET, expects_sum=True)
            assert head.knows_arguments()
            loss = _our_loss(namespace, head)
        found = loss(
            *(x, teacher_x, probe_parameter(weight), teacher_weight, mask, beta),
            student_lm_head_bias=probe_parameter(bias),
            teacher_lm_head_bias=teacher_bias,
            student_logit_scale=0.7,
            teacher_logit_scale=1.2,
            student_final_logit_softcapping=4.0,
            teacher_final_logit_softcapping=5.0,
            temperature=0.8,
            **({"vocab_size": 6} if takes_vocab_size else {}),
        )
        return (torch.stack([found[0], found[1].detach() / found[2]]),)

    with probe.probing():
        mask, teacher_x = torch.tensor([[1, 1, 0], [0, 1, 1]]), probe.sample(2, 3, 5)
        teacher_weight, teacher_bias = map(probe_parameter, (probe.sample(7, 5), probe.sample(7)))
        inputs = probe.sample(2, 3, 4), probe.sample(7, 4), probe.sample(7)
        agrees = all(
            probe.agree(partial(run, False, beta), partial(run, True, beta), *inputs)
            for beta in (0.0, 0.3, 1.0)
        )
    return "" if agrees else "TRL's loss gives other results than ours on a sample, or cannot run"


def _without_padding(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def last_hidden_state(
        model: Any, ids: Tensor, mask: Tensor, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> Tensor:
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        # The loss reads a position only if a real token of the completion follows it.
        has_target = F.pad(mask[:, 1:] != 0, (0, 1))
        has_target[:, : -logits_to_keep - 1] = False
        # TRL takes nothing from the model but its backbone, which has to get the request.
        holder: Any = nn.Module()
        holder.base_model = partial(inner.base_model, **request_for(inner.base_model, has_target))
        return stock(holder, ids, mask, logits_to_keep, *args, **kwargs)

    return last_hidden_state


def new_methods(trainer: Any, memory_budget: int, unpads: bool) -> dict[str, Any]:
    compute_loss = trainer._compute_loss.__func__
    head = Divergence(compute_loss.__globals__, memory_budget, expects_sum=True)
    ours = with_globals(compute_loss, **{_LOSS: _our_loss(compute_loss.__globals__, head)})
    methods: dict[str, Any] = {"_compute_loss": MethodType(ours, trainer)}
    if unpads:
        methods["_get_last_hidden_state"] = _without_padding(trainer._get_last_hidden_state)
    return methods
