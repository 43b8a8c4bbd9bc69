"""Keeps a decoder's verdict true while adapters, hooks and rebound functions come and go."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torch_library_defs.core.torch_internals import constant_while_tracing

from .. import guards
from ..engine.twin import unwrapped
from . import decoder_probe, mask_probes
from .attention import ATTENDS, Decoder
from .decoder_probe import Verdict

_watches: weakref.WeakValueDictionary[str, "Watch"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _is_patched_to_attend(module: nn.Module) -> bool:
    return hasattr(type(module), ATTENDS)


class Watch:
    def __init__(self, module: nn.Module, found: Decoder) -> None:
        self.key = f"decoder {next(_numbers)}"
        _watches[self.key] = self
        self._module = weakref.ref(module)
        self._globals, self._mask_names = found.method.function.__globals__, found.mask_names
        self._layers = None if found.loop is None else found.loop.layers
        self._code: list[Any] | None = None
        self.verdict: Verdict | None = None
        # Whether a hook would see the mask, and whether one would see which tokens there are.
        self.mask_is_observed = self.tokens_are_observed = False

    def probe(self, attends: Callable[[nn.Module], bool] = _is_patched_to_attend) -> Verdict:
        creators = [self._globals.get(name) for name in self._mask_names]
        self.verdict = decoder_probe.judge(self._module(), creators, self._layers, attends)
        return self.verdict

    def _survey(self, module: nn.Module, code: list[Any]) -> bool:
        """Notes the code and the hooks of all that is below. True if the mask goes there."""
        carries_mask = False
        for child in module._modules.values():
            if child is None:
                continue
            inner = unwrapped(child) if child._modules else child
            code.append(type(inner).forward)
            takes_mask = bool(inner._modules) and (
                self._survey(inner, code) or _is_patched_to_attend(inner)
            )
            carries_mask |= takes_mask
            if not (
                guards.only_hooked_by(inner, guards.HARMLESS_HOOKS)
                and (inner is child or guards.only_hooked_by(child, guards.HARMLESS_HOOKS))
            ):
                self.mask_is_observed |= takes_mask
                # Tokens are embedded before their padding is removed.
                self.tokens_are_observed |= not isinstance(inner, nn.Embedding)
        return carries_mask

    def refresh(self, trust_verdict: bool = False) -> None:
        """Probes again if the decoder would run other code than it did last time."""
        decoder: Any = self._module()
        implementation = decoder.config._attn_implementation
        code = [implementation, *map(self._globals.get, self._mask_names)]
        code += mask_probes.mask_internals(implementation)
        self.mask_is_observed = False
        self.tokens_are_observed = not guards.only_hooked_by(decoder, guards.HARMLESS_HOOKS)
        self._survey(decoder, code)
        if code != self._code and not trust_verdict:
            torch.compiler.disable(Watch.probe)(self)
        self._code = code


@constant_while_tracing
def refresh(key: str) -> bool:
    """Under torch.compile this runs once for each trace. Dynamo's guards see new modules."""
    _watches[key].refresh()
    return True
