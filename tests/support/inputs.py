"""Seeded random tensors in the memory layouts that users pass."""

import itertools

import torch

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def _nan_buffer(x, shape):
    """A buffer of NaN, so that reading its unused part shows in the result."""
    fill = float("nan") if x.is_floating_point() or x.is_complex() else 0
    return x.new_full(shape, fill)


def _swap(x, a, b):
    return x.transpose(a, b).contiguous().transpose(a, b)


def _packed(x):
    width = x.shape[-1]
    return _nan_buffer(x, (*x.shape[:-1], 2 * width))[..., width:].copy_(x)


def _unaligned(x):
    return _nan_buffer(x, (*x.shape[:-1], x.shape[-1] + 3))[..., 1:-2].copy_(x)


def _shifted(x):
    return _nan_buffer(x, (x.numel() + 1,))[1:].view(x.shape).copy_(x)


def _every_other(x):
    return _nan_buffer(x, (*x.shape[:-1], 2 * x.shape[-1]))[..., ::2].copy_(x)


LAYOUTS = {
    "contiguous": lambda x: x,
    "packed": _packed,  # the second half of a packed projection
    "heads": lambda x: _swap(x, -3, -2) if x.ndim > 2 else x,  # [B,S,H,D] seen as [B,H,S,D]
    "unaligned": _unaligned,  # padded rows at an odd address
    "shifted": _shifted,  # dense, at an odd address
    "transposed": lambda x: _swap(x, -2, -1) if x.ndim > 1 else x,
    "every_other": _every_other,
    "expanded": lambda x: x[:1].expand(x.shape) if x.ndim > 1 else x,
}


class Maker:
    """Makes the tensors of one call. Successive tensors take successive `layouts`.

    `dtype` is that of activations. `param_dtype` is that of whatever autocast may leave in
    another dtype: weights, tables, the residual stream.
    """

    def __init__(
        self, device, dtype=torch.float32, param_dtype=None, layouts=("contiguous",), seed=0
    ):
        self.device = device
        self.dtype = dtype
        self.param_dtype = param_dtype or dtype
        self._layouts = itertools.cycle(layouts)
        self._generator = torch.Generator().manual_seed(seed)

    def randn(self, *shape):
        return torch.randn(shape, generator=self._generator, dtype=torch.float64)

    def place(self, values, dtype):
        x = values.to(dtype).to(self.device)
        return LAYOUTS[next(self._layouts)](x) if x.ndim else x

    def activation(self, *shape, mean=0.0, std=1.0):
        return self.place(mean + std * self.randn(*shape), self.dtype)

    def param(self, *shape, mean=0.0, std=1.0):
        return self.place(mean + std * self.randn(*shape), self.param_dtype)

    def indices(self, *shape, size, ignore_index=None, dtype=torch.int64):
        """Indices below `size`. The first is the largest, and every third is `ignore_index`."""
        values = torch.randint(size, shape, generator=self._generator)
        values.view(-1)[:1] = size - 1
        if ignore_index is not None:
            values.view(-1)[1::3] = ignore_index
        return self.place(values, dtype)

    def upstream(self, results):
        """A gradient for each result. The mean keeps sums over all rows from cancelling."""
        return [self.place(0.5 + self.randn(*y.shape), y.dtype) for y in results]
