"""Carries a loss head's logits, unbuilt, from the head to `self.loss_function`."""

import ast
import copy
import inspect
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_library_defs.sharded import is_sharded

from .. import functional
from . import guards
from .classes import stock_class
from .plan import Plan
from .source import Method, assigned_name, mentions

_MARK = "_liger_head"


class Unbuilt(NamedTuple):
    """`scale * head(x)`, or `outer * tanh(scale * head(x))` once `outer` is set."""

    head: nn.Module
    x: Tensor
    scale: float = 1.0
    outer: float | None = None

    def build(self) -> Tensor:
        logits = self.head(self.x) * self.scale
        return logits if self.outer is None else torch.tanh(logits) * self.outer


def head_members(stock: Any) -> dict[str, Any]:
    def forward(self: nn.Linear, input: Tensor, liger_loss: Any = None) -> Tensor:
        """The loss runs in here so that FSDP's and accelerate's hooks have the weight in place."""
        if liger_loss is None:
            return stock.forward(self, input)
        return liger_loss(input, self.weight, self.bias)

    return {"forward": forward, _MARK: True}


def _only_places_weights(head: nn.Module) -> bool:
    """Whether every hook on the head is one that does not read the logits."""
    if guards.has_global_or_backward_hooks(head):
        return False
    for hook in (*head._forward_pre_hooks.values(), *head._forward_hooks.values()):
        # Modules that FSDP shards as a group have functions for hooks, not methods.
        owner = type(hook.__self__) if isinstance(hook, MethodType) else hook
        if not (getattr(owner, "__module__", None) or "").startswith("torch.distributed.fsdp"):
            return False
    if not guards.forward_is_replaced(head):
        return True
    return type(head.__dict__.get("_hf_hook")).__name__ == "AlignDevicesHook"


def _can_wait(head: Any) -> bool:
    if hasattr(type(head), _MARK):
        return _only_places_weights(head)
    # A head that came after the patch, as `resize_token_embeddings` makes one.
    return type(head) is nn.Linear and guards.unobserved(head)


def _shifts(loss_function: Any) -> bool | None:
    """Whether one of transformers' own token losses shifts its labels; None for any other loss."""
    from transformers.loss import loss_utils

    if loss_function is loss_utils.ForCausalLMLoss:
        return True
    return False if loss_function is loss_utils.ForMaskedLMLoss else None


def project(model: nn.Module, head: Any, x: Any, for_loss: bool) -> Any:
    if (
        for_loss
        and model.training
        and _can_wait(head)
        and (guards.ordinary(x) or guards.alike_sharded((x,), (head.weight, head.bias), 1))
        and _shifts(model.loss_function) is not None
    ):
        return Unbuilt(head, x)
    return head(x)


def multiplied(logits: Any, factor: Any, divide: bool) -> Any:
    if isinstance(logits, Unbuilt):
        if isinstance(factor, (int, float)) and factor > 0:
            factor = 1 / factor if divide else factor
            if logits.outer is None:
                return Unbuilt(logits.head, logits.x, logits.scale * factor, None)
            return Unbuilt(logits.head, logits.x, logits.scale, logits.outer * factor)
        logits = logits.build()
    return logits / factor if divide else logits * factor


def squashed(logits: Any) -> Any:
    if isinstance(logits, Unbuilt):
        if logits.outer is None:
            return Unbuilt(logits.head, logits.x, logits.scale, 1.0)
        logits = logits.build()
    return torch.tanh(logits)


def widened(logits: Any) -> Any:
    return logits if isinstance(logits, Unbuilt) else logits.float()


def returned(logits: Any) -> Any:
    return None if isinstance(logits, Unbuilt) else logits


def _token_loss(
    shifts: bool,
    /,
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **ignored: Any,
) -> Tensor:
    if shifts:
        labels = (
            F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
            if shift_labels is None
            else shift_labels
        )
    reduction: Any = "mean" if num_items_in_batch is None else "sum"

    def target_for(rows: Tensor) -> Tensor:
        if labels.numel() != rows.numel() // rows.shape[-1]:
            raise ValueError(
                f"labels must hold one for each of the tokens {tuple(rows.shape[:-1])}, "
                f"got shape {tuple(labels.shape)}"
            )
        return labels.to(rows.device).reshape(rows.shape[:-1])

    def of_logits(built: Tensor) -> Tensor:
        return functional.cross_entropy(built, target_for(built), None, ignore_index, reduction)

    def of_head(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        softcap, scale = logits.outer, logits.scale
        if not (guards.ordinary(weight, bias) or is_sharded(x)):
            built = F.linear(x, weight, bias) * scale
            return of_logits(built if softcap is None else torch.tanh(built) * softcap)
        return functional.fused_linear_cross_entropy(
            x,
            weight,
            target_for(x),
            bias,
            ignore_index=ignore_index,
            reduction=reduction,
            softcap=softcap,
            logit_scale=scale if softcap is None else scale * softcap,
        )

    if not isinstance(logits, Unbuilt):
        loss: Any = of_logits(logits)
    elif hasattr(type(logits.head), _MARK):
        loss = logits.head(logits.x, liger_loss=of_head)
    else:
        head: Any = logits.head
        loss = of_head(logits.x, head.weight, head.bias)
    if is_sharded(loss):
        loss = loss.full_tensor()
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def loss(loss_function: Any, /, *args: Any, **kwargs: Any) -> Any:
    logits, shifts = args[0] if args else kwargs["logits"], _shifts(loss_function)
    if shifts is not None and (isinstance(logits, Unbuilt) or guards.ordinary(logits)):
        return _token_loss(shifts, *args, **kwargs)
    return loss_function(*args, **kwargs)


def _tests_only_arguments(method: Method, test: ast.expr) -> bool:
    """Whether it is `labels is not None` or the like, which can be asked earlier."""
    match test:
        case ast.BoolOp(_, values):
            return all(_tests_only_arguments(method, value) for value in values)
        case ast.Compare(ast.Name(name), [ast.IsNot()], [ast.Constant(None)]):
            return name in method.parameters
    return False


def _step(statement: ast.Assign, name: str) -> tuple[Any, ...] | None:
    """For `logits = f(logits)` with an f that unbuilt logits support: its helper and arguments."""
    match statement.value:
        case ast.BinOp(ast.Name(used) as logits, ast.Mult() | ast.Div() as op, factor) if (
            used == name
        ):
            return multiplied, logits, factor, ast.Constant(isinstance(op, ast.Div))
        case ast.BinOp(factor, ast.Mult(), ast.Name(used) as logits) if used == name:
            return multiplied, logits, factor, ast.Constant(False)
        case ast.Call(ast.Attribute(ast.Name("torch"), "tanh"), [ast.Name(used) as logits], []) if (
            used == name
        ):
            return squashed, logits
        case ast.Call(
            ast.Attribute(ast.Name(used) as logits, "tanh" | "float" as call), [], []
        ) if used == name:
            return squashed if call == "tanh" else widened, logits
    return None


class _Route(NamedTuple):
    """The way from the head to the loss, in a method's syntax tree."""

    projection: ast.Call
    condition: ast.expr
    steps: list[tuple[ast.expr, tuple[Any, ...]]]
    loss_call: ast.Call
    in_results: list[ast.Name]


def _find_route(method: Method) -> _Route | str:
    """The route, or why there is none."""
    wanted = f"{method.self_name}.loss_function"
    calls = [call for call in method.nodes(ast.Call) if ast.unparse(call.func) == wanted]
    if len(calls) != 1:
        return "its forward does not call self.loss_function once"
    (call,) = calls
    given = call.args[:1] or [keyword.value for keyword in call.keywords if keyword.arg == "logits"]
    if not given or not isinstance(given[0], ast.Name):
        return "it changes the logits on the way to the loss"
    name, body = given[0].id, method.tree.body
    start = next((s for s in body if mentions(s, name)), None)
    match start:
        case ast.Assign([ast.Name()], ast.Call(_, [_], []) as projection):
            pass
        case _:
            return "its logits do not come straight from a linear layer"
    branch = next(s for s in body if call in ast.walk(s))
    if not (
        isinstance(branch, ast.If)
        and any(getattr(statement, "value", None) is call for statement in branch.body)
        and _tests_only_arguments(method, branch.test)
    ):
        return "it is not clear beforehand whether it computes a loss"
    later = [s for s in method.nodes(ast.Assign) if assigned_name(s) == name and s is not start]
    steps = [(s.value, step) for s in later if (step := _step(s, name))]
    in_results = [
        node
        for result in method.nodes(ast.Return)
        for holder in ast.walk(result)
        for node in (
            [holder.value] if isinstance(holder, ast.keyword) else getattr(holder, "elts", [])
        )
        if isinstance(node, ast.Name) and node.id == name
    ]
    understood = [given[0], *(step[1] for _, step in steps), *in_results]
    if any(use not in understood for use in mentions(method.tree, name, ast.Load)):
        return "its forward reads the logits for more than the loss"
    if len(mentions(method.tree, name, ast.Store)) != len(steps) + 1:
        return "it changes the logits on the way to the loss"
    return _Route(projection, branch.test, steps, call, in_results)


def _objection(plan: Plan, head: Any) -> str | None:
    if not isinstance(head, nn.Linear) or stock_class(head).forward is not nn.Linear.forward:
        return f"its head is a {type(head).__module__}.{type(head).__name__}, not a plain nn.Linear"
    if _shifts(getattr(plan.module, "loss_function", None)) is None:
        return "it has a loss_function of its own"
    return None


def _has_language_head(plan: Plan) -> bool:
    if not hasattr(plan.stock, "get_output_embeddings"):
        return False
    takes_labels = "labels" in inspect.signature(plan.stock.forward).parameters
    return takes_labels and plan.stock.get_output_embeddings(plan.module) is not None


def add_to(plan: Plan) -> None:
    method = plan.method("forward")
    route = (plan.unreadable or "it has no forward") if method is None else _find_route(method)
    if method is None or isinstance(route, str):
        if _has_language_head(plan):
            plan.left("loss_head", str(route))
        return
    head = method.resolve(route.projection.func)
    objection = _objection(plan, head)
    if objection is not None:
        plan.left("loss_head", objection)
        return
    call = route.loss_call
    method.replace(call, method.call(loss, call.func, *call.args, keywords=call.keywords))
    if plan.options["keep_logits"]:
        plan.replaced("loss_head", "cross_entropy, on the logits that keep_logits asks for")
        return
    model = ast.Name(method.self_name, ast.Load())
    operands = (
        model,
        route.projection.func,
        *route.projection.args,
        copy.deepcopy(route.condition),
    )
    method.replace(route.projection, method.call(project, *operands))
    for value, step in route.steps:
        method.replace(value, method.call(*step))
    for name in route.in_results:
        method.replace(name, method.call(returned, name))
    plan.head = head
    hooked = "" if _only_places_weights(head) else ", once the hooks on the head are removed"
    plan.replaced("loss_head", f"fused_linear_cross_entropy in training mode{hooked}")


def make_head(plan: Plan) -> None:
    plan.add_members(_MARK, partial(head_members, plan.stock))
