"""Finds out what can be done to a decoder, by running its twin before and after the edits.

Nothing here knows any model family. A convolution, a state space or a layer that counts positions
for itself shows as a result or a gradient that changes when the rows are laid end to end.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_library_defs.core.torch_internals import own_parameters, without_dispatch_modes

from ...engine import bindings, probe
from ...engine.class_swap import patched_class, set_class
from ...engine.plan import Plan
from ...engine.twin import TwinMode, Twins, is_large, repeated_layers
from ..attention import match as attention
from ..attention.match import AttentionCall
from ..attention.runtime import AttentionForm, DocumentMask, attend
from . import additions, mask_probe
from .call import CALL_KEYWORD, DecoderCall, MaskFunction, Permissions, is_cache
from .edit import edit_decoder, find_decoder

# The rows are full, padded on the right, and padded on both sides.
_ATTENTION_MASK = [[1] * 11, [1] * 5 + [0] * 6, [0] * 2 + [1] * 8 + [0]]
# No size of a model is likely to equal this, so an `arange` that long is taken to count positions.
_LENGTH = len(_ATTENTION_MASK[0])
# The attribute under which a twin's attention module keeps its latest `AttentionCall`.
_RECORDED = "_liger_attention_call"
# So many elements of a buffer are enough to see that a run has changed it.
_COMPARED = 2**12
_NEEDS_MASK = "its layers compute something else when they get no mask"

ModuleTest = Callable[[nn.Module], bool]


class Verdict(NamedTuple):
    """What the probe found. Each `why_not` is None if that option can be applied."""

    why_not_causal_path: str | None
    why_not_attention: str | None
    why_not_unpad: str | None
    mask_functions: tuple[MaskFunction, ...] = ()
    form: AttentionForm | None = None
    has_dropout: bool = False
    # The key of the bindings of the mask and attention functions, which may not be called at all.
    bypassed: str = bindings.reach().key


def refuse_all(reason: str) -> Verdict:
    return Verdict(reason, reason, reason)


def _record_and_attend(
    function: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, /, **options: Any
) -> Any:
    if isinstance(mask, DocumentMask):
        vars(module)[_RECORDED] = AttentionCall(function, module, (q, k, v), options)
    return attend(function, module, q, k, v, mask, **options)


def _items(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, (list, tuple)) else (value,)


class _DecoderTwin:
    """A decoder's twin, and its runs on one padded batch."""

    def __init__(self, decoder: nn.Module, layers_name: str | None) -> None:
        self.twins = Twins()
        self.decoder: Any = self.twins.of(decoder)
        self.real = torch.tensor(_ATTENTION_MASK, dtype=torch.bool)
        self.ids = torch.randint(3, 40, self.real.shape)
        self.mode, self.counts_positions = TwinMode(), False
        self._latest_output: Any = None
        layers = self._layers = list(getattr(self.decoder, layers_name)) if layers_name else []
        skipped = set(repeated_layers(layers, getattr(self.decoder.config, "layer_types", None)))
        for layer in layers:
            vars(layer)["forward"] = partial(self._run_layer, None if layer in skipped else layer)

    def _run_layer(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        """A skipped layer is given as None, and returns what the layer before it did."""
        if layer is not None:
            self.mode.arange_lengths.clear()
            self._latest_output = type(layer).forward(layer, *args, **kwargs)
            # The effect of counting positions may only show on sequences far longer than these.
            self.counts_positions |= _LENGTH in self.mode.arange_lengths
        return self._latest_output

    def remembered(self) -> list[Tensor]:
        """Copies of the small tensors, other than parameters, that the layers' modules hold."""
        values = []
        for module in (module for layer in self._layers for module in layer.modules()):
            values += [x for x in vars(module).values() if x is not own_parameters(module)]
        held = [x for value in values for x in _items(value) if isinstance(x, Tensor)]
        return [x.detach().flatten()[:_COMPARED].clone() for x in held if not is_large(x)]

    def edit(self, takes_document_mask: ModuleTest) -> None:
        """Makes the same edits to the decoder and its attention as `patch` does, and no others."""
        for module, twin in self.twins.pairs.items():
            plan = Plan(twin, {})
            if takes_document_mask(module):
                attention.add_to(plan, _record_and_attend)
            if twin is self.decoder and (source := find_decoder(plan)):
                edit_decoder(source)
            if edits := plan.edits():
                set_class(twin, patched_class(plan.stock), edits=edits)

    def run(self, call: DecoderCall | None = None, padded: bool = True) -> list[Tensor]:
        """The outputs at real tokens, last hidden state first, and the embeddings' gradient.

        Unless `padded`, it runs the full first row alone, with no mask.
        """
        ids, real = (self.ids, self.real) if padded else (self.ids[:1], self.real[:1])
        options: dict[str, Any] = {"attention_mask": real.long()} if padded else {}
        options |= {} if call is None else {CALL_KEYWORD: call}
        flags = ("use_cache", "return_dict", "output_hidden_states", "output_router_logits")
        self.mode = TwinMode()
        with self.mode:
            outputs = self.decoder(input_ids=ids, **options, **dict.fromkeys(flags, True))
            if call is not None:
                outputs = call.restore_outputs(outputs, zero_last_state=False)
        results = []
        for value in (value for value in outputs.values() if not is_cache(value)):
            for record in value if type(value) is tuple else (value,):
                by_token = record if record.dim() > 2 else record.unflatten(0, real.shape)
                results.append(by_token[real])
        last_state = results[0]
        upstream = torch.arange(last_state.numel()).sin().view(last_state.shape)
        (gradient,) = torch.autograd.grad(last_state, self.mode.embeddings[0], upstream)
        return [*results, gradient]

    def attempt(self, call: DecoderCall | None = None, padded: bool = True) -> list[Tensor] | None:
        """As `run`, but None if the decoder raises."""
        try:
            return self.run(call, padded)
        except Exception:
            return None

    def attention_calls(self) -> list[AttentionCall]:
        recorded = (vars(twin).get(_RECORDED) for twin in self.twins.pairs.values())
        return [call for call in recorded if call is not None]


def _common_form(calls: list[AttentionCall], config: Any) -> AttentionForm | str:
    """One form for all layers, or the reason why the op cannot replace their attention."""
    additive_dtype = torch.float32 if config._attn_implementation == "eager" else None
    forms = []
    for call in calls:
        form = attention.recognise(call, additive_dtype)
        if isinstance(form, str):
            return form
        forms.append(form)
    if len({form.function for form in forms}) > 1:
        return "its layers differ in their attention function"
    zeroes = all(form.zeroes_fully_masked for form in forms)
    # Layers may differ in whether they have sinks: those without pass None.
    return max(forms, key=lambda form: form.has_sinks)._replace(zeroes_fully_masked=zeroes)


def _is_causal(call: AttentionCall) -> bool:
    """Whether SDPA would be causal without a mask, which a twin's narrow window can hide."""
    return call.options.get("is_causal") is not False and getattr(call.module, "is_causal", True)


def _probe_twin(
    decoder: Any, mask_creators: list[Any], layers_name: str | None, takes_document_mask: ModuleTest
) -> Verdict:
    try:
        twin = _DecoderTwin(decoder, layers_name)
        before, stock, after = twin.remembered(), twin.run(), twin.remembered()
    except Exception as error:
        cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
        return refuse_all(f"it could not be probed on the CPU ({cause})")
    counts_positions, config = twin.counts_positions, twin.decoder.config
    recognised = (mask_probe.recognise(create, config) for create in mask_creators)
    masks = tuple(mask for mask in recognised if mask is not None)
    if not masks:
        return refuse_all("its mask is not transformers' causal one")

    # transformers drops a mask that hides nothing, and we may not, so that must make no difference.
    unmasked, stock_first_row = twin.attempt(padded=False), stock[0][:_LENGTH]
    if not (unmasked and probe.same_results([unmasked[0]], [stock_first_row])):
        return refuse_all(_NEEDS_MASK)

    # This form matches no function, so the layers get a `DocumentMask` and run the stock attention.
    no_op_form = AttentionForm(None, has_sinks=False, zeroes_fully_masked=False, other_options=())
    permissions = Permissions(masks, form=no_op_form, fully_masked_reads_row=False)
    twin.edit(takes_document_mask)
    padded = DecoderCall(permissions)
    edited, calls = twin.attempt(padded), twin.attention_calls()
    if edited is not None and padded.inputs is None:
        return refuse_all("it asks transformers for a mask with options of its own")
    if not (calls and probe.same_results(edited, stock)):
        reason = "its layers do more with the mask than pass it to an attention function"
        return Verdict(None, reason, reason, masks)
    if not all(map(_is_causal, calls)):
        return refuse_all(_NEEDS_MASK)

    why_not_unpad, unpadded = None, DecoderCall(permissions._replace(unpad=True))
    if layers_name is None:
        why_not_unpad = "its forward has no plain loop over its layers"
    elif counts_positions:
        why_not_unpad = "its layers count positions for themselves"
    elif len(before) != len(after) or not all(map(torch.equal, before, after)):
        why_not_unpad = "its layers keep records of the tokens that they see"
    elif not probe.same_results(twin.attempt(unpadded), stock) or unpadded.kept is None:
        why_not_unpad = "its layers mix tokens in another way than causal attention"

    form, has_dropout = _common_form(calls, config), any(c.options.get("dropout") for c in calls)
    if isinstance(form, str):
        return Verdict(None, form, why_not_unpad, masks)
    return Verdict(None, None, why_not_unpad, masks, form, has_dropout)


def probe_decoder(
    decoder: Any,
    code: bindings.Reach,
    mask_creators: list[Any],
    layers_name: str | None,
    takes_document_mask: ModuleTest,
) -> Verdict:
    """`takes_document_mask` picks out the modules whose attention call is, or will be, edited."""
    implementation = decoder.config._attn_implementation
    if implementation not in ("sdpa", "eager"):
        return refuse_all(f"its attention is {implementation}, not sdpa or eager")
    if not getattr(decoder.config, "is_causal", True):
        return refuse_all("its attention is not causal")
    # A twin would write to the very object that the real decoder does.
    if code.records:
        return refuse_all("its code writes to a global list or object, which may hold its tokens")
    with without_dispatch_modes(), probe.probing():
        verdict = _probe_twin(decoder, mask_creators, layers_name, takes_document_mask)
    why_not_unpad = verdict.why_not_unpad or additions.why_padding_stays(decoder)
    attention_function = verdict.form and verdict.form.function
    bypassed = (*mask_creators, mask_probe.mask_builder(implementation), attention_function)
    verdict = verdict._replace(why_not_unpad=why_not_unpad, bypassed=bindings.reach(*bypassed).key)
    if implementation == "eager":
        return verdict._replace(why_not_causal_path="its attention is eager, not sdpa")
    return verdict
