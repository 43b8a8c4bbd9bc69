"""The names that some code looks up when it runs, and whether any has been rebound since.

A probe shows what code computes today. An op that runs in its place would not notice if a function
that it calls were replaced later, so each form keeps the bindings that its probe relied on.
"""

import dis
import sys
from collections.abc import Iterable, Iterator
from functools import cache, partial
from logging import Logger
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from torch_library_defs.core.torch_internals import constant_while_tracing

# Code from these packages computes what a probe sees it compute, whatever else it reads or stores.
_LIBRARIES = {
    *("torch", "transformers", "kernels", "peft", "accelerate", "deepspeed", "bitsandbytes"),
    *("torchao", "numpy", "liger_ops", "torch_library_defs"),
}
_WRITING_WORDS = ("append", "extend", "insert", "add", "update", "setdefault", "__setitem__")
_COLLECTIVES = (
    "distributed",
    "is_initialized",
    "get_world_size",
    "all_reduce",
    "all_to_all_single",
)
_CACHED_FUNCTION: Any = type(cache(id))
_IMMUTABLE = (str, int, float, type(None), torch.dtype)


class _Namespace:
    """A dict whose keys are read as attributes. Dynamo then guards only those that it reads."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.__dict__ = entries


class _Entries:
    """A table of code, such as transformers' ACT2FN, whose entries are read as attributes."""

    def __init__(self, table: dict[str, Any], name: str) -> None:
        self._table, self.__name__ = table, name

    def __getattr__(self, key: str) -> Any:
        # The table's own lookup may make a new object each time.
        return dict.get(self._table, key)


# Each distinct tuple of (owner, name, value), under a key that Dynamo can treat as a constant.
_by_key = _Namespace({})
_keys: dict[tuple[Any, ...], str] = {}


class Reach(NamedTuple):
    """What some code can call and read."""

    # What `changed` takes. Two keys are equal if their bindings are.
    key: str
    # Every name and string in the code, among them the attributes and keywords that it reads.
    words: frozenset[str]
    # What it calls that none of the libraries defines, each after its dotted name.
    foreign: tuple[tuple[str, Any], ...]
    # All such functions that the search went through.
    foreign_functions: tuple[FunctionType, ...]
    # The mutable objects that such functions read, and whether they assign to anything but locals.
    state: tuple[Any, ...]
    stores: bool
    # Whether one of them may write to such an object, as by appending to a global list.
    records: bool
    # Says which of torch's own functions is foreign. An op's reference would call that too and
    # agree with the code, whereas its kernel would not.
    changed_torch: str

    @property
    def is_pure(self) -> bool:
        return not (self.state or self.stores or self.changed_torch)

    @property
    def may_communicate(self) -> bool:
        """Whether foreign code may talk to other ranks. A probe takes a single process's path."""
        return bool(self.foreign_functions) and not self.words.isdisjoint(_COLLECTIVES)


def module_of(code: Any) -> str:
    """The module that defines a function, a class, or an object's class."""
    if isinstance(code, MethodType):
        code = code.__func__
    if type(code) is _CACHED_FUNCTION:
        return module_of(code.__wrapped__)
    if isinstance(code, FunctionType):
        # `__module__` would mislead, since `functools.wraps` copies it from the wrapped function.
        return code.__globals__.get("__name__", "")
    owner = code if isinstance(code, (type, BuiltinFunctionType)) else type(code)
    return owner.__module__ or "builtins"


def is_foreign(code: Any) -> bool:
    """Whether it comes from the user or from a package that we know nothing about."""
    package = module_of(code).partition(".")[0]
    # An instance of a standard class, such as a partial, can stand for any code.
    is_standard = package in sys.stdlib_module_names and package != "__main__"
    is_plain = isinstance(code, (FunctionType, BuiltinFunctionType, type))
    return not (package in _LIBRARIES or (is_standard and is_plain))


def is_liger_kernel(code: Any) -> bool:
    return module_of(code.func if isinstance(code, partial) else code).startswith("liger_kernel.")


def replaced(what: str, code: Any, cure: str = "undo that") -> str:
    """Says that `code` has replaced something, and what to do about it."""
    if is_liger_kernel(code):
        return f"liger-kernel has replaced {what}; apply either its patch or this one, not both"
    author = f" by code from {module_of(code)}" if callable(code) else ""
    return f"{what} has been replaced{author}; {cure}"


def is_immutable(value: Any) -> bool:
    if isinstance(value, (tuple, frozenset)):
        return all(map(is_immutable, value))
    return isinstance(value, _IMMUTABLE)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@cache
def _read(function_code: CodeType) -> tuple[list[list[str]], set[str], bool]:
    """The dotted names that start at a global, all words, and whether it stores beyond locals."""
    chains: list[list[str]] = []
    words, stores = set(), False
    for code in nested_code(function_code):
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        words |= {*code.co_names, *parameters, *(c for c in code.co_consts if isinstance(c, str))}
        in_chain = False
        for step in dis.get_instructions(code):
            if step.opname == "LOAD_GLOBAL":
                chains.append([step.argval])
                in_chain = True
            elif in_chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                chains[-1].append(step.argval)
            elif step.opname != "EXTENDED_ARG":
                in_chain = False
            is_nonlocal = step.opname == "STORE_DEREF" and step.argval in function_code.co_freevars
            words |= {"__setitem__"} if step.opname == "STORE_SUBSCR" else set()
            stores |= is_nonlocal or step.opname in ("STORE_ATTR", "STORE_GLOBAL")
    return chains, words, stores


def _value(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name, None)
    except ValueError:  # an empty cell
        return None


def _dotted(owner: Any, name: str) -> str:
    if isinstance(owner, CellType):
        return "a variable of an enclosing function"
    return f"{owner.__name__.rpartition('.')[2]}.{name}"


class _Search:
    def __init__(self, numbers: bool, keys: Iterable[str] | None) -> None:
        self.numbers, self.keys = numbers, None if keys is None else frozenset(keys)
        self.bindings: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self.words: set[str] = set()
        self.foreign: list[tuple[str, Any]] = []
        self.foreign_functions: list[FunctionType] = []
        self.state: list[Any] = []
        self.stores = self.records = False
        self.changed_torch = ""
        self._seen: dict[int, Any] = {}

    def bind(self, owner: Any, name: str) -> Any:
        value = _value(owner, name)
        if not isinstance(value, MethodType):  # Each lookup makes a new one.
            place = vars(owner) if isinstance(owner, _Namespace) else owner
            place = owner._table if isinstance(owner, _Entries) else place
            self.bindings[id(place), name] = (owner, name, value)
        if callable(value) and is_foreign(value):
            self.foreign.append((_dotted(owner, name), value))
            if isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] == "torch":
                self.changed_torch = replaced(*self.foreign[-1])
        return value

    def _keys_into(self, function: FunctionType, table: Any) -> list[str]:
        """The keys under which the function may find code in a library's table."""
        if self.keys is None or not isinstance(table, dict) or is_foreign(table):
            return []
        return sorted(table.keys() & (self.keys | _read(function.__code__)[1]))

    def _follow(self, function: FunctionType, owner: Any, name: str) -> None:
        """Takes in one name that the function reads."""
        value = _value(owner, name)
        if callable(value):
            self.bind(owner, name)
            is_local = isinstance(owner, CellType) or module_of(value) == module_of(function)
            if is_local or is_foreign(value) or isinstance(value, nn.Module):
                self.visit(value)
        elif keys := self._keys_into(function, value):
            entries = _Entries(self.bind(owner, name), name)
            for key in keys:
                entry = self.bind(entries, key)
                self.visit(entry[0] if isinstance(entry, tuple) else entry)
        elif is_foreign(function) and not isinstance(value, ModuleType):
            if not is_immutable(value):
                self.state.append(value)
                _, words, stores = _read(function.__code__)
                writes = stores or not words.isdisjoint(_WRITING_WORDS)
                self.records |= writes and is_foreign(value) and not isinstance(value, Logger)
            elif self.numbers or type(value) not in (int, float):
                self.bind(owner, name)

    def _visit_function(self, function: FunctionType) -> None:
        chains, words, stores = _read(function.__code__)
        self.words |= words
        if is_foreign(function):
            self.foreign_functions.append(function)
            self.stores |= stores
        home: Any = sys.modules.get(module_of(function))
        if getattr(home, "__dict__", None) is not function.__globals__:
            home = _Namespace(function.__globals__)
        for name, *attributes in chains:
            # pytest adds names such as "@pytest_ar", which only explain an assertion that failed.
            if name not in function.__globals__ or not name.isidentifier():
                continue
            owner = home
            while attributes and isinstance(_value(owner, name), (ModuleType, type)):
                owner, name = _value(owner, name), attributes.pop(0)
            self._follow(function, owner, name)
        for cell in function.__closure__ or ():
            self._follow(function, cell, "cell_contents")

    def visit_class(self, cls: type) -> None:
        """Takes in `forward`, and every other method that it names."""
        bases = [base for base in cls.__mro__ if base not in nn.Module.__mro__]
        outer, self.words = self.words, {"forward"}
        done: set[str] = set()
        while names := sorted(self.words - done):
            done.update(names)
            for name in names:
                owners = [base for base in bases if name in vars(base)]
                # An overridden method counts too, since `super()` can reach it.
                for owner in [cls, *owners] if owners else []:
                    value = _value(owner, name)
                    if isinstance(value, property):
                        self.visit(value.fget)
                    elif callable(value):
                        self.visit(self.bind(owner, name))
        self.words |= outer

    def visit(self, code: Any) -> None:
        if id(code) in self._seen:
            if isinstance(code, FunctionType):
                self.words |= _read(code.__code__)[1]
            return
        self._seen[id(code)] = code
        if isinstance(code, FunctionType):
            self._visit_function(code)
        elif isinstance(code, (MethodType, partial)):
            self.visit(code.func if isinstance(code, partial) else code.__func__)
        elif isinstance(code, nn.Module):
            self.visit(type(code))
        elif isinstance(code, type):
            if issubclass(code, nn.Module):
                self.visit_class(code)
        elif callable(code) and is_foreign(code):
            self.state.append(code)


def reach(*roots: Any, numbers: bool = True, keys: Iterable[str] | None = None) -> Reach:
    """Searches functions, and classes of modules from their `forward`.

    It follows calls within a file and calls of foreign code, but not from one library file into
    another. Without `numbers`, global numbers such as a step count are free to change. With
    `keys`, it also follows lookups such as `ACT2FN[key]`, by these and by the code's own strings.
    """
    search = _Search(numbers, keys)
    for root in roots:
        search.visit(root)
    identity = tuple((*place, id(value)) for place, (*_, value) in search.bindings.items())
    if identity not in _keys:
        _keys[identity] = f"bindings_{len(_keys)}"
        setattr(_by_key, _keys[identity], tuple(search.bindings.values()))
    return Reach(
        key=_keys[identity],
        words=frozenset(search.words),
        foreign=tuple(search.foreign),
        foreign_functions=tuple(search.foreign_functions),
        state=tuple(search.state),
        stores=search.stores,
        records=search.records,
        changed_torch=search.changed_torch,
    )


@constant_while_tracing
def first_change(key: str) -> str:
    """`changed`, for code that Dynamo runs rather than traces."""
    for owner, name, value in getattr(_by_key, key):
        if (now := _value(owner, name)) is not value:
            return replaced(_dotted(owner, name), now, "call patch again, or undo that")
    return ""


@constant_while_tracing
def _traceable(key: str) -> tuple[int, ...]:
    # torch 2.11 cannot trace the type of a cached function.
    return tuple(
        at
        for at, (owner, _, value) in enumerate(getattr(_by_key, key))
        if isinstance(owner, (ModuleType, type, _Entries)) and type(value) is not _CACHED_FUNCTION
    )


def changed(key: str) -> str:
    """Says which of a `Reach`'s names has been rebound. Empty if none has."""
    if torch.compiler.is_dynamo_compiling():
        # Reading them gives the graph the guards that tracing the stock code would have given it.
        bindings = getattr(_by_key, key)
        for index in _traceable(key):
            type(getattr(bindings[index][0], bindings[index][1], None))
    return first_change(key)
