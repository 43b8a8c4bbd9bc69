"""Recognises norm modules by probing them, and finds the residual sums that feed an RMS norm."""

import ast
import inspect
import itertools
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_library_defs import layer_norm, rms_norm
from torch_library_defs.core.torch_internals import (
    own_buffers,
    own_modules,
    own_parameters,
    set_own_parameters,
)

from ...engine import bindings, probe
from ...engine.class_swap import stock_class
from ...engine.guards import Settings
from ...engine.plan import Plan
from ...engine.source import Method, assigned_name, load
from ...engine.weights import full_shape, own_weights
from .runtime import NormForm, add_then_norm, norm_members

# The width of the probe's input for a norm that has no shape of its own.
_DEFAULT_WIDTH = 24
# The variable that carries a fused norm's result from the sum to where the norm was called.
_NORMED = "_liger_normed"

# Norms with equal code, shapes and settings share a probe.
_forms: dict[Hashable, NormForm | None] = {}


def _as_function(module: nn.Module, names: list[str], **attributes: Any) -> Callable[..., Any]:
    """The stock forward as a function of the input and the weights, on a copy of the module."""
    copied = object.__new__(stock_class(module))
    vars(copied).update(vars(module), **attributes)

    def run(x: Tensor, *weights: Tensor) -> Any:
        given = dict(zip(names, weights, strict=True))
        vars(copied).update(given)
        set_own_parameters(copied, {**dict(own_parameters(module).items()), **given})
        return type(copied).forward(copied, x)

    return run


def _reference(
    form: NormForm, eps: float, x: Tensor, weight: Any = None, bias: Any = None
) -> Tensor:
    if form.is_layer_norm:
        return layer_norm.reference(x, weight, bias, eps)
    return rms_norm.reference(x, weight, eps, form.offset, form.casting_mode)


def _matches(module: nn.Module, form: NormForm, names: list[str], width: int) -> bool:
    parameters = [probe.sample(width) for _ in names]
    own_eps = getattr(module, form.eps_name)
    # The three ranks expose a norm over some other dimension.
    trials = [
        ((2, 3), 1.0, own_eps),
        ((3,), own_eps**0.5, own_eps),  # Small inputs show where eps is added.
        ((1, 2, 3), 1e4, own_eps),  # Large inputs expose a clamp.
        ((2, 3), 0.1, 0.03),  # Another eps shows that the attribute is really read.
    ]
    for training, (leading, size, eps) in itertools.product((True, False), trials):
        stock = _as_function(module, names, training=training, **{form.eps_name: eps})
        x = (probe.sample(*leading, width) + 0.5) * size
        if not probe.agree(stock, partial(_reference, form, eps), x, *parameters):
            return False
    # Large parameters expose a clamp on the result.
    large = [parameter * 1e4 for parameter in parameters]
    x = probe.sample(2, 3, width)
    return probe.agree(_as_function(module, names), partial(_reference, form, own_eps), x, *large)


def _with_rounding(
    module: nn.Module, form: NormForm, names: list[str], width: int
) -> NormForm | None:
    """Completes the form with how the module rounds in bf16, and how it treats mixed dtypes."""
    stock, eps = _as_function(module, names), getattr(module, form.eps_name)
    x, parameters = probe.sample(1024 // width + 1, width), [probe.sample(width) for _ in names]
    bf16_x, bf16_parameters = x.bfloat16(), [parameter.bfloat16() for parameter in parameters]
    result = probe.attempt(stock, bf16_x, *bf16_parameters)
    if result is None or result[0].dtype != torch.bfloat16:
        return None

    def equal_elements(candidate: NormForm) -> int:
        return int((_reference(candidate, eps, bf16_x, *bf16_parameters) == result[0]).sum())

    form = max((form._replace(casting_mode=m) for m in ("gemma", "llama")), key=equal_elements)
    for mixed in ([bf16_x, *parameters], [x, *bf16_parameters]):
        found = probe.attempt(stock, *mixed)
        if found is None or found[0].dtype != _reference(form, eps, *mixed).dtype:
            return form._replace(mixes_dtypes=False)
    return form


def _probe(
    module: nn.Module, weights: list[str], width: int, settings: Settings, code: str
) -> NormForm | None:
    """Tries each small float attribute as eps, and each weight as the weight or the bias."""
    eps_names = [name for name, value in settings if type(value) is float and 0 < value <= 0.01]
    orders = map(list, itertools.permutations(weights))
    for eps_name, names in itertools.product(eps_names, orders):
        weight_name, bias_name, *_ = *names, None, None
        others = tuple(setting for setting in settings if setting[0] != eps_name)
        for is_layer_norm, offset in ((False, 0.0), (False, 1.0), (True, 0.0)):
            form = NormForm(is_layer_norm, eps_name, weight_name, bias_name, offset, code, others)
            if (is_layer_norm or bias_name is None) and _matches(module, form, names, width):
                return _with_rounding(module, form, names, width)
    return None


def _takes_more_inputs(stock: Any) -> bool:
    _, *parameters = inspect.signature(stock.forward).parameters.values()
    return sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters) > 1


def _recognise(module: Any) -> NormForm | None:
    if not isinstance(module, nn.Module) or own_modules(module) or own_buffers(module):
        return None
    weights = own_weights(module)
    shapes = {full_shape(module, name, tensor) for name, tensor in weights.items()}
    if len(weights) > 2 or len(shapes) > 1 or any(len(s) != 1 or s == (0,) for s in shapes):
        return None
    stock = stock_class(module)
    # A norm that can be given more, such as a gate, is likely to be given it.
    if _takes_more_inputs(stock):
        return None
    code = bindings.reach(stock)
    settings = probe.settings_of(module, stock, code, *weights)
    if settings is None:
        return None
    shape = next(iter(shapes), vars(module).get("normalized_shape"))
    width = shape[-1] if isinstance(shape, tuple) else _DEFAULT_WIDTH
    key = (stock, code.key, *weights, width, settings)
    if key not in _forms:
        with probe.probing():
            _forms[key] = _probe(module, list(weights), width, settings, code.key)
    return _forms[key]


def is_rms_norm(module: Any) -> bool:
    form = _recognise(module)
    return form is not None and not form.is_layer_norm


def _norm_call_after(method: Method, total: str, following: list[ast.stmt]) -> ast.Call | None:
    """The call in `y = self.norm(total)`, if only statements like `alias = total` precede it."""
    aliases = {total}
    for statement in following:
        match statement:
            case ast.Assign([ast.Name(alias)], ast.Name(source)) if source in aliases:
                aliases.add(alias)
            case ast.Assign(_, ast.Call(norm, [ast.Name(source)], []) as call) if (
                source in aliases and assigned_name(statement)
            ):
                return call if is_rms_norm(method.resolve(norm)) else None
            case _:
                break
    return None


def _fuse_residual_sums(plan: Plan) -> None:
    """Turns `total = a + b` and the `self.norm(total)` after it into one `add_then_norm`."""
    method = plan.method("forward")
    if method is None:
        return
    for block in method.blocks():
        for index, statement in enumerate(block):
            match statement:
                case ast.Assign([ast.Name(total) as target], ast.BinOp(first, ast.Add(), second)):
                    call = _norm_call_after(method, total, block[index + 1 :])
                    if call is None:
                        continue
                    results = ast.Tuple([ast.Name(_NORMED, ast.Store()), target], ast.Store())
                    method.replace(target, results)
                    method.replace(call, load(_NORMED))
                    fused = method.call(add_then_norm, call.func, first, second)
                    method.replace(statement.value, fused)
                    plan.report_replaced(
                        "norms", f"fused_add_rms_norm for {ast.unparse(call.func)}"
                    )


def add_to(plan: Plan) -> None:
    form = _recognise(plan.module)
    if form is not None:
        plan.add_members(form, partial(norm_members, plan.stock, form))
        plan.report_replaced("norms", "layer_norm" if form.is_layer_norm else "rms_norm")
    elif isinstance(plan.module, nn.RMSNorm) and plan.module.eps is None:
        plan.report_left("norms", "its eps is None, which follows the input's dtype")
    elif plan.stock.__name__.endswith(("Norm", "NormGated")):
        reason = "it is not rms_norm or layer_norm over the last dimension"
        if _takes_more_inputs(plan.stock):
            reason = "it takes a second input, such as a gate"
        elif bindings.is_liger_kernel(plan.stock):
            reason = bindings.replaced("it", plan.stock)
        plan.report_left("norms", bindings.reach(plan.stock).changed_torch or reason)
    else:
        _fuse_residual_sums(plan)
