"""What is to change in one module. Rules add to a plan, and nothing changes until it is applied."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from .classes import stock_class
from .source import Method, SourceUnavailableError


class Plan:
    def __init__(self, module: nn.Module, options: dict[str, Any]) -> None:
        self.module, self.options = module, options
        self.stock = stock_class(module)
        # (kind, whether it is replaced, detail)
        self.findings: list[tuple[str, bool, str]] = []
        self.unreadable: str | None = None
        # A child that has to take part in this module's loss.
        self.head: nn.Module | None = None
        self.mixin: type | None = None
        # A decoder's layers, and whether this module tells its decoder which results it reads.
        self.layers: nn.ModuleList | None = None
        self.makes_request = False
        # An object that the patched instance holds, and that is made again rather than pickled.
        self.run_time: Any = None
        # Edits that would hide a pattern from the rules that follow.
        self.last_edits: list[Callable[[], None]] = []
        self._wrappers: list[Callable[[Any], Any]] = []
        self._members: dict[Hashable, Callable[[], dict[str, Any]]] = {}
        self._methods: dict[str, Method | None] = {}

    def replaced(self, kind: str, detail: str) -> None:
        self.findings.append((kind, True, detail))

    def left(self, kind: str, reason: str) -> None:
        self.findings.append((kind, False, reason))

    def add_members(self, key: Hashable, make: Callable[[], dict[str, Any]]) -> None:
        """Members of the patched class. Equal keys promise equal members."""
        self._members[key] = make

    def has_member(self, key: Hashable) -> bool:
        return key in self._members

    def wrap_forward(self, wrapper: Callable[[Any], Any]) -> None:
        """The patched class gets `wrapper(forward)`, where `forward` has all other changes."""
        self._wrappers.append(wrapper)

    def method(self, name: str) -> Method | None:
        """The method's syntax tree, to be edited in place; None if there is none to edit."""
        if name not in self._methods:
            self._methods[name] = None
            function = getattr(self.stock, name, None)
            home = getattr(function, "__module__", None) or ""
            if function is not None and not home.startswith(("torch.", "peft.", "liger_ops.")):
                try:
                    self._methods[name] = Method(function, self.module)
                except SourceUnavailableError as error:
                    self.unreadable = f"its {name} {error}"
        return self._methods[name]

    def _edited(self) -> dict[str, Method]:
        return {name: method for name, method in self._methods.items() if method and method.edited}

    def key(self) -> tuple[Hashable, ...]:
        """Modules of one class with equal keys share a patched class. Empty if nothing changes."""
        edits = ((name, method.key()) for name, method in self._edited().items())
        return (*self._members, *edits, *self._wrappers, *([self.mixin] if self.mixin else []))

    def members(self) -> dict[str, Any]:
        members: dict[str, Any] = {name: method.build() for name, method in self._edited().items()}
        for make in self._members.values():
            members |= make()
        for wrapper in self._wrappers:
            members["forward"] = wrapper(members.get("forward", self.stock.forward))
        return members
