"""Keeps a decoder's verdict up to date while adapters, hooks and rebound functions come and go."""

import itertools
import weakref
from collections import deque
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from torch_library_defs.core.torch_internals import (
    calling_code,
    constant_while_tracing,
    has_hooks,
    own_modules,
    unwrapped,
)

from ...engine import bindings, class_swap, fallback, guards, probe, weights
from ..attention.runtime import TAKES_DOCUMENT_MASK
from ..cuda_graphs.runtime import LayerGraphs
from .edit import DecoderSource
from .mask_probe import mask_builder
from .probe import MarkerTest, Verdict, probe_decoder

# Traced code names a monitor by its key, since Dynamo can treat a string as a constant.
_monitors: weakref.WeakValueDictionary[str, "Monitor"] = weakref.WeakValueDictionary()
_numbers = itertools.count()
# With LoRA, most modules are of these classes. Each step scans them all, so they have a short way.
_PLAIN = frozenset({nn.Linear, nn.Identity, nn.Dropout, nn.ModuleDict, nn.ParameterDict})
_STOCK_CALLER = (
    "a model's stock forward calls the decoder; "
    "patch the whole model, before anything else takes hold of its forward"
)
_ROUTER_LOSS = (
    "a loss reads the router logits of padded positions, which were zero in its first step; "
    "mask them, or patch with unpad=False"
)


@cache
def _is_foreign_class(cls: type) -> bool:
    return bindings.is_foreign(cls)


def _why_observed(module: nn.Module) -> str:
    """Names a hook or a `forward` that sees the module's tensors, and that its twin lacks."""
    cls = type(module)
    if guards.only_hooked_by(module, guards.HARMLESS_HOOKS):
        if not class_swap.has_foreign_forward(cls):
            return ""
        reason = bindings.replaced(f"{cls.__name__}.forward", vars(cls).get("forward"))
    else:
        reason = fallback.hooked(f"a {cls.__name__}", module)
    class_swap.warn_if_hidden(module, reason)
    return reason


class Monitor:
    """One patched decoder's latest verdict, and what its hooks could see."""

    def __init__(self, decoder: nn.Module, source: DecoderSource) -> None:
        self.key = f"decoder {next(_numbers)}"
        _monitors[self.key] = self
        self._decoder = weakref.ref(decoder)
        self._globals, self._mask_names = source.method.function.__globals__, source.mask_names
        self._layers_path = None if source.layers is None else source.layers.path
        # The classes, functions and switches that the verdict holds for, and their bindings.
        self._code: list[Any] | None = None
        self._bindings = ""
        # Earlier values of those two and their verdicts, for switches that go back and forth.
        self._earlier: deque[tuple[list[Any], str, Verdict | None]] = deque(maxlen=4)
        self.verdict: Verdict | None = None
        # Which hook would see the mask, and which would see that the padding is gone.
        self.hook_on_mask = self.hook_on_tokens = ""
        # The kinds that the report has as replaced, and the model whose head it has as fused.
        # A copy has had no report, and lists what its first verdict allows.
        self.listed: tuple[str, ...] | None = None
        self.fused_model: weakref.ref[nn.Module] | None = None
        # Why the padding has to stay, once a loss has been seen to read it.
        self.why_padding_is_read = ""
        self.graphs: LayerGraphs | None = None

    def probe(self, has_marker: MarkerTest = class_swap.member) -> Verdict:
        decoder: Any = self._decoder()
        creators = [self._globals.get(name) for name in self._mask_names]
        classes = dict.fromkeys(class_swap.stock_class(unwrapped(x)) for x in decoder.modules())
        builder = mask_builder(decoder.config._attn_implementation)
        code = bindings.reach(*classes, *creators, builder, self._attention(), numbers=False)
        self._bindings = code.key
        weights.note_flattened(decoder)
        self.verdict = probe_decoder(decoder, code, creators, self._layers_path, has_marker)
        return self.verdict

    def _attention(self) -> Any:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        decoder: Any = self._decoder()
        return ALL_ATTENTION_FUNCTIONS.get(decoder.config._attn_implementation)

    def _scan(self, parent: nn.Module, code: list[Any], has_marker: MarkerTest) -> bool:
        """Adds what describes each module below this one to `code`, and notes their hooks.

        Returns whether any of them is given the mask.
        """
        any_takes_mask = False
        for child in own_modules(parent).values():
            if child is None:
                continue
            if type(child) in _PLAIN and not has_hooks(child) and "forward" not in vars(child):
                code.append(type(child))
                if own_modules(child):
                    any_takes_mask |= self._scan(child, code, has_marker)
                continue
            inner, takes_mask = child, False
            if own_modules(child):
                inner = unwrapped(child)
                takes_mask = self._scan(inner, code, has_marker)
                if has_marker(inner, TAKES_DOCUMENT_MASK):
                    takes_mask = any_takes_mask = True
                    code.append(getattr(inner, "is_causal", True))
                any_takes_mask |= takes_mask
            cls: type = type(inner)
            code.append(cls)
            if _is_foreign_class(cls):
                code.append(probe.switches(inner))
            if reason := _why_observed(inner) or (inner is not child and _why_observed(child)):
                if takes_mask:
                    self.hook_on_mask = reason
                # Tokens are embedded before their padding is removed.
                if takes_mask or not any(isinstance(x, nn.Embedding) for x in inner.modules()):
                    self.hook_on_tokens = reason
        return any_takes_mask

    def scan(self, has_marker: MarkerTest = class_swap.member) -> list[Any]:
        """Looks for hooks, and returns a list that changes if the decoder would run other code."""
        decoder: Any = self._decoder()
        implementation = decoder.config._attn_implementation
        code = [implementation, mask_builder(implementation), self._attention()]
        code += map(self._globals.get, self._mask_names)
        settings = vars(decoder.config)
        code += (settings.get("sliding_window") is None, settings.get("is_causal", True))
        code.append(settings.get("is_decoder"))
        self.hook_on_mask, self.hook_on_tokens = "", _why_observed(decoder)
        self._scan(decoder, code, has_marker)
        return code

    def _renew(self, code: list[Any]) -> None:
        if self._code is not None:
            self._earlier.append((self._code, self._bindings, self.verdict))
        for earlier, key, verdict in self._earlier:
            if earlier == code and not bindings.first_change(key):
                self._bindings, self.verdict = key, verdict
                return
        verdict = self.probe()
        if self.listed is None:
            options = getattr(self._decoder(), class_swap.STATE)
            kinds = ("causal_path", "attention", "unpad")
            allowed = (kind for kind in kinds if not getattr(verdict, f"why_not_{kind}"))
            self.listed = tuple(filter(options.get, allowed))

    def refresh(self, just_probed: bool = False) -> None:
        code = self.scan()
        if not just_probed and (code != self._code or bindings.first_change(self._bindings)):
            torch.compiler.disable(Monitor._renew)(self, code)
        self._code = code

    def watch_padded_gradient(self, router_logits: Tensor, real: Tensor) -> None:
        """Only a gradient can show that the caller's own loss reads these at padded positions."""

        def check(gradient: Tensor | None) -> None:
            if (
                gradient is not None
                and (gradient.any(-1) > real.flatten().to(gradient.device)).any()
            ):
                self.why_padding_is_read = _ROUTER_LOSS
                fallback.warn("unpad", _ROUTER_LOSS)

        if router_logits.requires_grad:
            router_logits.register_hook(check)


@constant_while_tracing
def refresh(key: str) -> bool:
    """Refreshes a monitor. Under torch.compile, this runs once for each trace.

    That is enough, because Dynamo's own guards make it trace again when a module is replaced.
    """
    _monitors[key].refresh()
    return True


def _calling_model() -> CodeType | None:
    """The nearest `forward` among the callers that may compute a loss from the decoder's result."""
    callers = (code for code in calling_code() if code.co_name == "forward")
    return next((code for code in callers if "loss_function" in code.co_names), None)


@constant_while_tracing
def why_caller_is_unknown() -> str:
    """For a call with no request, which cannot tell the positions that a model's loss reads."""
    return "" if _calling_model() is None else _STOCK_CALLER


@constant_while_tracing
def warn_of_bypassed_model(key: str) -> bool:
    """For a decoder that is trained although the model that holds it has sent no request."""
    reference = _monitors[key].fused_model
    if reference is None or (model := reference()) is None:
        return False
    name, hiding = type(model).__name__, class_swap.hiding_forward(model)
    if hiding is not None and bindings.is_liger_kernel(hiding):
        return fallback.warn("loss_head", bindings.replaced(f"the forward of {name}", hiding))
    if (caller := _calling_model()) is not None:
        is_edited = "skip_logits" in caller.co_varnames
        return not is_edited and fallback.warn("loss_head", _STOCK_CALLER)
    return fallback.warn(
        "loss_head",
        f"the decoder is trained without the forward of {name}, as in TRL's trainers; "
        "call liger_ops.patch_trainer(trainer), or call that forward with labels",
    )
