"""Keeps SDPA's fast paths under torch.compile.

In eager mode transformers looks at the positions, finds one plain sequence, and passes SDPA no
mask. While tracing it cannot look, so it always builds a dense one. But when the caller gave no
mask, positions or cache, there is nothing to look at.
"""

import ast
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import guards
from .plan import Plan
from .source import Method, assigned_name, mentions

_MASKS = {"create_causal_mask": False, "create_sliding_window_causal_mask": True}
_PLAIN_ARGUMENTS = ("config", "inputs_embeds", "past_key_values", "position_ids", "layer_idx")
_COUNTING = {"arange", "unsqueeze", "view", "expand"}
# Set on a dense mask that is known to be a causal window of that many keys and nothing else.
_WINDOW = "_liger_window"


def _is_plain(counted_positions: bool, kwargs: dict[str, Any]) -> bool:
    config, cache = kwargs["config"], kwargs.get("past_key_values")
    if config._attn_implementation != "sdpa" or not getattr(config, "is_causal", True):
        return False
    if any(value is not None and name not in _PLAIN_ARGUMENTS for name, value in kwargs.items()):
        return False
    if cache is not None and (
        type(cache).__name__ != "DynamicCache" or cache.get_seq_length() != 0
    ):
        return False
    return counted_positions or kwargs.get("position_ids") is None


def mask(create: Any, sliding: tuple[Any, ...], counted_positions: bool, /, **kwargs: Any) -> Any:
    if not (guards.compiling() and _is_plain(counted_positions, kwargs)):
        return create(**kwargs)
    window = getattr(kwargs["config"], "sliding_window", None)
    if create not in sliding or (window is not None and kwargs["inputs_embeds"].shape[1] < window):
        return None
    dense = create(**kwargs)
    dense._liger_window = window
    return dense


def _windows(x: Tensor, block: int, reach: int) -> Tensor:
    """`[B, H, S, D]` as `[B * S / block, H, reach + block, D]`: each block, and what precedes."""
    padded = F.pad(x.transpose(1, 2), (0, 0, 0, 0, reach, 0)).unflatten(1, (-1, block))
    count = x.shape[2] // block
    shifted = [padded[:, first : first + count] for first in range(reach // block + 1)]
    return torch.cat(shifted, 2).flatten(0, 1).transpose(1, 2)


def attend(
    interface: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, dense: Any, /, **kwargs: Any
) -> Any:
    """A sliding window as a batch of blocks, so that SDPA skips the keys that no query sees."""
    window = getattr(dense, _WINDOW, None) if guards.compiling() else None
    if window is None:
        return interface(module, q, k, v, dense, **kwargs)
    batch, length = q.shape[0], q.shape[2]
    # Blocks of half a window: each query then meets 1.5 windows of keys.
    block = (window + 1) // 2
    reach = 2 * block
    if (
        interface.__name__ != "sdpa_attention_forward"
        or any(isinstance(v, Tensor) and n != "position_ids" for n, v in kwargs.items())
        or k.shape[2] != length
        or length < 2 * (reach + block)
        or length % block != 0
    ):
        return interface(module, q, k, v, dense, **kwargs)
    count = length // block
    starts = (torch.arange(batch * count, device=q.device) % count * block)[:, None, None, None]
    keys = torch.arange(-reach, block, device=q.device)
    distance = torch.arange(block, device=q.device)[:, None] - keys
    visible = (distance >= 0) & (distance < window) & (starts + keys >= 0)
    queries = q.transpose(1, 2).unflatten(1, (count, block)).flatten(0, 1).transpose(1, 2)
    k, v = _windows(k, block, reach), _windows(v, block, reach)
    result, weights = interface(module, queries, k, v, visible, **kwargs)
    return result.reshape(batch, length, *result.shape[2:]), weights


def _counts_positions(method: Method) -> bool:
    """Whether the method's own `position_ids` just count up."""
    if "position_ids" not in method.parameters:
        return False
    values = [s.value for s in method.nodes(ast.Assign) if assigned_name(s) == "position_ids"]
    for node in (node for value in values for node in ast.walk(value)):
        match node:
            case ast.Call(ast.Attribute(_, name)) if name in _COUNTING:
                if name == "arange" and len(node.args) > 2:
                    return False
            case ast.Call() | ast.BinOp(op=ast.Mult() | ast.Mod() | ast.FloorDiv() | ast.Sub()):
                return False
    return True


def _mask_functions(method: Method, node: ast.expr) -> list[Any] | None:
    """transformers' mask functions that the callee can be; None if it can be anything else."""
    choices = [node]
    if isinstance(node, ast.Name) and node.id not in method.parameters:
        values = [s.value for s in method.nodes(ast.Assign) if assigned_name(s) == node.id]
        if values and len(values) == len(mentions(method.tree, node.id, ast.Store)):
            choices = [
                choice
                for value in values
                for choice in (
                    [value.body, value.orelse] if isinstance(value, ast.IfExp) else [value]
                )
            ]
    functions = [method.resolve(choice) for choice in choices]
    for create in functions:
        from_transformers = getattr(create, "__module__", None) == "transformers.masking_utils"
        if not from_transformers or create.__name__ not in _MASKS:
            return None
    return functions


def _rewrite_masks(plan: Plan, method: Method) -> None:
    calls = []
    for call in method.nodes(ast.Call):
        functions = None if call.args else _mask_functions(method, call.func)
        if functions:
            calls.append((call, tuple(create for create in functions if _MASKS[create.__name__])))
    if not calls:
        return
    counted = "position_ids is None" if _counts_positions(method) else "False"
    first = ast.parse(f"_liger_counted = {counted}").body[0]
    method.tree.body.insert(0, ast.increment_lineno(first, method.tree.lineno - 1))
    for call, sliding in calls:
        flags = (method.constant(sliding), ast.Name("_liger_counted", ast.Load()))
        method.replace(call, method.call(mask, call.func, *flags, keywords=call.keywords))
    plan.replaced("causal_path", "no dense mask under torch.compile for plain sequences")


def add_to(plan: Plan) -> None:
    method = plan.method("forward")
    if method is None:
        return
    _rewrite_masks(plan, method)
    if getattr(getattr(plan.module, "config", None), "sliding_window", None) is None:
        return
    for call in method.nodes(ast.Call):
        match call:
            case ast.Call(ast.Name("attention_interface"), [ast.Name(), _, _, _, _] as args):
                method.replace(call, method.call(attend, call.func, *args, keywords=call.keywords))
