"""`patch` and `unpatch`: plan every module, then swap classes."""

import warnings
from typing import Any
from weakref import WeakValueDictionary

from torch import nn

from . import attention, classes, embedding, gated, guards, head, norms, rotary
from .norms import forget_probes
from .plan import Plan
from .report import Entry, PatchReport

_RULES = {
    "norms": norms.add_to,
    "gated": gated.add_to,
    "rotary": rotary.add_to,
    "embeddings": embedding.add_to,
    "loss_head": head.add_to,
    "causal_path": attention.add_to,
}
# The modules that a load or a copy has made and not yet filled, by id. Weak, as a load may fail.
_loading: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()


def _plan(module: nn.Module, options: dict[str, bool]) -> Plan:
    plan = Plan(module, options)
    if plan.stock.__module__.startswith(("liger_ops.nn", "liger_ops.compat.")):
        return plan  # it runs the ops already
    for kind, add_to in _RULES.items():
        if options.get(kind):
            add_to(plan)
    # Accelerate's hooks call the class's forward; any other forward on the instance hides it.
    own = vars(module).get("_old_forward", vars(module).get("forward"))
    if own is not None and not classes.is_own(own, plan.stock):
        kinds = dict.fromkeys(kind for kind, _, _ in plan.findings)
        plan = Plan(module, options)
        for kind in kinds:
            plan.left(kind, "something else has replaced its forward")
    return plan


def _apply(plan: Plan, is_head: bool) -> None:
    if is_head:
        head.make_head(plan)
    key = plan.key()
    if key:
        cls = classes.patched_class(plan.stock, key, plan.members, plan.mixin)
        classes.set_class(plan.module, cls, {"format": 1, "head": is_head, **plan.options})
    else:
        _restore(plan.module)


def _restore(module: nn.Module) -> None:
    stock = classes.stock_class(module)
    if stock is not type(module):
        classes.set_class(module, stock, None)


def patch(
    model: nn.Module,
    *,
    strict: bool = False,
    norms: bool = True,
    gated: bool = True,
    rotary: bool = True,
    embeddings: bool = True,
    loss_head: bool = True,
    causal_path: bool = True,
    keep_logits: bool = False,
) -> PatchReport:
    """Makes one model run on the ops, wherever they can be shown to compute the same thing.

    Parameters, `state_dict` keys and other models are untouched. Patching again replaces the
    earlier patch. In training with labels, the model's `logits` are None unless `keep_logits`.

    Args:
        strict: raise, and change nothing, if a module of a kind that is switched on has to be left.
        norms: RMS and layer norms, and the residual sums that come before them.
        gated: `activation(gate) * up` in MLPs and experts.
        rotary: rotary functions, and with `norms` the per-head norms that come before them.
        embeddings: `nn.Embedding` lookups.
        loss_head: the output projection and its cross entropy.
        causal_path: under `torch.compile`, no dense attention mask for plain sequences.
        keep_logits: build and return the logits in training too, for trainers that read them.

    Returns:
        A printable report of what was replaced, and of what was left and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch: model must be a torch.nn.Module, got {type(model).__name__}")
    switches = (norms, gated, rotary, embeddings, loss_head, causal_path)
    options = {**dict(zip(_RULES, switches, strict=True)), "keep_logits": keep_logits}
    forget_probes()
    plans = {path: _plan(module, options) for path, module in model.named_modules()}
    entries: dict[bool, list[Entry]] = {True: [], False: []}
    for path, plan in plans.items():
        for kind, replaced, detail in dict.fromkeys(plan.findings):
            entries[replaced].append(Entry(kind, path, plan.stock.__name__, detail))
    report = PatchReport(tuple(entries[True]), tuple(entries[False]))
    if strict and report.left:
        raise ValueError(f"patch: strict=True, and some modules would be left:\n{report}")
    guards.load_sharding_rules()
    heads = {plan.head for plan in plans.values()}
    for plan in plans.values():
        _apply(plan, plan.module in heads)
    if not report.replaced:
        warnings.warn(
            f"patch: nothing in {type(model).__name__} was replaced\n{report}", stacklevel=2
        )
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. A model that is not patched stays as it is."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"unpatch: model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        _restore(module)


def revive(stock: type[nn.Module]) -> nn.Module:
    """Pickles of patched modules name this function, so it must stay here.

    They hold the stock class and `patch`'s options, and are patched afresh when they are loaded.
    """

    def set_state(module: nn.Module, state: dict[str, Any]) -> None:
        _loading.pop(id(module), None)
        stock.__setstate__(module, state)
        saved = state.get(classes.STATE, {})
        options = {name: saved.get(name, False) for name in (*_RULES, "keep_logits")}
        _apply(_plan(module, options), saved.get("head", False))

    if not _loading:  # once for a whole model, whose norms then share their probes
        forget_probes()
    empty: nn.Module = object.__new__(
        classes.patched_class(stock, "loading", lambda: {"__setstate__": set_state})
    )
    _loading[id(empty)] = empty
    return empty
