"""Swaps an instance's class for a subclass of the same name, and back.

Bound methods set on the instance would be simpler, but they break pickling, and torch.compile does
not notice them. A subclass leaves parameters, `state_dict` keys and other instances alone.

Each stock class has just one patched class, because FSDP's policies find one layer by its class
name and then look for others of that class. Its methods run each instance's own `Edits`.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from torch_library_defs.core.torch_internals import constant_while_tracing

from . import bindings, fallback, parallel

# The instance attribute that holds the options of the patch, as plain data that is pickled. Adding
# or removing it also makes torch.compile drop the graphs that it traced with the previous class.
STATE = "_liger_patch"
# The instance attributes that hold `Plan.runtime_state` and the `Edits`. Neither is pickled.
RUNTIME_STATE, EDITS = "_liger_runtime_state", "_liger_edits"
# The methods that an edit can replace. transformers' experts compute their gate in the second.
EDITABLE = ("forward", "_apply_gate")
# The class attributes that hold the stock class, and the `forward` that the class was made with.
_STOCK, _FORWARD = "_liger_stock", "_liger_forward"
# The attribute under which a patched class's method holds itself. `functools.wraps` copies it.
_DISPATCHER = "_liger_dispatcher"

# The classes and the edits made so far.
_subclasses: dict[Hashable, Any] = {}


class Edits:
    """The methods and markers of a patched instance. Instances that are alike share one."""

    def __init__(
        self, members: dict[str, Any], originals: dict[str, Any], kinds: str | None = None
    ) -> None:
        self.members = members
        # The stock methods that the members were made from.
        self.originals = originals
        # The kinds under which the report lists the module, in words.
        self.kinds = kinds

    def __reduce__(self) -> tuple[Any, ...]:
        """Only an instance whose class was swapped once more by other code gets here."""
        return Edits, ({}, {})


NO_EDITS = Edits({}, {})


def shared_edits(
    stock: type, key: Hashable, members: Callable[[], dict[str, Any]], kinds: str | None = None
) -> Edits:
    """The edits that hold `members()`, made once for each key and each version of the class."""
    originals = {name: getattr(stock, name) for name in EDITABLE if hasattr(stock, name)}
    key = (stock, key, kinds, *map(id, originals.values()))
    if key not in _subclasses:
        _subclasses[key] = Edits(members(), originals, kinds)
    return _subclasses[key]


def member(module: Any, name: str) -> Any:
    """A member of the module's edits; None unless its class still runs the edited `forward`."""
    cls = type(module)
    if not hasattr(cls, _FORWARD) or cls.forward is not getattr(cls, _FORWARD):
        return None
    edits = getattr(module, EDITS)
    if getattr(cls, _STOCK).forward is not edits.originals.get("forward"):
        return None
    return edits.members.get(name)


@constant_while_tracing
def _why_outdated(stock: type, name: str) -> str:
    what = f"{stock.__name__}.{name}"
    return bindings.replaced(what, getattr(stock, name), "call patch again, or undo that")


def _dispatcher(stock: type, name: str) -> FunctionType:
    def dispatch(self: Any, *args: Any, **kwargs: Any) -> Any:
        current, edits = getattr(stock, name), getattr(self, EDITS, NO_EDITS)
        if name in edits.members:
            if current is edits.originals[name]:
                return edits.members[name](self, *args, **kwargs)
            if edits.kinds:
                fallback.warn(edits.kinds, _why_outdated(stock, name))
        return current(self, *args, **kwargs)

    # Dynamo stores and counts graphs by code object, so each class gets a copy of its own.
    own: Any = FunctionType(dispatch.__code__.replace(), globals(), closure=dispatch.__closure__)
    functools.update_wrapper(own, getattr(stock, name))
    # To remove its own wrapper, accelerate follows `__wrapped__` to the end. That must be here.
    own.__signature__ = inspect.signature(vars(own).pop("__wrapped__"))
    setattr(own, _DISPATCHER, own)
    return own


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """The `__reduce_ex__` of every patched class, which pickle could not find by its name."""
    state = {k: v for k, v in module.__getstate__().items() if k not in (RUNTIME_STATE, EDITS)}
    return pkgutil.resolve_name("liger_ops.hf.patching:revive"), (stock_class(module),), state


def _subclass(stock: type, members: dict[str, Any], mixin: type | None = None) -> Any:
    """A new subclass that passes for `stock`.

    `mixin` follows `stock` among the bases, where the stock class's `super()` calls reach it. A
    mixin that itself derives from `stock` is the only base.
    """
    bases = (stock,) if mixin is None else (mixin,) if issubclass(mixin, stock) else (stock, mixin)
    # transformers looks classes up by their printed name, so that must not change.
    names = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(stock)(stock.__name__, bases, {**names, _STOCK: stock, **members})  # type: ignore[misc]


def patched_class(stock: type, mixin: type | None = None) -> type:
    def note_forward(derived: Any, **options: Any) -> None:
        """transformers may wrap the `forward` that a subclass, such as FSDP's, inherits."""
        inherits = "forward" not in vars(derived)
        super(cls, derived).__init_subclass__(**options)
        if inherits:
            setattr(derived, _FORWARD, derived.forward)

    if (stock, mixin) not in _subclasses:
        members = {name: _dispatcher(stock, name) for name in EDITABLE if hasattr(stock, name)}
        cls = _subclass(stock, {**members, EDITS: NO_EDITS, "__reduce_ex__": _reduce}, mixin)
        setattr(cls, _FORWARD, cls.forward)
        cls.__init_subclass__ = classmethod(note_forward)
        _subclasses[stock, mixin] = cls
    return _subclasses[stock, mixin]


def loading_class(stock: type, set_state: Callable[..., None]) -> type[nn.Module]:
    """The class that a copy or a loaded module has until it gets its state."""
    if (stock, "loading") not in _subclasses:
        _subclasses[stock, "loading"] = _subclass(stock, {"__setstate__": set_state})
    return _subclasses[stock, "loading"]


def without_patch(cls: type) -> type:
    if _STOCK in vars(cls):
        return vars(cls)[_STOCK]
    if not hasattr(cls, _STOCK):
        return cls
    # FSDP or the like has subclassed the patched class, so rebuild its subclass on the stock one.
    key = (cls, "unpatched")
    if key not in _subclasses:
        members = {k: v for k, v in vars(cls).items() if k not in ("__dict__", "__weakref__")}
        if members.pop(_FORWARD, None) is members.get("forward"):
            members.pop("forward", None)
        _subclasses[key] = type(cls.__name__, tuple(map(without_patch, cls.__bases__)), members)
    return _subclasses[key]


def stock_class(module: nn.Module) -> Any:
    """The class that the module would have if it had never been patched."""
    return without_patch(type(module))


def state(is_in_lm_head: bool, is_compiled_layer: bool = False, **options: Any) -> dict[str, Any]:
    """The value of `STATE`. Pickles hold it, so its keys must not change."""
    return {"format": 1, "head": is_in_lm_head, "layer": is_compiled_layer, **options}


def set_class(
    module: nn.Module,
    cls: Any,
    state: dict[str, Any] | None = None,
    edits: Edits | None = None,
    runtime_state: Any = None,
) -> None:
    attributes, before = vars(module), _class_forwards(module)
    module.__class__ = cls
    for name, value in ((STATE, state), (EDITS, edits), (RUNTIME_STATE, runtime_state)):
        attributes.pop(name, None)
        if value is not None:
            attributes[name] = value
    # Accelerate keeps the method that it wraps, and leaves it on the instance when its wrapper is
    # removed. That method has to follow the class.
    for name in ("_old_forward", "_original_forward", "forward"):
        bound = attributes.get(name)
        if isinstance(bound, MethodType) and bound.__self__ is module and bound.__func__ in before:
            attributes[name] = MethodType(cls.forward, module)
    for owner, name in parallel.captured_forwards(module):
        if getattr(owner, name).__func__ in before:
            setattr(owner, name, MethodType(cls.forward, module))
    if wrapper := _autocast_wrapper(attributes.get("_old_forward", attributes.get("forward"))):
        for cell in wrapper.__closure__:
            if cell.cell_contents is wrapper.__wrapped__ and cell.cell_contents in before:
                cell.cell_contents = wrapper.__wrapped__ = cls.forward


def _class_forwards(module: nn.Module) -> list[Any]:
    """The module's `forward` with and without the patch, and before FSDP subclassed it."""
    bases = type(module).__mro__
    made = [vars(base)[_FORWARD] for base in bases if _FORWARD in vars(base)]
    return [stock_class(module).forward, *made]


def wrappers(forward: Any) -> Iterator[Any]:
    """The function, the one that it wraps, and so on."""
    while forward is not None:
        yield getattr(forward, "__func__", forward)
        forward = getattr(forward, "__wrapped__", None)


def _autocast_wrapper(forward: Any) -> Any:
    """The wrapper that `Accelerator.prepare` puts round one instance's `forward`, if it has."""
    for function in wrappers(forward):
        if bindings.module_of(function) == "torch.amp.autocast_mode":
            return function
        if not bindings.module_of(function).startswith("accelerate."):
            break
    return None


def _calls_dispatcher(forward: Any) -> bool:
    """Whether the function is, wraps or closes over the method of a patched class."""
    function = getattr(forward, "__func__", forward)
    held = [function, getattr(function, "func", None), *getattr(function, "args", ())]
    if isinstance(function, FunctionType):
        held += inspect.getclosurevars(function).nonlocals.values()
        held += function.__defaults__ or ()
    return any(hasattr(inner, _DISPATCHER) for value in held for inner in wrappers(value))


def hiding_forward(module: nn.Module) -> Any:
    """The function, if any, that runs instead of the `forward` that a patch gives the module."""
    cls, attributes = type(module), vars(module)
    if hasattr(cls, _FORWARD) and _STOCK in vars(cls) and not _calls_dispatcher(cls.forward):
        return cls.forward
    # An accelerate hook is harmless as long as what it calls, `_old_forward`, is the class's.
    own = attributes.get("_old_forward", attributes.get("forward"))
    if own is None or _calls_dispatcher(own):
        return None
    if captured := [getattr(*place).__func__ for place in parallel.captured_forwards(module)]:
        return None if set(captured) <= set(_class_forwards(module)) else own
    wrapper = _autocast_wrapper(own)
    function = wrapper.__wrapped__ if wrapper else getattr(own, "__func__", None)
    return None if function in _class_forwards(module) else own


@constant_while_tracing
def warn_if_hidden(module: nn.Module, reason: str) -> bool:
    """Warns if the report lists the module, and another `forward` runs in place of its new one."""
    kinds = vars(module).get(EDITS, NO_EDITS).kinds
    if not kinds:
        return False
    # `hiding_forward` overlooks the stock method, which a new patch would bind afresh.
    is_stock = getattr(module.forward, "__func__", None) is stock_class(module).forward
    return bool(is_stock or hiding_forward(module)) and fallback.warn(kinds, reason)


def runs_as(module: nn.Module, stock: type) -> bool:
    """Whether the module is of this class, with or without the patch."""
    cls = type(module)
    return cls is stock or (getattr(cls, _STOCK, None) is stock and not has_foreign_forward(cls))


def has_foreign_forward(cls: Any) -> bool:
    """Whether someone has given the patched class, and not the stock one, another `forward`."""
    return hasattr(cls, _FORWARD) and cls.forward is not getattr(cls, _FORWARD)
