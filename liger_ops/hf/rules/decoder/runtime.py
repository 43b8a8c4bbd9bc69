"""The wrapper round a decoder's `forward`, which decides what may be done in each call."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...engine.class_swap import RUNTIME_STATE, STATE
from .call import CACHE_ARGUMENTS, CALL_KEYWORD, DecoderCall, Permissions
from .monitor import refresh
from .request import REQUEST_KEYWORD, OutputRequest

# Tensor arguments that are used up before the first layer, or that are only passed on unread.
_KNOWN_TENSORS = (
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"),
    *("labels", "shift_labels", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "mm_token_type_ids"),
)
# The flags for outputs that `DecoderCall.restore_outputs` can put the padding back into.
_RESTORED_OUTPUTS = ("output_hidden_states", "output_router_logits")


def _asks_for(decoder: Any, arguments: dict[str, Any], flag: str) -> bool:
    value = arguments.get(flag)
    return bool(getattr(decoder.config, flag, False) if value is None else value)


def _has_only_known_inputs(arguments: dict[str, Any]) -> bool:
    positions, mask = arguments.get("position_ids"), arguments.get("attention_mask")
    if isinstance(positions, Tensor):
        broadcast = isinstance(mask, Tensor) and positions.shape[-1] != mask.shape[-1]
        # `DecoderCall` tells positions from rotary tables by their dtype.
        if broadcast or positions.is_floating_point():
            return False
    for name, value in arguments.items():
        if name.startswith("output_"):
            if value and name not in _RESTORED_OUTPUTS:
                return False
        elif name not in _KNOWN_TENSORS and (
            isinstance(value, (list, tuple, dict)) or (isinstance(value, Tensor) and value.dim())
        ):
            return False
    return True


def _caller_allows_unpad(
    decoder: Any, arguments: dict[str, Any], request: OutputRequest | None, mode: Any
) -> bool:
    """`mode` is `patch`'s `unpad` argument."""
    if request is None:
        return mode == "always"
    if request.needs_every_token:
        return False
    if _asks_for(decoder, arguments, "output_router_logits") and not request.masks_router_logits:
        return False
    reads_states = request.returns_logits or _asks_for(decoder, arguments, "output_hidden_states")
    return mode == "always" or (bool(mode) and not reads_states)


def _permissions(
    decoder: Any, arguments: dict[str, Any], request: OutputRequest | None
) -> Permissions:
    options, monitor = getattr(decoder, STATE), getattr(decoder, RUNTIME_STATE)
    refresh(monitor.key)
    verdict = monitor.verdict
    causal_path = options["causal_path"] and verdict.why_not_causal_path is None
    if monitor.hook_sees_mask or _asks_for(decoder, arguments, "output_attentions"):
        return Permissions(verdict.mask_functions, causal_path)
    runs_op = options["attention"] and not (verdict.has_dropout and decoder.training)
    wants_cache = bool(arguments.get("use_cache")) or any(
        arguments.get(name) is not None for name in CACHE_ARGUMENTS
    )
    is_understood = (
        verdict.why_not_unpad is None and not wants_cache and _has_only_known_inputs(arguments)
    )
    can_unpad = is_understood and not monitor.hook_sees_tokens
    return Permissions(
        mask_functions=verdict.mask_functions,
        causal_path=causal_path,
        form=verdict.form if runs_op else None,
        unpad=can_unpad and _caller_allows_unpad(decoder, arguments, request, options["unpad"]),
        has_target=None if request is None else request.has_target,
        fully_masked_reads_row=verdict.form is None or not verdict.form.zeroes_fully_masked,
        # With a cache, every compiled layer would need a graph of its own.
        drops_cache=is_understood and options["compile"] and decoder.training,
    )


def wrap_decoder(edited: Callable[..., Any]) -> Callable[..., Any]:
    names = tuple(inspect.signature(edited).parameters)[1:]  # The first is `self`.

    @functools.wraps(edited)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        request = kwargs.pop(REQUEST_KEYWORD, None)
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        permissions = _permissions(self, arguments, request)
        kwargs[CALL_KEYWORD] = call = DecoderCall(permissions)
        if not (permissions.unpad or permissions.drops_cache):
            return edited(self, *args, **kwargs)
        as_tuple = kwargs.get("return_dict", self.config.return_dict) is False
        outputs = edited(self, *args, **{**kwargs, "return_dict": True})
        # A model that sent a request zeroes its logits instead, once it has computed its loss.
        outputs = call.restore_outputs(outputs, zero_last_state=request is None)
        if request is not None and call.kept is not None and call.inputs is not None:
            request.real = call.inputs.real
        return outputs.to_tuple() if as_tuple else outputs

    return forward
