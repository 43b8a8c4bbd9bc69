"""Finds out what can be done to a decoder, by running its twin before and after the edits.

Nothing here knows any model family. A layer that counts positions for itself, or a convolution that
reads padding, shows as a result or a gradient that changes when the rows are laid end to end.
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
from ..attention.runtime import TAKES_DOCUMENT_MASK, AttentionForm, DocumentMask, attend
from ..mixers import match as mixers
from ..mixers.runtime import TAKES_PADDED_ROWS
from . import additions, mask_probe
from .call import CALL_KEYWORD, DecoderCall, MaskFunction, Permissions
from .edit import edit_decoder, find_decoder
from .mask_arguments import is_cache

# The rows are full, padded on the right, and padded on both sides.
_ATTENTION_MASK = [[1] * 11, [1] * 5 + [0] * 6, [0] * 2 + [1] * 8 + [0]]
# No size of a model is likely to equal this, so an `arange` that long is taken to count positions.
_LENGTH = len(_ATTENTION_MASK[0])
# The attribute under which a twin's attention module keeps its latest `AttentionCall`.
_RECORDED = "_liger_attention_call"
# So many elements of a buffer are enough to see that a run has changed it.
_COMPARED = 2**12
_NEEDS_MASK = "its layers compute something else when they get no mask"

# Says whether a module's edits have, or will have, a marker.
MarkerTest = Callable[[nn.Module, str], Any]


class Verdict(NamedTuple):
    """What the probe found. Each `why_not` is None if that option can be applied."""

    why_not_causal_path: str | None
    why_not_attention: str | None
    why_not_unpad: str | None
    mask_functions: tuple[MaskFunction, ...] = ()
    form: AttentionForm | None = None
    has_dropout: bool = False
    is_causal: bool = True
    has_mixers: bool = False
    streams_first: bool = False
    makes_own_cache: bool = False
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

    def __init__(self, decoder: nn.Module, layers_path: str | None) -> None:
        self.twins = Twins()
        self.decoder: Any = self.twins.of(decoder)
        self.real = torch.tensor(_ATTENTION_MASK, dtype=torch.bool)
        self.ids = torch.randint(3, 40, self.real.shape)
        self.mode, self.counts_positions = TwinMode(), False
        self._latest_output: Any = None
        # What the latest run has shown: hidden states `[streams, B, S, H]`, and a result by row.
        self.streams_first = self.pools = False
        self.use_cache, self.has_mixers = True, False
        stack: Any = self.decoder.get_submodule(layers_path) if layers_path else ()
        layers = self._layers = list(stack)
        skipped = set(repeated_layers(layers, getattr(self.decoder.config, "layer_types", None)))
        for layer in layers:
            vars(layer)["forward"] = partial(self._run_layer, None if layer in skipped else layer)

    def _run_layer(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        """A skipped layer is given as None, and returns what the layer before it did."""
        if layer is not None:
            self.mode.arange_lengths.clear()
            hidden = args[0] if args else kwargs.get("hidden_states")
            self.streams_first = isinstance(hidden, Tensor) and hidden.shape[1:3] == self.real.shape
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

    def edit(self, has_marker: MarkerTest) -> None:
        """Edits the decoder, its attention and its mixers as `patch` does, and nothing else."""
        for module, twin in self.twins.pairs.items():
            plan = Plan(twin, {})
            if has_marker(module, TAKES_DOCUMENT_MASK):
                attention.add_to(plan, _record_and_attend)
            if has_marker(module, TAKES_PADDED_ROWS):
                mixers.add_to(plan)
                self.has_mixers = True
            if twin is self.decoder and (source := find_decoder(plan)):
                edit_decoder(source)
            if edits := plan.edits():
                set_class(twin, patched_class(plan.stock), edits=edits)

    def run(
        self, call: DecoderCall | None = None, row: int | None = None, records: bool = True
    ) -> list[Tensor]:
        """The outputs at real tokens, last hidden state first, and the embeddings' gradient.

        With `row`, it runs that row alone, and with no mask if it is full. Without `records`, it
        asks for no hidden states, as a training step does not.
        """
        ids, real = (self.ids, self.real) if row is None else (self.ids[[row]], self.real[[row]])
        options: dict[str, Any] = {} if real.all() else {"attention_mask": real.long()}
        options["use_cache"] = self.use_cache
        options |= {} if call is None else {CALL_KEYWORD: call}
        options |= dict.fromkeys(("output_hidden_states", "output_router_logits"), records)
        self.mode = TwinMode()
        with self.mode:
            outputs = self.decoder(input_ids=ids, return_dict=True, **options)
            if call is not None:
                outputs = call.restore_outputs(outputs, zero_last_state=False)
        results = []
        for value in (value for value in outputs.values() if not is_cache(value)):
            for record in value if type(value) is tuple else (value,):
                if record.dim() == 2 and len(record) == len(real):
                    self.pools = True
                    results.append(record)
                elif record.dim() == 2:
                    results.append(record[real.flatten()])
                else:
                    is_by_row = record.shape[:2] == real.shape
                    results.append(record[real] if is_by_row else record[:, real])
        if row is not None or not records:  # The runs on the whole batch have shown the gradient.
            return results
        last_state = results[0]
        upstream = torch.arange(last_state.numel()).sin().view(last_state.shape)
        (gradient,) = torch.autograd.grad(last_state, self.mode.embeddings[0], upstream)
        return [*results, gradient]

    def attempt(self, call: DecoderCall | None = None, **options: Any) -> list[Tensor] | None:
        """As `run`, but None if the decoder raises."""
        try:
            return self.run(call, **options)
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


def _can_unpad(twin: _DecoderTwin, permissions: Permissions, stock: list[Tensor]) -> bool:
    call = DecoderCall(permissions)
    if not probe.same_results(twin.attempt(call), stock) or call.kept is None:
        return False
    # Some mixers mask their padding only if the batch has several rows.
    return not twin.has_mixers or probe.same_results(
        twin.attempt(DecoderCall(permissions), row=-1), twin.attempt(row=-1)
    )


def _probe_twin(
    decoder: Any, mask_creators: list[Any], layers_path: str | None, has_marker: MarkerTest
) -> Verdict:
    try:
        twin = _DecoderTwin(decoder, layers_path)
        before, stock, after = twin.remembered(), twin.run(), twin.remembered()
    except Exception as error:
        cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
        return refuse_all(f"it could not be probed on the CPU ({cause})")
    counts_positions, config = twin.counts_positions, twin.decoder.config
    streams_first = twin.streams_first
    recognised = (mask_probe.recognise(create, config) for create in mask_creators)
    masks = tuple(mask for mask in recognised if mask is not None)
    if not masks:
        return refuse_all("its mask is not transformers' causal one")

    # transformers drops a mask that hides nothing, and we may not, so that must make no difference.
    unmasked, stock_first_row = twin.attempt(row=0), stock[0][:_LENGTH]
    if not (unmasked and probe.same_results([unmasked[0]], [stock_first_row])):
        return refuse_all(_NEEDS_MASK)

    # This form matches no function, so the layers get a `DocumentMask` and run the stock attention.
    no_op_form = AttentionForm(None, has_sinks=False, zeroes_fully_masked=False, other_options=())
    permissions = Permissions(masks, form=no_op_form, fully_masked_reads_row=False)
    twin.edit(has_marker)
    edited = twin.attempt(padded := DecoderCall(permissions))
    if edited is not None and padded.inputs is None:
        # The cache that it makes may be of a class of its own, and training can do without it.
        twin.use_cache = False
        edited = twin.attempt(padded := DecoderCall(permissions))
    if edited is not None and padded.inputs is None:
        return refuse_all("it asks transformers for a mask with options of its own")
    is_causal = padded.inputs is None or padded.inputs.causal
    masks = tuple(mask for mask in masks if mask.is_causal == is_causal)
    permissions = permissions._replace(mask_functions=masks, unpad=True)
    if not is_causal:
        # Its layers get a `DocumentMask` only when the padding may go. A misfit target keeps it.
        padded = DecoderCall(permissions._replace(has_target=twin.real[:1]))
        edited = twin.attempt(padded)
    calls = twin.attention_calls()
    # Gemma 4 reads its masks only if it records nothing.
    unrecorded = twin.attempt(DecoderCall(padded.permissions), records=False)
    is_same = probe.same_results(unrecorded and unrecorded[:1], stock[:1])
    why_not_causal_path = None if is_causal else "its attention is not causal"
    if not (calls and is_same and probe.same_results(edited, stock)):
        reason = "its layers do more with the mask than pass it to an attention function"
        return Verdict(why_not_causal_path, reason, reason, masks, is_causal=is_causal)
    if any(_is_causal(call) != is_causal for call in calls):
        return refuse_all(_NEEDS_MASK)

    why_not_unpad, permissions = None, permissions._replace(streams_first=streams_first)
    if layers_path is None:
        why_not_unpad = "its forward has no plain loop over its layers"
    elif counts_positions:
        why_not_unpad = "its layers count positions for themselves"
    elif len(before) != len(after) or not all(map(torch.equal, before, after)):
        why_not_unpad = "its layers keep records of the tokens that they see"
    elif twin.pools:
        why_not_unpad = "it returns a pooled state, which may be that of a padded position"
    elif not _can_unpad(twin, permissions, stock):
        why_not_unpad = "its layers give another result without the padding"

    form, has_dropout = _common_form(calls, config), any(c.options.get("dropout") for c in calls)
    verdict = Verdict(
        why_not_causal_path,
        None,
        why_not_unpad,
        masks,
        is_causal=is_causal,
        has_mixers=twin.has_mixers,
        streams_first=streams_first,
        makes_own_cache=not twin.use_cache,
    )
    if isinstance(form, str):
        return verdict._replace(why_not_attention=form)
    return verdict._replace(form=form, has_dropout=has_dropout)


def probe_decoder(
    decoder: Any,
    code: bindings.Reach,
    mask_creators: list[Any],
    layers_path: str | None,
    has_marker: MarkerTest,
) -> Verdict:
    implementation = decoder.config._attn_implementation
    if implementation not in ("sdpa", "eager"):
        return refuse_all(f"its attention is {implementation}, not sdpa or eager")
    if not getattr(decoder.config, "is_causal", True):
        return refuse_all("its attention is not causal")
    # A twin would write to the very object that the real decoder does.
    if code.records:
        return refuse_all("its code writes to a global list or object, which may hold its tokens")
    with without_dispatch_modes(), probe.probing():
        verdict = _probe_twin(decoder, mask_creators, layers_path, has_marker)
    why_not_unpad = verdict.why_not_unpad or additions.why_padding_stays(decoder)
    attention_function = verdict.form and verdict.form.function
    bypassed = (*mask_creators, mask_probe.mask_builder(implementation), attention_function)
    verdict = verdict._replace(why_not_unpad=why_not_unpad, bypassed=bindings.reach(*bypassed).key)
    if implementation == "eager":
        return verdict._replace(why_not_causal_path="its attention is eager, not sdpa")
    return verdict
