"""Plans the edits of a model that has an lm_head, and reports whether the head is fused."""

import ast
import copy
import inspect

from torch import nn

from ...engine.class_swap import stock_class
from ...engine.plan import Plan
from ...engine.source import Method, load
from . import linear_maps, runtime
from .logits_path import LogitsPath, find_logits_path

# The notes that hold the lm_head which a model's edits lead to, and whether it is fused now.
_LM_HEAD, _IS_FUSED = "lm_head", "is fused"
_SKIP_LOGITS = "skip_logits"


def _is_language_model(module: nn.Module) -> bool:
    stock = stock_class(module)
    if not hasattr(stock, "get_output_embeddings"):
        return False
    takes_labels = "labels" in inspect.signature(stock.forward).parameters
    return takes_labels and stock.get_output_embeddings(module) is not None


def has_lm_head(plan: Plan) -> bool:
    """Whether the module is a language model that takes labels, fusable or not."""
    return _is_language_model(plan.module)


def _makes_logits(plan: Plan) -> bool:
    """Whether a reader would expect a head in the report, though it may not even take labels."""
    if has_lm_head(plan) or "lm_head" in dict(plan.module.named_children()):
        return True
    return hasattr(plan.stock, "generate") and hasattr(plan.stock, "get_output_embeddings")


def _takes_skip_logits(method: Method) -> bool:
    return _SKIP_LOGITS in method.function.__code__.co_varnames


def wish(plan: Plan, method: Method) -> ast.expr:
    """An expression for whether the caller wants the loss without the logits."""
    # A model that has an argument of this name gives it a meaning of its own.
    skip_logits = ast.Constant(None) if _takes_skip_logits(method) else load(_SKIP_LOGITS)
    keep_logits = ast.Constant(plan.options["keep_logits"])
    return method.call(runtime.skips_logits, load(method.self_name), keep_logits, skip_logits)


def _edit(plan: Plan, method: Method, path: LogitsPath, is_listed: bool) -> None:
    skip_logits: ast.expr = ast.Constant(None)
    if not _takes_skip_logits(method):
        method.add_parameter(_SKIP_LOGITS)
        plan.add_marker(runtime.TAKES_SKIP_LOGITS)
        skip_logits = load(_SKIP_LOGITS)
    call, listed = path.loss_call, ast.Constant(is_listed)
    operands = (listed, call.func, *call.args)
    method.replace(call, method.call(runtime.call_loss, *operands, keywords=call.keywords))
    for node, helper, logits, factors in path.transforms:
        value: ast.AST = method.call(helper, logits, *factors)
        if isinstance(node, ast.AugAssign) and isinstance(value, ast.expr):
            value = ast.Assign([node.target], value)
        method.replace(node, value)
    call = path.lm_head_call
    lm_head = method.call(
        runtime.call_lm_head,
        *(load(method.self_name), call.func, *call.args, copy.deepcopy(path.loss_condition)),
        *(ast.Constant(plan.options["keep_logits"]), skip_logits, listed),
    )
    method.replace(call, lm_head)
    for name in path.returned:
        method.replace(name, method.call(runtime.logits_to_return, name))


def _leave(plan: Plan, reason: str) -> None:
    plan.report_left("loss_head", reason)
    inner = (module for module in plan.module.modules() if module is not plan.module)
    parameters = inspect.signature(plan.stock.forward).parameters
    # An outer model may hand the argument on to one whose head is fused.
    if _SKIP_LOGITS not in parameters and not any(map(_is_language_model, inner)):
        plan.wrap_forward(runtime.wrap_unfused_model)


def add_to(plan: Plan) -> None:
    method = plan.method("forward")
    path = find_logits_path(method) if method else plan.why_unreadable or "it has no forward"
    if method is None or isinstance(path, str):
        if _makes_logits(plan):
            _leave(plan, str(path))
        return
    lm_head = plan.notes[_LM_HEAD] = method.resolve(path.lm_head_call.func)
    # The edits are made even if something is in the way now, since it may be gone later.
    reason = runtime.why_not_fused(plan.module, lm_head, is_patched=False)
    _edit(plan, method, path, is_listed=not reason)
    if reason:
        plan.report_left("loss_head", reason)
    elif plan.options["keep_logits"]:
        plan.report_replaced("loss_head", "cross_entropy, on the logits that keep_logits asks for")
    else:
        plan.notes[_IS_FUSED] = True
        plan.report_replaced("loss_head", "fused_linear_cross_entropy in training mode")


def is_fused(plan: Plan) -> bool:
    """Whether the model's plan fuses its lm_head with the loss in training."""
    return _IS_FUSED in plan.notes


def modules_of_lm_head(plan: Plan) -> list[nn.Module]:
    """The modules that may have to run the loss of this plan's model inside their `forward`."""
    return linear_maps.modules_of(plan.notes[_LM_HEAD]) if _LM_HEAD in plan.notes else []


def add_to_lm_head(plan: Plan) -> None:
    plan.wrap_forward(linear_maps.taking_loss)
    plan.add_marker(linear_maps.TAKES_LOSS)
