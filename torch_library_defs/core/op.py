"""Registration: turns a schema and a few plain functions into a `torch.library.custom_op`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import batching, compile_cache, torch_internals
from .axes import Axes
from .checks import ArgumentError
from .eager_dispatch import EagerShortcut
from .signature import Arguments, Signature
from .torch_internals import LEGACY_VMAP_KEY, TRANSFORM_KEY, hidden_from_dynamo, in_forward_ad

NAMESPACE = "liger"
LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")
OPS: list["Op"] = []
COMPOSITES: list["Composite"] = []


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


def _as_returned(results: Any) -> Any:
    """A schema with one result returns it bare, as the backward of an op with one input must."""
    return results[0] if type(results) is tuple and len(results) == 1 else results


def _overload(name: str) -> Any:
    return getattr(getattr(torch.ops, NAMESPACE), name).default


class Op(Signature):
    """An op that the compiler does not look into.

    Each of its functions takes all of the schema's arguments in order, or else what `bind` lists.

    Args:
        schema: `name(arguments) -> results`.
        check: raises `ArgumentError` from shapes, dtypes, devices and options alone.
        allocate: returns the results, uninitialised. The fake and every kernel share it, so their
            strides cannot differ.
        reference: the op in differentiable PyTorch.
        axes: where its work can be split, or a function that finds that from the arguments by
            name. With None, vmap calls the op once for each index and DTensors are refused.
        bind: NamedTuple classes, whose fields are filled from the arguments of the same names, and
            names of single arguments, and functions from the schema's names to a binder of their
            own. It serves ops with many arguments.
        check_values: raises on a bad index. It runs only on CPU, where reading one costs no sync.
        kernel: `kernel(results, *arguments)` fills the results on any device. By default it copies
            the reference's.
        public_name: the op to name in errors, when this one is an inner part of it.
        defers: whether a kernel fills only the results that backward saves, and returns a function
            that fills the rest. In eager mode that runs after autograd has saved them, so a
            checkpoint's second forward, which stops at its last saved tensor, may never run it.
    """

    check: Callable[..., None]

    def __init__(
        self,
        schema: str,
        *,
        check: Callable[..., None],
        allocate: Callable[..., Any],
        reference: Callable[..., Any],
        axes: Axes | Callable[[Arguments], Axes] | None = None,
        bind: Sequence[Any] = (),
        check_values: Callable[..., None] | None = None,
        kernel: Callable[..., Any] | None = None,
        public_name: str | None = None,
        defers: bool = False,
    ) -> None:
        super().__init__(schema, check, bind, axes, public_name)
        self.allocate = allocate
        self.reference = reference
        self.check_values = check_values
        self.defers = defers
        self.portable_kernel = kernel or self._copy_reference
        # What runs on each type of device. The entry under None serves all other types.
        self.bodies: dict[str | None, Callable[..., Any]] = {None: self._body(self.portable_kernel)}
        self.definition = torch.library.custom_op(
            f"{NAMESPACE}::{self.name}",
            self.bodies[None],
            mutates_args=(),
            schema=schema.removeprefix(self.name),
        )
        self.overload = _overload(self.name)
        self.definition.register_fake(lambda *args: self._fake(*args))
        self.definition.register_vmap(batching.rule_for(self))
        self._to_vmap_rule = torch.library.get_kernel(self.overload, TRANSFORM_KEY)
        transformed = hidden_from_dynamo(self._transformed)
        LIBRARY.impl(self.name, transformed, TRANSFORM_KEY, with_keyset=True)
        LIBRARY.impl(self.name, hidden_from_dynamo(self.decomposed), LEGACY_VMAP_KEY)
        self._shortcut = EagerShortcut(LIBRARY, self, self.bodies, defers)
        OPS.append(self)

    def __call__(self, *args: Any) -> Any:
        self.refuse_trained_options(args)
        if in_forward_ad():
            return self.decomposed(*args)
        return self.overload(*args)

    def decomposed(self, *args: Any) -> Any:
        """The op as the plain PyTorch ops of its reference, which every transform understands."""
        return _as_returned(self.reference(*self.checked(args)))

    def register_autograd(
        self, formula: Callable[..., Any], setup_context: Callable[..., None]
    ) -> None:
        self.definition.register_autograd(formula, setup_context=setup_context)
        self._shortcut.register_autograd(formula, setup_context)

    def divert_in_eager(self, applies: Callable[..., bool], instead: Callable[..., Any]) -> None:
        """Where `applies`, an eager call that needs gradients returns `instead(*arguments)`."""
        self._shortcut.divert(applies, instead)

    def register_kernel(self, device_type: str, kernel: Callable[..., Any]) -> None:
        """Makes `kernel(results, *arguments)` fill the results for tensors of one device type."""
        self.bodies[device_type] = self._body(kernel)
        self.definition.register_kernel(device_type, self.bodies[device_type])

    def _fake(self, *args: Any) -> Any:
        compile_cache.apply_tags()
        return _as_returned(self.allocate(*self.checked(args)))

    def _transformed(self, keys: Any, *args: Any) -> Any:
        if torch_internals.only_vmap_is_active():
            return self._to_vmap_rule.call_boxed(keys, *args)
        # A custom op has no forward-mode formula, and torch.func.jvp would take that for zero.
        return self.decomposed(*args)

    def _body(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def body(*given: Any, deferred: list[Callable[[], None]] | None = None) -> Any:
            args = self.checked(given)
            if in_forward_ad():
                self._refuse_tangents(given)
            if self.check_values is not None:
                try:
                    self.check_values(*args)
                except ArgumentError as error:
                    raise error.for_op(self.public_name) from None
            results = self.allocate(*args)
            rest = kernel(results, *args)
            if deferred is not None:
                deferred.append(rest)
            elif self.defers:
                rest()
            return _as_returned(results)

        return body

    def _copy_reference(self, results: Any, *args: Any) -> None:
        for result, value in zip(as_tuple(results), as_tuple(self.reference(*args)), strict=True):
            if result is not None:
                result.copy_(value)

    def _refuse_tangents(self, args: tuple[Any, ...]) -> None:
        for name, value in self.by_name(args).items():
            if isinstance(value, Tensor) and _has_tangent(value):
                raise NotImplementedError(
                    f"{self.public_name}: {name} is a dual tensor, and torch.ops.liger has no "
                    f"forward-mode formula; call liger_ops.{self.public_name} or use torch.func.jvp"
                )


def _has_tangent(tensor: Tensor) -> bool:
    with torch_internals.autograd_restored():
        return forward_ad.unpack_dual(tensor).tangent is not None


class Composite(Signature):
    """A public op whose body calls other ops, which autograd and the compiler see in its place.

    `check` covers only the arguments that those ops do not check themselves.
    """

    def __init__(
        self,
        schema: str,
        *,
        body: Callable[..., Any],
        check: Callable[..., None] | None = None,
        bind: Sequence[Any] = (),
    ) -> None:
        super().__init__(schema, check, bind)
        self.body = body
        LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        for key in ("CompositeImplicitAutograd", TRANSFORM_KEY):
            LIBRARY.impl(self.name, hidden_from_dynamo(self.decomposed), key)
        self.overload = _overload(self.name)
        COMPOSITES.append(self)

    def decomposed(self, *args: Any) -> Any:
        return self.body(*self.checked(args))
