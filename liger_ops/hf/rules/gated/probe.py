"""Finds which activation, if any, a module, a function or a fragment of a method computes."""

import inspect
import itertools
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from torch_library_defs.core.torch_internals import own_buffers, own_modules, own_parameters
from torch_library_defs.gated import clamped_reference, relu_squared_reference

from ...engine import bindings, guards, probe
from ...engine.class_swap import stock_class
from .runtime import ACTIVATIONS, RELU_SQUARED, ActivationForm, FragmentForm

# Large inputs expose a clamp.
_SIZES = (2, 30, 1e4)


def describe(activation: Any) -> ActivationForm | None:
    """A form with no kind. None if it has state, or code that cannot be checked in each call."""
    is_module = isinstance(activation, nn.Module)
    probed = stock_class(activation) if is_module else activation
    code = bindings.reach(probed)
    settings: guards.Settings | None = () if code.is_pure else None
    if is_module:
        holds_state = any(own(activation) for own in (own_modules, own_parameters, own_buffers))
        if holds_state or getattr(activation, "inplace", False):
            return None
        settings = probe.settings_of(activation, probed, code)
    # Running a method could change the object that it is bound to.
    if settings is None or inspect.ismethod(activation):
        return None
    return ActivationForm(None, probed, code.key, settings)


def _as_function(activation: Any, training: bool) -> Any:
    if not isinstance(activation, nn.Module):
        return activation
    copied = object.__new__(stock_class(activation))
    vars(copied).update(vars(activation), training=training)
    return partial(type(copied).forward, copied)


def _agrees(functions: list[Any], ours: Callable[..., Any]) -> bool:
    shapes = itertools.cycle([(2, 3, 16), (5, 24)])
    for function, size in itertools.product(functions, _SIZES):
        x = probe.sample(*next(shapes), dtype=torch.float64) * size
        if not probe.agree(function, ours, x, tolerance=1e-8):
            return False
    return not any(probe.writes_to_input(function, x) for function in functions)


def recognise(activation: Any) -> ActivationForm | None:
    form = describe(activation)
    if form is None:
        return None
    functions = [_as_function(activation, training) for training in (True, False)]
    with probe.probing():
        for kind, ours in {**ACTIVATIONS, RELU_SQUARED: relu_squared_reference}.items():
            if _agrees(functions, ours):
                return form._replace(kind=kind)
    return None


def _on_stand_ins(form: FragmentForm, module: nn.Module) -> list[Any]:
    """The fragment as functions of x, which call no hooks."""
    functions = []
    for training in (True, False):
        parts = {name: _as_function(getattr(module, name), training) for name, _ in form.parts}
        functions.append(partial(form.function, SimpleNamespace(**dict(form.settings), **parts)))
    return functions


def is_relu_squared(form: FragmentForm, module: nn.Module) -> bool:
    with probe.probing():
        return _agrees(_on_stand_ins(form, module), relu_squared_reference)


def _clamped(options: Any, x: torch.Tensor) -> torch.Tensor:
    return clamped_reference(x, *options)


def find_clamp(form: FragmentForm, module: nn.Module, numbers: list[Any]) -> Any:
    """The options of `clamped_swiglu` that fit. Any of the numbers may be its alpha or limit."""
    numbers = [float(x) for x in numbers if type(x) in (int, float) and 0 < x < float("inf")]
    alphas, limits = dict.fromkeys([1.0, *numbers]), dict.fromkeys([None, *numbers])
    functions = _on_stand_ins(form, module)
    with probe.probing():
        x = probe.sample(4, 16, dtype=torch.float64) * 8
        expected = probe.attempt(functions[0], x.clone())
        for options in itertools.product(alphas, limits, (0.0, 1.0), (False, True)):
            ours = partial(_clamped, options)
            if probe.same_results(expected, [ours(x)]) and _agrees(functions, ours):
                return options
    return None
