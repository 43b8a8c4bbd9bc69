"""softmax."""

from torch import Tensor

from .core import checks
from .core.axes import ROWS, Axes
from .core.gradients import define_backward
from .core.layout import empty_like
from .core.op import Op
from .core.precision import compute_dtype


def reference(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x)).softmax(-1).to(x.dtype)


softmax = Op(
    "softmax(Tensor x) -> Tensor",
    check=lambda x: checks.rows("x", x),
    allocate=empty_like,
    reference=reference,
    axes=Axes({"x": ROWS}, results=("x",)),
)
softmax_backward = define_backward(softmax, wrt=("x",))
