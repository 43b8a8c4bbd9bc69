"""One forward and backward pass, on stand-ins for the model's tensors and the batch's."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from liger_ops import functional
from torch_library_defs.core.op import OPS
from torch_library_defs.core.torch_internals import in_fake_mode, own_buffers, own_parameters

from ..patching import patch, unpatch
from ..rules.decoder.mask_arguments import is_cache
from . import state

Batch = dict[str, Any]
# The keywords that only a patched model takes.
_PATCH_KEYWORDS = ("skip_logits",)


class Step(NamedTuple):
    loss: float
    # By name, on the CPU. A tensor that got no gradient has no entry.
    gradients: dict[str, Tensor]


def _copy_of(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    widens = dtype is not None and tensor.is_floating_point()
    return tensor.detach().to(dtype if widens else tensor.dtype, copy=True)


class _DetachedCopies(TorchFunctionMode):
    """Lets `deepcopy` take tensors that have a history, as those in a cache may."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return _copy_of(args[0], self.dtype)
        return func(*args, **(kwargs or {}))


def _copy_batch(batch: Batch, dtype: torch.dtype | None, leaves: dict[str, Tensor]) -> Batch:
    """Adds the inputs that want a gradient to `leaves`."""
    copied = dict(batch)
    for name, value in batch.items():
        if isinstance(value, Tensor):
            copied[name] = _copy_of(value, dtype)
            if value.requires_grad:
                leaves[name] = copied[name].requires_grad_()
        elif isinstance(value, (list, tuple, dict)) or is_cache(value):
            with _DetachedCopies(dtype):
                copied[name] = copy.deepcopy(value)
    return copied


def _install_stand_ins(model: nn.Module, dtype: torch.dtype | None) -> dict[str, Tensor]:
    """Replaces buffers by copies, and trained parameters by new ones on the same memory.

    Those have no `.grad` and no hooks, and unlike `torch.autograd.grad` they work with reentrant
    checkpointing. Returns them by name.
    """
    leaves: dict[str, Tensor] = {}
    stand_ins: dict[Tensor, Tensor] = {b: _copy_of(b, dtype) for b in model.buffers()}
    # An embedding with `max_norm` writes to its weight.
    written = {m.weight for m in model.modules() if isinstance(m, nn.Embedding) and m.max_norm}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or parameter in written:
            data = _copy_of(parameter, None) if parameter in written else parameter.detach()
            stand_ins[parameter] = nn.Parameter(data, parameter.requires_grad)
            vars(stand_ins[parameter]).update(vars(parameter))
        if parameter.requires_grad:
            leaves[name] = stand_ins[parameter]
    for module in model.modules():
        for tensors in (own_parameters(module), own_buffers(module)):
            tensors.update({name: stand_ins.get(t, t) for name, t in tensors.items()})
    return leaves


def _move_gradient(gradients: dict[str, Tensor], name: str, leaf: Tensor) -> None:
    """Takes each gradient off the device as soon as it is made."""
    if leaf.grad is not None:
        gradient, leaf.grad = leaf.grad.detach().to_dense().cpu(), None
        gradients[name] = gradients[name] + gradient if name in gradients else gradient


def _loss_in(output: Any) -> Tensor:
    if isinstance(output, Mapping):
        loss = output.get("loss")
    elif isinstance(output, (tuple, list)) and output and not hasattr(output, "loss"):
        loss = output[0]
    else:
        loss = getattr(output, "loss", output)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ValueError("verify: the model returned no scalar loss; put labels in the batch")
    return loss


@contextlib.contextmanager
def without_autocast(devices: list[torch.device]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device in devices:
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def run(
    model: nn.Module,
    batch: Batch,
    context: Callable[[], Any] = contextlib.nullcontext,
    dtype: torch.dtype | None = None,
    backward: bool = True,
) -> Step:
    """`context()` is entered once the stand-ins are in place. Inputs and buffers take `dtype`."""
    gradients: dict[str, Tensor] = {}
    devices = state.devices_of(model)
    with state.restored(model), contextlib.ExitStack() as stack:
        # Autocast would keep its copies of the stand-ins until the caller's block ends.
        stack.callback(torch.clear_autocast_cache)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        leaves = _install_stand_ins(model, dtype)
        # The model may also reach a parameter by another way, such as a list or a closure.
        for parameter in trained:
            stack.callback(parameter.requires_grad_)
            parameter.requires_grad_(False)
        batch = _copy_batch(batch, dtype, leaves)
        for name, leaf in leaves.items():
            leaf.register_post_accumulate_grad_hook(partial(_move_gradient, gradients, name))
        stack.enter_context(context())
        loss = _loss_in(model(**batch))
        if backward and loss.requires_grad:
            with without_autocast(devices):
                # `loss.backward` would leave the function modes that a checkpoint's rerun needs.
                torch.autograd.backward(get_gradient_edge(loss), torch.ones_like(loss))
    return Step(loss.item(), gradients)


def run_stock(model: nn.Module, batch: Batch, *args: Any, **options: Any) -> Step:
    """`run` on the stock classes, with no compiled code."""
    batch = {name: value for name, value in batch.items() if name not in _PATCH_KEYWORDS}
    with state.restored(model), torch.compiler.set_stance("force_eager"):
        state.make_stock(model)
        return run(model, batch, *args, **options)


def run_patched(model: nn.Module, batch: Batch, ops: set[str]) -> Step:
    """`run` on the model as it is, or with a temporary patch if it has none. Adds to `ops`."""
    with state.restored(model), contextlib.ExitStack() as stack:
        if not state.is_patched(model):
            # The patch may also edit what `restored` cannot see, such as a wrapper's closure.
            stack.callback(unpatch, model)
            patch(model)
        return run(model, batch, partial(noting_ops, ops))


@contextlib.contextmanager
def noting_ops(names: set[str]) -> Iterator[None]:
    """Adds to `names` the public ops that run, in compiled code too.

    A dispatch mode would change the route that the ops take, so this watches them allocate.
    """

    def allocate(name: str, original: Callable[..., Any], *args: Any) -> Any:
        if not in_fake_mode():
            names.add(name)
        return original(*args)

    originals = {op: op.allocate for op in OPS if hasattr(functional, op.public_name)}
    try:
        for op, original in originals.items():
            op.allocate = partial(allocate, op.public_name, original)
        yield
    finally:
        for op, original in originals.items():
            op.allocate = original
