"""Keeps a decoder's verdict up to date while adapters, hooks and rebound functions come and go."""

import itertools
import weakref
from functools import cache
from typing import Any

import torch
from torch import nn

from torch_library_defs.core.torch_internals import constant_while_tracing, own_modules, unwrapped

from ...engine import bindings, class_swap, fallback, guards, probe, weights
from ..attention.runtime import TAKES_DOCUMENT_MASK
from .edit import DecoderSource
from .mask_probe import mask_builder
from .probe import ModuleTest, Verdict, probe_decoder

# Traced code names a monitor by its key, since Dynamo can treat a string as a constant.
_monitors: weakref.WeakValueDictionary[str, "Monitor"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _takes_document_mask(module: nn.Module) -> bool:
    return bool(class_swap.member(module, TAKES_DOCUMENT_MASK))


@cache
def _is_foreign_class(cls: type) -> bool:
    return bindings.is_foreign(cls)


def _switches(module: nn.Module) -> list[Any]:
    """Which attributes are set, since one may switch on a branch that the probe did not take."""
    return [(name, bool(value)) for name, value in probe.plain_attributes(module)]


def _why_observed(module: nn.Module) -> str:
    """Names a hook or a `forward` that sees the module's tensors, and that its twin lacks."""
    cls = type(module)
    if guards.only_hooked_by(module, guards.HARMLESS_HOOKS):
        if not class_swap.has_foreign_forward(cls):
            return ""
        reason = bindings.replaced(f"{cls.__name__}.forward", vars(cls).get("forward"))
    else:
        reason = fallback.hooked(f"a {cls.__name__}", module)
    kinds = getattr(module, class_swap.EDITS, class_swap.NO_EDITS).kinds
    if kinds and class_swap.hiding_forward(module):
        fallback.warn(kinds, reason)
    return reason


class Monitor:
    """One patched decoder's latest verdict, and what its hooks could see."""

    def __init__(self, decoder: nn.Module, source: DecoderSource) -> None:
        self.key = f"decoder {next(_numbers)}"
        _monitors[self.key] = self
        self._decoder = weakref.ref(decoder)
        self._globals, self._mask_names = source.method.function.__globals__, source.mask_names
        self._layers_name = None if source.loop is None else source.loop.layers_name
        # The classes, functions and switches that the verdict holds for, and their bindings.
        self._code: list[Any] | None = None
        self._bindings = ""
        self.verdict: Verdict | None = None
        # Which hook would see the mask, and which would see that the padding is gone.
        self.hook_on_mask = self.hook_on_tokens = ""
        # The kinds that the report has as replaced, and the model whose head it has as fused.
        self.listed: tuple[str, ...] = ()
        self.fused_model: weakref.ref[nn.Module] | None = None

    def probe(self, takes_document_mask: ModuleTest = _takes_document_mask) -> Verdict:
        decoder: Any = self._decoder()
        creators = [self._globals.get(name) for name in self._mask_names]
        classes = dict.fromkeys(class_swap.stock_class(unwrapped(x)) for x in decoder.modules())
        builder = mask_builder(decoder.config._attn_implementation)
        code = bindings.reach(*classes, *creators, builder, self._attention(), numbers=False)
        self._bindings = code.key
        weights.note_flattened(decoder)
        self.verdict = probe_decoder(
            decoder, code, creators, self._layers_name, takes_document_mask
        )
        return self.verdict

    def _attention(self) -> Any:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        decoder: Any = self._decoder()
        return ALL_ATTENTION_FUNCTIONS.get(decoder.config._attn_implementation)

    def _scan(self, parent: nn.Module, code: list[Any], takes_document_mask: ModuleTest) -> bool:
        """Adds what describes each module below this one to `code`, and notes their hooks.

        Returns whether any of them is given the mask.
        """
        any_takes_mask = False
        for child in own_modules(parent).values():
            if child is None:
                continue
            inner, takes_mask = child, False
            if own_modules(child):
                inner = unwrapped(child)
                takes_mask = self._scan(inner, code, takes_document_mask)
                if takes_document_mask(inner):
                    takes_mask = any_takes_mask = True
                    code.append(getattr(inner, "is_causal", True))
                any_takes_mask |= takes_mask
            cls: type = type(inner)
            code.append(cls)
            if _is_foreign_class(cls):
                code.append(_switches(inner))
            if reason := _why_observed(inner) or (inner is not child and _why_observed(child)):
                if takes_mask:
                    self.hook_on_mask = reason
                # Tokens are embedded before their padding is removed.
                if takes_mask or not any(isinstance(x, nn.Embedding) for x in inner.modules()):
                    self.hook_on_tokens = reason
        return any_takes_mask

    def scan(self, takes_document_mask: ModuleTest = _takes_document_mask) -> list[Any]:
        """Looks for hooks, and returns a list that changes if the decoder would run other code."""
        decoder: Any = self._decoder()
        implementation = decoder.config._attn_implementation
        code = [implementation, mask_builder(implementation), self._attention()]
        code += map(self._globals.get, self._mask_names)
        self.hook_on_mask, self.hook_on_tokens = "", _why_observed(decoder)
        self._scan(decoder, code, takes_document_mask)
        return code

    def refresh(self, just_probed: bool = False) -> None:
        code = self.scan()
        if not just_probed and (code != self._code or bindings.first_change(self._bindings)):
            torch.compiler.disable(Monitor.probe)(self)
        self._code = code


@constant_while_tracing
def refresh(key: str) -> bool:
    """Refreshes a monitor. Under torch.compile, this runs once for each trace.

    That is enough, because Dynamo's own guards make it trace again when a module is replaced.
    """
    _monitors[key].refresh()
    return True


@constant_while_tracing
def warn_of_bypassed_model(key: str) -> bool:
    """For a decoder that is trained although the model that holds it has sent no request."""
    reference = _monitors[key].fused_model
    if reference is None or (model := reference()) is None:
        return False
    name, hiding = type(model).__name__, class_swap.hiding_forward(model)
    if hiding is not None and bindings.is_liger_kernel(hiding):
        return fallback.warn("loss_head", bindings.replaced(f"the forward of {name}", hiding))
    return fallback.warn(
        "loss_head",
        f"the decoder is trained without the forward of {name}, as in TRL's trainers; "
        'call that with labels, or patch with loss_head=False and unpad="always"',
    )
