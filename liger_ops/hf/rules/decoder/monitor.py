"""Keeps a decoder's verdict up to date while adapters, hooks and rebound functions come and go."""

import itertools
import weakref
from typing import Any

import torch
from torch import nn

from torch_library_defs.core.torch_internals import constant_while_tracing, own_modules, unwrapped

from ...engine import guards
from ..attention.runtime import TAKES_DOCUMENT_MASK
from .edit import DecoderSource
from .mask_probe import mask_internals
from .probe import ModuleTest, Verdict, probe_decoder

# Traced code names a monitor by its key, since Dynamo can treat a string as a constant.
_monitors: weakref.WeakValueDictionary[str, "Monitor"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _takes_document_mask(module: nn.Module) -> bool:
    return hasattr(type(module), TAKES_DOCUMENT_MASK)


class Monitor:
    """One patched decoder's latest verdict, and what its hooks could see."""

    def __init__(self, decoder: nn.Module, source: DecoderSource) -> None:
        self.key = f"decoder {next(_numbers)}"
        _monitors[self.key] = self
        self._decoder = weakref.ref(decoder)
        self._globals, self._mask_names = source.method.function.__globals__, source.mask_names
        self._layers_name = None if source.loop is None else source.loop.layers_name
        # The functions that the verdict holds for.
        self._code: list[Any] | None = None
        self.verdict: Verdict | None = None
        # Whether a hook would see the mask, and whether one would see that the padding is gone.
        self.hook_sees_mask = self.hook_sees_tokens = False

    def probe(self, takes_document_mask: ModuleTest = _takes_document_mask) -> Verdict:
        decoder, creators = self._decoder(), [self._globals.get(name) for name in self._mask_names]
        self.verdict = probe_decoder(decoder, creators, self._layers_name, takes_document_mask)
        return self.verdict

    def _scan(self, children: dict[str, Any], code: list[Any]) -> bool:
        """Adds the `forward` of every module in and below these to `code`, and notes their hooks.

        Returns whether any of them is given the mask.
        """
        any_takes_mask = False
        for child in children.values():
            if child is None:
                continue
            inner, below = child, own_modules(child)
            if below:
                inner = unwrapped(child)
                below = own_modules(inner)
            code.append(type(inner).forward)
            takes_mask = bool(below) and (self._scan(below, code) or _takes_document_mask(inner))
            any_takes_mask |= takes_mask
            if not (
                guards.only_hooked_by(inner, guards.HARMLESS_HOOKS)
                and (inner is child or guards.only_hooked_by(child, guards.HARMLESS_HOOKS))
            ):
                self.hook_sees_mask |= takes_mask
                # Tokens are embedded before their padding is removed.
                self.hook_sees_tokens |= not isinstance(inner, nn.Embedding)
        return any_takes_mask

    def refresh(self, just_probed: bool = False) -> None:
        """Looks for hooks, and probes again if the decoder would run other code than last time."""
        decoder: Any = self._decoder()
        implementation = decoder.config._attn_implementation
        code = [implementation, *map(self._globals.get, self._mask_names)]
        code += mask_internals(implementation)
        self.hook_sees_mask = False
        self.hook_sees_tokens = not guards.only_hooked_by(decoder, guards.HARMLESS_HOOKS)
        self._scan(own_modules(decoder), code)
        if code != self._code and not just_probed:
            torch.compiler.disable(Monitor.probe)(self)
        self._code = code


@constant_while_tracing
def refresh(key: str) -> bool:
    """Refreshes a monitor. Under torch.compile, this runs once for each trace.

    That is enough, because Dynamo's own guards make it trace again when a module is replaced.
    """
    _monitors[key].refresh()
    return True
