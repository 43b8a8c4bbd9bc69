"""Finds the way from a decoder's result to the loss, and sends a `Request` back along it.

Padding can go unnoticed only if that result reaches the head token by token, and nothing else.
"""

import ast
import copy
import itertools
from typing import Any

import torch
from torch import nn

from .. import head, probe
from ..plan import Plan
from ..source import Method, assigned_name, mentions
from . import attention
from .request import TAKES_REQUEST, cleared, handed_to, make_request, take_request

_LAST_LOGITS = "slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep"


def _leads_to_decoder(module: Any) -> bool:
    if not isinstance(module, nn.Module) or not hasattr(module, "config"):
        return False
    plan = Plan(module, {})
    if attention.find_decoder(plan):
        return True
    method = plan.method("forward")
    return method is not None and _relayed_call(method) is not None


def _body_call(method: Method) -> tuple[str, ast.Call] | None:
    """The name and the call of the one `outputs = self.model(...)` that leads to a decoder."""
    calls = [
        call
        for call in method.nodes(ast.Call)
        if (child := method.resolve(call.func)) is not method.module and _leads_to_decoder(child)
    ]
    for statement in method.tree.body if len(calls) == 1 else ():
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                if value in calls and len(mentions(method.tree, name, ast.Store)) == 1:
                    return name, calls[0]
    return None


def _uses_before_return(method: Method, name: str) -> list[ast.Name]:
    returned = [use for result in method.nodes(ast.Return) for use in mentions(result, name)]
    return [use for use in mentions(method.tree, name, ast.Load) if use not in returned]


def _relayed_call(method: Method) -> ast.Call | None:
    """The call of a decoder whose outputs are only returned, as by a multimodal model's body."""
    found = _body_call(method) if method.kwargs_name else None
    return found[1] if found and not _uses_before_return(method, found[0]) else None


def _only_value(method: Method, name: str) -> ast.expr | None:
    values = [s.value for s in method.nodes(ast.Assign) if assigned_name(s) == name]
    return values[0] if len(values) == len(mentions(method.tree, name, ast.Store)) == 1 else None


def _value_read_only_by(method: Method, use: ast.Name) -> ast.expr | None:
    """What was last assigned to the variable, if nothing else reads that."""
    body: list[Any] = method.tree.body
    stores = [at for at, statement in enumerate(body) if assigned_name(statement) == use.id]
    if len(stores) != len(mentions(method.tree, use.id, ast.Store)):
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


def _origin(
    method: Method, node: ast.expr | None, outputs: str, slicers: list[ast.expr]
) -> ast.Name | None:
    """The use of `outputs` whose last hidden state the expression is, token for token.

    The functions that it passes through on the way are added to `slicers`.
    """
    match node:
        case ast.Attribute(ast.Name(name) as use, "last_hidden_state") if name == outputs:
            return use
        case ast.Subscript(ast.Name(name) as use, ast.Constant(0)) if name == outputs:
            return use
        case ast.Subscript(states, ast.Tuple([every, ast.Name(kept), every_too])):
            slices = [_only_value(method, kept), every, every_too]
            if [part and ast.unparse(part) for part in slices] == [_LAST_LOGITS, ":", ":"]:
                return _origin(method, states, outputs, slicers)
        case ast.Call(ast.Name() as slicer, [states, ast.Name("logits_to_keep")], []):
            if _keeps_every_token(method.resolve(slicer)):
                slicers.append(slicer)
                return _origin(method, states, outputs, slicers)
        case ast.Name():
            return _origin(method, _value_read_only_by(method, node), outputs, slicers)
    return None


def _is_still_probed(method: Method, function: ast.expr) -> ast.expr:
    """A test, for each call, that the name has not been rebound."""
    probed = method.constant(method.resolve(function))
    return ast.Compare(copy.deepcopy(function), [ast.Is()], [probed])


def _ignores_padding(method: Method, call: ast.Call) -> bool:
    """Whether `loss(router_logits, ..., attention_mask)` is the same whatever the padding gives."""
    function, operands = method.resolve(call.func), [*call.args, *(k.value for k in call.keywords)]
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


def _is_known_at_the_start(method: Method, node: ast.AST) -> bool:
    """Whether the expression has the same value before the decoder runs, but for its device."""
    for name in {found.id for found in ast.walk(node) if isinstance(found, ast.Name)}:
        if name == method.kwargs_name:
            spread = [k.value for k in method.nodes(ast.keyword) if k.arg is None]
            if any(use not in spread for use in mentions(method.tree, name)):
                return False
            continue
        values = [s.value for s in method.nodes(ast.Assign) if assigned_name(s) == name]
        moves = [value for value in values if ast.unparse(value).startswith(f"{name}.to(")]
        stores = mentions(method.tree, name, ast.Store)
        if name not in method.parameters or len(stores) != len(moves):
            return False
    return True


def _hand_over(method: Method, call: ast.Call) -> None:
    operands = (copy.deepcopy(call.func), ast.Name("_liger_request", ast.Load()))
    call.keywords.append(ast.keyword(None, method.call(handed_to, *operands)))


def _ask(plan: Plan, method: Method, route: head.Route) -> bool:
    found = _body_call(method)
    slicers: list[ast.expr] = []
    origin = found and _origin(method, route.projection.args[0], found[0], slicers)
    if found is None or origin is None:
        return False
    outputs, body_call = found
    attributes = {node.value: node.attr for node in method.nodes(ast.Attribute)}
    records = ("router_logits", "past_key_values", "cache", "hidden_states", "attentions")
    uses = [use for use in mentions(method.tree, outputs, ast.Load) if use is not origin]
    early = [use for use in _uses_before_return(method, outputs) if use is not origin]
    if any(attributes.get(use) in (None, "last_hidden_state") for use in uses) or any(
        attributes[use] not in records for use in early
    ):
        return False

    early_loss = copy.deepcopy(route.loss_call)
    for holder in (*early_loss.keywords,):
        holder.value = ast.Constant(None) if holder.arg == "logits" else holder.value
    early_loss.args[:1] = [ast.Constant(None)] * bool(early_loss.args)
    if not _is_known_at_the_start(method, early_loss):
        return False

    # Router logits may be read by one balancing loss, as long as it is the one that was probed.
    routed = [use for use in early if attributes[use] == "router_logits"]
    balancing = [
        call
        for call in method.nodes(ast.Call)
        if any(getattr(argument, "value", None) in routed for argument in call.args)
    ]
    masked: ast.expr = ast.Constant(not routed)
    if len(routed) == len(balancing) == 1 and _ignores_padding(method, balancing[0]):
        masked = _is_still_probed(method, balancing[0].func)

    fuses = plan.options["loss_head"] and not plan.options["keep_logits"]
    to_keep: ast.expr = ast.Constant(0)
    if "logits_to_keep" in method.parameters:
        to_keep = ast.Name("logits_to_keep", ast.Load())
    for slicer in slicers:
        to_keep = ast.IfExp(_is_still_probed(method, slicer), to_keep, ast.Constant(None))
    operands = (
        ast.Name(method.self_name, ast.Load()),
        copy.deepcopy(route.projection.func),
        ast.Constant(fuses),
        copy.deepcopy(route.condition),
        to_keep,
        masked,
    )
    request = method.call(make_request, *operands, *early_loss.args, keywords=early_loss.keywords)
    at = next(at for at, s in enumerate(method.tree.body) if body_call in ast.walk(s))
    method.insert(at, f"_liger_request = {ast.unparse(request)}")
    _hand_over(method, body_call)
    plan.makes_request = True
    return True


def add_to(plan: Plan) -> None:
    """Before the loss head's rule, which edits the same statements."""
    method = plan.method("forward")
    if method is None or not hasattr(plan.module, "config"):
        return
    route = head.find_route(method)
    if not isinstance(route, str):
        if _ask(plan, method, route) and plan.options["unpad"] == "always":
            plan.last_edits.append(lambda: _clear_logits(method, route))
    elif not head.has_language_head(plan) and (call := _relayed_call(method)):
        _hand_over(method, call)
        taker = method.constant(take_request).id
        method.insert(0, f"_liger_request = {taker}({method.kwargs_name})")
        plan.add_members(TAKES_REQUEST, lambda: {TAKES_REQUEST: True})


def _clear_logits(method: Method, route: head.Route) -> None:
    for name in route.in_results:
        method.replace(name, method.call(cleared, name, ast.Name("_liger_request", ast.Load())))


def _takes_targets(plan: Plan) -> bool:
    method = plan.method("forward")
    return method is not None and not method.parameters.isdisjoint(("labels", "start_positions"))


def why_not_asked(decoder: Plan, above: list[Plan]) -> str | None:
    """Why a decoder will keep its padding, given the plans of the modules that hold it."""
    heads = [plan for plan in above if head.has_language_head(plan)]
    other_loss = any(_takes_targets(plan) for plan in above if plan is not decoder)
    if not heads[-1].makes_request if heads else other_loss:
        # Labels on padded positions would go unseen, whatever the option.
        decoder.options = {**decoder.options, "unpad": bool(decoder.options["unpad"])}
        return "the model reads its result for more than a loss head that is recognised"
    if decoder.options["unpad"] == "always" or (heads and heads[-1].head is not None):
        return None
    return 'no fused loss head follows it, so the caller could tell; unpad="always" allows that'
