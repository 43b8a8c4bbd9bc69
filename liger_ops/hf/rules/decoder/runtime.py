"""The wrapper round a decoder's `forward`, which decides what may be done in each call."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...engine import bindings, guards
from ...engine.class_swap import RUNTIME_STATE, STATE
from ..cuda_graphs.runtime import LayerGraphs
from .call import CALL_KEYWORD, DecoderCall, Permissions
from .deferred import DeferredMasks
from .mask_arguments import is_cache
from .mask_probe import mask_builder
from .monitor import refresh, warn_of_bypassed_model, why_caller_is_unknown
from .request import REQUEST_KEYWORD, OutputRequest

# Tensor arguments that are used up before the first layer, or that are only passed on unread.
_KNOWN_TENSORS = (
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"),
    *("labels", "shift_labels", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "mm_token_type_ids"),
    *("num_items_in_batch", "per_layer_inputs"),
)
# The flags for outputs that `DecoderCall.restore_outputs` can put the padding back into.
_RESTORED_OUTPUTS = ("output_hidden_states", "output_router_logits")


def _asks_for(decoder: Any, arguments: dict[str, Any], flag: str) -> bool:
    value = arguments.get(flag)
    return bool(getattr(decoder.config, flag, False) if value is None else value)


def _why_not_understood(arguments: dict[str, Any]) -> str:
    """Names an argument that the layers may need to get as it is."""
    positions, mask = arguments.get("position_ids"), arguments.get("attention_mask")
    if isinstance(positions, Tensor):
        broadcast = isinstance(mask, Tensor) and positions.shape[-1] != mask.shape[-1]
        # `DecoderCall` tells positions from rotary tables by their dtype.
        if broadcast or positions.is_floating_point():
            return "the call has unusual position_ids; pass one integer for each token"
    if arguments.get("use_cache"):
        return "the call or the config asks for a cache; pass use_cache=False"
    for name, value in arguments.items():
        if is_cache(value):
            return "the decoder is given a cache; do without it, or patch with unpad=False"
        if name.startswith(("output_", "return_")):
            if value and name not in ("return_dict", *_RESTORED_OUTPUTS):
                return f"the call asks for {name}; switch that off"
        elif name not in _KNOWN_TENSORS and (
            isinstance(value, (list, tuple, dict)) or (isinstance(value, Tensor) and value.dim())
        ):
            return (
                f"the decoder is given {name}, which its layers may read by position; "
                "do without it, or patch with unpad=False"
            )
    return ""


def _why_caller_needs_padding(
    decoder: Any, arguments: dict[str, Any], request: OutputRequest | None, always: bool
) -> str:
    if request is None:
        return why_caller_is_unknown() if always else ""
    if _asks_for(decoder, arguments, "output_router_logits") and not request.masks_router_logits:
        return "the balancing loss reads padded positions; switch output_router_logits off"
    if not always and _asks_for(decoder, arguments, "output_hidden_states"):
        return 'the call asks for hidden states; patch with unpad="always"'
    return request.why_every_token


def _since_patched(reason: str | None) -> str:
    """A verdict's reason, as a warning gives it."""
    if not reason or "; " in reason:
        return reason or ""
    return f"the decoder has changed, and now {reason}; undo that, or patch again for a new report"


def _permissions(
    decoder: Any, arguments: dict[str, Any], request: OutputRequest | None
) -> Permissions:
    options, monitor = getattr(decoder, STATE), getattr(decoder, RUNTIME_STATE)
    refresh(monitor.key)
    verdict = monitor.verdict
    if guards.compiling():
        # The code that we bypass is not traced, so only this makes Dynamo notice if it is rebound.
        bindings.changed(verdict.bypassed)
        type(mask_builder(decoder.config._attn_implementation))

    needs_mask = monitor.hook_on_mask
    if _asks_for(decoder, arguments, "output_attentions"):
        needs_mask = "the call asks for output_attentions; switch that off"
    # Gemma 4's last layers then get a slice of the tokens, and of the masks.
    logits_to_keep = arguments.get("logits_to_keep")
    if isinstance(logits_to_keep, int) and logits_to_keep != 0:
        needs_mask = "the call passes logits_to_keep; mask the labels instead"
    why_not_op = needs_mask or _since_patched(verdict.why_not_attention)
    if verdict.has_dropout and decoder.training:
        why_not_op = "its attention has dropout; set attention_dropout to 0"
    unusual = needs_mask or _since_patched(verdict.why_not_unpad) or _why_not_understood(arguments)
    always = options["unpad"] == "always"
    wants_unpad = always or (
        bool(options["unpad"]) and request is not None and not request.returns_logits
    )
    why_padded = (
        unusual
        or monitor.hook_on_tokens
        or monitor.why_padding_is_read
        or _why_caller_needs_padding(decoder, arguments, request, always)
    )

    reasons = []
    if decoder.training and torch.is_grad_enabled():
        reasons.append(("attention", why_not_op))
        if wants_unpad:
            reasons.append(("unpad", why_padded))
        if guards.compiling():
            reasons.append(("causal_path", _since_patched(verdict.why_not_causal_path)))
        if request is None:
            warn_of_bypassed_model(monitor.key)
    # A model that is called without labels may be called for its cache.
    is_for_loss = request is None or request.computes_loss
    return Permissions(
        mask_functions=verdict.mask_functions,
        causal_path=options["causal_path"] and verdict.why_not_causal_path is None,
        form=verdict.form if options["attention"] and not why_not_op else None,
        unpad=wants_unpad and not why_padded,
        streams_first=verdict.streams_first,
        has_target=None if request is None else request.has_target,
        fully_masked_reads_row=verdict.form is None or not verdict.form.zeroes_fully_masked,
        # With a cache, every compiled layer would need a graph of its own.
        drops_cache=not unusual and options["compile"] and decoder.training and is_for_loss,
        is_given_cache=any(map(is_cache, arguments.values())),
        promised=tuple([(kind, reason) for kind, reason in reasons if kind in monitor.listed]),
    )


def _graphs(decoder: Any, arguments: dict[str, Any]) -> LayerGraphs | None:
    """The decoder's CUDA graphs, if this call may use them."""
    monitor = getattr(decoder, RUNTIME_STATE)
    if guards.compiling() or monitor.graphs is None or not monitor.graphs.is_wanted():
        return None
    if "_is_replica" in vars(decoder):
        monitor.graphs.refuse("DataParallel copies their weights in each step")
    elif not decoder.training or any(map(is_cache, arguments.values())):
        monitor.graphs.release()  # Logits and caches need the memory.
    elif hook := monitor.hook_on_mask or monitor.hook_on_tokens:
        monitor.graphs.refuse(hook)
    elif torch.is_grad_enabled():
        return monitor.graphs
    return None


def wrap_decoder(edited: Callable[..., Any]) -> Callable[..., Any]:
    names = tuple(inspect.signature(edited).parameters)[1:]  # The first is `self`.

    def run(self: Any, graphs: LayerGraphs | None, args: Any, kwargs: Any) -> Any:
        if graphs is None:
            return edited(self, *args, **kwargs)
        try:
            return edited(self, *args, **kwargs)
        finally:
            graphs.finish()

    @functools.wraps(edited)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        request = kwargs.pop(REQUEST_KEYWORD, None)
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        deferred = kwargs.get("attention_mask")
        if isinstance(deferred, DeferredMasks):
            arguments["attention_mask"] = deferred.arguments.get("attention_mask")
        permissions, graphs = _permissions(self, arguments, request), _graphs(self, arguments)
        kwargs[CALL_KEYWORD] = call = DecoderCall(permissions, graphs)
        if isinstance(deferred, DeferredMasks):
            kwargs["attention_mask"] = {
                layer_type: call.mask(create, False, **deferred.arguments)
                for layer_type, create in deferred.functions.items()
            }
        if not (permissions.unpad or permissions.drops_cache):
            return run(self, graphs, args, kwargs)
        # Such a cache would be dropped with the padding, and would meanwhile keep the masks dense.
        if getattr(self, RUNTIME_STATE).verdict.makes_own_cache and permissions.unpad:
            is_masked = arguments.get("attention_mask") is not None
            if is_masked and "use_cache" not in names[: len(args)]:
                kwargs["use_cache"] = False
        as_tuple = kwargs.get("return_dict", self.config.return_dict) is False
        outputs = run(self, graphs, args, {**kwargs, "return_dict": True})
        # A model that sent a request zeroes its logits instead, once it has computed its loss.
        outputs = call.restore_outputs(outputs, zero_last_state=request is None)
        if request is not None and call.kept is not None and call.inputs is not None:
            request.real = call.inputs.real
            if not guards.compiling() and (router_logits := outputs.get("router_logits")):
                getattr(self, RUNTIME_STATE).watch_padded_gradient(router_logits[-1], request.real)
        return outputs.to_tuple() if as_tuple else outputs

    return forward
