"""Runs `varlen_attention` on the FlashAttention and cuDNN kernels that PyTorch ships.

They trust `cu_seqlens`, so a small Triton kernel goes before them and asserts that it is sound.
"""

from functools import cache
from typing import Any, Protocol

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor
from torch.nn.attention import SDPBackend

from torch_library_defs import attention, blockwise_attention
from torch_library_defs.attention import Upstream
from torch_library_defs.blockwise_attention import Attention
from torch_library_defs.core import torch_internals
from torch_library_defs.core.checks import FLOAT32_TINY
from torch_library_defs.core.gradients import Gradients

from ..backend import kernel_for
from ..devices import DeviceProfile, has_flash_attention, profile_of
from .runtime.hand_over import hand_over
from .runtime.launch import asserting_kernel
from .runtime.tiling import VECTOR_BYTES, Tiling, ceil_div

# FlashAttention lays the documents along a dimension of the grid that has this limit.
_MOST_DOCUMENTS = 65535
# cuDNN takes longer to launch, which pays off only from this many pairs of a query and a key.
_FEWEST_PAIRS_FOR_CUDNN = 2**24
# It plans each new shape for over 0.1 s, so lengths are rounded up to so many binary digits.
_LENGTH_DIGITS = 6
# Not every release of it has a backward pass for wider heads.
_WIDEST_FOR_CUDNN = 128


@asserting_kernel
def _check_offsets(
    OFFSETS: tl.tensor, count: tl.tensor, tokens: tl.tensor, longest: tl.tensor, T: tl.constexpr
) -> None:
    for tile in range(tl.program_id(0), tl.cdiv(count, T.piece), tl.num_programs(0)):
        at = tile * T.piece + tl.arange(0, T.piece)
        start = tl.load(OFFSETS + at, at < count, other=0).to(tl.int64)
        end = tl.load(OFFSETS + at + 1, at + 1 < count, other=0).to(tl.int64)
        sound = tl.where(at + 1 < count, (start <= end) & (end - start <= longest), start == tokens)
        sound = sound & ((at > 0) | (start == 0))
        tl.device_assert(sound | (at >= count), "varlen_attention: cu_seqlens is malformed")


@cache
def _offset_tiles(profile: DeviceProfile) -> Tiling:
    piece = 128
    # The kernel keeps no more than sixteen int64 values live for each offset.
    return Tiling(profile, piece, piece, rows=1, warps=1, live_bytes=16 * 8 * piece)


def _asserted(call: Attention) -> Attention:
    """Asserts on the device that the call's indices are sound. Returns it with dense offsets."""
    if not call.cu_seqlens.is_contiguous():
        call = call._replace(cu_seqlens=call.cu_seqlens.contiguous())
    device, count, tokens = call.q.device, call.cu_seqlens.shape[0], call.q.shape[0]
    T = _offset_tiles(profile_of(device))
    operands = (call.cu_seqlens, count, tokens, min(call.max_seqlen, tokens))
    _check_offsets(device, ceil_div(count, T.piece), operands, T)
    attention.assert_padding_in_range(call)
    return call


def _aligned(rows: Tensor) -> Tensor:
    """Copies heads that the kernels could not read as 16-byte vectors."""
    token, head, channel = rows.stride()
    if channel == 1 and (rows.data_ptr() | (token | head) * rows.itemsize) % VECTOR_BYTES == 0:
        return rows
    return rows.clone(memory_format=torch.contiguous_format)


@cache
def _no_random_state(device: torch.device) -> Tensor:
    """The backward kernels ask for dropout's random state, and without dropout never read it."""
    return torch.empty(2, dtype=torch.int64, device=device)


class _Route(Protocol):
    """One way to a fused kernel. It knows nothing of sinks. `lse` is `[Hq, T]`."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]: ...


class _Flash:
    """FlashAttention's kernel for documents of any lengths."""

    def __init__(self, call: Attention, window: int | None) -> None:
        # If told that the longest has one token, it assumes that no document is empty.
        self.longest = longest = max(min(call.max_seqlen, call.q.shape[0]), 2)
        self.layout = (call.cu_seqlens, call.cu_seqlens, longest, longest, 0.0, call.causal)
        self.options: dict[str, Any] = {"scale": call.softmax_scale}
        if window is not None:
            ahead = 0 if call.causal else window - 1
            self.options.update(window_size_left=window - 1, window_size_right=ahead)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch_internals.flash_attention(q, k, v, *self.layout, False, **self.options)
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        flash, state = torch_internals.flash_attention_backward, _no_random_state(q.device)
        return flash(grad, q, k, v, out, lse, *self.layout, state, state, **self.options)


class _FlashBeforePadding(_Flash):
    """Causal documents that end in padding, and so have more queries than keys.

    FlashAttention lines up the last query with the last key. We need the first ones lined up, so
    the tokens go in reversed, and each query looks ahead instead of back.
    """

    def __init__(self, call: Attention, window: int | None, keys: Tensor, cu_keys: Tensor) -> None:
        super().__init__(call, None)
        self.keys, longest = keys.flip(0), self.longest
        offsets = (call.q.shape[0] - call.cu_seqlens.flip(0), keys.shape[0] - cu_keys.flip(0))
        self.layout = (*offsets, longest, longest, 0.0, False)
        self.options.update(window_size_left=0, window_size_right=(window or longest) - 1)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = super().forward(q.flip(0), k[self.keys], v[self.keys])
        return out.flip(0), lse.flip(1)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        grad_q, *of_keys = super().backward(
            grad.flip(0), q.flip(0), k[self.keys], v[self.keys], out.flip(0), lse.flip(1)
        )
        spread = (k.new_zeros(k.shape).index_copy_(0, self.keys, part) for part in of_keys)
        return grad_q.flip(0), *spread


class _Cudnn:
    """Documents of one length as a dense batch, which on Hopper is nearly twice as fast."""

    def __init__(self, call: Attention, documents: int) -> None:
        self.documents, self.length = documents, call.q.shape[0] // documents
        self.causal, self.scale = call.causal, call.softmax_scale
        # No causal query sees the zeros that are added at the end.
        step = 1 << max(self.length.bit_length() - _LENGTH_DIGITS, 0)
        self.added = -self.length % step if call.causal else 0

    def _batched(self, tokens: Tensor) -> Tensor:
        """`[T, H, D]` as `[N, H, S, D]`."""
        rows = tokens.unflatten(0, (self.documents, self.length))
        if self.added:
            rows = torch.cat(
                (rows, rows.new_zeros((self.documents, self.added, *rows.shape[2:]))), 1
            )
        return rows.transpose(1, 2)

    def _flat(self, batched: Tensor) -> Tensor:
        return batched.transpose(1, 2)[:, : self.length].flatten(0, 1)

    def is_preferred(self, call: Attention) -> bool:
        """Whether SDPA would take it, which follows the card and the user's settings."""
        heads = (part[None].transpose(1, 2) for part in (call.q, call.k, call.v))
        choice = torch_internals.sdpa_backend(*heads, is_causal=self.causal, enable_gqa=True)
        return choice == SDPBackend.CUDNN_ATTENTION.value

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch_internals.cudnn_attention(
            *map(self._batched, (q, k, v)), None, True, 0.0, self.causal, scale=self.scale
        )
        return self._flat(out), self._flat(lse).reshape(q.shape[:2]).t()

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        heads = map(self._batched, (grad.contiguous(), q, k, v, out))
        state, length = _no_random_state(q.device)[0], self.length + self.added
        options = (state, state, None, None, None, length, length, 0.0, self.causal)
        grads = torch_internals.cudnn_attention_backward(
            *heads, self._batched(lse.t()[..., None]).contiguous(), *options, scale=self.scale
        )
        return tuple(map(self._flat, grads))


def _padded_route(call: Attention, window: int | None) -> _Route | None:
    """Reading where the padding lies waits for the device, which a CUDA graph cannot."""
    if not call.causal or torch.cuda.is_current_stream_capturing():
        return None
    is_key = call.is_key()
    starts_run = is_key & F.pad(~is_key[:-1], (1, 0))
    starts_run = F.pad(starts_run, (0, 1)).index_fill_(0, call.cu_seqlens.long(), False)
    key_after_padding, count = torch.stack((starts_run.sum(), is_key.sum())).tolist()
    if key_after_padding or count == 0:
        return None
    cu_keys = F.pad(is_key.cumsum(0, dtype=torch.int32), (1, 0))[call.cu_seqlens]
    keys = torch.argsort(~is_key, stable=True)[:count]
    return _FlashBeforePadding(call, window, keys, cu_keys)


def _route(call: Attention) -> _Route | None:
    """The fastest fused kernel for this call; None where there is none."""
    q, documents = call.q, call.cu_seqlens.shape[0] - 1
    tokens, _, head_size = q.shape
    if not has_flash_attention(q.device, q.dtype, head_size) or q.numel() == 0:
        return None
    # The kernels scale a row's greatest score, and so take the scale to be positive.
    if not 0 < documents <= _MOST_DOCUMENTS or call.softmax_scale < FLOAT32_TINY:
        return None
    longest = min(call.max_seqlen, tokens)
    window = call.window if call.window is not None and call.window < longest else None
    if call.padding is not None and call.padding.shape[0]:
        return _padded_route(call, window)
    if (
        documents * longest == tokens
        and window is None
        and tokens * longest >= _FEWEST_PAIRS_FOR_CUDNN
        and head_size <= _WIDEST_FOR_CUDNN
        and not torch.are_deterministic_algorithms_enabled()
        and (dense := _Cudnn(call, documents)).is_preferred(call)
    ):
        return dense
    return _Flash(call, window)


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """A sink only takes a share of each softmax. The fused backward then needs no change."""
    of_keys = lse.masked_fill(lse == torch.inf, -torch.inf)
    total = torch.logaddexp(of_keys, sinks.to(lse.dtype)[:, None])
    total.masked_fill_(total == -torch.inf, torch.inf)
    return out.mul_((of_keys - total).exp().t()[..., None]), total


@kernel_for(attention.varlen_attention_forward)
def forward(results: tuple[Tensor, Tensor], call: Attention) -> None:
    call = _asserted(call)
    route = _route(call)
    if route is None:
        out, lse = blockwise_attention.forward(call)
    else:
        out, lse = route.forward(_aligned(call.q), _aligned(call.k), _aligned(call.v))
        if call.sinks is not None:
            out, lse = _with_sinks(out, lse, call.sinks)
    for result, value in zip(results, (out, lse), strict=True):
        hand_over(result, value)


@kernel_for(attention.varlen_attention_backward)
def backward(results: Gradients, upstream: Upstream, call: Attention) -> None:
    grad, out, lse, call = upstream.grad, upstream.out, upstream.lse, _asserted(call)
    route = _route(call)
    if route is None:
        blockwise_attention.backward(results, grad, call)
        return
    *of_heads, of_sinks = results
    if any(result is not None for result in of_heads):
        grad, q, k, v, out = map(_aligned, (grad, call.q, call.k, call.v, out))
        found = route.backward(grad, q, k, v, out, lse.contiguous())
        for result, value in zip(of_heads, found, strict=True):
            if result is not None:
                hand_over(result, value)
    if of_sinks is not None and call.sinks is not None:
        shares = (call.sinks.to(lse.dtype)[:, None] - lse).exp()
        of_sinks.copy_(-(shares * (grad.float() * out).sum(-1).t()).sum(1))
