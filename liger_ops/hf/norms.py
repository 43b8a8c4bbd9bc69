"""Recognises norm modules by probing them, and fuses a residual sum into the norm that follows.

Under torch.compile these are left to Inductor. Inside a step its norms measure as fast, since it
fuses into them the sums of the gradients from several projections, and they take less host time.
The exception is a number of tokens that depends on data, for which it plans reductions poorly.
"""

import ast
import copy
import itertools
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_library_defs import layer_norm, rms_norm
from torch_library_defs.core.precision import autocasting
from torch_library_defs.core.torch_internals import has_data_dependent_sizes

from .. import functional
from . import guards, probe
from .classes import stock_class
from .plan import Plan
from .source import assigned_name

_FORM = "_liger_norm"


class NormForm(NamedTuple):
    """What a module computes, and the names of the attributes that it computes it from."""

    centred: bool
    eps: str
    weight: str | None
    bias: str | None
    offset: float
    casting_mode: Any = "gemma"
    # Whether the result's dtype is the op's when the input's and the weight's differ.
    mixes_dtypes: bool = True
    # The module's other plain attributes when it was probed.
    settings: probe.Settings = ()


_forms: dict[Hashable, NormForm | None] = {}


def forget_probes() -> None:
    """Like norms share a probe, but the code that they call may be replaced between patches."""
    _forms.clear()


def _as_function(module: nn.Module, names: list[str], **attributes: Any) -> Callable[..., Any]:
    """The stock forward as a function of the input and the parameters, on a copy of the module."""
    twin = object.__new__(stock_class(module))
    vars(twin).update(copy.copy(vars(module)), **attributes)

    def run(x: Tensor, *parameters: Tensor) -> Any:
        vars(twin)["_parameters"] = {
            **module._parameters,
            **dict(zip(names, parameters, strict=True)),
        }
        return type(twin).forward(twin, x)

    return run


def _reference(
    form: NormForm, eps: float, x: Tensor, weight: Any = None, bias: Any = None
) -> Tensor:
    if form.centred:
        return layer_norm.reference(x, weight, bias, eps)
    return rms_norm.reference(x, weight, eps, form.offset, form.casting_mode)


def _matches(module: nn.Module, form: NormForm, names: list[str], width: int) -> bool:
    parameters = [probe.sample(width) for _ in names]
    eps = getattr(module, form.eps)
    # Small inputs show eps, large ones clamps, and three ranks a norm over other dimensions.
    trials = [((2, 3), 1.0, eps), ((3,), eps**0.5, eps), ((1, 2, 3), 1e4, eps), ((2, 3), 0.1, 0.03)]
    for training, (leading, size, value) in itertools.product((True, False), trials):
        stock = _as_function(module, names, training=training, **{form.eps: value})
        x = (probe.sample(*leading, width) + 0.5) * size
        if not probe.agree(stock, partial(_reference, form, value), x, *parameters):
            return False
    # Large parameters show a clamp on the result.
    large = [parameter * 1e4 for parameter in parameters]
    x = probe.sample(2, 3, width)
    return probe.agree(_as_function(module, names), partial(_reference, form, eps), x, *large)


def _with_rounding(
    module: nn.Module, form: NormForm, names: list[str], width: int
) -> NormForm | None:
    stock, eps = _as_function(module, names), getattr(module, form.eps)
    inputs = [probe.sample(1024 // width + 1, width), *(probe.sample(width) for _ in names)]
    narrow = [tensor.bfloat16() for tensor in inputs]
    result = probe.attempt(stock, *narrow)
    if result is None or result[0].dtype != torch.bfloat16:
        return None
    form = max(
        (form._replace(casting_mode=mode) for mode in ("gemma", "llama")),
        key=lambda form: int((_reference(form, eps, *narrow) == result[0]).sum()),
    )
    for mixed in ([narrow[0], *inputs[1:]], [inputs[0], *narrow[1:]]):
        found = probe.attempt(stock, *mixed)
        if found is None or found[0].dtype != _reference(form, eps, *mixed).dtype:
            return form._replace(mixes_dtypes=False)
    return form


def _probe(module: nn.Module, parameters: dict[str, Tensor]) -> NormForm | None:
    epsilons = [k for k, v in vars(module).items() if type(v) is float and 0 < v <= 0.01]
    shape = next((x.shape for x in parameters.values()), vars(module).get("normalized_shape"))
    width = shape[-1] if isinstance(shape, tuple) else 24
    for eps, names in itertools.product(epsilons, map(list, itertools.permutations(parameters))):
        weight, bias = [*names, None, None][:2]
        for centred, offset in ((False, 0.0), (False, 1.0), (True, 0.0)):
            form = NormForm(
                centred, eps, weight, bias, offset, settings=probe.settings(module, eps)
            )
            if (centred or bias is None) and _matches(module, form, names, width):
                return _with_rounding(module, form, names, width)
    return None


def recognise(module: Any) -> NormForm | None:
    if not isinstance(module, nn.Module) or module._modules or module._buffers:
        return None
    parameters = {k: v for k, v in module._parameters.items() if v is not None}
    shapes = {tuple(tensor.shape) for tensor in parameters.values()}
    if len(parameters) > 2 or len(shapes) > 1 or any(len(s) != 1 or s == (0,) for s in shapes):
        return None
    inherited = vars(nn.Module())
    settings = {k: v for k, v in vars(module).items() if k not in inherited and k[:6] != "_liger"}
    stock = stock_class(module)
    key = (stock, stock.forward, *parameters, *shapes, repr(settings))
    if key not in _forms:
        with probe.probing():
            _forms[key] = _probe(module, dict(parameters))
    return _forms[key]


def _arguments(form: NormForm, module: nn.Module, x: Any) -> tuple[Any, ...] | None:
    """The op's arguments after x, or None if this call is one for the stock code."""
    if not probe.still_has(module, form.settings):
        return None
    weight = None if form.weight is None else getattr(module, form.weight)
    bias = None if form.bias is None else getattr(module, form.bias)
    if not (guards.ordinary(x, weight, bias) or guards.alike_sharded((x,), (weight, bias), 1)):
        return None
    if weight is not None and (
        weight.shape != x.shape[-1:] or (weight.dtype != x.dtype and not form.mixes_dtypes)
    ):
        return None
    # Autocast may make PyTorch's own norms return fp32.
    builtin = form.centred or isinstance(module, nn.RMSNorm)
    if builtin and x.element_size() == 2 and autocasting(x):
        return None
    eps = getattr(module, form.eps)
    return (weight, bias, eps) if form.centred else (weight, eps, form.offset, form.casting_mode)


def fusable_arguments(module: Any, x: Tensor) -> tuple[Any, ...] | None:
    """rms_norm's arguments after x, if a fused op may do this module's work without calling it."""
    form = getattr(type(module), _FORM, None)
    if form is None or form.centred or not guards.unobserved(module):
        return None
    return _arguments(form, module, x)


def _runs_our_norms() -> bool:
    return not guards.compiling() or has_data_dependent_sizes()


def _members(stock: Any, form: NormForm) -> dict[str, Any]:
    op: Any = functional.layer_norm if form.centred else functional.rms_norm

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and _runs_our_norms():
            arguments = _arguments(form, self, args[0])
            if arguments is not None:
                return op(args[0], *arguments)
        return stock.forward(self, *args, **kwargs)

    return {"forward": forward, _FORM: form}


def add_then_norm(norm: nn.Module, first: Any, second: Any) -> tuple[Any, Any]:
    supported = guards.ordinary(first, second) or guards.alike_sharded((first, second), (), 1)
    if _runs_our_norms() and supported and first.shape == second.shape:
        wider = first if first.element_size() >= second.element_size() else second
        arguments = fusable_arguments(norm, wider)
        if arguments is not None:
            return functional.fused_add_rms_norm(first, second, *arguments)
    total = first + second
    return norm(total), total


def _fuse_sums(plan: Plan) -> None:
    """`total = a + b`, then any `alias = total`, then `y = self.norm(total)`."""
    method = plan.method("forward")
    if method is None:
        return
    for block in method.blocks():
        for at, statement in enumerate(block):
            match statement:
                case ast.Assign([ast.Name(total)], ast.BinOp(first, ast.Add(), second)):
                    pass
                case _:
                    continue
            names = {total}
            for later in block[at + 1 :]:
                match later:
                    case ast.Assign([ast.Name(alias)], ast.Name(source)) if source in names:
                        names.add(alias)
                        continue
                    case ast.Assign(_, ast.Call(norm, [ast.Name(source)], []) as call) if (
                        source in names and assigned_name(later)
                    ):
                        form = recognise(method.resolve(norm))
                        if form is not None and not form.centred:
                            results = [ast.Name(name, ast.Store()) for name in ("_liger_y", total)]
                            statement.targets = [ast.Tuple([*results], ast.Store())]
                            method.replace(call, ast.Name("_liger_y", ast.Load()))
                            method.replace(
                                statement.value, method.call(add_then_norm, norm, first, second)
                            )
                            plan.replaced("norms", f"fused_add_rms_norm for {ast.unparse(norm)}")
                break


def add_to(plan: Plan) -> None:
    form = recognise(plan.module)
    if form is not None:
        plan.add_members(form, partial(_members, plan.stock, form))
        plan.replaced("norms", "layer_norm" if form.centred else "rms_norm")
    elif isinstance(plan.module, nn.RMSNorm) and plan.module.eps is None:
        plan.left("norms", "its eps is None, which follows the input's dtype")
    elif plan.stock.__name__.endswith(("Norm", "NormGated")):
        plan.left("norms", "it is not rms_norm or layer_norm over the last dimension")
    else:
        _fuse_sums(plan)
