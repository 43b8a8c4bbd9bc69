"""qk_norm_rope: rms_norm over each head of q and k, then rope."""

from torch import Tensor

from . import rms_norm, rotary
from .core import checks
from .core.gradients import define_backward
from .core.layout import empty_in_order_of
from .core.op import Op


def check(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    offset: float,
    casting_mode: str,
    heads_dim: int,
) -> None:
    rotary.check_rope(q, k, cos, sin, heads_dim)
    checks.per_channel("q_weight", q_weight, "q", q)
    checks.per_channel("k_weight", k_weight, "k", k)
    rms_norm.check_options(eps, casting_mode)


def allocate(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    offset: float,
    casting_mode: str,
    heads_dim: int,
) -> rotary.Pair:
    return (
        empty_in_order_of(q, rms_norm.result_dtype(q.dtype, q_weight, casting_mode)),
        empty_in_order_of(k, rms_norm.result_dtype(k.dtype, k_weight, casting_mode)),
    )


def reference(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    offset: float,
    casting_mode: str,
    heads_dim: int,
) -> rotary.Pair:
    q = rms_norm.reference(q, q_weight, eps, offset, casting_mode)
    k = rms_norm.reference(k, k_weight, eps, offset, casting_mode)
    return rotary.rope_reference(q, k, cos, sin, heads_dim, False)


qk_norm_rope = Op(
    "qk_norm_rope(Tensor q, Tensor k, Tensor? q_weight, Tensor? k_weight, Tensor cos, Tensor sin, "
    f"{rms_norm.OPTIONS}, int unsqueeze_dim=1) -> (Tensor, Tensor)",
    check=check,
    allocate=allocate,
    reference=reference,
    axes=rotary.axes,
)
qk_norm_rope_backward = define_backward(
    qk_norm_rope,
    grads=rotary.GRADS,
    wrt=("q", "k", "q_weight", "k_weight", "cos", "sin"),
    allocate=rotary.allocate_gradients,
)
