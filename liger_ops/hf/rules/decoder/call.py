"""One call of a decoder: which masks its layers get, and which of its tokens."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_ops.devices import has_flash_attention
from torch_library_defs.core.data_dependent import true_indices
from torch_library_defs.core.precision import product_dtype
from torch_library_defs.core.torch_internals import needs_static_shapes

from ...engine import fallback, guards
from ..attention import runtime as attention
from ..attention.runtime import AttentionForm, DocumentMask, MaskInputs, VarlenLayout

# The keyword under which a decoder's edited `forward` gets its `DecoderCall`.
CALL_KEYWORD = "liger_call"
# The arguments of a mask function that are understood, besides a cache under any name.
_MASK_ARGUMENTS = ("config", "inputs_embeds", "attention_mask", "position_ids", "layer_idx")
# The masks are made before any head is seen, so the choice of kernel assumes this size.
_USUAL_HEAD_SIZE = 64
_UNUSUAL_MASK = "the call has a custom mask; pass a [batch, length] mask or position_ids"
_DO_WITHOUT = "do without that, or patch with attention=False and unpad=False"
_STATIC_SHAPES = f"CUDA graphs, exports and torch.func need fixed shapes; {_DO_WITHOUT}"


class MaskFunction(NamedTuple):
    """A function of transformers for whose result a `DocumentMask` can stand in."""

    create: Any
    is_sliding: bool


class Permissions(NamedTuple):
    """What may be done in one call. By default, the decoder runs as the stock one does."""

    mask_functions: tuple[MaskFunction, ...] = ()
    # Whether SDPA may get no mask for plain sequences under torch.compile.
    causal_path: bool = False
    # The attention function that the op may replace, if any.
    form: AttentionForm | None = None
    unpad: bool = False
    # True at the positions that the loss reads. They are kept even if they are padding.
    has_target: Tensor | None = None
    # Whether a fully masked query reads its whole row, all of which then has to be kept.
    fully_masked_reads_row: bool = True
    # Whether the layers go without the cache that the config, and not the caller, asked for.
    drops_cache: bool = False
    # Whether the caller passed a cache. One that the decoder makes for itself is empty.
    is_given_cache: bool = True
    # The kinds that the report promised for such a call, each with the reason if it cannot be kept.
    promised: tuple[tuple[str, str], ...] = ()


class _PendingMask(NamedTuple):
    """Stands for a mask until the first layer, by when it is known whether the padding can go.

    Finding a layout waits for the device. All that the host does before that, such as the rotary
    tables, overlaps the previous step.
    """

    window: int | None


def is_cache(value: Any) -> bool:
    if value is None or isinstance(value, (Tensor, tuple, list, dict, int, float, str)):
        return False
    return hasattr(value, "get_seq_length")


def _cache_in(arguments: dict[str, Any]) -> Any:
    for name, value in arguments.items():
        if name not in _MASK_ARGUMENTS and is_cache(value):
            return value
    return None


def _is_empty(cache: Any) -> bool:
    length = cache.get_seq_length()
    # Some caches count in a tensor, which a trace cannot branch on.
    return not (isinstance(length, Tensor) and guards.compiling()) and not length


def _why_not_replaced(arguments: dict[str, Any]) -> str:
    """The cause to name for a mask that has to be built after all."""
    cache = _cache_in(arguments)
    if cache is not None and not (type(cache).__name__ == "DynamicCache" and _is_empty(cache)):
        return f"the decoder is given a filled or static cache; {_DO_WITHOUT}"
    if not getattr(arguments.get("config"), "is_causal", True):
        return f"its attention is not causal; {_DO_WITHOUT}"
    return _UNUSUAL_MASK


def _is_ordinary_causal_mask(arguments: dict[str, Any], is_given_cache: bool) -> bool:
    """Whether the mask depends on nothing but padding and positions."""
    for name, value in arguments.items():
        if value is not None and name not in _MASK_ARGUMENTS and not is_cache(value):
            return False
    cache, embeds = _cache_in(arguments), arguments.get("inputs_embeds")
    if cache is not None and type(cache).__name__ != "DynamicCache":
        return False
    if cache is not None and is_given_cache and not _is_empty(cache):
        return False
    if not getattr(arguments.get("config"), "is_causal", True) or not guards.plain_floats(embeds):
        return False
    if embeds is None or embeds.shape[0] == 0 or embeds.shape[1] <= 1:
        return False
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if mask is not None:
        return type(mask) is Tensor and mask.dim() == 2 and mask.shape == embeds.shape[:2]
    return positions is None or (positions.dim() == 2 and positions.shape[1] == embeds.shape[1])


def read_mask_inputs(
    arguments: dict[str, Any], default_positions: bool, checks_data: bool
) -> MaskInputs:
    """Finds the padding or the packing in a mask function's arguments, as transformers does.

    `default_positions` says that the positions just count up. With `checks_data`, this waits for
    the device to see whether the batch really is padded or packed.
    """
    embeds, mask = arguments["inputs_embeds"], arguments.get("attention_mask")
    positions = None if default_positions else arguments.get("position_ids")
    dtype = embeds.dtype if arguments["config"]._attn_implementation == "eager" else None
    if mask is not None:
        real = mask.to(embeds.device, torch.bool)
        return MaskInputs(None if checks_data and real.all() else real, None, dtype)
    if positions is None or _cache_in(arguments) is not None:
        return MaskInputs(None, None, dtype)
    restarts = positions.to(embeds.device).diff() != 1
    if checks_data and not restarts.any():
        return MaskInputs(None, None, dtype)
    return MaskInputs(None, F.pad(restarts, (1, 0)).cumsum(1).expand(embeds.shape[:2]), dtype)


class DecoderCall:
    """The edited `forward` calls `mask`, `before_layers`, `for_layer`, then `after_layers`."""

    def __init__(self, permissions: Permissions) -> None:
        self.permissions, self.may_unpad = permissions, permissions.unpad
        # These two come from the first mask that can be replaced. Later masks must agree with it.
        self.inputs: MaskInputs | None = None
        self._arguments: dict[str, Any] = {}
        # The flat indices of the tokens that the layers get, once the padding has been removed.
        self.kept: Tensor | None = None
        self._layout: VarlenLayout | None = None
        self._has_built_mask = self._has_window = False
        # By id, each tensor and its kept tokens. Holding the tensor stops its id from being reused.
        self._gathered: dict[int, tuple[Tensor, Tensor]] = {}

    def _window_of(self, create: Any, config: Any) -> tuple[bool, int | None]:
        """Whether it is one of the probed mask functions, and its window."""
        for probed, is_sliding in self.permissions.mask_functions:
            if create is probed:
                window = getattr(config, "sliding_window", None) if is_sliding else None
                return not is_sliding or window is not None, window
        return False, None

    def _can_replace_mask(self, arguments: dict[str, Any]) -> bool:
        if self._arguments:
            for name in ("attention_mask", "position_ids"):
                if arguments.get(name) is not self._arguments.get(name):
                    return False
            if _cache_in(arguments) is not _cache_in(self._arguments):
                return False
        return _is_ordinary_causal_mask(arguments, self.permissions.is_given_cache)

    def _checks_for_plain_batch(self, embeds: Tensor) -> bool:
        """Whether to wait for the device, to give SDPA a batch that is neither padded nor packed.

        SDPA is better for such a batch unless the op has FlashAttention. That takes any length at
        once, whereas the kernel that SDPA picks on Hopper makes a plan for each new length.
        """
        if guards.compiling() or needs_static_shapes(embeds):
            return False
        fused = has_flash_attention(embeds.device, product_dtype(embeds), _USUAL_HEAD_SIZE)
        return self.permissions.form is None or not fused

    def _warn(self, kinds: tuple[str, ...], cause: str = "") -> None:
        """Warns for those of the kinds that were promised, and that have a cause not to run."""
        for kind, reason in self.permissions.promised:
            if kind in kinds and (reason or cause):
                fallback.warn(kind, reason or cause)

    def mask(self, create: Any, default_positions: bool, /, **arguments: Any) -> Any:
        """Takes the place of `create(**arguments)`."""
        permissions, self._has_built_mask = self.permissions, True
        is_probed, window = self._window_of(create, arguments.get("config"))
        if not (is_probed and self._can_replace_mask(arguments)):
            self.may_unpad = False
            self._warn(("attention", "unpad"), _why_not_replaced(arguments))
            self._warn(("causal_path",))
            return create(**arguments)
        embeds = arguments["inputs_embeds"]
        if self.inputs is None:
            checks_data = self._checks_for_plain_batch(embeds)
            self.inputs = read_mask_inputs(arguments, default_positions, checks_data)
            self._arguments = arguments
        inputs = self.inputs
        if inputs.real is None and inputs.document_ids is None:
            # Under torch.compile the length may be symbolic, so it is not compared with the window.
            compiling = guards.compiling()
            sees_all = window is None or (not compiling and embeds.shape[1] < window)
            if sees_all and inputs.additive_dtype is None:
                self._warn(("causal_path",))
                # SDPA needs no mask then. Under torch.compile, transformers cannot see that.
                return None if compiling and permissions.causal_path else create(**arguments)
        elif needs_static_shapes(embeds):
            self.may_unpad = False
            self._warn(("attention", "unpad"), _STATIC_SHAPES)
            return create(**arguments)
        self._warn(("attention",) if inputs.real is None else ("attention", "unpad"))
        self._has_window = self._has_window or bool(window)
        if self.may_unpad and (inputs.real is not None or permissions.form is not None):
            return _PendingMask(window)
        return create(**arguments) if permissions.form is None else self._document_mask(window)

    def _document_mask(self, window: int | None) -> DocumentMask:
        inputs, form, embeds = self.inputs, self.permissions.form, self._arguments["inputs_embeds"]
        assert inputs is not None
        # Some models build a mask with a window of 0 for the sliding layers that they lack.
        form = None if window is not None and window < 1 else form
        if form is not None and self._layout is None:
            if inputs.real is None and inputs.document_ids is None:
                batch_size, length = embeds.shape[:2]
                self._layout = attention.layout_of_whole_rows(batch_size, length, embeds.device)
            else:
                self._layout = attention.find_layout(inputs, self.kept)
        warns = ("attention", "") in self.permissions.promised
        return DocumentMask(inputs, window, self.kept, form, self._layout, warns)

    def _tokens_to_keep(self, real: Tensor) -> Tensor:
        has_target = self.permissions.has_target
        keep = real if has_target is None else real | has_target.to(real.device)
        # At least two are kept, because tracing must know that the count is neither 0 nor 1.
        first_two = torch.arange(real.numel(), device=real.device).view(real.shape) < 2
        keep = keep | (first_two & (keep.sum() < 2))
        if self.permissions.fully_masked_reads_row:
            keep = keep | (keep & ~real).any(1, keepdim=True)
        if self._has_window:
            # A window counts the padding between a query and its keys, so keep everything from a
            # row's first real token to its last kept one.
            keep = keep | ((real.cumsum(1) > 0) & (keep.flip(1).cumsum(1).flip(1) > 0))
        return keep

    def before_layers(self, hidden: Tensor) -> Tensor:
        """Removes the padding, if that is allowed."""
        if not self._has_built_mask:
            self._warn(("attention", "unpad"), _UNUSUAL_MASK)
        real = None if self.inputs is None else self.inputs.real
        if not self.may_unpad or real is None or hidden.shape[:2] != real.shape:
            return hidden
        has_target = self.permissions.has_target
        if has_target is not None and has_target.shape != real.shape:
            return hidden
        self.kept = true_indices(self._tokens_to_keep(real).flatten(), 2)
        return attention.without_padding(hidden, self.kept)

    def for_layer(self, value: Any) -> Any:
        """Adapts an argument of a layer to the tokens that the layer gets."""
        if isinstance(value, _PendingMask):
            return self._document_mask(value.window)
        if is_cache(value):
            return None if self.kept is not None or self.permissions.drops_cache else value
        if self.kept is None:
            return value
        if type(value) in (tuple, list):
            return type(value)([self.for_layer(item) for item in value])
        if not isinstance(value, Tensor) or value.dim() == 0:
            return value
        if guards.compiling():
            return self._gather(value)
        if id(value) not in self._gathered:
            self._gathered[id(value)] = (value, self._gather(value))
        _, gathered = self._gathered[id(value)]
        return gathered

    def _gather(self, table: Tensor) -> Tensor:
        """Picks the kept tokens from positions `[..., B, S]` or a table `[..., B, S, D]`.

        B may be 1, or be left out.
        """
        assert self.kept is not None and self.inputs is not None and self.inputs.real is not None
        kept, length = self.kept.to(table.device), self.inputs.real.shape[1]
        dim = table.dim() - (2 if table.is_floating_point() or table.is_complex() else 1)
        if dim == 0 or table.shape[dim - 1] == 1:
            return table.index_select(dim, kept % length)
        return table.flatten(dim - 1, dim).unsqueeze(dim - 1).index_select(dim, kept)

    def after_layers(self, hidden: Tensor) -> Tensor:
        """Puts the padding back, if it was removed."""
        if self.kept is None or self.inputs is None or self.inputs.real is None:
            return hidden
        return attention.with_padding(hidden, self.kept, self.inputs.real)

    def restore_outputs(self, outputs: Any, zero_last_state: bool) -> Any:
        """Drops the unused cache, and gives the layers' recorded outputs their padded shape."""
        if self.kept is None and not self.permissions.drops_cache:
            return outputs
        fields = {name: value for name, value in outputs.items() if not is_cache(value)}
        if self.kept is None or self.inputs is None or self.inputs.real is None:
            return _rebuilt(outputs, fields)
        real, last = self.inputs.real, fields["last_hidden_state"]

        def restored(record: Any) -> Any:
            if record is None:
                return None
            if record.dim() == 2:  # Router logits are flat.
                return self.after_layers(record[None]).flatten(0, 1)
            return zero_padding(record if record is last else self.after_layers(record), real)

        for name in ("hidden_states", "router_logits"):
            if name in fields:
                fields[name] = tuple([restored(record) for record in fields[name]])
        if zero_last_state:
            fields["last_hidden_state"] = zero_padding(last, real)
        return _rebuilt(outputs, fields)


def take_call(kwargs: dict[str, Any]) -> DecoderCall:
    """The first thing that an edited `forward` does."""
    call = kwargs.pop(CALL_KEYWORD, None)
    return DecoderCall(Permissions()) if call is None else call


def _rebuilt(outputs: Any, fields: dict[str, Any]) -> Any:
    """A `ModelOutput` of the same class with these fields, in this order."""
    # The constructor would put the fields in its own order, which shows when they are indexed.
    rebuilt = type(outputs)(last_hidden_state=fields["last_hidden_state"])
    for name, value in fields.items():
        rebuilt[name] = value
    return rebuilt


def zero_padding(grid: Tensor, real: Tensor) -> Tensor:
    padded = ~real.to(grid.device)
    return grid.masked_fill(padded.view(*real.shape, *[1] * (grid.dim() - 2)), 0)
