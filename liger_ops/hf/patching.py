"""`patch` and `unpatch`: plan every module, then swap classes."""

import warnings
from typing import Any, Literal
from weakref import WeakValueDictionary

from torch import nn

from . import classes, embedding, gated, guards, head, norms, rotary
from .norms import forget_probes
from .plan import Plan
from .report import Entry, PatchReport
from .rules import decoder, layers, unpad

# Each rule, in order, and the options that switch it on.
_RULES = (
    (norms.add_to, ("norms",)),
    (gated.add_to, ("gated",)),
    (rotary.add_to, ("rotary",)),
    (embedding.add_to, ("embeddings",)),
    (unpad.add_to, ("unpad",)),
    (head.add_to, ("loss_head",)),
    (decoder.add_to, ("causal_path", "attention", "unpad")),
)
_OPTIONS = (*dict.fromkeys(kind for _, kinds in _RULES for kind in kinds), "keep_logits", "compile")
# The modules that a load or a copy has made and not yet filled, by id. Weak, as a load may fail.
_loading: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()


def _forward_is_hidden(module: nn.Module) -> bool:
    """Accelerate's hooks call the class's forward; any other forward on the instance hides it."""
    own = vars(module).get("_old_forward", vars(module).get("forward"))
    return own is not None and not classes.is_own(own, classes.stock_class(module))


def _plan(module: nn.Module, options: dict[str, Any]) -> Plan:
    plan = Plan(module, options)
    if plan.stock.__module__.startswith(("liger_ops.nn", "liger_ops.compat.")):
        return plan  # it runs the ops already
    for add_to, kinds in _RULES:
        if any(options[kind] for kind in kinds):
            add_to(plan)
    for edit in plan.last_edits:
        edit()
    if _forward_is_hidden(module):
        found = dict.fromkeys(kind for kind, _, _ in plan.findings)
        plan = Plan(module, options)
        for kind in found:
            plan.left(kind, "something else has replaced its forward")
    return plan


def _plan_decoders(plans: dict[str, Plan]) -> None:
    """What can be done to a decoder depends on the modules above it and below it."""
    by_module = {plan.module: plan for plan in plans.values()}
    decoders = {path: plan for path, plan in plans.items() if plan.run_time is not None}
    for path, plan in decoders.items():
        above = [outer for at, outer in plans.items() if path.startswith(f"{at}.") or not at]
        decoder.report(plan, by_module, unpad.why_not_asked(plan, above))
    for plan in plans.values() if not decoders else ():
        if head.has_language_head(plan) and getattr(plan.module, "can_generate", bool)():
            for kind in filter(plan.options.get, ("attention", "unpad")):
                plan.left(kind, "no forward in it builds transformers' causal mask")


def _plan_compile(model: nn.Module, plans: list[Plan]) -> set[nn.Module]:
    found = layers.find_layers(model, plans)
    if not found:
        plans[0].left("compile", "it has no list of layers; use torch.compile(model)")
    for plan in plans:
        if plan.module in found and _forward_is_hidden(plan.module):
            plan.left("compile", "something else has replaced its forward")
            found.remove(plan.module)
        elif plan.module in found:
            layers.make_compiled(plan)
    return found


def _apply(plan: Plan, is_head: bool, is_layer: bool) -> None:
    if is_head:
        head.make_head(plan)
    key = plan.key()
    if key:
        cls = classes.patched_class(plan.stock, key, plan.members, plan.mixin)
        state = {"format": 1, "head": is_head, "layer": is_layer, **plan.options}
        classes.set_class(plan.module, cls, state, plan.run_time)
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
    attention: bool | None = None,
    unpad: bool | Literal["always"] | None = None,
    compile: bool = False,
) -> PatchReport:
    """Makes one model run on the ops, wherever they can be shown to compute the same thing.

    Parameters, `state_dict` keys and other models are untouched. Patching again replaces the
    earlier patch. In training with labels, the model's `logits` are None unless `keep_logits`.

    Args:
        strict: raise, and change nothing, if a module of a kind that is switched on has to be left.
            `attention` and `unpad` count only if they are given.
        norms: RMS and layer norms, and the residual sums that come before them.
        gated: `activation(gate) * up` in MLPs and experts.
        rotary: rotary functions, and with `norms` the per-head norms that come before them.
        embeddings: `nn.Embedding` lookups.
        loss_head: the output projection and its cross entropy.
        causal_path: under `torch.compile`, no dense attention mask for plain sequences.
        keep_logits: build and return the logits in training too, for trainers that read them.
        attention: `varlen_attention` for padded and packed batches and sliding windows. On unless
            it is False.
        unpad: no padding in the layers, when training through the fused head. On unless it is
            False. "always" also serves calls that return logits or hidden states, which are then
            zero at padded positions.
        compile: `torch.compile` each layer, with dynamic shapes.

    Returns:
        A printable report of what was replaced, and of what was left and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch: model must be a torch.nn.Module, got {type(model).__name__}")
    if unpad not in (None, True, False, "always"):
        raise ValueError(f'patch: unpad must be True, False or "always", got {unpad!r}')
    # These two came later, and must not make a strict patch that once passed raise.
    unasked = {kind for kind, on in (("attention", attention), ("unpad", unpad)) if on is None}
    options = {
        "norms": norms,
        "gated": gated,
        "rotary": rotary,
        "embeddings": embeddings,
        "loss_head": loss_head,
        "causal_path": causal_path,
        "keep_logits": keep_logits,
        "attention": attention,
        "unpad": unpad,
        "compile": compile,
    } | dict.fromkeys(unasked, True)
    forget_probes()
    plans = {path: _plan(module, options) for path, module in model.named_modules()}
    _plan_decoders(plans)
    compiled = _plan_compile(model, list(plans.values())) if compile else set()
    entries: dict[bool, list[Entry]] = {True: [], False: []}
    for path, plan in plans.items():
        for kind, replaced, detail in dict.fromkeys(plan.findings):
            entries[replaced].append(Entry(kind, path, plan.stock.__name__, detail))
    report = PatchReport(tuple(entries[True]), tuple(entries[False]))
    if strict and any(entry.kind not in unasked for entry in report.left):
        raise ValueError(f"patch: strict=True, and some modules would be left:\n{report}")
    guards.load_sharding_rules()
    heads = {plan.head for plan in plans.values()}
    for plan in plans.values():
        _apply(plan, plan.module in heads, plan.module in compiled)
    for plan in plans.values():
        if plan.run_time is not None:
            plan.run_time.refresh(trust_verdict=True)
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
        # Before `attention` existed, `causal_path` served sliding windows too.
        saved = {"attention": saved.get("causal_path", False), **saved}
        plan = _plan(module, {name: saved.get(name, False) for name in _OPTIONS})
        if saved.get("layer"):
            layers.make_compiled(plan)
        _apply(plan, saved.get("head", False), saved.get("layer", False))

    if not _loading:  # once for a whole model, whose norms then share their probes
        forget_probes()
    empty: nn.Module = object.__new__(
        classes.patched_class(stock, "loading", lambda: {"__setstate__": set_state})
    )
    _loading[id(empty)] = empty
    return empty
