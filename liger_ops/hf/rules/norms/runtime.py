"""The `forward` of a patched norm, and the fused residual sum.

Under torch.compile, norms are left to Inductor. Its kernels are slower than ours, but it fuses into
them the sum of the gradients from several projections, and they take less host time. Ours win where
the token count depends on data, and in compiled layers whose host time CUDA graphs can take away.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_ops import functional
from torch_library_defs.core.precision import autocasting
from torch_library_defs.core.torch_internals import constant_while_tracing, has_data_dependent_sizes

from ...engine import bindings, fallback, guards
from ...engine.class_swap import EDITS, member
from ..cuda_graphs.backend import traces_for_replay
from .form import DirectForm, GateForm, NormForm, NormOps, eps_of, normalize

# The member of a norm's edits that holds its form.
_FORM = "_liger_norm"
_MORE_ARGUMENTS = "a norm has more than one plain argument; pass norms=False"
_OTHER_DTYPE = "a norm's weight and input differ in dtype; give them the same one"


@cache
def _autocast_dtype(op: str, device: torch.device) -> torch.dtype:
    with torch.autocast(device.type):
        x = torch.ones(1, 1, 2, dtype=torch.get_autocast_dtype(device.type), device=device)
        return (F.rms_norm(x, (2,)) if op == "rms_norm" else F.group_norm(x, 1)).dtype


@constant_while_tracing
def _is_upcast(op: str, device: torch.device) -> bool:
    """Whether autocast runs PyTorch's op in fp32, which depends on the device and the release."""
    return _autocast_dtype(op, device) is torch.float32


def _why_not_gated(form: GateForm, x: Tensor, gate: Any) -> str:
    if gate is None:
        return "" if form.is_optional else "a gated norm got no gate; pass norms=False"
    if gate.shape != x.shape:
        return "a norm's gate and input differ in shape; pass norms=False"
    if not form.keeps_single_tokens and x.dim() == 3 and x.shape[1] == 1:
        return "a gated norm reshapes sequences of one token; pass norms=False"
    return ""


def _operands(form: NormForm, module: Any, x: Any, gate: Any = None) -> tuple[Any, ...] | str:
    """The weight, the bias and eps, or the reason why this call has to run the stock code."""
    if reason := guards.changed_setting(module, form.settings) or bindings.changed(form.code):
        return reason
    weight = None if form.weight_name is None else getattr(module, form.weight_name)
    bias = None if form.bias_name is None else getattr(module, form.bias_name)
    inputs = (x,) if gate is None else (x, gate)
    if not (
        guards.plain_floats(*inputs, weight, bias)
        or guards.sharded_alike(inputs, (weight, bias), x.dim() - 1 if form.channels_first else 1)
    ):
        return fallback.unsupported(*inputs, weight, bias)
    if form.channels_first and x.dim() not in form.channels_first:
        return "a norm's input does not have the rank that was probed; pass norms=False"
    if weight is not None and weight.shape != (
        x.shape[1:2] if form.channels_first else x.shape[-1:]
    ):
        return "a norm's weight is not as wide as its input; pass norms=False"
    if form.gate is not None and (reason := _why_not_gated(form.gate, x, gate)):
        return reason
    if not form.mixes_dtypes and any(t is not None and t.dtype != x.dtype for t in (weight, gate)):
        return _OTHER_DTYPE
    may_be_upcast = form.follows_autocast and x.element_size() == 2 and autocasting(x)
    if may_be_upcast and (form.is_layer_norm or _is_upcast("rms_norm", x.device)):
        return "autocast upcasts the input of PyTorch's norms; run a 16-bit model without autocast"
    eps = eps_of(form, module, x.dtype)
    if eps is None and not isinstance(form.eps, str):
        return "a norm has another eps for this dtype; pass norms=False"
    if eps is None:
        return f"{type(module).__name__}.{form.eps} has changed; call patch again"
    return weight, bias, eps


def fusable_arguments(module: Any, x: Tensor, kind: str) -> tuple[Any, ...] | None:
    """rms_norm's arguments after x, if a fused op may do this module's work without calling it."""
    form = member(module, _FORM)
    if form is None or not form.is_plain_rms_norm:
        # A norm whose class has got another forward says so itself when it is called.
        if not hasattr(type(module), EDITS):
            fallback.warn(kind, f"a norm is now a {type(module).__name__}; call patch again")
        return None
    if not guards.can_bypass(module):
        # Under hooks that place its weight, the norm is called and still runs as an op.
        if not guards.only_hooked_by(module, guards.PLACING_HOOKS):
            fallback.warn(kind, fallback.hooked("a norm", module))
        return None
    operands = _operands(form, module, x)
    if isinstance(operands, str):
        return None
    weight, _, eps = operands
    return weight, eps, form.offset, form.casting_mode


def _prefers_op() -> bool:
    return not guards.compiling() or traces_for_replay() or has_data_dependent_sizes()


def _inputs(form: NormForm, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """x and the gate, or None if the call has other arguments."""
    if form.gate is None:
        return (args[0], None) if len(args) == 1 and not kwargs else None
    by_keyword = form.gate.parameters[len(args) :]
    if len(args) > 2 or any(name not in by_keyword for name in kwargs):
        return None
    x, gate = [*args, *[kwargs.get(name) for name in by_keyword]][:2]
    return None if x is None else (x, gate)


def _run_op(form: NormForm, x: Tensor, gate: Any, weight: Any, bias: Any, eps: float) -> Tensor:
    ops = NormOps(functional.rms_norm, functional.layer_norm, functional.gated_rms_norm)
    return normalize(form, ops, eps, x, gate, weight, bias)


def norm_members(stock: Any, form: NormForm) -> dict[str, Any]:
    """The members of a norm's edits."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _prefers_op():
            inputs = _inputs(form, args, kwargs)
            operands = _MORE_ARGUMENTS if inputs is None else _operands(form, self, *inputs)
            if not isinstance(operands, str):
                return _run_op(form, *inputs, *operands)
            fallback.warn("norms", operands)
        return stock.forward(self, *args, **kwargs)

    return {"forward": forward, _FORM: form}


def call_norm(form: NormForm, probed: Any, function: Any, x: Any) -> Any:
    """`function(x)`, for a function that is a norm."""
    if _prefers_op():
        operands: Any = "a norm's function has been replaced; call patch again"
        if function is probed:
            operands = _operands(form, None, x)
        if not isinstance(operands, str):
            return _run_op(form, x, None, *operands)
        fallback.warn("norms", operands)
    return function(x)


def _run_direct(form: DirectForm, module: nn.Module, x: Any) -> Tensor | str:
    """The op's result, or the reason why this call has to run the stock code."""
    if reason := guards.changed_setting(module, form.settings) or bindings.changed(form.code):
        return reason
    arguments: list[Any] = [name and getattr(module, name) for name in form.arguments]
    weights = [each for each in arguments if isinstance(each, Tensor)]
    if reason := fallback.unsupported(x, *weights):
        return reason
    if form.op == "group_norm":
        may_be_upcast = form.follows_autocast and x.element_size() == 2 and autocasting(x)
        is_upcast = may_be_upcast and _is_upcast(form.op, x.device)
        return functional.group_norm(x.float() if is_upcast else x, *arguments)
    if any(weight.shape != x.shape[-1:] for weight in weights[1:]):
        return "a norm's weight is not as wide as its input; pass norms=False"
    # The op keeps x's dtype, where the stock code may promote it.
    if any(torch.promote_types(weight.dtype, x.dtype) != x.dtype for weight in weights):
        return _OTHER_DTYPE
    return functional.dyt(x, *arguments)


def direct_members(stock: Any, form: DirectForm) -> dict[str, Any]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _prefers_op():
            is_plain = len(args) == 1 and not kwargs
            result = _run_direct(form, self, args[0]) if is_plain else _MORE_ARGUMENTS
            if not isinstance(result, str):
                return result
            fallback.warn("norms", result)
        return stock.forward(self, *args, **kwargs)

    return {"forward": forward}


def add_then_norm(norm: nn.Module, first: Any, second: Any) -> tuple[Any, Any]:
    """Returns `norm(first + second)` and the sum."""
    supported = guards.plain_floats(first, second) or guards.sharded_alike((first, second), (), 1)
    if _prefers_op() and supported and first.shape == second.shape:
        wider = first if first.element_size() >= second.element_size() else second
        arguments = fusable_arguments(norm, wider, "norms")
        if arguments is not None:
            return functional.fused_add_rms_norm(first, second, *arguments)
    total = first + second
    return norm(total), total
