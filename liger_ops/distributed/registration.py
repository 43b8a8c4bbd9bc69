"""Gives every op its rule for DTensors: the one that follows from its axes, or one of its own."""

from collections.abc import Callable
from typing import Any

import torch

from torch_library_defs.core import compile_cache, sharded
from torch_library_defs.core.op import COMPOSITES, OPS, Composite, Op
from torch_library_defs.core.signature import Signature
from torch_library_defs.core.torch_internals import in_fake_mode

from . import losses, rules
from .split import Split

# Returns the op's results as DTensors. It runs below autograd.
Rule = Callable[[Op, Split], Any]


def _register(op: Signature, call: Callable[[tuple[Any, ...]], Any]) -> None:
    def handler(cls: type, func: Any, types: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        # Dynamo calls this on fake tensors before it looks in any cache. A graph holds this rank's
        # offsets, and the caches' keys tell ranks apart only by device.
        if in_fake_mode():
            compile_cache.add_tag(f"+liger-rank{torch.distributed.get_rank()}.")
        with torch.no_grad():
            return call(tuple(args))

    sharded.register_rule(op.overload, handler)


def _register_op(op: Op, rule: Rule) -> None:
    def call(args: tuple[Any, ...]) -> Any:
        op.checked(args)
        return rule(op, Split(op, op.by_name(args)))

    _register(op, call)


def _register_composite(op: Composite) -> None:
    """In inference mode a composite reaches DTensor whole."""
    _register(op, lambda args: op.decomposed(*args))


def register_rules() -> None:
    own: dict[Op, Rule] = {**rules.RULES, **losses.RULES}
    for op in OPS:
        if op.axes is not None:
            _register_op(op, own.get(op, rules.on_local_shards))
    for composite in COMPOSITES:
        _register_composite(composite)
