"""What an edited method calls where several projections take one input.

Whatever cannot join in is called as the stock code would call it, and says for itself why.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from liger_ops.devices import has_lora_kernels
from torch_library_defs.core.precision import autocasting, product_dtype
from torch_library_defs.core.torch_internals import constant_while_tracing, traces_plain_checkpoint
from torch_library_defs.gated import ACTIVATIONS
from torch_library_defs.lora import mlp, split_mlp
from torch_library_defs.lora.linear import project
from torch_library_defs.lora.projection import SUFFIXES, adapter_dtype

from ...engine import guards
from ...engine.class_swap import member
from ..gated import runtime as gated
from . import layers
from .layers import Adapter


@constant_while_tracing
def _mlp_is_faster(
    device: torch.device, dtype: torch.dtype, adapter_dtype: torch.dtype, rank: int
) -> bool:
    """Without its kernels, the op's activation would be slower than the one that it replaces."""
    return device.type == "cpu" or has_lora_kernels(device, dtype, adapter_dtype, rank)


def _only_adapter(layer: Any, x: Any) -> Adapter | None:
    """The layer's one active adapter, if its work may be done without calling it."""
    code = member(layer, layers.CODE)
    if code is None or not guards.can_bypass(layer):
        return None
    adapters = layers.adapters_for(layer, code, x)
    return adapters[0] if not isinstance(adapters, str) and len(adapters) == 1 else None


def project_together(x: Any, *modules: Any) -> list[Tensor | None]:
    """For each module its result, or None if it is still to be called."""
    results: list[Tensor | None] = [None] * len(modules)
    adapted = []
    for at, module in enumerate(modules):
        adapter = _only_adapter(module, x)
        if adapter is not None:
            adapted.append((at, adapter))
        elif member(module, layers.CODE):
            break  # Its dropout has to draw before that of the later ones.
    for first in range(0, len(adapted), len(SUFFIXES)):
        group = adapted[first : first + len(SUFFIXES)]
        projections = [layers.with_base(modules[at], adapter, x) for at, adapter in group]
        for (at, _), result in zip(group, project(x, projections), strict=True):
            results[at] = result
    return results


def take(results: list[Tensor | None], at: int, module: Any, x: Any) -> Any:
    """`module(x)`. The list lets go of a result, so that it lives no longer than in stock code."""
    result, results[at] = results[at], None
    return module(x) if result is None else result


def _whole_mlp(x: Any, modules: tuple[Any, ...]) -> list[Adapter] | None:
    """The adapters with their weights, if all three projections have a plain one."""
    found = []
    for module in modules:
        adapter = _only_adapter(module, x)
        adapter = None if adapter is None else layers.with_weight(module, adapter, x)
        if adapter is None:
            return None
        found.append(adapter)
    projections, dtype = [adapter.projection for adapter in found], product_dtype(x)
    gate, up, down = [each.lora_b.shape for each in projections]
    of_adapters = dtype if autocasting(x) else adapter_dtype(x, False, projections)
    rank = max([operator.index(shape[1]) for shape in (gate, up, down)])
    return (
        found if gate[0] == up[0] and _mlp_is_faster(x.device, dtype, of_adapters, rank) else None
    )


def gated_mlp(form: gated.ActivationForm, code: str, activation: Any, x: Any, *modules: Any) -> Any:
    """`down(activation(gate(x)) * up(x))`, for the modules gate, up and down."""
    adapters = _whole_mlp(x, modules) if form.kind in ACTIVATIONS else None
    if adapters is not None and not gated.why_not(form, activation, x, x):
        # A selective checkpoint's policy names the whole op.
        is_split = guards.compiling() and traces_plain_checkpoint()
        run = split_mlp.gated_mlp if is_split else mlp.gated_mlp
        return run(x, [layers.for_op(adapter, x) for adapter in adapters], form.kind)
    gate, up, down = modules
    results = project_together(x, gate, up)
    return gated.projected_product(
        form,
        code,
        down,
        activation=activation,
        gate=take(results, 0, gate, x),
        up=take(results, 1, up, x),
    )
