"""Finds out what can be done to a decoder, by running its twin stock and edited.

Nothing here knows a family. A convolution, a state space or a layer that counts positions for
itself shows as a result or a gradient that changes when the rows are laid end to end.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from .. import classes, probe
from ..engine.twin import Running, Twins, repeated_layers
from ..plan import Plan
from . import attention, mask_probes
from .batch import Batch, Permits, is_cache
from .documents import AttentionForm, Documents, attend
from .mask_probes import AttentionCall

# The rows are full, padded on the right, and padded on both sides. Their length is unlike any
# other size of a model.
_REAL = [[1] * 11, [1] * 5 + [0] * 6, [0] * 2 + [1] * 8 + [0]]


class Verdict(NamedTuple):
    """The `why_not` fields are None where the thing can be done."""

    why_not_causal_path: str | None
    why_not_attention: str | None
    why_not_unpad: str | None
    masks: tuple[tuple[Any, bool], ...] = ()
    form: AttentionForm | None = None
    has_dropout: bool = False


def _refusal(reason: str) -> Verdict:
    return Verdict(reason, reason, reason)


def _noting_attend(function: Any, module: Any, /, *operands: Any, **options: Any) -> Any:
    q, k, v, mask = operands
    if isinstance(mask, Documents):
        vars(module)["_liger_call"] = AttentionCall(function, module, (q, k, v), options)
    return attend(function, module, *operands, **options)


class _Twin:
    """A decoder's twin, and its runs on one padded batch."""

    def __init__(self, decoder: nn.Module, layers: str | None) -> None:
        self.twins = Twins()
        self.decoder: Any = self.twins.of(decoder)
        self.real = torch.tensor(_REAL, dtype=torch.bool)
        self.ids = torch.randint(3, 40, self.real.shape)
        self.mode, self.counts_positions = Running(), False
        self._latest: Any = None
        members = list(getattr(self.decoder, layers)) if layers else []
        repeated = set(repeated_layers(members, getattr(self.decoder.config, "layer_types", None)))
        for layer in members:
            vars(layer)["forward"] = partial(self._layer, None if layer in repeated else layer)

    def _layer(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if layer is not None:
            self.mode.ranges.clear()
            self._latest = type(layer).forward(layer, *args, **kwargs)
            # What it does with them may only show on sequences far longer than these.
            self.counts_positions |= self.real.shape[1] in self.mode.ranges
        return self._latest

    def edit(self, attends: Callable[[nn.Module], bool]) -> None:
        for module, twin in self.twins.pairs.items():
            plan = Plan(twin, {})
            if attends(module):
                attention.edit_attention(plan, _noting_attend)
            if twin is self.decoder and (found := attention.find_decoder(plan)):
                attention.edit_decoder(found)
            if key := plan.key():
                twin.__class__ = classes.patched_class(plan.stock, key, plan.members)

    def run(self, batch: Batch | None = None, rows: int = 3) -> list[Tensor]:
        """The outputs at real tokens, and the gradient of the embeddings."""
        real, self.mode = self.real[:rows], Running()
        options: dict[str, Any] = {"attention_mask": real.long()} if rows > 1 else {}
        options |= {} if batch is None else {attention.BATCH: batch}
        flags = ("use_cache", "return_dict", "output_hidden_states", "output_router_logits")
        with self.mode:
            outputs = self.decoder(
                input_ids=self.ids[:rows], **options, **dict.fromkeys(flags, True)
            )
            outputs = outputs if batch is None else batch.restore_outputs(outputs, False)
        found = []
        for value in outputs.values():
            for record in () if is_cache(value) else value if type(value) is tuple else (value,):
                by_token = record if record.dim() > 2 else record.unflatten(0, real.shape)
                found.append(by_token[real])
        weights = torch.arange(found[0].numel()).sin().view(found[0].shape)
        (gradient,) = torch.autograd.grad(found[0], self.mode.embeddings[0], weights)
        return [*found, gradient]

    def attempt(self, batch: Batch | None = None, rows: int = 3) -> list[Tensor] | None:
        try:
            return self.run(batch, rows)
        except Exception:  # Code that rejects the probe is not what it was taken for.
            return None

    def attention_calls(self) -> list[AttentionCall]:
        noted = (vars(twin).get("_liger_call") for twin in self.twins.pairs.values())
        return [call for call in noted if call is not None]


def _common_form(calls: list[AttentionCall], config: Any) -> AttentionForm | str:
    dtype = torch.float32 if config._attn_implementation == "eager" else None
    forms = []
    for call in calls:
        form = mask_probes.attention_form(call, dtype)
        if isinstance(form, str):
            return form
        forms.append(form)
    if len({form.function for form in forms}) > 1:
        return "its layers differ in their attention function"
    blind_is_zero = all(form.blind_is_zero for form in forms)
    # Layers may differ in whether they have sinks: those without pass None.
    return max(forms, key=lambda form: form.has_sinks)._replace(blind_is_zero=blind_is_zero)


def _judge(
    decoder: Any, creators: list[Any], layers: str | None, attends: Callable[[nn.Module], bool]
) -> Verdict:
    try:
        twin = _Twin(decoder, layers)
        stock = twin.run()
    except Exception as error:
        cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
        return _refusal(f"it could not be probed on the CPU ({cause})")
    counts_positions, config = twin.counts_positions, twin.decoder.config
    windows = [(create, mask_probes.has_window(create, config)) for create in creators]
    masks = tuple((create, slides) for create, slides in windows if slides is not None)
    if not masks:
        return _refusal("its mask is not transformers' causal one")
    unmasked = twin.attempt(rows=1)
    first_row = [stock[0][: len(_REAL[0])]]
    needs_mask = not probe.same_results(unmasked and unmasked[:1], first_row)
    causal_path = "it needs its mask" if needs_mask else None

    twin.edit(attends)
    # With a form that no function has, the layers get `Documents` and run the stock attention.
    permits = Permits(masks, form=AttentionForm(None, False, False, ()), blind_reads_row=False)
    padded = Batch(permits)
    routed, calls = twin.attempt(padded), twin.attention_calls()
    if routed is not None and padded.rows is None:
        return _refusal("it asks transformers for a mask with options of its own")
    if not (calls and probe.same_results(routed, stock)):
        reason = "its layers do more with the mask than pass it to an attention function"
        return Verdict(causal_path, reason, reason, masks)
    unpad, flat = None, Batch(permits._replace(unpad=True))
    if layers is None:
        unpad = "its forward has no plain loop over its layers"
    elif counts_positions:
        unpad = "its layers count positions for themselves"
    elif not probe.same_results(twin.attempt(flat), stock) or flat.kept is None:
        unpad = "its layers mix tokens in another way than causal attention"
    form, has_dropout = _common_form(calls, config), any(c.options.get("dropout") for c in calls)
    if isinstance(form, str):
        return Verdict(causal_path, form, unpad, masks)
    return Verdict(causal_path, None, unpad, masks, form, has_dropout)


def judge(
    decoder: Any, creators: list[Any], layers: str | None, attends: Callable[[nn.Module], bool]
) -> Verdict:
    """`creators` are its mask functions. `attends` tells whose attention takes `Documents`."""
    implementation = decoder.config._attn_implementation
    if implementation not in ("sdpa", "eager"):
        return _refusal(f"its attention is {implementation}, not sdpa or eager")
    if not getattr(decoder.config, "is_causal", True):
        return _refusal("its attention is not causal")
    with _disable_current_modes(), probe.probing():
        verdict = _judge(decoder, creators, layers, attends)
    if implementation == "eager":
        return verdict._replace(why_not_causal_path="its attention is eager, not sdpa")
    return verdict
