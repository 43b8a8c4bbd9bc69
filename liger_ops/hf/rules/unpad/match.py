"""Follows a decoder's output to the loss, and plans an `OutputRequest` to be sent the other way.

The removal of padding goes unnoticed only if that output reaches the lm_head token by token, and
nothing else reads it. A model's "body" is the child that it calls: the decoder itself, or a module
such as a multimodal model's that returns the decoder's output.
"""

import ast
import copy
import itertools
from typing import Any

import torch
from torch import nn

from ...engine import probe
from ...engine.plan import Plan
from ...engine.source import Method, assigned_name, load, mentions, walk
from ..decoder.edit import find_decoder
from ..decoder.request import TAKES_REQUEST
from ..lm_head.logits_path import LogitsPath, find_logits_path
from ..lm_head.match import has_lm_head, is_fused, wish
from .runtime import make_request, request_keyword, take_request, zero_padded_logits

_LAST_LOGITS = "slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep"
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


def _only_value(method: Method, name: str) -> ast.expr | None:
    """The value of a variable that is assigned exactly once."""
    values = method.values_assigned_to(name)
    return values[0] if len(values) == len(method.mentions(name, ast.Store)) == 1 else None


def _value_read_only_by(method: Method, use: ast.Name) -> ast.expr | None:
    """What was last assigned to the variable, if nothing else reads that."""
    body: list[Any] = method.tree.body
    stores = [index for index, statement in enumerate(body) if assigned_name(statement) == use.id]
    if len(stores) != len(method.mentions(use.id, ast.Store)):
        return None
    for start, end in itertools.pairwise([*stores, len(body)]):
        reads = [read for s in body[start + 1 : end + 1] for read in mentions(s, use.id, ast.Load)]
        if reads == [use]:
            return body[start].value
    return None


def _keeps_every_token(slicer: Any) -> bool:
    """Whether `slicer(states, logits_to_keep)` returns the states as they are when that is 0."""
    with probe.probing():
        return probe.agree(lambda x: x, lambda x: slicer(x, 0), probe.sample(2, 5, 4))


def _trace_to_last_state(
    method: Method, node: ast.expr | None, outputs: str, slicers: list[ast.expr]
) -> ast.Name | None:
    """If the expression is the last hidden state in `outputs`, the use of `outputs` that reads it.

    It may have been sliced by `logits_to_keep`. Any function that did so is added to `slicers`.
    """
    match node:
        case ast.Attribute(ast.Name(name) as use, "last_hidden_state") if name == outputs:
            return use
        case ast.Subscript(ast.Name(name) as use, ast.Constant(0)) if name == outputs:
            return use
        case ast.Subscript(states, ast.Tuple([rows, ast.Name(tokens), channels])):
            slices = [rows, _only_value(method, tokens), channels]
            if [part and ast.unparse(part) for part in slices] == [":", _LAST_LOGITS, ":"]:
                return _trace_to_last_state(method, states, outputs, slicers)
        case ast.Call(ast.Name() as slicer, [states, ast.Name("logits_to_keep")], []):
            if _keeps_every_token(method.resolve(slicer)):
                slicers.append(slicer)
                return _trace_to_last_state(method, states, outputs, slicers)
        case ast.Name():
            return _trace_to_last_state(method, _value_read_only_by(method, node), outputs, slicers)
    return None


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


def _is_known_at_the_start(method: Method, node: ast.AST) -> bool:
    """Whether the expression has the same value before the decoder runs, but for its device."""
    for name in {found.id for found in walk(node) if isinstance(found, ast.Name)}:
        if name == method.kwargs_name:
            unpacked = [k.value for k in method.nodes(ast.keyword) if k.arg is None]
            if any(use not in unpacked for use in method.mentions(name)):
                return False
            continue
        values = method.values_assigned_to(name)
        moves = [value for value in values if ast.unparse(value).startswith(f"{name}.to(")]
        if name not in method.parameters or len(method.mentions(name, ast.Store)) != len(moves):
            return False
    return True


def _without_logits(loss_call: ast.Call) -> ast.Call:
    """A copy of the call of the loss function, with None in place of the logits."""
    call = copy.deepcopy(loss_call)
    if call.args:
        call.args[0] = ast.Constant(None)
    for keyword in call.keywords:
        if keyword.arg == "logits":
            keyword.value = ast.Constant(None)
    return call


def _pass_request_to(method: Method, call: ast.Call) -> None:
    keywords = method.call(request_keyword, copy.deepcopy(call.func), load(_REQUEST))
    method.add_keyword(call, ast.keyword(None, keywords))


def _add_request(plan: Plan, method: Method, path: LogitsPath) -> bool:
    """Makes the request just before the body is called, and returns whether that was possible."""
    found = _body_call(method)
    if found is None:
        return False
    outputs, body_call = found
    slicers: list[ast.expr] = []
    to_lm_head = _trace_to_last_state(method, path.lm_head_call.args[0], outputs, slicers)
    if to_lm_head is None:
        return False

    # Every other use must read a field other than the last state: any field in a `return`, and a
    # known one elsewhere.
    field_of = {node.value: node.attr for node in method.nodes(ast.Attribute)}
    uses = [use for use in method.mentions(outputs, ast.Load) if use is not to_lm_head]
    if any(field_of.get(use) in (None, "last_hidden_state") for use in uses):
        return False
    reads = [use for use in _reads_outside_return(method, outputs) if use is not to_lm_head]
    if any(field_of[use] not in _SIDE_OUTPUTS for use in reads):
        return False
    loss = _without_logits(path.loss_call)
    if not _is_known_at_the_start(method, loss):
        return False

    tested = [use for test in method.nodes(ast.Compare) for use in _tested_for_none(test)]
    router_reads = [use for use in reads if field_of[use] == "router_logits" and use not in tested]
    masks_router_logits = _masks_router_logits(method, router_reads)
    logits_to_keep: ast.expr = ast.Constant(0)
    if "logits_to_keep" in method.parameters:
        logits_to_keep = load("logits_to_keep")
    for slicer in slicers:  # None makes the request ask for every token.
        is_probed = _still_bound_test(method, slicer)
        logits_to_keep = ast.IfExp(is_probed, logits_to_keep, ast.Constant(None))
    request = method.call(
        make_request,
        load(method.self_name),
        copy.deepcopy(path.lm_head_call.func),
        wish(plan, method) if plan.options["loss_head"] else ast.Constant(False),
        copy.deepcopy(path.loss_condition),
        logits_to_keep,
        masks_router_logits,
        *loss.args,
        keywords=loss.keywords,
    )
    index = next(index for index, s in enumerate(method.tree.body) if body_call in walk(s))
    method.insert(index, f"{_REQUEST} = {ast.unparse(request)}")
    _pass_request_to(method, body_call)
    plan.notes[_MAKES_REQUEST] = True
    return True


def _zero_returned_logits(method: Method, path: LogitsPath) -> None:
    for name in path.returned:
        method.replace(name, method.call(zero_padded_logits, name, load(_REQUEST)))


def add_to(plan: Plan) -> None:
    """Must run before the lm_head's rule, whose edits would hide the path of the logits."""
    method = plan.method("forward")
    if method is None or not hasattr(plan.module, "config"):
        return
    path = find_logits_path(method)
    if not isinstance(path, str):
        if _add_request(plan, method, path) and plan.options["unpad"] == "always":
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
