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

from ...engine import bindings, fallback, guards
from ...engine.class_swap import EDITS, member

# The member of a norm's edits that holds its form.
_FORM = "_liger_norm"


class NormForm(NamedTuple):
    """What a norm module computes, and the names of the attributes that it computes it from."""

    is_layer_norm: bool
    eps_name: str
    weight_name: str | None
    bias_name: str | None
    offset: float
    # The key of the bindings that its code had when it was probed, and its other attributes then.
    code: str
    settings: guards.Settings
    casting_mode: Any = "gemma"
    # Whether the module returns the same dtype as the op when the input's and the weight's differ.
    mixes_dtypes: bool = True


def _op_arguments(form: NormForm, module: nn.Module, x: Any) -> tuple[Any, ...] | str:
    """The op's arguments after x, or the reason why this call has to run the stock code."""
    if reason := guards.changed_setting(module, form.settings) or bindings.changed(form.code):
        return reason
    weight = None if form.weight_name is None else getattr(module, form.weight_name)
    bias = None if form.bias_name is None else getattr(module, form.bias_name)
    if not (guards.plain_floats(x, weight, bias) or guards.sharded_alike((x,), (weight, bias), 1)):
        return fallback.unsupported(x, weight, bias)
    if weight is not None and weight.shape != x.shape[-1:]:
        return "a norm's weight is not as wide as its input; pass norms=False"
    if weight is not None and weight.dtype != x.dtype and not form.mixes_dtypes:
        return "a norm's weight and input differ in dtype; give them the same one"
    # Autocast may make PyTorch's own norms return fp32.
    builtin = form.is_layer_norm or isinstance(module, nn.RMSNorm)
    if builtin and x.element_size() == 2 and autocasting(x):
        return "autocast upcasts the input of PyTorch's norms; run a 16-bit model without autocast"
    eps = getattr(module, form.eps_name)
    if form.is_layer_norm:
        return weight, bias, eps
    return weight, eps, form.offset, form.casting_mode


def fusable_arguments(module: Any, x: Tensor, kind: str) -> tuple[Any, ...] | None:
    """rms_norm's arguments after x, if a fused op may do this module's work without calling it."""
    form = member(module, _FORM)
    if form is None or form.is_layer_norm:
        # A norm whose class has got another forward says so itself when it is called.
        if not hasattr(type(module), EDITS):
            fallback.warn(kind, f"a norm is now a {type(module).__name__}; call patch again")
        return None
    if not guards.can_bypass(module):
        # Under hooks that place its weight, the norm is called and still runs as an op.
        if not guards.only_hooked_by(module, guards.PLACING_HOOKS):
            fallback.warn(kind, fallback.hooked("a norm", module))
        return None
    arguments = _op_arguments(form, module, x)
    return None if isinstance(arguments, str) else arguments


def _prefers_op() -> bool:
    return not guards.compiling() or has_data_dependent_sizes()


def norm_members(stock: Any, form: NormForm) -> dict[str, Any]:
    """The members of a norm's edits."""
    op: Any = functional.layer_norm if form.is_layer_norm else functional.rms_norm

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _prefers_op():
            arguments: Any = "a norm has more than one plain argument; pass norms=False"
            if len(args) == 1 and not kwargs:
                arguments = _op_arguments(form, self, args[0])
            if not isinstance(arguments, str):
                return op(args[0], *arguments)
            fallback.warn("norms", arguments)
        return stock.forward(self, *args, **kwargs)

    return {"forward": forward, _FORM: form}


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
