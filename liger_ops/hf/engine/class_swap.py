"""Swaps an instance's class for a subclass of the same name, and back.

Bound methods set on the instance would be simpler, but they break pickling, and torch.compile does
not notice them. A subclass leaves parameters, `state_dict` keys and other instances alone.
"""

from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any

from torch import nn

# The instance attribute that holds the options of the patch, as plain data that is pickled. Adding
# or removing it also makes torch.compile drop the graphs that it traced with the previous class.
STATE = "_liger_patch"
# The instance attribute that holds `Plan.runtime_state`, which is not pickled.
RUNTIME_STATE = "_liger_runtime_state"
# The class attribute that points from a patched class to the class that it was made from.
_STOCK = "_liger_stock"

_subclasses: dict[Hashable, type] = {}


def _without_patch(cls: type) -> type:
    if _STOCK in vars(cls):
        return vars(cls)[_STOCK]
    if not hasattr(cls, _STOCK):
        return cls
    # FSDP or the like has subclassed the patched class, so rebuild its subclass on the stock one.
    key = (cls, "unpatched")
    if key not in _subclasses:
        members = {k: v for k, v in vars(cls).items() if k not in ("__dict__", "__weakref__")}
        _subclasses[key] = type(cls.__name__, tuple(map(_without_patch, cls.__bases__)), members)
    return _subclasses[key]


def stock_class(module: nn.Module) -> Any:
    """The class that the module would have if it had never been patched."""
    return _without_patch(type(module))


def patched_class(
    stock: type, key: Hashable, members: Callable[[], dict[str, Any]], mixin: type | None = None
) -> type:
    """The subclass of `stock` that has `members()`. It is made once for each key.

    `mixin` follows `stock` among the bases, where the stock class's `super()` calls reach it. A
    mixin that itself derives from `stock` is the only base.
    """
    if (stock, key) not in _subclasses:
        bases = (
            (stock,) if mixin is None else (mixin,) if issubclass(mixin, stock) else (stock, mixin)
        )
        # transformers looks classes up by their printed name, so that must not change.
        names = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
        namespace = {**names, _STOCK: stock, **members()}
        _subclasses[stock, key] = type(stock)(stock.__name__, bases, namespace)  # type: ignore[misc]
    return _subclasses[stock, key]


def set_class(
    module: nn.Module, cls: type, state: dict[str, Any] | None, runtime_state: Any = None
) -> None:
    module.__class__ = cls
    attributes = vars(module)
    for name, value in ((STATE, state), (RUNTIME_STATE, runtime_state)):
        attributes.pop(name, None)
        if value is not None:
            attributes[name] = value
    # Accelerate's hooks keep the bound method that they wrapped, and leave it on the instance when
    # they are removed. It has to follow the class.
    for name in ("_old_forward", "forward"):
        bound = attributes.get(name)
        is_bound_here = isinstance(bound, MethodType) and bound.__self__ is module
        if is_bound_here and is_class_forward(bound, cls):
            attributes[name] = MethodType(cls.forward, module)  # type: ignore[attr-defined]


def is_class_forward(bound: Any, cls: type) -> bool:
    """Whether a bound method is just the class's `forward`, patched or not."""
    function = getattr(bound, "__func__", None)
    stock: Any = _without_patch(cls)
    patched = (
        getattr(sub, "forward", None) for sub in _subclasses.values() if issubclass(sub, stock)
    )
    return function is stock.forward or any(function is forward for forward in patched)
