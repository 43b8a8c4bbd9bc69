"""Logits that have not been built, and the operations that can be made on them as they are."""

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_library_defs.core.checks import FLOATS

from ...engine import fallback, guards

# What `LazyLogits` share with tensors: attributes, methods that only describe them, and methods
# that give logits again.
PROPERTIES = ("shape", "ndim", "dtype", "device")
QUERIES = ("size", "dim")
KEEP_TOKENS = ("tanh", "contiguous", "float", "double", "to", "type_as")
METHODS = (*KEEP_TOKENS, "view", "reshape", "flatten", "transpose", "permute", "movedim")
# The names under which a loss takes its logits.
LOGITS_KEYWORDS = ("logits", "input")

_TANH, _FUNCTIONAL_TANH = torch.tanh, F.tanh
_OPERATORS = {
    "Add": (operator.add, operator.iadd),
    "Mult": (operator.mul, operator.imul),
    "Div": (operator.truediv, operator.itruediv),
}
_FIELDS = (
    *("head", "x", "classes", "dtype", "device", "class_dim"),
    *("bias", "scale", "softcap", "is_moved"),
)
_CURE = "pass loss_head=False"


def _sizes(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The numbers in the arguments of `view(2, 3)` or of `view((2, 3))`."""
    is_packed = len(arguments) == 1 and isinstance(arguments[0], (tuple, list, torch.Size))
    return tuple(arguments[0]) if is_packed else arguments


def _indexed_dims(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    return part.dim() if isinstance(part, Tensor) and part.dtype == torch.bool else 1


class LazyLogits:
    """`scale * (head(x)[:classes] + bias)`, or `softcap * tanh` of that once `softcap` is set.

    `x` is laid out as the logits are, and has its channels where they have their classes, at
    `class_dim`. An operation that this form cannot hold builds the logits, and returns a tensor.
    """

    def __init__(
        self,
        head: Any,
        x: Tensor,
        classes: int,
        dtype: torch.dtype,
        device: torch.device,
        class_dim: int = -1,
        bias: Tensor | None = None,
        scale: float = 1.0,
        softcap: float | None = None,
        is_moved: bool = False,
    ) -> None:
        self.head, self.x, self.classes, self.class_dim = head, x, classes, class_dim
        # `is_moved` says that the device is one that the model has asked for.
        self.dtype, self.device, self.is_moved = dtype, device, is_moved
        self.bias, self.scale, self.softcap = bias, scale, softcap

    def _with(self, **changes: Any) -> Any:
        return type(self)(**{**{name: getattr(self, name) for name in _FIELDS}, **changes})

    def rows(self) -> Tensor:
        """The head's input, with its channels last."""
        return self.x if self.class_dim == -1 else self.x.movedim(self.class_dim, -1)

    def operands(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The head's weight and bias, with what has since been cut off or added."""
        if weight.shape[0] > self.classes:
            weight, bias = weight[: self.classes], None if bias is None else bias[: self.classes]
        if self.bias is not None:
            added = self.bias.to(weight.device)
            bias = (added if bias is None else bias + added).to(weight.dtype)
        return weight, bias

    def of_operands(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The logits, with their classes last."""
        logits = F.linear(x, weight, bias).to(self.dtype) * self.scale
        return logits if self.softcap is None else torch.tanh(logits) * self.softcap

    def build(self, reason: str) -> Any:
        fallback.warn("loss_head", reason)

        def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return self.of_operands(x, *self.operands(weight, bias))

        logits = self.head.run(self.rows(), product).movedim(-1, self.class_dim).contiguous()
        return logits.to(self.device) if self.is_moved else logits

    def otherwise(self, method: str, *args: Any, **kwargs: Any) -> Any:
        logits = self.build(f"the forward calls {method} on the logits in an unusual way; {_CURE}")
        return getattr(logits, method)(*args, **kwargs)

    @property
    def ndim(self) -> int:
        return self.x.dim()

    @property
    def shape(self) -> torch.Size:
        sizes = list(self.x.shape)
        sizes[self.class_dim] = self.classes
        return torch.Size(sizes)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def scaled(self, factor: Any, divides: bool) -> Any:
        """None if the factor is no positive number."""
        if not isinstance(factor, (int, float)) or not factor > 0:
            return None
        factor = 1 / factor if divides else factor
        if self.softcap is None:
            return self._with(scale=self.scale * factor)
        return self._with(softcap=self.softcap * factor)

    def biased(self, bias: Any, in_place: bool) -> Any:
        """None unless the bias has one value for each class, and comes before any softcap."""
        if bias is None or not guards.plain_floats(bias) or not 0 < bias.dim() <= self.ndim:
            return None
        is_vector = bias.numel() == bias.shape[-1] == self.classes
        if not is_vector or self.class_dim != -1 or self.softcap is not None:
            return None
        added = bias.flatten() / self.scale
        return self._with(
            bias=added if self.bias is None else self.bias + added,
            dtype=self.dtype if in_place else torch.promote_types(self.dtype, bias.dtype),
        )

    def tanh(self) -> Any:
        if self.softcap is None:
            return self._with(softcap=1.0)
        return self.otherwise("tanh")

    def contiguous(self, *args: Any, **kwargs: Any) -> Any:
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        changes: dict[str, Any] = {}
        for value in (*args, kwargs.get("device"), kwargs.get("dtype")):
            if isinstance(value, Tensor):
                changes.update(dtype=value.dtype, device=value.device, is_moved=True)
            elif isinstance(value, torch.dtype):
                changes.update(dtype=value)
            elif value is not None and not isinstance(value, bool):
                changes.update(device=torch.device(value), is_moved=True)
        if changes.get("dtype", self.dtype) in FLOATS:
            return self._with(**changes)
        return self.otherwise("to", *args, **kwargs)

    def type_as(self, other: Tensor) -> Any:
        return self.to(other)

    def double(self) -> Any:
        return self.to(torch.float64)

    def reshape(self, *args: Any, **kwargs: Any) -> Any:
        sizes = _sizes(args)
        if self.class_dim == -1 and sizes and not kwargs and not isinstance(sizes[0], torch.dtype):
            *tokens, last = sizes
            keeps_tokens = last == -1 and math.prod(tokens) == math.prod(self.x.shape[:-1])
            if keeps_tokens or last == self.classes:
                return self._with(x=self.x.reshape(*tokens, self.x.shape[-1]))
        return self.otherwise("reshape", *args, **kwargs)

    def view(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or isinstance(args[0], torch.dtype):
            return self.otherwise("view", *args, **kwargs)
        return self.reshape(*args)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Any:
        if self.class_dim == -1 and end_dim % self.ndim < self.ndim - 1:
            return self._with(x=self.x.flatten(start_dim, end_dim))
        return self.otherwise("flatten", start_dim, end_dim)

    def permute(self, *args: Any, dims: Any = None) -> Any:
        given = _sizes(args) if dims is None else dims
        order = [dim % self.ndim for dim in given]
        class_dim = order.index(self.class_dim % self.ndim) - self.ndim
        return self._with(x=self.x.permute(*given), class_dim=class_dim)

    def transpose(self, dim0: int, dim1: int) -> Any:
        order = list(range(self.ndim))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self.permute(order)

    def movedim(self, source: Any, destination: Any) -> Any:
        if not isinstance(source, int):
            return self.otherwise("movedim", source, destination)
        order = list(range(self.ndim))
        order.insert(destination % self.ndim, order.pop(source))
        return self.permute(order)

    @property
    def mT(self) -> Any:  # noqa: N802
        return self.transpose(-2, -1)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        has_ellipsis = any([part is Ellipsis for part in parts[:-1]])  # noqa: C419
        indexed = sum([_indexed_dims(part) for part in parts])
        if not has_ellipsis and indexed < self.ndim:
            parts = (*parts, slice(None)) if parts[-1] is Ellipsis else (*parts, ..., slice(None))
        last = parts[-1]
        is_prefix = isinstance(last, slice) and last.start is None and last.step is None
        is_list = any([isinstance(part, list) for part in parts])  # noqa: C419
        if self.class_dim != -1 or not is_prefix or is_list or isinstance(last.stop, Tensor):
            return self.otherwise("__getitem__", index)
        stop = self.classes if last.stop is None else last.stop
        classes = min(stop, self.classes) if stop >= 0 else max(self.classes + stop, 0)
        bias = None if self.bias is None else self.bias[:classes]
        return self._with(x=self.x[(*parts[:-1], slice(None))], classes=classes, bias=bias)

    # This comes last, since it hides the built-in name from the annotations after it.
    def float(self) -> Any:
        return self.to(torch.float32)


def arithmetic(name: str, in_place: bool, left: Any, right: Any) -> Any:
    """Takes the place of an operator, given by its name in `ast`, that may have logits."""
    is_left = isinstance(left, LazyLogits)
    logits, other = (left, right) if is_left else (right, left)
    if isinstance(logits, LazyLogits):
        if name == "Add":
            result = logits.biased(other, in_place)
            reason = "the logits get a bias that is not one for each class, or after a softcap"
        else:
            result = logits.scaled(other, name == "Div")
            reason = "the logits are scaled by no positive number"
        if result is not None:
            return result
        built = logits.build(f"{reason}; {_CURE}")
        return arithmetic(name, in_place, *((built, other) if is_left else (other, built)))
    return _OPERATORS[name][1 if in_place else 0](left, right)


def is_tanh(function: Any) -> bool:
    return function is _TANH or function is _FUNCTIONAL_TANH


def call_tanh(function: Any, logits: Any) -> Any:
    if not isinstance(logits, LazyLogits):
        return function(logits)
    if is_tanh(function):
        return logits.tanh()
    return function(logits.build(fallback.replaced("tanh", function)))


def logits_to_return(logits: Any) -> Any:
    return None if isinstance(logits, LazyLogits) else logits
