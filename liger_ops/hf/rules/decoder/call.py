"""One call of a decoder: which masks its layers get, and which of its tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_ops.devices import has_flash_attention
from torch_library_defs.core.data_dependent import true_indices
from torch_library_defs.core.precision import product_dtype
from torch_library_defs.core.torch_internals import needs_static_shapes

from ...engine import fallback, guards
from ..attention import runtime as attention
from ..attention.runtime import AttentionForm, DocumentMask, MaskInputs, VarlenLayout
from ..cuda_graphs.buckets import Batch
from ..cuda_graphs.runtime import LayerGraphs
from ..mixers.runtime import PaddedRows
from .mask_arguments import (
    DO_WITHOUT,
    UNUSUAL_MASK,
    cache_in,
    is_cache,
    is_ordinary_mask,
    read_mask_inputs,
    why_not_replaced,
)
from .tokens import TokenRow

# The keyword under which a decoder's edited `forward` gets its `DecoderCall`.
CALL_KEYWORD = "liger_call"
# The masks are made before any head is seen, so the choice of kernel assumes this size.
_USUAL_HEAD_SIZE = 64
_STATIC_SHAPES = f"CUDA graphs, exports and torch.func need fixed shapes; {DO_WITHOUT}"


class MaskFunction(NamedTuple):
    """A function of transformers for whose result a `DocumentMask` can stand in."""

    create: Any
    is_sliding: bool
    is_causal: bool = True
    # Whether it keeps documents apart by their positions, as older bidirectional ones do not.
    reads_positions: bool = True


class Permissions(NamedTuple):
    """What may be done in one call. By default, the decoder runs as the stock one does."""

    mask_functions: tuple[MaskFunction, ...] = ()
    # Whether SDPA may get no mask for plain sequences under torch.compile.
    causal_path: bool = False
    # The attention function that the op may replace, if any.
    form: AttentionForm | None = None
    unpad: bool = False
    # Whether the hidden states are `[streams, B, S, H]`, as Gemma 3n's are.
    streams_first: bool = False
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


class _PendingRows(NamedTuple):
    """Stands for the mixers' padding mask until the first layer."""

    mask: Any


class DecoderCall:
    """The edited `forward` calls `mask`, `before_layers`, `for_layer`, then `after_layers`."""

    def __init__(self, permissions: Permissions, graphs: LayerGraphs | None = None) -> None:
        self.permissions, self.may_unpad, self._graphs = permissions, permissions.unpad, graphs
        # These two come from the first mask that can be replaced. Later masks must agree with it.
        self.inputs: MaskInputs | None = None
        self._arguments: dict[str, Any] = {}
        # The flat indices of the tokens that the layers get, once the padding has been removed.
        self.kept: Tensor | None = None
        # The tokens that the layers get, if they are not the batch's own.
        self._row: TokenRow | None = None
        self._layout: VarlenLayout | None = None
        self._has_built_mask = self._has_window = self._has_mixers = False
        # Whether something stands in for a mask. Every token's logits are wanted then.
        self.has_replaced_mask = False

    def _probed(self, create: Any, config: Any) -> tuple[MaskFunction | None, int | None]:
        """The probed mask function that it is, if any, and its window."""
        for probed in self.permissions.mask_functions:
            if create is probed.create:
                window = getattr(config, "sliding_window", None) if probed.is_sliding else None
                return None if probed.is_sliding and window is None else probed, window
        return None, None

    def _can_replace_mask(self, probed: MaskFunction, arguments: dict[str, Any]) -> bool:
        if not probed.reads_positions and arguments.get("position_ids") is not None:
            return False
        if self.inputs is not None:
            if probed.is_causal != self.inputs.causal:
                return False
            for name in ("attention_mask", "position_ids"):
                if arguments.get(name) is not self._arguments.get(name):
                    return False
            if cache_in(arguments) is not cache_in(self._arguments):
                return False
        return is_ordinary_mask(arguments, self.permissions.is_given_cache)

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
        probed, window = self._probed(create, arguments.get("config"))
        if probed is None or not self._can_replace_mask(probed, arguments):
            self.may_unpad = False
            self._warn(
                ("attention", "unpad"), why_not_replaced(arguments, permissions.is_given_cache)
            )
            self._warn(("causal_path",))
            return create(**arguments)
        embeds = arguments["inputs_embeds"]
        if self.inputs is None:
            checks_data = self._checks_for_plain_batch(embeds)
            self.inputs = read_mask_inputs(
                arguments, default_positions, checks_data, probed.is_causal
            )
            self._arguments = arguments
        inputs = self.inputs
        if inputs.real is None and inputs.document_ids is None:
            if not inputs.causal:
                return create(**arguments)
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
            self.has_replaced_mask = True
            return _PendingMask(window)
        # Where every query sees a whole row, a mask of its padding costs SDPA little.
        if permissions.form is None or not (inputs.causal or inputs.real is None):
            return create(**arguments)
        self.has_replaced_mask = True
        return self._document_mask(window)

    def padding_mask(self, mask: Any) -> Any:
        """Takes the stock mask of a hybrid model's mixers."""
        self._has_mixers = True
        return _PendingRows(mask) if self.may_unpad else mask

    def _find_layout(self) -> VarlenLayout:
        inputs, embeds = self.inputs, self._arguments["inputs_embeds"]
        assert inputs is not None
        if inputs.real is None and inputs.document_ids is None:
            batch_size, length = embeds.shape[:2]
            return attention.layout_of_whole_rows(batch_size, length, embeds.device)
        return attention.find_layout(inputs, self.kept)

    def _document_mask(self, window: int | None) -> DocumentMask:
        inputs, form = self.inputs, self.permissions.form
        assert inputs is not None
        # Some models build a mask with a window of 0 for the sliding layers that they lack.
        form = None if window is not None and window < 1 else form
        if form is not None and self._layout is None:
            self._layout = self._find_layout()
        warns = ("attention", "") in self.permissions.promised
        has_filler = self._row is not None and self._row.has_filler
        return DocumentMask(inputs, window, self.kept, form, self._layout, warns, has_filler)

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

    def _find_kept(self, grid: Tensor) -> Tensor | None:
        inputs, has_target = self.inputs, self.permissions.has_target
        if not self.may_unpad or inputs is None or inputs.real is None:
            return None
        shape = inputs.real.shape
        if grid.shape[:2] != shape or (has_target is not None and has_target.shape != shape):
            return None
        keep = self._tokens_to_keep(inputs.real)
        if guards.compiling() or self.permissions.form is None:
            return true_indices(keep.flatten(), 2)
        kept, self._layout = attention.count_tokens(inputs, keep)
        return kept

    def _may_add_filler(self, grid: Tensor) -> bool:
        """Whether the layers get one row of documents, and treat nothing else by its position."""
        if self.inputs is None or not self.may_unpad or self._has_mixers:
            return False
        ids = self.inputs.document_ids
        is_one_row = ids is not None and ids.shape == grid.shape[:2] and ids.shape[0] == 1
        return self.kept is not None or is_one_row

    def _start_graphs(self, graphs: LayerGraphs, hidden: Tensor, grid: Tensor) -> None:
        if self.has_replaced_mask and self.permissions.form is not None and self._layout is None:
            self._layout = self._find_layout()
        rows, length = grid.shape[:2] if self.kept is None else (1, self.kept.shape[0])
        batch = Batch(rows, length, self._layout)
        bucket = graphs.start(hidden, batch, self._may_add_filler(grid))
        if bucket is not batch:
            if self._row is None:
                every_token = torch.arange(batch.length, device=grid.device)
                self._row = TokenRow(
                    every_token, None, batch.length, self.permissions.streams_first
                )
            self._layout = bucket.layout
            self._row.add_filler(bucket.length - batch.length)

    def before_layers(self, hidden: Tensor) -> Tensor:
        """Removes the padding, if that is allowed, and adds what CUDA graphs need."""
        if not self._has_built_mask:
            self._warn(("attention", "unpad"), UNUSUAL_MASK)
        streams_first = self.permissions.streams_first
        grid = hidden.movedim(0, 2) if streams_first else hidden
        self.kept = self._find_kept(grid)
        if self.kept is not None and self.inputs is not None:
            self._row = TokenRow(self.kept, self.inputs.real, grid.shape[1], streams_first)
        if self._graphs is not None:
            self._start_graphs(self._graphs, hidden, grid)
        return hidden if self._row is None else self._row.of_states(hidden)

    def for_layer(self, value: Any) -> Any:
        """Adapts an argument of a layer to the tokens that the layer gets."""
        if isinstance(value, _PendingMask):
            return self._document_mask(value.window)
        if isinstance(value, _PendingRows):
            if self.kept is None or self.inputs is None or self.inputs.real is None:
                return value.mask
            return PaddedRows(value.mask, self.kept, self.inputs.real)
        # Some layers get their masks by name. Any other dict may be one that the layers fill.
        if type(value) is dict and any(isinstance(x, _PendingRows) for x in value.values()):
            return {name: self.for_layer(item) for name, item in value.items()}
        if is_cache(value):
            return None if self.kept is not None or self.permissions.drops_cache else value
        if self._row is None:
            return value
        if type(value) in (tuple, list):
            return type(value)([self.for_layer(item) for item in value])
        if not isinstance(value, Tensor) or value.dim() == 0:
            return value
        # When traced, transformers builds a mask for cross-attention even with no encoder.
        if value.dim() == 4 and value.dtype is torch.bool:
            return value
        return self._row.of_table(value)

    def after_layers(self, hidden: Tensor) -> Tensor:
        """Gives the result the batch's shape again."""
        if self._graphs is not None:
            self._graphs.finish(hidden)
        return hidden if self._row is None else self._row.put_back(hidden)

    def after_stack(self, outputs: Any) -> Any:
        """`after_layers`, for the `ModelOutput` of a module that holds the layers."""
        if self._row is None and self._graphs is None:
            return outputs
        last = self.after_layers(outputs.last_hidden_state)
        return _rebuilt(outputs, {**dict(outputs.items()), "last_hidden_state": last})

    def restore_outputs(self, outputs: Any, zero_last_state: bool) -> Any:
        """Drops the unused cache, and gives the layers' recorded outputs their padded shape."""
        if self._row is None and not self.permissions.drops_cache:
            return outputs
        fields = {name: value for name, value in outputs.items() if not is_cache(value)}
        if self._row is None:
            return _rebuilt(outputs, fields)
        last = fields["last_hidden_state"]
        for name in ("hidden_states", "router_logits"):
            if name in fields:
                fields[name] = tuple([self._row.restored(record, last) for record in fields[name]])
        if zero_last_state:
            fields["last_hidden_state"] = self._row.zeroed(last)
        return _rebuilt(outputs, fields)


def take_call(kwargs: dict[str, Any]) -> DecoderCall:
    """The first thing that an edited `forward` does."""
    call = kwargs.pop(CALL_KEYWORD, None)
    return DecoderCall(Permissions()) if call is None else call


def call_mask_method(
    call: DecoderCall,
    decoder: Any,
    name: str,
    stock: Any,
    edited: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Runs the edited copy of the method that builds the masks, unless that has been replaced."""
    if name in decoder.__dict__ or getattr(type(decoder), name) is not stock:
        return getattr(decoder, name)(*args, **kwargs)
    return edited(decoder, *args, **kwargs, _liger_call=call)


def _rebuilt(outputs: Any, fields: dict[str, Any]) -> Any:
    """A `ModelOutput` of the same class with these fields, in this order."""
    # The constructor would put the fields in its own order, which shows when they are indexed.
    rebuilt = type(outputs)(last_hidden_state=fields["last_hidden_state"])
    for name, value in fields.items():
        rebuilt[name] = value
    return rebuilt
