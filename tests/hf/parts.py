"""Compares one patched module with its stock twin, on inputs of the test's choice."""

import copy
import warnings

import torch

import liger_ops

from .families import randomise_vectors
from .steps import Compiled, as_tuple, seen_ops


def patched_pair(module, **options):
    """The stock module with random vectors, a patched copy, and the report."""
    stock = randomise_vectors(module)
    patched = copy.deepcopy(stock)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "patch: nothing")
        return stock, patched, liger_ops.patch(patched, **options)


def details(entries):
    return {entry.detail.split()[0] for entry in entries}


def _run(call, module, args, kwargs):
    leaves = []

    def leaf(x):
        if not (isinstance(x, torch.Tensor) and x.is_floating_point()):
            return x
        leaves.append(x.clone().requires_grad_())
        return leaves[-1].clone()

    results = as_tuple(call(*map(leaf, args), **{name: leaf(x) for name, x in kwargs.items()}))
    upstream = [torch.arange(y.numel()).cos().view(y.shape).to(y) for y in results]
    wanted = [*leaves, *module.parameters()]
    return [*results, *torch.autograd.grad(results, wanted, upstream, materialize_grads=True)]


def same_call(patched, stock, *args, **kwargs):
    """Asserts equal dtypes, values and gradients, and returns the ops that ran."""
    expected = _run(stock, stock, args, kwargs)
    if isinstance(patched, Compiled):
        actual, ops = _run(patched.call, patched.model, args, kwargs), patched.ops
    else:
        with seen_ops() as ops:
            actual = _run(patched, patched, args, kwargs)
    is_narrow = torch.is_autocast_enabled("cpu") or any(x.element_size() == 2 for x in expected)
    for ours, theirs in zip(actual, expected, strict=True):
        atol = (3e-2 if is_narrow else 2e-5) * theirs.abs().max().item()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=atol)
    return ops


class OnSomeRows(torch.nn.Module):
    """Calls a module on a number of tokens that depends on data, as after removing padding."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, is_kept, *tensors):
        (kept,) = is_kept.nonzero(as_tuple=True)
        torch._check(kept.shape[0] >= 2)
        return self.inner(*[x.index_select(1, kept) for x in tensors])


def same_on_some_rows(patched, stock, *tensors):
    """`same_call` under torch.compile, with an unbacked size in dimension 1."""
    is_kept = torch.arange(tensors[0].shape[1]) != 1
    return same_call(Compiled(OnSomeRows(patched)), OnSomeRows(stock), is_kept, *tensors)
