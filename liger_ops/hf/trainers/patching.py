"""`patch_trainer` and `unpatch_trainer`: which of a trainer's models get what, and the report."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from torch_library_defs.core.torch_internals import unwrapped
from torch_library_defs.losses.linear import DEFAULT_MEMORY_BUDGET

from ..engine import bindings
from ..engine.class_swap import member
from ..patching import patch, unpatch
from ..report import Entry, PatchReport
from ..rules.lm_head.runtime import TAKES_SKIP_LOGITS
from . import distillation, scoring
from .stand_ins import LogProbs, is_from

# The trainer's attribute that holds the steps which undo its patch.
_UNDO = "_liger_undo"
_HEAD = "loss_head"
# The modules of the trainers that score tokens with TRL's head, and of all the code that we know.
_SCORING = tuple(f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "kto", "grpo", "rloo"))
_KNOWN = ("transformers.trainer", "trl.extras.profiling", *_SCORING)


def _check_trainer(function: str, trainer: Any) -> None:
    from transformers import Trainer

    if not isinstance(trainer, Trainer):
        hint = "; a model goes to patch and unpatch" if isinstance(trainer, nn.Module) else ""
        got = type(trainer).__name__
        raise TypeError(f"{function}: trainer must be a transformers.Trainer, got {got}{hint}")


def _models(trainer: Any) -> dict[str, nn.Module]:
    """Each distinct model, by its attribute, without the wrappers of DDP and the like."""
    found = {name: getattr(trainer, name, None) for name in ("model", "ref_model", "teacher_model")}
    for key, teacher in getattr(trainer, "teacher_models", {}).items():
        found["teacher_model" if key is None else f"teacher_models[{key!r}]"] = teacher
    models: dict[str, nn.Module] = {}
    for name, model in found.items():
        if isinstance(model, nn.Module):
            model = unwrapped(trainer.accelerator.unwrap_model(model))
            if all(model is not other for other in models.values()):
                models[name] = model
    return models


def _language_model(model: Any) -> nn.Module:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _has_own(trainer: Any, *names: str) -> str:
    """Names a method that is neither transformers' nor that of a TRL trainer which we know."""
    for name in names:
        if not is_from(getattr(trainer, name), *_KNOWN):
            return f"{type(trainer).__name__} has a {name} of its own, which may read the logits"
    return ""


def _why_loss_needs_logits(trainer: Any) -> str:
    if trainer.compute_loss_func is not None or trainer.label_smoother is not None:
        return "compute_loss_func and label_smoothing_factor need the logits"
    return ""


def _loss_only_step(stock: Callable[..., Any], language_model: nn.Module) -> Callable[..., Any]:
    def prediction_step(
        model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        wants_loss = prediction_loss_only and inputs.get("labels") is not None
        if wants_loss and member(language_model, TAKES_SKIP_LOGITS):
            inputs = {"skip_logits": True, **inputs}
        return stock(model, inputs, prediction_loss_only, *args, **kwargs)

    return prediction_step


class _Patcher:
    """Patches one trainer, and collects the report and the steps that undo it."""

    def __init__(self, trainer: Any, memory_budget: int, options: dict[str, Any]) -> None:
        self.trainer, self.memory_budget, self.options = trainer, memory_budget, options
        self.wants_head = options.get(_HEAD, True)
        self.replaced: list[Entry] = []
        self.left: list[Entry] = []
        self.undo: list[Callable[[], object]] = vars(trainer).setdefault(_UNDO, [])

    def report_head(self, name: str, detail: str, is_replaced: bool) -> None:
        if self.wants_head:
            entry = Entry(_HEAD, name, type(self.trainer).__name__, detail)
            (self.replaced if is_replaced else self.left).append(entry)

    def set_methods(self, methods: dict[str, Any]) -> None:
        attributes = vars(self.trainer)
        for name, method in methods.items():
            restore = partial(attributes.update, {name: attributes.get(name)})
            self.undo.append(restore if name in attributes else partial(attributes.pop, name, None))
            attributes[name] = method

    def patch_model(self, name: str, model: nn.Module, own_head: bool, **changes: Any) -> set[str]:
        """Returns the kinds that were replaced. Without `own_head`, the model's is not reported."""

        def undo() -> None:
            with scoring.taken_off(_language_model(model)):
                unpatch(model)

        with scoring.taken_off(_language_model(model)):
            report = patch(model, **{**self.options, **changes})
        self.undo.append(undo)
        for entries, found in ((self.replaced, report.replaced), (self.left, report.left)):
            entries += (
                replace(entry, path=f"{name}.{entry.path}".rstrip("."))
                for entry in found
                if own_head or entry.kind != _HEAD
            )
        return {entry.kind for entry in report.replaced}

    def why_logits_are_kept(self) -> str:
        trusted = self.options.get("keep_logits") is False
        own = "" if trusted else _has_own(self.trainer, "compute_loss", "training_step")
        return _why_loss_needs_logits(self.trainer) or own

    def patch_for_own_loss(self, name: str, model: nn.Module) -> None:
        if reason := self.why_logits_are_kept():
            self.report_head(name, reason, is_replaced=False)
            self.patch_model(name, model, own_head=False, keep_logits=True)
            return
        kinds = self.patch_model(name, model, own_head=True)
        step_module = bindings.module_of(self.trainer.prediction_step)
        is_stock = step_module == "transformers.trainer" and not _has_own(
            self.trainer, "compute_loss"
        )
        if name == "model" and _HEAD in kinds and is_stock:
            step = _loss_only_step(self.trainer.prediction_step, _language_model(model))
            self.set_methods({"prediction_step": step})

    def patch_for_scoring(self, name: str, model: nn.Module, fused: Any) -> None:
        trainer, inner = self.trainer, _language_model(model)
        reason = scoring.why_not_equivalent(fused)
        if reason or not self.wants_head:
            self.report_head(name, reason, is_replaced=False)
            self.patch_model(name, model, own_head=False, loss_head=False)
            return
        unpads = "unpad" in self.patch_model(name, model, own_head=False)
        is_sft = any(cls.__name__ == "SFTTrainer" for cls in type(trainer).__mro__)
        head = LogProbs(fused.__globals__, self.memory_budget, expects_sum=is_sft)
        keeps_logits = self.options.get("keep_logits") is not False
        ours = scoring.with_our_head(fused, head, unpads, keeps_logits)
        scoring.replace_forward(inner, fused, ours)
        self.undo.append(partial(scoring.replace_forward, inner, ours, fused))
        if getattr(getattr(trainer, "vllm_generation", None), "return_sampling_mask", False):
            reason = "only TRL's head takes vLLM's sampling mask"
        elif keeps_logits and (own := _has_own(trainer, "compute_loss")):
            reason = f"{own}; only its calls of TRL's head get ours, and lose their padding"
        elif is_sft:
            reason = _why_loss_needs_logits(trainer)
        self.report_head(name, reason or "fused_linear_log_probs", is_replaced=not reason)

    def patch_for_distillation(self, models: dict[str, nn.Module]) -> None:
        reason = distillation.why_not_equivalent(self.trainer)
        fuses = self.wants_head and not reason
        kinds = [
            self.patch_model(*each, own_head=False, loss_head=fuses) for each in models.items()
        ]
        self.report_head("model", reason or "fused_linear_divergence", is_replaced=fuses)
        if fuses:
            unpads = any("unpad" in each for each in kinds)
            self.set_methods(distillation.new_methods(self.trainer, self.memory_budget, unpads))

    def run(self) -> PatchReport:
        models = _models(self.trainer)
        if distillation.is_distillation(self.trainer):
            self.patch_for_distillation(models)
        else:
            # A model keeps TRL's forward after it has left the trainer that gave it one.
            scores = any(cls.__module__ in _SCORING for cls in type(self.trainer).__mro__)
            for name, model in models.items():
                if scores and (fused := scoring.find_forward(_language_model(model))):
                    self.patch_for_scoring(name, model, fused)
                elif scores:
                    self.report_head(
                        name, "it lacks the forward that TRL 1.20 gives a model", False
                    )
                    self.patch_model(name, model, own_head=False, loss_head=False)
                else:
                    self.patch_for_own_loss(name, model)
        return PatchReport(tuple(self.replaced), tuple(self.left))


def patch_trainer(
    trainer: Any, *, memory_budget: int = DEFAULT_MEMORY_BUDGET, **options: Any
) -> PatchReport:
    """Makes one trainer, of transformers or of TRL, run on the ops. Its loss stays its own.

    The model and any reference or teacher model are patched, padding is removed, and TRL's heads
    give way to ours. Patching again replaces the earlier patch.

    Args:
        memory_budget: the working memory, in bytes, of the heads that replace TRL's.
        options: those of `patch`, for every model. If `strict` raises, the trainer is unpatched.

    Returns:
        A printable report of what was replaced, and of what was left and why.
    """
    _check_trainer("patch_trainer", trainer)
    if type(memory_budget) is not int or memory_budget <= 0:
        got = repr(memory_budget)
        raise ValueError(f"patch_trainer: memory_budget must be a positive int, got {got}")
    if trainer.model_init is not None:
        raise ValueError(
            "patch_trainer: this trainer builds a new model with model_init when it starts; "
            "call liger_ops.patch in that function"
        )
    inspect.signature(patch).bind(None, **options)
    unpatch_trainer(trainer)
    try:
        report = _Patcher(trainer, memory_budget, options).run()
        if options.get("strict") and any(entry.kind == _HEAD for entry in report.left):
            raise ValueError(f"patch_trainer: strict=True, and a head would be left:\n{report}")
    except BaseException:
        unpatch_trainer(trainer)
        raise
    return report


def unpatch_trainer(trainer: Any) -> None:
    """Undoes `patch_trainer`, and unpatches the trainer's models with it."""
    _check_trainer("unpatch_trainer", trainer)
    for step in reversed(vars(trainer).pop(_UNDO, [])):
        step()
