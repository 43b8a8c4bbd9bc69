"""tvd_signs: `tvd`, and the sign of each `p - q` in two bits.

Backward then reads a sixteenth of the bytes of p and q. Eager calls of `tvd` come here by
themselves, so compilers, selective checkpoints and sharding rules see only the public op.
"""

from typing import Any

import torch
from torch import Tensor

from ..core import checks
from ..core.gradients import allocate_needed, register_with_saved_results
from ..core.op import Op
from ..core.torch_internals import has_saved_tensor_hooks
from . import tvd
from .labels import kept_rows

# So many signs make an int16, the first in its lowest bits. 1 is positive, 2 negative, 0 neither.
PER_WORD = 8
_ARGUMENTS = "Tensor p, Tensor q, Tensor? shift_labels, str reduction, SymInt ignore_index"


def _shape(p: Tensor) -> tuple[int, int]:
    return p.shape[0], p.shape[1] // PER_WORD


def _check(p: Tensor, q: Tensor, labels: Tensor | None, reduction: str, ignore_index: int) -> None:
    tvd.check(p, q, labels, reduction, ignore_index)
    if p.shape[1] % PER_WORD:
        checks.reject("p", f"have a multiple of {PER_WORD} columns", p.shape)


def _allocate(p: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return tvd.allocate(p, *rest), p.new_empty(_shape(p), dtype=torch.int16)


def _reference(
    p: Tensor, q: Tensor, labels: Tensor | None, reduction: str, ignore_index: int
) -> tuple[Tensor, Tensor]:
    codes = (p > q).short() + 2 * (p < q).short()
    if labels is not None:
        codes = codes * kept_rows(labels, ignore_index)[:, None]
    shifts = 2 * torch.arange(PER_WORD, dtype=torch.int16, device=p.device)
    signs = (codes.reshape(*_shape(p), PER_WORD) << shifts).sum(-1, dtype=torch.int16)
    return tvd.reference(p, q, labels, reduction, ignore_index), signs


tvd_signs = Op(
    f"tvd_signs({_ARGUMENTS}) -> (Tensor, Tensor)",
    check=_check,
    allocate=_allocate,
    reference=_reference,
    public_name="tvd",
)


def _check_backward(grad: Tensor, needs: int, signs: Tensor, p: Tensor, *rest: Any) -> None:
    _check(p, *rest)
    checks.gradient("grad", grad, tvd.result_shape(p, *rest), p)
    if (signs.shape, signs.dtype, signs.device) != (_shape(p), torch.int16, p.device):
        checks.reject("signs", "be the second result of tvd_signs", signs.shape)


tvd_signs_backward = Op(
    f"tvd_signs_backward(Tensor grad, int needs, Tensor signs, {_ARGUMENTS}) -> (Tensor?, Tensor?)",
    check=_check_backward,
    allocate=lambda grad, needs, signs, p, q, *_: allocate_needed(needs, p, q),
    reference=lambda grad, needs, signs, *rest: tvd.tvd_backward.reference(grad, needs, *rest),
)
register_with_saved_results(tvd_signs, tvd_signs_backward, ("p", "q"))


def _applies(p: Any, *_: Any) -> bool:
    fits = isinstance(p, Tensor) and p.dim() == 2 and p.shape[1] % PER_WORD == 0
    # A checkpoint's two forwards must save the same tensors, even if only one is in a mode.
    return fits and not has_saved_tensor_hooks()


tvd.tvd.divert_in_eager(_applies, lambda *args: tvd_signs(*args)[0])
