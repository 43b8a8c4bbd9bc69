"""`patch` and `unpatch`: the rules plan every module, and then the classes are swapped."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any, Literal

from torch import nn

from . import migrations
from .engine import bindings, class_swap, fallback, guards, weights
from .engine.class_swap import stock_class
from .engine.plan import Plan
from .report import Entry, PatchReport
from .rules.attention import match as attention_rule
from .rules.compiled_layers import match as compiled_layers_rule
from .rules.cuda_graphs import runtime as cuda_graphs_rule
from .rules.decoder import match as decoder_rule
from .rules.embedding import match as embedding_rule
from .rules.experts import match as experts_rule
from .rules.gated import match as gated_rule
from .rules.lm_head import match as lm_head_rule
from .rules.lora import arrivals
from .rules.lora import match as lora_rule
from .rules.mixers import match as mixers_rule
from .rules.norms import match as norms_rule
from .rules.rotary import match as rotary_rule
from .rules.unpad import match as unpad_rule

# The rules that are tried on every module, in order, and the options that switch each one on.
_RULES: tuple[tuple[Callable[[Plan], None], tuple[str, ...]], ...] = (
    (norms_rule.add_to, ("norms",)),
    (experts_rule.add_to, ("experts",)),
    (gated_rule.add_to, ("gated",)),
    (rotary_rule.add_to, ("rotary",)),
    (embedding_rule.add_to, ("embeddings",)),
    (unpad_rule.add_to, ("unpad",)),
    (lm_head_rule.add_to, ("loss_head",)),
    (attention_rule.add_to, ("attention", "unpad")),
    (mixers_rule.add_to, ("unpad",)),
    (decoder_rule.add_to, ("causal_path", "attention", "unpad")),
    (lora_rule.add_to, ("lora",)),
)
_OPTIONS = (
    *dict.fromkeys(kind for _, kinds in _RULES for kind in kinds),
    *("keep_logits", "compile", "cuda_graphs"),
)


def _why_hidden(module: nn.Module) -> str | None:
    """Says what would keep the module's new `forward` from running."""
    hiding = class_swap.hiding_forward(module)
    if hiding is None and bindings.is_liger_kernel(stock_class(module).forward):
        hiding = stock_class(module).forward
    return hiding and bindings.replaced("its forward", hiding, "call patch before that")


def _plan(module: nn.Module, options: dict[str, Any], shared_probes: dict[Hashable, Any]) -> Plan:
    plan = Plan(module, options, shared_probes)
    if plan.stock.__module__.startswith("liger_ops."):  # Our own modules run the ops already.
        return plan
    for add_to, kinds in _RULES:
        if any(options[kind] for kind in kinds):
            add_to(plan)
    for edit in plan.last_edits:
        edit()
    if reason := _why_hidden(module):
        found = dict.fromkeys(finding.kind for finding in plan.findings)
        plan = Plan(module, options)
        for kind in found:
            plan.report_left(kind, reason)
    return plan


def _probe_decoders(plans: dict[str, Plan]) -> None:
    """Needs all the plans, since the modules above and below a decoder limit what it may do."""
    by_module = {plan.module: plan for plan in plans.values()}
    decoders = {path: plan for path, plan in plans.items() if decoder_rule.is_decoder(plan)}
    for path, plan in decoders.items():
        holders = [plans[outer] for outer in plans if not outer or path.startswith(f"{outer}.")]
        why_padded = unpad_rule.check_callers(plan, holders)
        decoder_rule.probe_and_report(plan, by_module, holders, why_padded)
    if decoders:
        return
    for plan in filter(lm_head_rule.has_lm_head, plans.values()):
        can_generate = getattr(plan.module, "can_generate", None)
        if can_generate is not None and can_generate():
            for kind in filter(plan.options.get, ("attention", "unpad")):
                plan.report_left(kind, "no forward in it builds transformers' causal mask")


def _plan_compile(model: nn.Module, plans: dict[str, Plan]) -> set[nn.Module]:
    """Returns the layers that will be compiled."""
    layers = compiled_layers_rule.find_layers(model, list(plans.values()))
    if not layers:
        plans[""].report_left("compile", "it has no list of layers; use torch.compile(model)")
    for plan in plans.values():
        if plan.module in layers and (reason := _why_hidden(plan.module)):
            plan.report_left("compile", reason)
            layers.remove(plan.module)
        elif plan.module in layers:
            compiled_layers_rule.add_to(plan)
    return layers


def _report(plans: dict[str, Plan], compiled: set[nn.Module]) -> PatchReport:
    inside = {module for layer in compiled for module in layer.modules()}
    replaced: list[Entry] = []
    left: list[Entry] = []
    for path, plan in plans.items():
        for kind, is_replaced, detail in dict.fromkeys(plan.findings):
            if is_replaced and kind in ("norms", "gated", "rotary") and plan.module in inside:
                detail += ", but Inductor's own code when the layer runs compiled"
                detail += "" if kind == "gated" else " with no prospect of CUDA graphs"
            (replaced if is_replaced else left).append(
                Entry(kind, path, plan.stock.__name__, detail)
            )
    return PatchReport(tuple(replaced), tuple(left))


def _apply(plan: Plan, is_in_lm_head: bool, is_compiled_layer: bool, mixin: type | None) -> None:
    state = class_swap.state(is_in_lm_head, is_compiled_layer, **plan.options)
    cls = class_swap.patched_class(plan.stock, mixin)
    class_swap.set_class(plan.module, cls, state, plan.edits(), plan.runtime_state)


def _restore(module: nn.Module) -> None:
    stock = stock_class(module)
    if stock is not type(module):
        class_swap.set_class(module, stock)


def _apply_all(plans: list[Plan], compiled: set[nn.Module]) -> None:
    # A class stays one class: if any of its modules is edited, all of them get the patched one.
    mixins = {plan.stock: plan.mixin for plan in plans if plan.edits()}
    mixins |= {plan.stock: plan.mixin for plan in plans if plan.mixin}
    in_lm_heads = {module for plan in plans for module in lm_head_rule.modules_of_lm_head(plan)}
    for plan in plans:
        if plan.module in in_lm_heads:
            lm_head_rule.add_to_lm_head(plan)
        if plan.stock in mixins or plan.module in in_lm_heads:
            _apply(
                plan, plan.module in in_lm_heads, plan.module in compiled, mixins.get(plan.stock)
            )
        else:
            _restore(plan.module)
    for plan in filter(decoder_rule.is_decoder, plans):
        decoder_rule.start_monitoring(plan)
    for plan in filter(unpad_rule.is_fused_requester, plans):
        decoder_rule.expect_requests(plan.module)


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
    lora: bool | None = None,
    experts: bool | None = None,
    cuda_graphs: bool | None = None,
) -> PatchReport:
    """Makes one model run on the ops, wherever they can be shown to compute the same thing.

    Parameters, `state_dict` keys and other models are untouched. Patching again replaces the
    earlier patch. In training with labels, the model's `logits` are None unless `keep_logits`.
    Passing `skip_logits=True` or `False` to the model decides that for one call, in any mode.

    Args:
        strict: raise, and change nothing, if a module of a kind that is switched on has to be left.
            `attention`, `unpad`, `lora` and `experts` count only if they are given.
        norms: RMS and layer norms, and the residual sums that come before them.
        gated: `activation(gate) * up` in MLPs, and in experts that `experts` does not take.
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
        lora: peft's LoRA layers, whether they come before the patch or after it. On unless it is
            False.
        experts: `moe_experts` for a layer's experts. On unless it is False.
        cuda_graphs: with `compile`, replay the layers as CUDA graphs. By default that happens if
            the first steps show that the host limits them. True also warns where it cannot.

    Returns:
        A printable report of what was replaced, and of what was left and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch: model must be a torch.nn.Module, got {type(model).__name__}")
    if unpad not in (None, True, False, "always"):
        raise ValueError(f'patch: unpad must be True, False or "always", got {unpad!r}')
    if cuda_graphs and not compile:
        raise ValueError("patch: cuda_graphs=True needs compile=True")
    # `strict` ignores these unless they are given, so that older strict calls still pass.
    later = {"attention": attention, "unpad": unpad, "lora": lora, "experts": experts}
    defaulted = {kind for kind, on in later.items() if on is None}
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
        "lora": lora,
        "experts": experts,
        "cuda_graphs": cuda_graphs,
    } | dict.fromkeys(defaulted, True)
    weights.note_flattened(model)
    shared_probes: dict[Hashable, Any] = {}
    plans = {path: _plan(module, options, shared_probes) for path, module in model.named_modules()}
    _probe_decoders(plans)
    compiled = _plan_compile(model, plans) if compile else set()
    report = _report(plans, compiled)
    if strict and any(entry.kind not in defaulted for entry in report.left):
        raise ValueError(f"patch: strict=True, and some modules would be left:\n{report}")
    guards.load_sharding_rules()
    _apply_all(list(plans.values()), compiled)
    arrivals.watch(model.modules(), bool(options["lora"]))
    fallback.forget_warnings()
    if cuda_graphs and not any(map(decoder_rule.is_decoder, plans.values())):
        cuda_graphs_rule.warn("the model has no decoder that builds transformers' masks")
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
    arrivals.watch(model.modules(), False)


def revive(stock: type[nn.Module]) -> nn.Module:
    """Makes an empty module that patches itself afresh when pickle or `copy` gives it its state.

    Pickles of patched modules hold the stock class and `patch`'s options. They name this function,
    so it must stay here.
    """

    def set_state(module: nn.Module, state: dict[str, Any]) -> None:
        stock.__setstate__(module, state)
        migrations.add_kernel_functions(module, stock)
        saved = state.get(class_swap.STATE, {})
        # Older pickles have no `attention`. Their `causal_path` covered sliding windows too.
        saved = {"attention": saved.get("causal_path", False), **saved}
        plan = _plan(module, {name: saved.get(name, False) for name in _OPTIONS}, {})
        if saved.get("layer"):
            compiled_layers_rule.add_to(plan)
        if saved.get("head"):
            lm_head_rule.add_to_lm_head(plan)
        _apply(plan, saved.get("head", False), saved.get("layer", False), plan.mixin)
        if unpad_rule.is_fused_requester(plan):
            decoder_rule.expect_requests(module)
        if saved.get("lora"):
            arrivals.watch(module.modules())

    return object.__new__(class_swap.loading_class(stock, set_state))
