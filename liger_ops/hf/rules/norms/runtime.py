"""The `forward` of a patched norm, and the fused residual sum.

Under torch.compile, norms are left to Inductor. Within a training step its norms measure as fast as
ours, because it fuses into them the sum of the gradients from several projections, and they take
less host time. The exception is a token count that depends on data, for which Inductor plans
reductions poorly.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from liger_ops import functional
from torch_library_defs.core.precision import autocasting
from torch_library_defs.core.torch_internals import has_data_dependent_sizes

from ...engine import guards

# The attribute of a patched norm's class that holds its form.
_FORM = "_liger_norm"


class NormForm(NamedTuple):
    """What a norm module computes, and the names of the attributes that it computes it from."""

    is_layer_norm: bool
    eps_name: str
    weight_name: str | None
    bias_name: str | None
    offset: float
    casting_mode: Any = "gemma"
    # Whether the module returns the same dtype as the op when the input's and the weight's differ.
    mixes_dtypes: bool = True
    # The module's other plain attributes when it was probed.
    settings: guards.Settings = ()


def _op_arguments(form: NormForm, module: nn.Module, x: Any) -> tuple[Any, ...] | None:
    """The op's arguments after x, or None if this call has to run the stock code."""
    if not guards.settings_unchanged(module, form.settings):
        return None
    weight = None if form.weight_name is None else getattr(module, form.weight_name)
    bias = None if form.bias_name is None else getattr(module, form.bias_name)
    if not (guards.plain_floats(x, weight, bias) or guards.sharded_alike((x,), (weight, bias), 1)):
        return None
    if weight is not None and (
        weight.shape != x.shape[-1:] or (weight.dtype != x.dtype and not form.mixes_dtypes)
    ):
        return None
    # Autocast may make PyTorch's own norms return fp32.
    builtin = form.is_layer_norm or isinstance(module, nn.RMSNorm)
    if builtin and x.element_size() == 2 and autocasting(x):
        return None
    eps = getattr(module, form.eps_name)
    if form.is_layer_norm:
        return weight, bias, eps
    return weight, eps, form.offset, form.casting_mode


def fusable_arguments(module: Any, x: Tensor) -> tuple[Any, ...] | None:
    """rms_norm's arguments after x, if a fused op may do this module's work without calling it."""
    form = getattr(type(module), _FORM, None)
    if form is None or form.is_layer_norm or not guards.can_bypass(module):
        return None
    return _op_arguments(form, module, x)


def _prefers_op() -> bool:
    return not guards.compiling() or has_data_dependent_sizes()


def norm_members(stock: Any, form: NormForm) -> dict[str, Any]:
    """The members of a norm's patched class."""
    op: Any = functional.layer_norm if form.is_layer_norm else functional.rms_norm

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and _prefers_op():
            (x,) = args
            arguments = _op_arguments(form, self, x)
            if arguments is not None:
                return op(x, *arguments)
        return stock.forward(self, *args, **kwargs)

    return {"forward": forward, _FORM: form}


def add_then_norm(norm: nn.Module, first: Any, second: Any) -> tuple[Any, Any]:
    """Returns `norm(first + second)` and the sum."""
    supported = guards.plain_floats(first, second) or guards.sharded_alike((first, second), (), 1)
    if _prefers_op() and supported and first.shape == second.shape:
        wider = first if first.element_size() >= second.element_size() else second
        arguments = fusable_arguments(norm, wider)
        if arguments is not None:
            return functional.fused_add_rms_norm(first, second, *arguments)
    total = first + second
    return norm(total), total
