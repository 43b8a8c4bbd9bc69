"""Finds the mask calls and the calls of the layers in a decoder's `forward`, and edits them."""

import ast
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from ...engine.plan import Plan
from ...engine.source import Method, SourceUnavailableError, assigned_name, load, walk
from ..mixers.match import PADDING_MASK_FUNCTION
from .call import call_mask_method, take_call

_CAUSAL_MASKS = ("create_causal_mask", "create_sliding_window_causal_mask")
# BERT's kind builds either this or a causal mask, as its config says.
_BIDIRECTIONAL_MASK = "create_bidirectional_mask"
# The only calls in an expression for positions that just count up.
_COUNTING_CALLS = {"arange", "unsqueeze", "view", "expand"}
# The variables that hold the `DecoderCall`, and whether the positions just count up.
_CALL, _DEFAULT_POSITIONS = "_liger_call", "_liger_default_positions"


class _Layers(NamedTuple):
    """A loop that calls each layer, or one call of a stack, which is a module with such a loop."""

    statement: ast.For | ast.Assign
    call: ast.Call
    # The variable that carries the hidden states into the call.
    hidden: ast.Name
    # The path from the decoder to the list of layers.
    path: str


class DecoderSource(NamedTuple):
    """A `forward` that builds causal masks."""

    method: Method
    # The calls of the mask functions, or else the one call of a method that makes those.
    mask_calls: list[ast.Call]
    mask_method_call: ast.Call | None
    # The names of the global functions that those calls can reach.
    mask_names: tuple[str, ...]
    layers: _Layers | None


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


def _mask_names(method: Method, call: ast.Call) -> list[str]:
    """The globals that the callee can be, if they are all named as masks of self-attention.

    The callee may be a variable, as after `create = first if condition else second`.
    """
    callee, choices = call.func, [call.func]
    if call.args or any(keyword.arg == "encoder_hidden_states" for keyword in call.keywords):
        return []
    if isinstance(callee, ast.Name) and callee.id not in method.parameters:
        values = method.values_assigned_to(callee.id)
        if values and len(values) == len(method.mentions(callee.id, ast.Store)):
            choices = []
            for value in values:
                choices += [value.body, value.orelse] if isinstance(value, ast.IfExp) else [value]
    names = [choice.id if isinstance(choice, ast.Name) else "" for choice in choices]
    are_masks = set(names) <= {*_CAUSAL_MASKS, _BIDIRECTIONAL_MASK}
    return names if are_masks and all(map(method.resolve, choices)) else []


def _mask_calls(method: Method) -> dict[ast.Call, list[str]]:
    """Each call that builds a mask, with its `_mask_names`. Empty unless one can be causal."""
    calls = {call: names for call in method.nodes(ast.Call) if (names := _mask_names(method, call))}
    return calls if any(set(names) & set(_CAUSAL_MASKS) for names in calls.values()) else {}


def _mask_method(method: Method) -> tuple[ast.Call, Method] | None:
    """The one call of another method of the module that builds the masks, and that method."""
    found = []
    for name in method.names - {"forward"}:
        function = getattr(type(method.module), name, None)
        if not isinstance(function, FunctionType):
            continue
        is_neighbour = function.__globals__ is method.function.__globals__
        if is_neighbour and not set(_CAUSAL_MASKS).isdisjoint(function.__code__.co_names):
            callee = f"{method.self_name}.{name}"
            found += [
                (c, function) for c in method.nodes(ast.Call) if ast.unparse(c.func) == callee
            ]
    if len(found) != 1:
        return None
    try:
        return found[0][0], Method(found[0][1], method.module)
    except SourceUnavailableError:
        return None


def _hidden_argument(call: ast.Call) -> ast.Name | None:
    by_keyword = (keyword.value for keyword in call.keywords if keyword.arg == "hidden_states")
    hidden = call.args[0] if call.args else next(by_keyword, None)
    return hidden if isinstance(hidden, ast.Name) else None


def _find_loop(method: Method) -> _Layers | None:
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
                case ast.Call(ast.Name(layer)) if layer in targets and lists:
                    if (hidden := _hidden_argument(call)) is None:
                        return None
                    found.append(_Layers(statement, call, hidden, lists[0]))
    return found[0] if len(found) == 1 else None


def _find_stack(method: Method) -> _Layers | None:
    """The one `outputs = self.encoder(hidden, ...)` whose module has a list of layers."""
    found = []
    for statement in method.tree.body:
        match statement:
            case ast.Assign([ast.Name()], ast.Call(ast.Attribute(ast.Name(), name)) as call):
                stack, hidden = method.resolve(call.func), _hidden_argument(call)
                children = stack.named_children() if isinstance(stack, nn.Module) else ()
                lists = [path for path, child in children if isinstance(child, nn.ModuleList)]
                if hidden is not None and len(lists) == 1:
                    found.append(_Layers(statement, call, hidden, f"{name}.{lists[0]}"))
    return found[0] if len(found) == 1 else None


def find_decoder(plan: Plan) -> DecoderSource | None:
    method = plan.method("forward")
    if method is None or method.kwargs_name is None or not hasattr(plan.module, "config"):
        return None
    calls = {} if method.names.isdisjoint(_CAUSAL_MASKS) else _mask_calls(method)
    direct, method_call = list(calls), None
    if not calls and (found := _mask_method(method)):
        method_call, calls = found[0], _mask_calls(found[1])
    if not calls:
        return None
    names = tuple(sorted({name for found in calls.values() for name in found}))
    layers = _find_loop(method) or _find_stack(method)
    return DecoderSource(method, direct, method_call, names, layers)


def _on_decoder_call(name: str, *args: ast.expr, keywords: Any = ()) -> ast.Call:
    return ast.Call(ast.Attribute(load(_CALL), name, ast.Load()), list(args), list(keywords))


def _edit_masks(method: Method, calls: Any, default_positions: ast.expr) -> None:
    for call in calls:
        mask = _on_decoder_call("mask", call.func, default_positions, keywords=call.keywords)
        method.replace(call, mask)
    for call in method.nodes(ast.Call):
        if isinstance(call.func, ast.Name) and call.func.id == PADDING_MASK_FUNCTION:
            method.replace(call, _on_decoder_call("padding_mask", call))


@cache
def _edited_mask_method(function: FunctionType) -> FunctionType:
    """A copy of the method that takes the `DecoderCall` too. It is the same for every module."""
    method = Method(function, nn.Module())
    _edit_masks(method, _mask_calls(method), ast.Constant(False))
    method.add_parameter(_CALL)
    return method.build()


def _skip_slicing(method: Method, loop: ast.stmt) -> None:
    """Edits `a, b = self.slice(a, b, logits_to_keep)`, which would index the masks' stand-ins."""
    for statement in walk(loop):
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Call(_, args) as call):
                names, given = ([ast.unparse(x) for x in part] for part in (targets, args))
                if given == [*names, "logits_to_keep"]:
                    is_whole = ast.Attribute(load(_CALL), "has_replaced_mask", ast.Load())
                    unchanged = ast.Tuple([load(name) for name in names], ast.Load())
                    method.replace(call, ast.IfExp(is_whole, unchanged, call))


def _edit_layers(method: Method, layers: _Layers) -> None:
    call, hidden = layers.call, layers.hidden.id
    # What one layer returns for the next has no padding already.
    targets = [t for s in method.nodes(ast.Assign) if s.value is call for t in walk(s.targets[0])]
    carried = {hidden, *(target.id for target in targets if isinstance(target, ast.Name))}
    for value in (*call.args, *(k.value for k in call.keywords if k.arg)):
        is_carried = isinstance(value, ast.Name) and value.id in carried
        if not is_carried and not isinstance(value, ast.Starred):
            method.replace(value, _on_decoder_call("for_layer", value))
    if assigned_name(layers.statement):
        method.replace(layers.hidden, _on_decoder_call("before_layers", layers.hidden))
        method.replace(call, _on_decoder_call("after_stack", call))
        return
    _skip_slicing(method, layers.statement)
    index = method.tree.body.index(layers.statement)
    method.insert(index + 1, f"{hidden} = {_CALL}.after_layers({hidden})")
    method.insert(index, f"{hidden} = {_CALL}.before_layers({hidden})")


def edit_decoder(source: DecoderSource) -> None:
    """Sends the masks, and all that enters and leaves the layers, through a `DecoderCall`."""
    method = source.method
    is_default = "position_ids is None" if _default_positions_count_up(method) else "False"
    _edit_masks(method, source.mask_calls, load(_DEFAULT_POSITIONS))
    if (call := source.mask_method_call) is not None:
        assert isinstance(call.func, ast.Attribute)
        stock = getattr(type(method.module), call.func.attr)
        versions = map(method.constant, (stock, _edited_mask_method(stock)))
        operands = (load(_CALL), load(method.self_name), ast.Constant(call.func.attr), *versions)
        edited = method.call(call_mask_method, *operands, *call.args, keywords=call.keywords)
        method.replace(call, edited)
    if source.layers is not None:
        _edit_layers(method, source.layers)
    method.insert(0, f"{_DEFAULT_POSITIONS} = {is_default}")
    method.insert(0, f"{_CALL} = {method.constant(take_call).id}({method.kwargs_name})")
