"""One call of a decoder: which masks its layers get, and which of its tokens."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_library_defs.core.data_dependent import true_indices
from torch_library_defs.core.precision import product_dtype
from torch_library_defs.core.torch_internals import needs_static_shapes

from ...devices import has_flash_attention
from .. import guards
from . import documents
from .documents import AttentionForm, Documents, Layout, Rows

_USUAL_HEAD_SIZE = 64
CACHES = ("past_key_values", "cache")
_MASK_ARGUMENTS = (
    "config",
    "inputs_embeds",
    "attention_mask",
    "position_ids",
    "layer_idx",
    *CACHES,
)


class Permits(NamedTuple):
    """What may be done in one call."""

    # The mask functions that `Documents` can stand in for, and whether each has a window.
    masks: tuple[tuple[Any, bool], ...] = ()
    # Whether SDPA may get no mask for plain sequences under torch.compile.
    causal_path: bool = False
    # How the op stands in for the attention function; None if it does not.
    form: AttentionForm | None = None
    unpad: bool = False
    # The padded positions whose results are read all the same.
    scored: Tensor | None = None
    # Whether a query that sees no key reads its whole row, which then has to stay.
    blind_reads_row: bool = True
    # Whether the layers go without the cache that the config, and not the caller, asked for.
    drops_cache: bool = False


class _Pending(NamedTuple):
    """A mask until the first layer, when all masks are known and the padding can go or stay."""

    window: int | None


def is_cache(value: Any) -> bool:
    if value is None or isinstance(value, (Tensor, tuple, list, dict, int, float, str)):
        return False
    return hasattr(value, "get_seq_length")


def _cache_in(arguments: dict[str, Any]) -> Any:
    cache = arguments.get(CACHES[0])
    return arguments.get(CACHES[1]) if cache is None else cache


def _is_ordinary_causal_mask(arguments: dict[str, Any]) -> bool:
    """Whether the mask depends on nothing but padding and positions."""
    for name, value in arguments.items():
        if value is not None and name not in _MASK_ARGUMENTS:
            return False
    cache, embeds = _cache_in(arguments), arguments.get("inputs_embeds")
    if cache is not None and (type(cache).__name__ != "DynamicCache" or cache.get_seq_length()):
        return False
    if not getattr(arguments.get("config"), "is_causal", True) or not guards.ordinary(embeds):
        return False
    if embeds is None or embeds.shape[0] == 0 or embeds.shape[1] <= 1:
        return False
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if mask is not None:
        return type(mask) is Tensor and mask.dim() == 2 and mask.shape == embeds.shape[:2]
    return positions is None or (positions.dim() == 2 and positions.shape[1] == embeds.shape[1])


def read_rows(arguments: dict[str, Any], counted_positions: bool, looks: bool) -> Rows:
    """What transformers takes the batch for. `looks` reads the data to find a plain one."""
    embeds, mask = arguments["inputs_embeds"], arguments.get("attention_mask")
    positions = None if counted_positions else arguments.get("position_ids")
    dtype = embeds.dtype if arguments["config"]._attn_implementation == "eager" else None
    if mask is not None:
        real = mask.to(embeds.device, torch.bool)
        return Rows(None if looks and real.all() else real, None, dtype)
    if positions is None or _cache_in(arguments) is not None:
        return Rows(None, None, dtype)
    restarts = positions.to(embeds.device).diff() != 1
    if looks and not restarts.any():
        return Rows(None, None, dtype)
    return Rows(None, F.pad(restarts, (1, 0)).cumsum(1).expand(embeds.shape[:2]), dtype)


class Batch:
    def __init__(self, permits: Permits) -> None:
        self.permits, self.may_unpad = permits, permits.unpad
        self.rows: Rows | None = None
        self.kept: Tensor | None = None
        self._arguments: dict[str, Any] = {}
        self._layout: Layout | None = None
        self._has_window = False
        self._gathered: dict[int, tuple[Tensor, Tensor]] = {}

    def _window_of(self, create: Any, config: Any) -> tuple[bool, int | None]:
        """Whether it is one of the probed mask functions, and its window."""
        for probed, slides in self.permits.masks:
            if create is probed:
                window = getattr(config, "sliding_window", None) if slides else None
                return not slides or window is not None, window
        return False, None

    def _is_of_this_batch(self, arguments: dict[str, Any]) -> bool:
        for name in ("attention_mask", "position_ids", *CACHES) if self._arguments else ():
            if arguments.get(name) is not self._arguments.get(name):
                return False
        return _is_ordinary_causal_mask(arguments)

    def _looks_for_plain(self, embeds: Tensor) -> bool:
        """SDPA is better for a plain batch, unless the op has its fused kernels.

        Those take any length at once, where SDPA's choice on Hopper plans each new one.
        """
        if guards.compiling() or needs_static_shapes(embeds):
            return False
        fused = has_flash_attention(embeds.device, product_dtype(embeds), _USUAL_HEAD_SIZE)
        return self.permits.form is None or not fused

    def mask(self, create: Any, counted_positions: bool, /, **arguments: Any) -> Any:
        """Takes the place of `create(**arguments)`."""
        permits = self.permits
        probed, window = self._window_of(create, arguments.get("config"))
        if not (probed and self._is_of_this_batch(arguments)):
            self.may_unpad = False
            return create(**arguments)
        if self.rows is None:
            looks = self._looks_for_plain(arguments["inputs_embeds"])
            self.rows, self._arguments = read_rows(arguments, counted_positions, looks), arguments
        rows, embeds = self.rows, arguments["inputs_embeds"]
        if rows.real is None and rows.segments is None:
            # A length that may be symbolic is never compared with the window.
            compiling = guards.compiling()
            sees_all = window is None or (not compiling and embeds.shape[1] < window)
            if sees_all and rows.mask_dtype is None:
                # SDPA needs no mask then. Under torch.compile, transformers cannot see that.
                return None if compiling and permits.causal_path else create(**arguments)
        elif needs_static_shapes(embeds):
            self.may_unpad = False
            return create(**arguments)
        self._has_window = self._has_window or bool(window)
        if self.may_unpad and rows.real is not None:
            return _Pending(window)
        return create(**arguments) if permits.form is None else self._documents(window)

    def _documents(self, window: int | None) -> Documents:
        rows, form, embeds = self.rows, self.permits.form, self._arguments["inputs_embeds"]
        assert rows is not None
        # Some models build a mask with a window of 0 for the sliding layers that they lack.
        form = None if window is not None and window < 1 else form
        if form is not None and self._layout is None:
            if rows.real is None and rows.segments is None:
                self._layout = documents.whole_rows(embeds.shape[0], embeds.shape[1], embeds.device)
            else:
                self._layout = documents.find_layout(rows, self.kept)
        return Documents(rows, window, self.kept, form, self._layout)

    def _tokens_to_keep(self, real: Tensor) -> Tensor:
        scored = self.permits.scored
        keep = real if scored is None else real | scored.to(real.device)
        # Tracing must know that the count is neither 0 nor 1.
        first_two = torch.arange(real.numel(), device=real.device).view(real.shape) < 2
        keep = keep | (first_two & (keep.sum() < 2))
        if self.permits.blind_reads_row:
            keep = keep | (keep & ~real).any(1, keepdim=True)
        if self._has_window:  # A window counts the padding between a query and its keys.
            keep = keep | ((real.cumsum(1) > 0) & (keep.flip(1).cumsum(1).flip(1) > 0))
        return keep

    def before_layers(self, hidden: Tensor) -> Tensor:
        real, scored = None if self.rows is None else self.rows.real, self.permits.scored
        if not self.may_unpad or real is None or hidden.shape[:2] != real.shape:
            return hidden
        if scored is not None and scored.shape != real.shape:
            return hidden
        self.kept = true_indices(self._tokens_to_keep(real).flatten(), 2)
        return documents.without_padding(hidden, self.kept)

    def for_layer(self, value: Any) -> Any:
        """An argument of a layer, for the tokens that the layer gets."""
        if isinstance(value, _Pending):
            return self._documents(value.window)
        if is_cache(value):
            return None if self.kept is not None or self.permits.drops_cache else value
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
        return self._gathered[id(value)][1]

    def _gather(self, table: Tensor) -> Tensor:
        """Positions are `[..., B, S]` and tables `[..., B, S, D]`. B may be 1, or be left out."""
        assert self.kept is not None and self.rows is not None and self.rows.real is not None
        kept, length = self.kept.to(table.device), self.rows.real.shape[1]
        dim = table.dim() - (2 if table.is_floating_point() or table.is_complex() else 1)
        if dim == 0 or table.shape[dim - 1] == 1:
            return table.index_select(dim, kept % length)
        return table.flatten(dim - 1, dim).unsqueeze(dim - 1).index_select(dim, kept)

    def after_layers(self, hidden: Tensor) -> Tensor:
        if self.kept is None or self.rows is None or self.rows.real is None:
            return hidden
        return documents.with_padding(hidden, self.kept, self.rows.real)

    def restore_outputs(self, outputs: Any, zeroed: bool) -> Any:
        """Gives what the layers recorded its usual shape. `zeroed` clears the last state too."""
        if self.kept is None and not self.permits.drops_cache:
            return outputs
        fields = {name: value for name, value in outputs.items() if not is_cache(value)}
        if self.kept is None or self.rows is None or self.rows.real is None:
            return _like(outputs, fields)
        real, last = self.rows.real, fields["last_hidden_state"]

        def restored(record: Any) -> Any:
            if record is None:
                return None
            if record.dim() == 2:  # Router logits are flat.
                return self.after_layers(record[None]).flatten(0, 1)
            return zero_padding(record if record is last else self.after_layers(record), real)

        for name in ("hidden_states", "router_logits"):
            if name in fields:
                fields[name] = tuple([restored(record) for record in fields[name]])
        if zeroed:
            fields["last_hidden_state"] = zero_padding(last, real)
        return _like(outputs, fields)


def _like(outputs: Any, fields: dict[str, Any]) -> Any:
    """The constructor would put the fields in another order, which shows when they are indexed."""
    rebuilt = type(outputs)(last_hidden_state=fields["last_hidden_state"])
    for name, value in fields.items():
        rebuilt[name] = value
    return rebuilt


def zero_padding(grid: Tensor, real: Tensor) -> Tensor:
    padded = ~real.to(grid.device)
    return grid.masked_fill(padded.view(*real.shape, *[1] * (grid.dim() - 2)), 0)
