"""Plans the edits of a decoder, and reports what its probe allows."""

import weakref

from torch import nn

from ...engine.class_swap import RUNTIME_STATE
from ...engine.plan import Plan
from ..cuda_graphs.runtime import LayerGraphs
from . import deferred
from .edit import edit_decoder, find_decoder
from .monitor import Monitor
from .probe import refuse_all
from .request import TAKES_REQUEST
from .runtime import wrap_decoder

# The note that holds a decoder's list of layers.
_LAYERS = "decoder layers"


def add_to(plan: Plan) -> None:
    source = find_decoder(plan)
    if source is None:
        deferred.add_to(plan)
        return
    edit_decoder(source)
    plan.wrap_forward(wrap_decoder)
    plan.add_marker(TAKES_REQUEST)
    plan.runtime_state = Monitor(plan.module, source)
    if plan.options["compile"] and plan.options["cuda_graphs"] is not False:
        plan.runtime_state.graphs = LayerGraphs(plan.module, bool(plan.options["cuda_graphs"]))
    if source.layers is not None and "." not in source.layers.path:
        plan.notes[_LAYERS] = getattr(plan.module, source.layers.path)


def is_decoder(plan: Plan) -> bool:
    return isinstance(plan.runtime_state, Monitor)


def layers_of(plan: Plan) -> nn.ModuleList | None:
    """The layers, if the module is a decoder with a plain loop over them."""
    return plan.notes.get(_LAYERS)


def _builds_masks(holder: Plan) -> bool:
    """Whether a module above a decoder makes the dense masks for it, as multimodal ones may."""
    method = holder.method("forward")
    names = () if method is None or holder.has_marker(deferred.DEFERS_MASKS) else method.names
    return any(name.startswith(("create_masks", "create_causal_mask")) for name in names)


def probe_and_report(
    plan: Plan,
    plans: dict[nn.Module, Plan],
    holders: list[Plan],
    why_callers_need_padding: str | None,
) -> None:
    """Probes a decoder as it will be once the plans are applied, and adds the findings."""
    monitor = plan.runtime_state

    def has_marker(module: nn.Module, marker: str) -> bool:
        return module in plans and plans[module].has_marker(marker)

    verdict = monitor.probe(has_marker)
    monitor.scan(has_marker)
    monitor.listed = ()
    if any(_builds_masks(holder) for holder in holders if holder is not plan):
        verdict = refuse_all("the model that holds it builds dense masks for it")

    def report(kind: str, reason: str | None, detail: str) -> None:
        if plan.options[kind] and reason:
            plan.report_left(kind, reason)
        elif plan.options[kind]:
            plan.report_replaced(kind, detail)
            monitor.listed += (kind,)

    # This is never reported as left, because eager attention has no causal path to lose.
    if verdict.why_not_causal_path is None:
        report("causal_path", None, "no dense mask under torch.compile for plain sequences")
    dropout = "in training its attention has dropout" if verdict.has_dropout else None
    why_padded = verdict.why_not_unpad or why_callers_need_padding or monitor.hook_on_tokens
    reason = verdict.why_not_attention or dropout or monitor.hook_on_mask
    report(
        "attention",
        reason,
        "varlen_attention; a custom mask or a filled cache runs the stock attention",
    )
    if not (reason or verdict.is_causal) and (why_padded or not plan.options["unpad"]):
        report("attention", "on padded batches, bidirectional attention needs unpad", "")
    when = "" if plan.options["unpad"] == "always" else ", when the head is fused"
    but = " but for their convolutions and recurrences" if verdict.has_mixers else ""
    report("unpad", why_padded, f"no padding in the layers{but}{when}")


def expect_requests(fused_model: nn.Module) -> None:
    """Has the model's decoders warn if they are trained without it, and so without its head."""
    for module in fused_model.modules():
        if isinstance(monitor := vars(module).get(RUNTIME_STATE), Monitor):
            monitor.fused_model = weakref.ref(fused_model)


def start_monitoring(plan: Plan) -> None:
    """Records the code that the verdict holds for. Call it once all classes have been swapped."""
    plan.runtime_state.refresh(just_probed=True)
