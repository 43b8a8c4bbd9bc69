"""Probes group norms and dynamic tanhs, whose attributes are an op's arguments as they stand."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_library_defs import dyt, group_norm
from torch_library_defs.core.torch_internals import own_modules

from ...engine import bindings, probe
from ...engine.class_swap import stock_class
from ...engine.weights import full_shape, own_weights
from .form import DirectForm
from .probe import Upcasting, copy_with

_REFERENCES: dict[str, Any] = {"group_norm": group_norm.reference, "dyt": dyt.reference}
# Large inputs and weights expose a clamp, and small inputs show where eps is added.
_SIZES = ((1.0, 1.0), (1e-3, 1.0), (30.0, 1.0), (1.0, 1e4))


def _orders(names: list[str]) -> Iterator[tuple[Any, ...]]:
    """Each choice of the weight and the bias."""
    return ((*order, None, None)[:2] for order in itertools.permutations(names))


def _group_norms(shapes: dict[str, Any], settings: Any) -> Iterator[tuple[tuple[Any, ...], int]]:
    """The names of the op's arguments, and a number of channels."""
    counts = [(name, x) for name, x in settings if type(x) is int and x > 0]
    eps_names = [name for name, x in settings if type(x) is float and x > 0]
    for (name, groups), order, eps in itertools.product(counts, _orders([*shapes]), eps_names):
        yield (name, *order, eps), next((shape[0] for shape in shapes.values()), 3 * groups)


def _dyts(shapes: dict[str, Any]) -> Iterator[tuple[tuple[Any, ...], int]]:
    for alpha in (name for name, shape in shapes.items() if shape.numel() == 1):
        others = {name: shape for name, shape in shapes.items() if name != alpha}
        for order in _orders([*others]) if len(others) <= 2 else ():
            yield (alpha, *order), next((shape.numel() for shape in others.values()), 7)


def _run(module: nn.Module, form: DirectForm, names: Any, training: bool, side: str) -> Any:
    def run(x: Tensor, *weights: Tensor) -> Any:
        copied = copy_with(module, dict(zip(names, weights, strict=True)), {"training": training})
        if side == "stock":
            return type(copied).forward(copied, x)
        arguments = (name and getattr(copied, name) for name in form.arguments)
        return _REFERENCES[form.op](x, *arguments)

    return run


def _matches(module: nn.Module, form: DirectForm, shapes: dict[str, Any], width: int) -> bool:
    others = ((2, 3), (3,), (2, 3, 5)) if form.op == "dyt" else ((2, 9), (2, 3, 5), (2, 2, 3, 4))
    for training, (size, of_weights), other in zip(
        itertools.cycle((True, False)), _SIZES * 2, itertools.cycle(others)
    ):
        x = (probe.sample(*other, width) + 0.5) * size
        x = x if form.op == "dyt" else x.movedim(-1, 1).contiguous()
        weights = [probe.sample(*s) * (of_weights if s.numel() > 1 else 1) for s in shapes.values()]
        stock, ours = map(partial(_run, module, form, shapes, training), ("stock", "ours"))
        # The gradient of a single alpha is a long sum that may nearly cancel.
        if not probe.agree(stock, ours, x.double(), *map(Tensor.double, weights), tolerance=1e-6):
            return False
    return not probe.writes_to_input(stock, x, *weights)


def _with_dtypes(
    module: nn.Module, form: DirectForm, shapes: dict[str, Any], width: int
) -> DirectForm | None:
    x = probe.sample(2, 3, width) if form.op == "dyt" else probe.sample(2, width, 3)
    narrow = [x.bfloat16(), *(probe.sample(*shape).bfloat16() for shape in shapes.values())]

    def gives(dtype: torch.dtype) -> bool:
        result = probe.attempt(_run(module, form, shapes, True, "stock"), *narrow)
        return result is not None and result[0].dtype is dtype

    with Upcasting():
        follows_autocast = gives(torch.float32)
    return form._replace(follows_autocast=follows_autocast) if gives(torch.bfloat16) else None


def find_direct_form(module: nn.Module) -> DirectForm | None:
    if own_modules(module):
        return None
    stock = stock_class(module)
    shapes = {name: full_shape(module, name, x) for name, x in own_weights(module).items()}
    if len(shapes) > 3 or any(len(shape) > 1 for shape in shapes.values()):
        return None
    code = bindings.reach(stock)
    is_group_norm = "group_norm" in code.words and len(shapes) < 3 and all(shapes.values())
    if not (is_group_norm or "tanh" in code.words) or code.may_communicate:
        return None
    settings = probe.settings_of(module, stock, code, *shapes)
    if settings is None or probe.unchecked(module, code, settings, *shapes):
        return None
    op = "group_norm" if is_group_norm else "dyt"
    with probe.probing():
        for arguments, width in _group_norms(shapes, settings) if is_group_norm else _dyts(shapes):
            form = DirectForm(op, arguments, code.key, settings)
            if _matches(module, form, shapes, width):
                return _with_dtypes(module, form, shapes, width)
    return None
