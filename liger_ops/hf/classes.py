"""Swaps an instance's class for a subclass of the same name, and back.

Bound methods set on the instance would be simpler, but they break pickling, and torch.compile does
not notice them. A subclass leaves parameters, `state_dict` keys and other instances alone.
"""

from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any

from torch import nn

# In the instance's __dict__, as plain data: it is pickled, and its coming and going is what makes
# torch.compile drop a graph of the other class.
STATE = "_liger_patch"
# Beside it, what a patched instance needs at run time. It is not pickled.
RUN_TIME = "_liger_run_time"
_STOCK = "_liger_stock"

_subclasses: dict[Hashable, type] = {}


def _without_patch(cls: type) -> type:
    if _STOCK in vars(cls):
        return vars(cls)[_STOCK]
    if not hasattr(cls, _STOCK):
        return cls
    # Something, such as FSDP, has since put a subclass of its own on top.
    key = (cls, "unpatched")
    if key not in _subclasses:
        members = {k: v for k, v in vars(cls).items() if k not in ("__dict__", "__weakref__")}
        _subclasses[key] = type(cls.__name__, tuple(map(_without_patch, cls.__bases__)), members)
    return _subclasses[key]


def stock_class(module: nn.Module) -> Any:
    return _without_patch(type(module))


def patched_class(
    stock: type, key: Hashable, members: Callable[[], dict[str, Any]], mixin: type | None = None
) -> type:
    """`mixin` goes behind `stock`, where `super()` finds it, unless it derives from `stock`."""
    if (stock, key) not in _subclasses:
        bases = (
            (stock,) if mixin is None else (mixin,) if issubclass(mixin, stock) else (stock, mixin)
        )
        # transformers keys tables on a class's printed name.
        names = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
        namespace = {**names, _STOCK: stock, "__reduce_ex__": _reduce, **members()}
        _subclasses[stock, key] = type(stock)(stock.__name__, bases, namespace)  # type: ignore[misc]
    return _subclasses[stock, key]


def set_class(
    module: nn.Module, cls: type, state: dict[str, Any] | None, run_time: Any = None
) -> None:
    module.__class__ = cls
    attributes = vars(module)
    for name, value in ((STATE, state), (RUN_TIME, run_time)):
        attributes.pop(name, None)
        if value is not None:
            attributes[name] = value
    # Accelerate's hooks keep the method that they wrapped, and leave it behind when removed.
    for name in ("_old_forward", "forward"):
        bound = attributes.get(name)
        if isinstance(bound, MethodType) and bound.__self__ is module and is_own(bound, cls):
            attributes[name] = MethodType(cls.forward, module)  # type: ignore[attr-defined]


def is_own(bound: Any, cls: type) -> bool:
    """Whether a bound method is just the class's `forward`, patched or not."""
    function = getattr(bound, "__func__", None)
    stock: Any = _without_patch(cls)
    patched = (
        getattr(sub, "forward", None) for sub in _subclasses.values() if issubclass(sub, stock)
    )
    return function is stock.forward or any(function is forward for forward in patched)


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    from .patching import revive

    state = {name: value for name, value in module.__getstate__().items() if name != RUN_TIME}
    return revive, (stock_class(module),), state
