"""Finds a module's call of its attention function, and a decoder's masks and loop over layers."""

import ast
from typing import Any, NamedTuple

from torch import nn

from ..plan import Plan
from ..source import Method, assigned_name, mentions
from .batch import Batch, Permits
from .documents import attend

# On the class of a module whose attention can take `Documents`.
ATTENDS = "_liger_attends"
# The keyword under which a decoder's own code gets its `Batch`.
BATCH = "liger_batch"

_MASKS = ("create_causal_mask", "create_sliding_window_causal_mask")
_COUNTING = {"arange", "unsqueeze", "view", "expand"}


def edit_attention(plan: Plan, helper: Any = attend) -> None:
    method = plan.method("forward")
    for call in method.nodes(ast.Call) if method else ():
        match call:
            case ast.Call(ast.Name("attention_interface"), [ast.Name(), _, _, _, *rest], keywords):
                masks = [*rest, *(k.value for k in keywords if k.arg == "attention_mask")]
                if method and len(masks) == 1:
                    options = [k for k in keywords if k.arg != "attention_mask"]
                    operands = (call.func, *call.args[:4], masks[0])
                    method.replace(call, method.call(helper, *operands, keywords=options))
                    plan.add_members(ATTENDS, lambda: {ATTENDS: True})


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


def _mask_names(method: Method, node: ast.expr) -> list[str]:
    """The globals that the callee can be, if they are all named as transformers' causal masks."""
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
    names = [choice.id if isinstance(choice, ast.Name) else "" for choice in choices]
    return names if set(names) <= set(_MASKS) and all(map(method.resolve, choices)) else []


class _Loop(NamedTuple):
    statement: ast.For
    call: ast.Call
    hidden: ast.Name
    # The attribute that holds the layers.
    layers: str


def _find_loop(method: Method) -> _Loop | None:
    """The one `for layer in self.layers` that calls each layer on a variable."""
    found = []
    for statement in (s for s in method.tree.body if isinstance(s, ast.For)):
        targets = {node.id for node in ast.walk(statement.target) if isinstance(node, ast.Name)}
        lists = [
            node.attr
            for node in ast.walk(statement.iter)
            if isinstance(node, ast.Attribute)
            and isinstance(node.value, ast.Name)
            and isinstance(method.resolve(node), nn.ModuleList)
        ]
        for call in ast.walk(statement):
            match call:
                case ast.Call(ast.Name(layer), args, keywords) if layer in targets and lists:
                    named = [k.value for k in keywords if k.arg == "hidden_states"]
                    first = next(iter([*args[:1], *named]), None)
                    if not isinstance(first, ast.Name):
                        return None
                    found.append(_Loop(statement, call, first, lists[0]))
    return found[0] if len(found) == 1 else None


class Decoder(NamedTuple):
    """A `forward` that builds causal masks."""

    method: Method
    mask_calls: list[ast.Call]
    mask_names: tuple[str, ...]
    loop: _Loop | None


def find_decoder(plan: Plan) -> Decoder | None:
    method = plan.method("forward")
    if method is None or method.tree.args.kwarg is None or not hasattr(plan.module, "config"):
        return None
    if set(_MASKS).isdisjoint(method.function.__code__.co_names):
        return None
    calls = {call: _mask_names(method, call.func) for call in method.nodes(ast.Call)}
    calls = {call: names for call, names in calls.items() if names and not call.args}
    names = tuple(sorted({name for found in calls.values() for name in found}))
    return Decoder(method, list(calls), names, _find_loop(method)) if calls else None


def _take_batch(kwargs: dict[str, Any]) -> Batch:
    batch = kwargs.pop(BATCH, None)
    return Batch(Permits()) if batch is None else batch


def edit_decoder(decoder: Decoder) -> None:
    """Sends the masks, and all that goes into and comes out of the layers, through a `Batch`."""
    method, loop = decoder.method, decoder.loop

    def through(name: str, *args: ast.expr, keywords: Any = ()) -> ast.Call:
        callee = ast.Attribute(ast.Name("_liger_batch", ast.Load()), name, ast.Load())
        return ast.Call(callee, list(args), list(keywords))

    counted = "position_ids is None" if _counts_positions(method) else "False"
    for call in decoder.mask_calls:
        flag = ast.Name("_liger_counted", ast.Load())
        method.replace(call, through("mask", call.func, flag, keywords=call.keywords))
    if loop is not None:
        for value in (*loop.call.args, *(k.value for k in loop.call.keywords if k.arg)):
            if value is not loop.hidden and not isinstance(value, ast.Starred):
                method.replace(value, through("for_layer", value))
        at, hidden = method.tree.body.index(loop.statement), loop.hidden.id
        method.insert(at + 1, f"{hidden} = _liger_batch.after_layers({hidden})")
        method.insert(at, f"{hidden} = _liger_batch.before_layers({hidden})")
    method.insert(0, f"_liger_counted = {counted}")
    method.insert(0, f"_liger_batch = {method.constant(_take_batch).id}({method.kwargs_name})")
