"""Registration: turns a schema and a few plain functions into a `torch.library.custom_op`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import compile_cache, eager_dispatch
from .checks import ArgumentError, reject

NAMESPACE = "liger"
LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")
OPS: list["Op"] = []

# The key that the dispatcher visits first, and only, while a torch.func transform is active.
_TRANSFORM_KEY = "FuncTorchDynamicLayerFrontMode"


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def _untraced(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Or Dynamo would compile the kernel's frame when a frame that it skipped calls the op."""
    return torch._disable_dynamo(lambda *args: kernel(*args))


class Signature:
    """An op's name and arguments, and the check that every way of calling it goes through."""

    def __init__(self, schema: str, check: Callable[..., None], public_name: str | None) -> None:
        parsed = torch._C.parse_schema(schema)
        self.schema = schema
        self.name = parsed.name
        self.public_name = public_name or parsed.name
        self.argument_names = tuple(argument.name for argument in parsed.arguments)
        self.check = check
        self._defaults = tuple(argument.default_value for argument in parsed.arguments)
        types = [str(argument.type) for argument in parsed.arguments]
        self._required_tensors = tuple(at for at, kind in enumerate(types) if kind == "Tensor")
        self._floats = tuple(at for at, kind in enumerate(types) if "float" in kind)

    def with_defaults(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher drops trailing arguments that equal their defaults."""
        return args + self._defaults[len(args) :]

    def checked(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        args = self.with_defaults(args)
        try:
            for at in self._required_tensors:
                if args[at] is None:
                    reject(self.argument_names[at], "be a tensor", None, TypeError)
            self.check(*args)
        except ArgumentError as error:
            raise error.for_op(self.public_name) from None
        return args

    def refuse_trained_options(self, args: tuple[Any, ...]) -> None:
        """The dispatcher would turn such a tensor into a float, and its gradient would be lost."""
        for at in self._floats:
            if at < len(args) and isinstance(args[at], Tensor) and args[at].requires_grad:
                raise TypeError(
                    f"{self.public_name}: {self.argument_names[at]} must be a number, got a tensor "
                    "that requires grad; options get no gradient, so apply it to an input instead"
                )


class Op(Signature):
    """An opaque op. Each of its functions takes all of the schema's arguments, in order.

    Args:
        schema: `name(arguments) -> results`.
        check: raises `ArgumentError` from shapes, dtypes, devices and options alone.
        allocate: returns the results, uninitialised. The fake and every kernel share it, so their
            strides cannot differ.
        reference: the op in differentiable PyTorch.
        check_values: raises on a bad index. It runs only on CPU, where reading one costs no sync.
        kernel: `kernel(results, *arguments)` fills the results on any device. By default it copies
            the reference's.
        public_name: the op to name in errors, when this one is an inner part of it.
    """

    def __init__(
        self,
        schema: str,
        *,
        check: Callable[..., None],
        allocate: Callable[..., Any],
        reference: Callable[..., Any],
        check_values: Callable[..., None] | None = None,
        kernel: Callable[..., None] | None = None,
        public_name: str | None = None,
    ) -> None:
        super().__init__(schema, check, public_name)
        self.allocate = allocate
        self.reference = reference
        self.check_values = check_values
        self.portable_kernel = kernel or self._copy_reference
        # What runs on each type of device; under None, on all others.
        self.bodies: dict[str | None, Callable[..., Any]] = {None: self._body(self.portable_kernel)}
        self.definition = torch.library.custom_op(
            f"{NAMESPACE}::{self.name}",
            self.bodies[None],
            mutates_args=(),
            schema=schema.removeprefix(self.name),
        )
        self.definition.register_fake(lambda *args: self._fake(*args))
        self.overload = getattr(getattr(torch.ops, NAMESPACE), self.name).default
        self._to_vmap_rule = torch.library.get_kernel(self.overload, _TRANSFORM_KEY)
        LIBRARY.impl(self.name, _untraced(self._transformed), _TRANSFORM_KEY, with_keyset=True)
        # The older vmap, behind is_grads_batched and vectorised Jacobians.
        LIBRARY.impl(self.name, _untraced(self.decomposed), "Batched")
        OPS.append(self)
        self.apply: Callable[..., Any] | None = None
        eager_dispatch.install(LIBRARY, self)

    def __call__(self, *args: Any) -> Any:
        self.refuse_trained_options(args)
        if in_forward_ad():
            return self.decomposed(*args)
        return self.overload(*args)

    def decomposed(self, *args: Any) -> Any:
        """The op as the plain PyTorch ops of its reference, which every transform understands."""
        return self.reference(*self.checked(args))

    def register_autograd(
        self, formula: Callable[..., Any], setup_context: Callable[..., None]
    ) -> None:
        self.definition.register_autograd(formula, setup_context=setup_context)
        name = "Liger" + self.name.title().replace("_", "")
        self.apply = eager_dispatch.function_applier(name, setup_context, formula)

    def register_kernel(self, device_type: str, kernel: Callable[..., None]) -> None:
        """Has `kernel(results, *arguments)` fill the results for tensors of one device type."""
        self.bodies[device_type] = self._body(kernel)
        self.definition.register_kernel(device_type, self.bodies[device_type])

    def _fake(self, *args: Any) -> Any:
        compile_cache.apply_tags()
        return self.allocate(*self.checked(args))

    def _transformed(self, keys: Any, *args: Any) -> Any:
        functorch = torch._C._functorch
        layers = functorch.get_interpreter_stack() or ()
        if all(layer.key() == functorch.TransformType.Vmap for layer in layers):
            return self._to_vmap_rule.call_boxed(keys, *args)
        # A custom op has no forward-mode formula, and torch.func.jvp would take that for zero.
        return self.decomposed(*args)

    def _body(self, kernel: Callable[..., None]) -> Callable[..., Any]:
        def body(*args: Any) -> Any:
            args = self.checked(args)
            if in_forward_ad():
                self._refuse_tangents(args)
            if self.check_values is not None:
                try:
                    self.check_values(*args)
                except ArgumentError as error:
                    raise error.for_op(self.public_name) from None
            results = self.allocate(*args)
            kernel(results, *args)
            return results

        return body

    def _copy_reference(self, results: Any, *args: Any) -> None:
        for result, value in zip(as_tuple(results), as_tuple(self.reference(*args)), strict=True):
            if result is not None:
                result.copy_(value)

    def _refuse_tangents(self, args: tuple[Any, ...]) -> None:
        for name, value in zip(self.argument_names, args, strict=True):
            if isinstance(value, Tensor) and _has_tangent(value):
                raise NotImplementedError(
                    f"{self.public_name}: {name} is a dual tensor, and torch.ops.liger has no "
                    f"forward-mode formula; call liger_ops.{self.public_name} or use torch.func.jvp"
                )


def _has_tangent(tensor: Tensor) -> bool:
    with autograd_restored():
        return forward_ad.unpack_dual(tensor).tangent is not None


def autograd_restored() -> Any:
    """A context that lifts the dispatcher's ban on autograd inside an op's body."""
    key = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for allowed in (
        key.AutogradFunctionality,
        key.AutogradOther,
        key.AutogradNestedTensor,
        key.ADInplaceOrView,
    ):
        excluded = excluded.remove(allowed)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


class Composite(Signature):
    """A public op made of other ops, which autograd and the compiler see in its place."""

    def __init__(
        self, schema: str, *, check: Callable[..., None], body: Callable[..., Any]
    ) -> None:
        super().__init__(schema, check, None)
        self.body = body
        LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        for key in ("CompositeImplicitAutograd", _TRANSFORM_KEY):
            LIBRARY.impl(self.name, _untraced(self.decomposed), key)
        self.overload = getattr(getattr(torch.ops, NAMESPACE), self.name).default

    def __call__(self, *args: Any) -> Any:
        self.refuse_trained_options(args)
        return self.overload(*args)

    def decomposed(self, *args: Any) -> Any:
        return self.body(*self.checked(args))
