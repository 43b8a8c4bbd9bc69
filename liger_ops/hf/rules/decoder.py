"""The wrapper round a decoder's `forward`, which decides what may be done in each call."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .. import classes
from ..plan import Plan
from . import attention, watch
from .batch import CACHES, Batch, Permits
from .decoder_probe import Verdict
from .request import REQUEST, TAKES_REQUEST, Request
from .watch import Watch

# Tensors that are used up before the first layer, or that only ride along to other code.
_KNOWN_TENSORS = (
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"),
    *("labels", "shift_labels", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "mm_token_type_ids"),
)
_RESTORED_OUTPUTS = ("output_hidden_states", "output_router_logits")


def _asks_for(decoder: Any, named: dict[str, Any], flag: str) -> bool:
    value = named.get(flag)
    return bool(getattr(decoder.config, flag, False) if value is None else value)


def _has_only_known_inputs(named: dict[str, Any]) -> bool:
    positions, mask = named.get("position_ids"), named.get("attention_mask")
    if isinstance(positions, Tensor):
        broadcast = isinstance(mask, Tensor) and positions.shape[-1] != mask.shape[-1]
        # Fractional positions would be taken for a table.
        if broadcast or positions.is_floating_point():
            return False
    for name, value in named.items():
        if name.startswith("output_"):
            if value and name not in _RESTORED_OUTPUTS:
                return False
        elif name not in _KNOWN_TENSORS and (
            isinstance(value, (list, tuple, dict)) or (isinstance(value, Tensor) and value.dim())
        ):
            return False
    return True


def _caller_allows_unpad(decoder: Any, named: dict[str, Any], request: Any, mode: Any) -> bool:
    if request is None:
        return mode == "always"
    if request.needs_every_token:
        return False
    if _asks_for(decoder, named, "output_router_logits") and not request.masks_router_logits:
        return False
    reads_states = request.returns_logits or _asks_for(decoder, named, "output_hidden_states")
    return mode == "always" or (bool(mode) and not reads_states)


def _permits(decoder: Any, named: dict[str, Any], request: Request | None) -> Permits:
    options, guard = getattr(decoder, classes.STATE), getattr(decoder, classes.RUN_TIME)
    watch.refresh(guard.key)
    verdict: Verdict = guard.verdict
    causal_path = options["causal_path"] and verdict.why_not_causal_path is None
    if guard.mask_is_observed or _asks_for(decoder, named, "output_attentions"):
        return Permits(verdict.masks, causal_path)
    fused = options["attention"] and not (verdict.has_dropout and decoder.training)
    wants_cache = bool(named.get("use_cache")) or any(named.get(n) is not None for n in CACHES)
    by_token = verdict.why_not_unpad is None and not wants_cache and _has_only_known_inputs(named)
    unpad = by_token and not guard.tokens_are_observed
    return Permits(
        masks=verdict.masks,
        causal_path=causal_path,
        form=verdict.form if fused else None,
        unpad=unpad and _caller_allows_unpad(decoder, named, request, options["unpad"]),
        scored=None if request is None else request.scored,
        blind_reads_row=verdict.form is None or not verdict.form.blind_is_zero,
        # With a cache, every layer would need a graph of its own.
        drops_cache=by_token and options["compile"] and decoder.training,
    )


def _wrap(inner: Callable[..., Any]) -> Callable[..., Any]:
    names = tuple(inspect.signature(inner).parameters)[1:]

    @functools.wraps(inner)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        request = kwargs.pop(REQUEST, None)
        permits = _permits(self, {**dict(zip(names, args, strict=False)), **kwargs}, request)
        kwargs[attention.BATCH] = batch = Batch(permits)
        if not (permits.unpad or permits.drops_cache):
            return inner(self, *args, **kwargs)
        as_tuple = kwargs.get("return_dict", self.config.return_dict) is False
        outputs = inner(self, *args, **{**kwargs, "return_dict": True})
        # A head that asked clears the logits itself, once it has its loss.
        outputs = batch.restore_outputs(outputs, zeroed=request is None)
        if request is not None and batch.kept is not None and batch.rows is not None:
            request.real = batch.rows.real
        return outputs.to_tuple() if as_tuple else outputs

    return forward


def add_to(plan: Plan) -> None:
    if plan.options["attention"] or plan.options["unpad"]:
        attention.edit_attention(plan)
    found = attention.find_decoder(plan)
    if found is not None:
        attention.edit_decoder(found)
        plan.wrap_forward(_wrap)
        plan.add_members(TAKES_REQUEST, lambda: {TAKES_REQUEST: True})
        plan.layers = None if found.loop is None else getattr(plan.module, found.loop.layers)
        plan.run_time = Watch(plan.module, found)


def report(plan: Plan, plans: dict[nn.Module, Plan], why_not_asked: str | None) -> None:
    """Probes a decoder as it will be once the plans are applied, and adds the findings."""
    options = plan.options
    verdict = plan.run_time.probe(lambda m: m in plans and plans[m].has_member(attention.ATTENDS))
    dropout = "in training its attention has dropout" if verdict.has_dropout else None
    every_call = options["unpad"] == "always"
    findings = {
        "causal_path": (
            verdict.why_not_causal_path,
            "no dense mask under torch.compile for plain sequences",
        ),
        "attention": (
            verdict.why_not_attention or dropout,
            "varlen_attention; a custom mask or a filled cache runs the stock attention",
        ),
        "unpad": (
            verdict.why_not_unpad or why_not_asked,
            "no padding in the layers" + ("" if every_call else ", when the head is fused"),
        ),
    }
    for kind, (reason, detail) in findings.items():
        # Eager attention has no causal path to lose.
        if options[kind] and not (reason and kind == "causal_path"):
            plan.findings.append((kind, reason is None, reason or detail))
