"""Finds the mask calls and the loop over the layers in a decoder's `forward`, and edits them."""

import ast
from typing import Any, NamedTuple

from torch import nn

from ...engine.plan import Plan
from ...engine.source import Method, load, walk
from .call import take_call

_MASK_FUNCTIONS = ("create_causal_mask", "create_sliding_window_causal_mask")
# The only calls in an expression for positions that just count up.
_COUNTING_CALLS = {"arange", "unsqueeze", "view", "expand"}


class _LayerLoop(NamedTuple):
    statement: ast.For
    layer_call: ast.Call
    # The variable that carries the hidden states from one layer to the next.
    hidden: ast.Name
    # The name of the attribute that holds the layers.
    layers_name: str


class DecoderSource(NamedTuple):
    """A `forward` that builds causal masks."""

    method: Method
    mask_calls: list[ast.Call]
    # The names of the global functions that those calls can reach.
    mask_names: tuple[str, ...]
    loop: _LayerLoop | None


def _default_positions_count_up(method: Method) -> bool:
    """Whether the `position_ids` that the method makes when it is given none rise in steps of 1."""
    if "position_ids" not in method.parameters:
        return False
    values = method.values_assigned_to("position_ids")
    for node in (node for value in values for node in walk(value)):
        match node:
            case ast.Call(ast.Attribute(_, name)) if name in _COUNTING_CALLS:
                if name == "arange" and len(node.args) > 2:  # It has a step.
                    return False
            case ast.Call() | ast.BinOp(op=ast.Mult() | ast.Mod() | ast.FloorDiv() | ast.Sub()):
                return False
    return True


def _mask_names(method: Method, callee: ast.expr) -> list[str]:
    """The globals that the callee can be, if they are all named as transformers' causal masks.

    The callee may be a variable, as after `create = first if condition else second`.
    """
    choices = [callee]
    if isinstance(callee, ast.Name) and callee.id not in method.parameters:
        values = method.values_assigned_to(callee.id)
        if values and len(values) == len(method.mentions(callee.id, ast.Store)):
            choices = []
            for value in values:
                choices += [value.body, value.orelse] if isinstance(value, ast.IfExp) else [value]
    names = [choice.id if isinstance(choice, ast.Name) else "" for choice in choices]
    return names if set(names) <= set(_MASK_FUNCTIONS) and all(map(method.resolve, choices)) else []


def _find_loop(method: Method) -> _LayerLoop | None:
    """The one `for layer in self.layers` that calls each layer on a variable."""
    found = []
    for statement in (s for s in method.tree.body if isinstance(s, ast.For)):
        targets = {node.id for node in walk(statement.target) if isinstance(node, ast.Name)}
        lists = [
            node.attr
            for node in walk(statement.iter)
            if isinstance(node, ast.Attribute)
            and isinstance(node.value, ast.Name)
            and isinstance(method.resolve(node), nn.ModuleList)
        ]
        for call in walk(statement):
            match call:
                case ast.Call(ast.Name(layer), args, keywords) if layer in targets and lists:
                    by_keyword = (k.value for k in keywords if k.arg == "hidden_states")
                    hidden = args[0] if args else next(by_keyword, None)
                    if not isinstance(hidden, ast.Name):
                        return None
                    found.append(_LayerLoop(statement, call, hidden, lists[0]))
    return found[0] if len(found) == 1 else None


def find_decoder(plan: Plan) -> DecoderSource | None:
    method = plan.method("forward")
    if method is None or method.kwargs_name is None or not hasattr(plan.module, "config"):
        return None
    if method.names.isdisjoint(_MASK_FUNCTIONS):
        return None
    calls = {call: _mask_names(method, call.func) for call in method.nodes(ast.Call)}
    calls = {call: names for call, names in calls.items() if names and not call.args}
    names = tuple(sorted({name for found in calls.values() for name in found}))
    return DecoderSource(method, list(calls), names, _find_loop(method)) if calls else None


def edit_decoder(source: DecoderSource) -> None:
    """Sends the masks, and all that enters and leaves the layers, through a `DecoderCall`."""
    method, loop = source.method, source.loop

    def on_decoder_call(name: str, *args: ast.expr, keywords: Any = ()) -> ast.Call:
        callee = ast.Attribute(load("_liger_call"), name, ast.Load())
        return ast.Call(callee, list(args), list(keywords))

    is_default = "position_ids is None" if _default_positions_count_up(method) else "False"
    for call in source.mask_calls:
        flag = load("_liger_default_positions")
        method.replace(call, on_decoder_call("mask", call.func, flag, keywords=call.keywords))
    if loop is not None:
        call = loop.layer_call
        for value in (*call.args, *(k.value for k in call.keywords if k.arg)):
            if value is not loop.hidden and not isinstance(value, ast.Starred):
                method.replace(value, on_decoder_call("for_layer", value))
        index, hidden = method.tree.body.index(loop.statement), loop.hidden.id
        method.insert(index + 1, f"{hidden} = _liger_call.after_layers({hidden})")
        method.insert(index, f"{hidden} = _liger_call.before_layers({hidden})")
    method.insert(0, f"_liger_default_positions = {is_default}")
    method.insert(0, f"_liger_call = {method.constant(take_call).id}({method.kwargs_name})")
