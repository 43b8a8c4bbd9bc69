"""An op's arguments: their names, defaults and check, and their binding to named records."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from .axes import Axes
from .checks import FLOAT32_MAX, ArgumentError, reject
from .torch_internals import parse_schema

# Every argument of a call, by its name in the schema.
Arguments = dict[str, Any]


class Signature:
    """What `Op` and `Composite` share. The docstring of `Op` describes the arguments."""

    overload: Any

    def __init__(
        self,
        schema: str,
        check: Callable[..., None] | None,
        bind: Sequence[Any] = (),
        axes: Axes | Callable[[Arguments], Axes] | None = None,
        public_name: str | None = None,
    ) -> None:
        parsed = parse_schema(schema)
        self.schema, self.check, self.axes = schema, check, axes
        self.name = parsed.name
        self.public_name = public_name or parsed.name
        self.argument_names = tuple(argument.name for argument in parsed.arguments)
        self._defaults = tuple(argument.default_value for argument in parsed.arguments)
        types = [str(argument.type) for argument in parsed.arguments]
        self._required_tensors = tuple(at for at, kind in enumerate(types) if kind == "Tensor")
        self._floats = tuple(at for at, kind in enumerate(types) if "float" in kind)
        self._binders = tuple(_binder(group, self.argument_names) for group in bind)

    def __call__(self, *args: Any) -> Any:
        self.refuse_trained_options(args)
        return self.overload(*args)

    def positions(self, names: Sequence[str]) -> tuple[int, ...]:
        return tuple(self.argument_names.index(name) for name in names)

    def with_defaults(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Restores trailing arguments, which the dispatcher drops if they equal their defaults."""
        return args + self._defaults[len(args) :]

    def by_name(self, args: tuple[Any, ...]) -> Arguments:
        return dict(zip(self.argument_names, self.with_defaults(args), strict=True))

    def in_order(self, named: Mapping[str, Any]) -> tuple[Any, ...]:
        """The values that this op takes, in the order of its schema. Others are left out."""
        return tuple([named[name] for name in self.argument_names])

    def axes_of(self, arguments: Arguments) -> Axes | None:
        return self.axes(arguments) if callable(self.axes) else self.axes

    def checked(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Raises on bad arguments. Returns them as the op's own functions take them.

        Missing tensors and floats that are not finite are refused here, for every op.
        """
        args = self.with_defaults(args)
        try:
            for at in self._required_tensors:
                if args[at] is None:
                    reject(self.argument_names[at], "be a tensor", None, TypeError)
            for at in self._floats:
                # Unlike math.isfinite, comparisons can be traced on a symbolic float.
                if args[at] is not None and not -FLOAT32_MAX <= args[at] <= FLOAT32_MAX:
                    reject(self.argument_names[at], "be finite in float32", args[at])
            if self._binders:
                args = tuple([bind(args) for bind in self._binders])
            if self.check is not None:
                self.check(*args)
        except ArgumentError as error:
            raise error.for_op(self.public_name) from None
        return args

    def refuse_trained_options(self, args: tuple[Any, ...]) -> None:
        """Raises on a tensor that requires grad where the schema has a float.

        The dispatcher would convert it, and its gradient would be lost.
        """
        given = len(args)
        for at in self._floats:
            if at < given and isinstance(args[at], Tensor) and args[at].requires_grad:
                raise TypeError(
                    f"{self.public_name}: {self.argument_names[at]} must be a number, got a tensor "
                    "that requires grad; options get no gradient, so apply it to an input instead"
                )


def _binder(group: Any, names: tuple[str, ...]) -> Callable[[tuple[Any, ...]], Any]:
    """Returns the function that picks one argument, or fills one record, from all of them."""
    if isinstance(group, str):
        position = names.index(group)
        return lambda args: args[position]
    if not isinstance(group, type):
        return group(names)
    return _record_binder(group, names)


def _record_binder(group: Any, names: tuple[str, ...]) -> Callable[[tuple[Any, ...]], Any]:
    # A field that this schema lacks keeps the record's default.
    absent = tuple(field for field in group._fields if field not in names)
    defaults = tuple(group._field_defaults[field] for field in absent)
    positions = tuple((*names, *absent).index(field) for field in group._fields)

    def bind(args: tuple[Any, ...]) -> Any:
        values = args + defaults
        return group(*[values[at] for at in positions])

    return bind
