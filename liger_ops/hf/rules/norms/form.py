"""What a norm module computes, and how the ops compute that."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...engine import guards


class GateForm(NamedTuple):
    """What an RMS norm does with its second input."""

    # The names under which `forward` takes x and the gate.
    parameters: tuple[str, ...]
    activation: str
    is_first: bool
    # Whether it is a plain norm when the gate is None or is not given.
    is_optional: bool = False
    # Whether a wider weight widens the result.
    promotes: bool = False
    # Whether `[B, 1, D]` keeps its shape.
    keeps_single_tokens: bool = True


class NormForm(NamedTuple):
    """What a norm module computes, and the names of the attributes that it computes it from."""

    is_layer_norm: bool
    # The name of an attribute. If none holds eps, its value for each dtype of the input, or
    # None where that is not known.
    eps: str | tuple[tuple[torch.dtype, float | None], ...]
    weight_name: str | None
    bias_name: str | None
    # The key of the bindings that its code had when it was probed, and its other attributes then.
    code: str
    settings: guards.Settings
    offset: float = 0.0
    gate: GateForm | None = None
    # The length of the runs of channels that are normalised apart.
    group_size: int | None = None
    # If the channels are dimension 1, the ranks of input for which that was seen.
    channels_first: tuple[int, ...] = ()
    casting_mode: Any = "gemma"
    # Whether the module returns the same dtype as the op when its tensors differ in theirs.
    mixes_dtypes: bool = True
    # Whether its result is that of one of PyTorch's norms, which autocast may run in fp32.
    follows_autocast: bool = False

    @property
    def is_plain_rms_norm(self) -> bool:
        """Whether the fused ops, which have no other options, can do its work."""
        is_varied = self.gate is not None or self.group_size is not None
        return not (self.is_layer_norm or is_varied or len(self.channels_first) > 0)


class DirectForm(NamedTuple):
    """A module that is `group_norm` or `dyt` of x and some of its attributes."""

    op: str
    # The name of the attribute for each argument after x, or None.
    arguments: tuple[str | None, ...]
    code: str
    settings: guards.Settings
    # Whether it returns the result of PyTorch's op as it is, in fp32 if autocast ran it so.
    follows_autocast: bool = False


class NormOps(NamedTuple):
    """The ops, or in a probe their references."""

    rms_norm: Callable[..., Tensor]
    layer_norm: Callable[..., Tensor]
    gated_rms_norm: Callable[..., Tensor]


def eps_of(form: NormForm, module: Any, dtype: torch.dtype) -> Any:
    if isinstance(form.eps, str):
        return getattr(module, form.eps)
    return next(eps for each, eps in form.eps if each == dtype)


def _casting_mode(form: NormForm, x: Tensor, weight: Tensor | None) -> str:
    if form.gate is None or weight is None or weight.dtype == x.dtype:
        return form.casting_mode
    # The mode also sets the result's dtype, which matters more than where it rounds.
    return "llama" if form.gate.promotes else "gemma"


def normalize(
    form: NormForm, ops: NormOps, eps: float, x: Tensor, gate: Any, weight: Any, bias: Any
) -> Tensor:
    mode = _casting_mode(form, x, weight)
    if form.gate is not None and gate is not None:
        options = form.gate.activation, form.gate.is_first, form.group_size, mode
        return ops.gated_rms_norm(x, gate, weight, eps, *options)
    if form.group_size is not None:
        groups = zip(x.split(form.group_size, -1), weight.split(form.group_size), strict=True)
        return torch.cat([ops.rms_norm(*group, eps, form.offset, mode) for group in groups], -1)
    rows = x.movedim(1, -1) if form.channels_first else x
    if form.is_layer_norm:
        y = ops.layer_norm(rows, weight, bias, eps)
    else:
        y = ops.rms_norm(rows, weight, eps, form.offset, mode)
    return y.movedim(-1, 1) if form.channels_first else y
