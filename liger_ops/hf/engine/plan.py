"""What is to change in one module. Rules add to a plan, and nothing changes until it is applied."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from torch import nn

from .class_swap import Edits, shared_edits, stock_class
from .source import Method, SourceUnavailableError

# Methods that these packages define are never edited.
_UNEDITED_PACKAGES = ("torch.", "peft.", "liger_ops.")

_Result = TypeVar("_Result")


class Finding(NamedTuple):
    """One line of the report."""

    kind: str
    is_replaced: bool
    detail: str


class Plan:
    def __init__(
        self,
        module: nn.Module,
        options: dict[str, Any],
        shared_probes: dict[Hashable, Any] | None = None,
    ) -> None:
        self.module, self.options = module, options
        self.stock = stock_class(module)
        self._shared_probes = {} if shared_probes is None else shared_probes
        self.findings: list[Finding] = []
        # What a rule found here that matters to other modules' plans, under a key of its choice.
        self.notes: dict[str, Any] = {}
        # Why a method's source could not be edited, if that happened.
        self.why_unreadable: str | None = None
        # One more base for the patched class.
        self.mixin: type | None = None
        # An object that the patched instance holds, and that is made again rather than pickled.
        self.runtime_state: Any = None
        # Edits that wait until all rules have run, because they would hide a later rule's pattern.
        self.last_edits: list[Callable[[], None]] = []
        self._wrappers: list[Callable[[Any], Any]] = []
        self._members: dict[Hashable, Callable[[], dict[str, Any]]] = {}
        self._methods: dict[str, Method | None] = {}

    def probe_once(self, probe: Callable[..., _Result], function: Any, *options: Any) -> _Result:
        """`probe(function, *options)`, run once for all the plans that were given `shared_probes`.

        Those must belong to one call of `patch`. Between calls, what a function computes can
        change, as when a global that it uses is rebound.
        """
        key = (probe, id(function), repr(options))
        if key not in self._shared_probes:
            # Holding the function stops its id from being reused.
            self._shared_probes[key] = function, probe(function, *options)
        _, result = self._shared_probes[key]
        return result

    def absorb(self) -> None:
        """Tells later rules that an op does all the work of this module and of those below it."""
        self._shared_probes.update(dict.fromkeys(self.module.modules()))

    @property
    def is_absorbed(self) -> bool:
        return self.module in self._shared_probes

    def report_replaced(self, kind: str, detail: str) -> None:
        self.findings.append(Finding(kind, True, detail))

    def report_left(self, kind: str, reason: str) -> None:
        self.findings.append(Finding(kind, False, reason))

    def add_members(self, key: Hashable, make: Callable[[], dict[str, Any]]) -> None:
        """Adds `make()` to the module's edits. Equal keys must stand for equal members."""
        self._members[key] = make

    def add_marker(self, name: str) -> None:
        """Adds a member of this name, which other code can test for with `class_swap.member`."""
        self.add_members(name, lambda: {name: True})

    def has_marker(self, name: str) -> bool:
        return name in self._members

    def wrap_forward(self, wrapper: Callable[[Any], Any]) -> None:
        """The module gets `wrapper(forward)`, where `forward` has all other changes."""
        self._wrappers.append(wrapper)

    def method(self, name: str) -> Method | None:
        """The method's syntax tree, to be edited in place; None if there is none to edit."""
        if name not in self._methods:
            self._methods[name] = None
            function = getattr(self.stock, name, None)
            defined_in = getattr(function, "__module__", None) or ""
            if function is not None and not defined_in.startswith(_UNEDITED_PACKAGES):
                try:
                    self._methods[name] = Method(function, self.module)
                except SourceUnavailableError as error:
                    self.why_unreadable = f"its {name} {error}"
        return self._methods[name]

    def _edited(self) -> dict[str, Method]:
        return {name: method for name, method in self._methods.items() if method and method.edited}

    def has_edits(self) -> bool:
        return bool(self._members or self._wrappers or self._edited())

    def edits(self) -> Edits | None:
        """The module's new methods and markers; None if nothing changes."""
        methods = ((name, method.key()) for name, method in self._edited().items())
        key = (*self._members, *methods, *self._wrappers)
        kinds = " and ".join(
            sorted({kind for kind, is_replaced, _ in self.findings if is_replaced})
        )
        return shared_edits(self.stock, key, self._build, kinds) if key else None

    def _build(self) -> dict[str, Any]:
        members: dict[str, Any] = {name: method.build() for name, method in self._edited().items()}
        for make in self._members.values():
            members |= make()
        for wrapper in self._wrappers:
            members["forward"] = wrapper(members.get("forward", self.stock.forward))
        return members
