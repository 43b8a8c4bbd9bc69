"""Follows a decoder's output to the loss, and plans an `OutputRequest` to be sent the other way.

The removal of padding goes unnoticed only if that output reaches the lm_head token by token, and
nothing else reads it. A model's "body" is the child that it calls: the decoder itself, or a module
such as a multimodal model's that returns the decoder's output.
"""

import ast
import copy
from typing import Any

import torch
from torch import nn

from ...engine import probe
from ...engine.plan import Plan
from ...engine.source import Method, load, mentions, walk
from ..decoder.edit import find_decoder
from ..decoder.request import TAKES_REQUEST
from ..lm_head import conditions
from ..lm_head.edit import head_expression, new_loss
from ..lm_head.logits_path import LogitsPath
from ..lm_head.match import find_paths, has_lm_head, is_fused, resolve_head, wish
from ..lm_head.patterns import logits_argument
from .early import POSITIONS, EarlyValues, NotKnownEarlyError
from .runtime import (
    make_request,
    note_targets,
    positions,
    request_keyword,
    take_request,
    zero_padded_logits,
)
from .states import StatesTrace
from .token_wise import why_not_token_wise

# The fields of a body's output that the request accounts for, so that the model may read them.
_SIDE_OUTPUTS = ("router_logits", "past_key_values", "cache", "hidden_states", "attentions")
# The variable that holds the request in an edited `forward`.
_REQUEST = "_liger_request"
# The note that says that a model's plan makes a request.
_MAKES_REQUEST = "makes request"


def _is_body(module: Any) -> bool:
    if not isinstance(module, nn.Module) or not hasattr(module, "config"):
        return False
    plan = Plan(module, {})
    if find_decoder(plan):
        return True
    method = plan.method("forward")
    return method is not None and _pass_through_call(method) is not None


def _body_call(method: Method) -> tuple[str, ast.Call] | None:
    """The variable and the call in the method's one `outputs = self.model(...)`."""
    calls = [
        call
        for call in method.nodes(ast.Call)
        if (child := method.resolve(call.func)) is not method.module and _is_body(child)
    ]
    if len(calls) != 1:
        return None
    (call,) = calls
    for statement in method.tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                if value in calls and len(method.mentions(name, ast.Store)) == 1:
                    return name, call
    return None


def _reads_outside_return(method: Method, name: str) -> list[ast.Name]:
    returned = [use for result in method.nodes(ast.Return) for use in mentions(result, name)]
    return [use for use in method.mentions(name, ast.Load) if use not in returned]


def _pass_through_call(method: Method) -> ast.Call | None:
    """The call of a body, if the method does nothing with its output but return it."""
    found = _body_call(method) if method.kwargs_name else None
    if found is None:
        return None
    outputs, call = found
    return None if _reads_outside_return(method, outputs) else call


def _still_bound_test(method: Method, function: ast.expr) -> ast.expr:
    """An expression that is true as long as the name refers to the function that it does now."""
    probed = method.constant(method.resolve(function))
    return ast.Compare(copy.deepcopy(function), [ast.Is()], [probed])


def _ignores_padding(method: Method, call: ast.Call) -> bool:
    """Whether `loss(router_logits, ..., attention_mask)` ignores the logits of padded positions."""
    function, operands = method.resolve(call.func), [*call.args, *(k.value for k in call.keywords)]
    # The largest integer argument is the number of experts.
    sizes = [size for size in map(method.resolve, operands) if type(size) is int]
    if not callable(function) or not sizes:
        return False
    with probe.probing():
        mask = torch.tensor([[0, 1, 1, 1], [1, 1, 0, 0]])

        def loss(real_only: bool, *logits: torch.Tensor) -> Any:
            logits = tuple(part * mask.view(-1, 1) if real_only else part for part in logits)

            def value(node: ast.expr) -> Any:
                text = ast.unparse(node)
                given = logits if text.endswith(".router_logits") else method.resolve(node)
                return mask if text == "attention_mask" else given

            named = {str(keyword.arg): value(keyword.value) for keyword in call.keywords}
            return function(*map(value, call.args), **named)

        layers = [probe.sample(mask.numel(), max(sizes)) for _ in range(2)]
        return probe.agree(lambda *x: loss(False, *x), lambda *x: loss(True, *x), *layers)


def _masks_router_logits(method: Method, reads: list[ast.Name]) -> ast.expr:
    """An expression for whether these reads of `outputs.router_logits` ignore the padding.

    They do if there are none, or if the only one is by a balancing loss that passes the probe.
    """
    readers = [
        call
        for call in method.nodes(ast.Call)
        if any(getattr(argument, "value", None) in reads for argument in call.args)
    ]
    if len(reads) == len(readers) == 1 and _ignores_padding(method, readers[0]):
        return _still_bound_test(method, readers[0].func)
    return ast.Constant(not reads)


def _tested_for_none(test: ast.Compare) -> list[ast.expr]:
    """`outputs`, in a test like `outputs.field is not None`."""
    match test:
        case ast.Compare(ast.Attribute(owner), [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
            return [owner]
    return []


def _pass_request_to(method: Method, call: ast.Call) -> None:
    keywords = method.call(request_keyword, copy.deepcopy(call.func), load(_REQUEST))
    method.add_keyword(call, ast.keyword(None, keywords))


def _other_reads(
    method: Method, path: LogitsPath, outputs: str, to_lm_head: list[ast.AST]
) -> dict[ast.Name, str] | None:
    """The field that each other use of `outputs` reads, but for those that are only returned.

    None if one may read the last state, or a field that the request does not account for.
    """
    field_of = {node.value: node.attr for node in method.nodes(ast.Attribute)}
    for node in method.nodes(ast.Subscript):
        match node.slice:
            case ast.Slice(ast.Constant(int(start)), None, None) if start > 0:
                field_of[node.value] = "the rest of the tuple"
    uses = [use for use in method.mentions(outputs, ast.Load) if use not in to_lm_head]
    if any(field_of.get(use) in (None, "last_hidden_state") for use in uses):
        return None
    packed = [use for statement in path.packing for use in mentions(statement, outputs)]
    outside = _reads_outside_return(method, outputs)
    reads = {use: field_of[use] for use in uses if use in outside and use not in packed}
    return reads if set(reads.values()) <= set(_SIDE_OUTPUTS) else None


def _logits_to_keep(method: Method, slicers: list[ast.expr]) -> ast.expr:
    count: ast.expr = ast.Constant(0)
    if "logits_to_keep" in method.parameters:
        count = load("logits_to_keep")
    for slicer in slicers:  # None makes the request ask for every token.
        count = ast.IfExp(_still_bound_test(method, slicer), count, ast.Constant(None))
    return count


def _noting_targets(
    method: Method, path: LogitsPath, loss: ast.Call, body_call: ast.Call
) -> list[str]:
    """The statements that find the positions which the loss reads, from its rewritten call."""
    logits = logits_argument(loss)
    if path.is_token_loss and isinstance(logits, ast.Name):
        # They come in their own order, so the labels say it all.
        logits.id = "None"
    noting = method.call(
        note_targets,
        load(_REQUEST),
        ast.Constant(not path.is_token_loss),
        new_loss(method, loss.func),
        *loss.args,
        keywords=loss.keywords,
    )
    statements = [ast.unparse(noting)]
    if mentions(loss, POSITIONS):
        named = {keyword.arg: keyword.value for keyword in body_call.keywords}
        given = [*map(named.get, ("attention_mask", "input_ids", "inputs_embeds"))]
        given += body_call.args[:1]
        batch = [node if isinstance(node, ast.Name) else ast.Constant(None) for node in given]
        made = method.call(positions, load(_REQUEST), head_expression(method, path.head), *batch)
        statements.insert(0, f"{POSITIONS} = {ast.unparse(made)}")
    test = f"{_REQUEST}.computes_loss and not {_REQUEST}.why_every_token"
    return [f"if {test}: {statement}" for statement in statements]


def _add_request(plan: Plan, method: Method, path: LogitsPath) -> bool:
    """Makes the request just before the body is called, and returns whether that was possible."""
    found, head, body = _body_call(method), path.head, method.tree.body
    # A helper that is replaced later could read any token, and the request would not know.
    if found is None or len(path.loss_calls) != 1 or path.helpers:
        return False
    outputs, body_call = found
    start = next(index for index, statement in enumerate(body) if body_call in walk(statement))
    # The path's conditions are those from the head on, so the head itself must always run.
    always_run = (s for s in body[start + 1 :] if not isinstance(s, (ast.If, ast.With)))
    if not any(head.node in walk(statement) for statement in always_run):
        return False
    if (
        isinstance(head.node, ast.Call)
        and head.callee
        and (head.node.args[1:] or head.node.keywords)
    ):
        return False
    states = StatesTrace(method, outputs, body[start + 1 :])
    if not states.is_only_reader(head.x) or why_not_token_wise(resolve_head(method, head)):
        return False
    reads = _other_reads(method, path, outputs, states.uses)
    if reads is None:
        return False
    early = EarlyValues(method, path, body[start:])
    try:
        loss = early.of(path.loss_calls[0])
        computes_loss, returns_logits, reads_logits = (
            early.of(conditions.expression(condition), head.node)
            for condition in (path.computes_loss, path.returns_logits, path.reads_logits)
        )
    except NotKnownEarlyError:
        return False

    tested = [use for test in method.nodes(ast.Compare) for use in _tested_for_none(test)]
    router_reads = [use for use in reads if reads[use] == "router_logits" and use not in tested]
    skips_logits: ast.expr = ast.Constant(False)
    if plan.options["loss_head"]:
        skips_logits = wish(plan, method, path, returns_logits)
    request = method.call(
        make_request,
        *(load(method.self_name), head_expression(method, head), ast.Tuple(states.modules)),
        *(ast.Constant(path.is_token_loss), skips_logits, computes_loss, reads_logits),
        _logits_to_keep(method, states.slicers),
        _masks_router_logits(method, router_reads),
    )
    statements = [
        f"{_REQUEST} = {ast.unparse(request)}",
        *_noting_targets(method, path, loss, body_call),
    ]
    for statement in reversed(statements):
        method.insert(start, statement)
    _pass_request_to(method, body_call)
    plan.notes[_MAKES_REQUEST] = True
    return True


def _zero_returned_logits(method: Method, path: LogitsPath) -> None:
    for logits in path.returned:
        method.replace(logits, method.call(zero_padded_logits, logits, load(_REQUEST)))


def add_to(plan: Plan) -> None:
    """Must run before the lm_head's rule, whose edits would hide the path of the logits."""
    method = plan.method("forward")
    if method is None or not hasattr(plan.module, "config"):
        return
    path, *others = find_paths(plan, method)
    if not isinstance(path, str):
        if not others and _add_request(plan, method, path) and plan.options["unpad"] == "always":
            plan.last_edits.append(lambda: _zero_returned_logits(method, path))
    elif not has_lm_head(plan) and (call := _pass_through_call(method)):
        _pass_request_to(method, call)
        method.insert(0, f"{_REQUEST} = {method.constant(take_request).id}({method.kwargs_name})")
        plan.add_marker(TAKES_REQUEST)


def _takes_targets(plan: Plan) -> bool:
    method = plan.method("forward")
    return method is not None and not method.parameters.isdisjoint(("labels", "start_positions"))


def check_callers(decoder: Plan, holders: list[Plan]) -> str | None:
    """Why the modules that hold a decoder, given outermost first, need it to keep its padding.

    If they may compute a loss from any position, this also turns the decoder's "always" into True.
    """
    language_model = next(filter(has_lm_head, reversed(holders)), None)
    if language_model is None:
        has_unknown_loss = any(_takes_targets(plan) for plan in holders if plan is not decoder)
    else:
        has_unknown_loss = _MAKES_REQUEST not in language_model.notes
    if has_unknown_loss:
        decoder.options = {**decoder.options, "unpad": bool(decoder.options["unpad"])}
        return "the model reads its result for more than a loss head that is recognised"
    if (language_model is not None and is_fused(language_model)) or (
        decoder.options["unpad"] == "always"
    ):
        return None
    return 'no fused loss head follows it, so the caller could tell; unpad="always" allows that'


def is_fused_requester(plan: Plan) -> bool:
    """Whether the model fuses its head, and sends its decoder a request in each call."""
    return _MAKES_REQUEST in plan.notes and is_fused(plan)
