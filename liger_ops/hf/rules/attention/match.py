"""Finds a module's call of its attention function, and probes what that function computes."""

import ast
import inspect
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_library_defs import blockwise_attention
from torch_library_defs.blockwise_attention import Attention

from ...engine import bindings, probe
from ...engine.plan import Plan
from .runtime import TAKES_DOCUMENT_MASK, AttentionForm, MaskInputs, attend, dense_mask

# The options that the op takes, or that make no difference once there is an explicit mask.
_UNDERSTOOD = {"dropout", "scaling", "s_aux", "is_causal", "sliding_window"}
# Every attention function starts with the module, q, k, v and the mask.
_POSITIONAL_COUNT = 5
_PROBE_LENGTH = 6


def add_to(plan: Plan, replacement: Any = attend) -> None:
    """Sends each `attention_interface(self, q, k, v, mask, ...)` through `replacement`."""
    method = plan.method("forward")
    if method is None:
        return
    for call in method.nodes(ast.Call):
        match call:
            case ast.Call(ast.Name("attention_interface"), [ast.Name() as module, q, k, v, *rest]):
                masks = [*rest, *(kw.value for kw in call.keywords if kw.arg == "attention_mask")]
                if len(masks) == 1:
                    options = [kw for kw in call.keywords if kw.arg != "attention_mask"]
                    operands = (call.func, module, q, k, v, *masks)
                    method.replace(call, method.call(replacement, *operands, keywords=options))
                    plan.add_marker(TAKES_DOCUMENT_MASK)


class AttentionCall(NamedTuple):
    """What an attention module passed to its attention function during a probe."""

    function: Any
    module: nn.Module
    qkv: tuple[Tensor, Tensor, Tensor]
    options: dict[str, Any]


def _reference(scale: Any, sinks: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The op's result for one causal document, with tensors in transformers' layouts."""
    length, value_size = q.shape[2], v.shape[-1]
    v = F.pad(v, (0, q.shape[-1] - value_size))
    q, k, v = (part[0].transpose(0, 1) for part in (q, k, v))
    cu_seqlens = torch.tensor([0, length], dtype=torch.int32)
    call = Attention(q, k, v, cu_seqlens, length, True, None, scale, sinks, None)
    return blockwise_attention.forward(call)[0][None, ..., :value_size]


def recognise(call: AttentionCall, additive_dtype: torch.dtype | None) -> AttentionForm | str:
    """The form of the call's function, or the reason why the op cannot replace it."""
    if call.options.get("softcap") is not None:
        return "its attention has a softcap"
    code, home = bindings.reach(call.function), type(call.module).__module__
    for name, function in (("its attention function", call.function), *code.foreign):
        if bindings.is_foreign(function) and (bindings.module_of(function) != home or code.stores):
            return bindings.replaced(name, function)
    parameters = list(inspect.signature(call.function).parameters.values())[_POSITIONAL_COUNT:]
    unknown = {p.name for p in parameters if p.kind is not p.VAR_KEYWORD} - _UNDERSTOOD
    if given := sorted(name for name in unknown if call.options.get(name) is not None):
        return f"its attention takes {given[0]}"
    q, k, v = (probe.sample(1, x.shape[1], _PROBE_LENGTH, x.shape[3]) for x in call.qkv)

    def stock(real: Tensor | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = dense_mask(MaskInputs(real, None, additive_dtype), None, _PROBE_LENGTH, q.device)
        return call.function(call.module, q, k, v, mask, **{**call.options, "dropout": 0.0})[0]

    scale, head_size = call.options.get("scaling"), q.shape[-1]
    score_std = (scale or head_size**-0.5) * head_size**0.5
    # Small scores expose sinks, and large ones a cap or a clamp.
    trials = [(q * size / score_std, k, v) for size in (1, 20)]
    for sinks in (None, call.options.get("s_aux")):
        ours = partial(_reference, scale, sinks)
        if v.shape[-1] <= head_size and all(
            probe.agree(partial(stock, None), ours, *trial, tolerance=2e-4) for trial in trials
        ):
            left_padded = torch.arange(_PROBE_LENGTH)[None] > 0
            zeroes_fully_masked = not stock(left_padded, q, k, v)[0, 0].any()
            other_options = tuple(sorted({*unknown, "softcap"}))
            return AttentionForm(
                call.function, sinks is not None, zeroes_fully_masked, other_options
            )
    return "its attention function is not a softmax of scaled products"
