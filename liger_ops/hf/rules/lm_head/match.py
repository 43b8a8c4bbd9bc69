"""Plans the edits of a model that has an lm_head, and reports whether the head is fused."""

import ast
import inspect
from typing import Any

from torch import nn

from ...engine.class_swap import stock_class
from ...engine.plan import Plan
from ...engine.source import Method, load
from . import conditions, larger_heads, linear_maps, runtime
from .edit import edit_model
from .logits_path import READS_LOGITS, LogitsPath, find_logits_paths
from .patterns import Head

# The notes that hold the heads which a model's edits lead to, and whether one is fused now.
_LM_HEADS, _IS_FUSED = "lm_heads", "is fused"
_NO_FORWARD = "it has no forward"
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


def _is_from_transformers(plan: Plan) -> bool:
    return any(base.__module__.startswith("transformers.") for base in plan.stock.__mro__)


def resolve_head(method: Method, head: Head) -> Any:
    if head.callee is None:
        return linear_maps.Product(*map(method.resolve, head.operands))
    return method.resolve(head.callee)


def _may_drop_logits(plan: Plan, method: Method, path: LogitsPath) -> bool:
    """Whether they are a transformers language model's, which trainers do not read."""
    if path.is_token_loss:
        return True
    head = resolve_head(method, path.head)
    if not (_is_from_transformers(plan) and has_lm_head(plan) and isinstance(head, nn.Module)):
        return False
    return plan.stock.get_output_embeddings(plan.module) in head.modules()


def _keeps_logits(plan: Plan, method: Method, path: LogitsPath) -> bool:
    return plan.options["keep_logits"] or not _may_drop_logits(plan, method, path)


def find_paths(plan: Plan, method: Method) -> list[LogitsPath | str]:
    """`find_logits_paths`, less transformers' classifiers, whose logits are small and wanted."""
    paths = [
        path
        for path in find_logits_paths(method)
        if isinstance(path, str)
        or _may_drop_logits(plan, method, path)
        or not (path.returned and _is_from_transformers(plan))
    ]
    # Beside transformers' own loss, any other cross entropy is an auxiliary one.
    main = [path for path in paths if not isinstance(path, str) and path.is_token_loss]
    return [*main] or paths or ["its loss is not over the logits of its output embeddings"]


def wish(plan: Plan, method: Method, path: LogitsPath, returns_logits: ast.expr) -> ast.expr:
    """An expression for whether the caller wants the loss without the logits."""
    # A model that has an argument of this name gives it a meaning of its own.
    skip_logits = ast.Constant(None) if _takes_skip_logits(method) else load(_SKIP_LOGITS)
    keeps_logits = ast.Constant(_keeps_logits(plan, method, path))
    model = load(method.self_name)
    return method.call(runtime.skips_logits, model, keeps_logits, returns_logits, skip_logits)


def _add_skip_logits(plan: Plan, method: Method) -> ast.expr:
    if _takes_skip_logits(method):
        return ast.Constant(None)
    method.add_parameter(_SKIP_LOGITS)
    plan.add_marker(runtime.TAKES_SKIP_LOGITS)
    return load(_SKIP_LOGITS)


def _let_take_skip_logits(plan: Plan) -> None:
    inner = (module for module in plan.module.modules() if module is not plan.module)
    parameters = inspect.signature(plan.stock.forward).parameters
    # An outer model may hand the argument on to one whose head is fused.
    if _SKIP_LOGITS not in parameters and not any(map(_is_language_model, inner)):
        plan.wrap_forward(runtime.wrap_unfused_model)


def _report_replaced(plan: Plan, method: Method, path: LogitsPath) -> None:
    unbuilt = [*path.reads_logits, *path.returns_logits]
    if conditions.is_avoidable(method, unbuilt, path.computes_loss):
        detail = "fused_linear_cross_entropy"
    elif plan.options["keep_logits"]:
        detail = "cross_entropy, on the logits that keep_logits asks for"
    elif _may_drop_logits(plan, method, path):
        detail = "fused_linear_cross_entropy in training mode"
    else:
        detail = "cross_entropy, on the logits that it returns; skip_logits=True fuses the head"
    if detail.startswith("fused"):
        plan.notes[_IS_FUSED] = True
    plan.report_replaced("loss_head", detail)


def _plan_head(plan: Plan, method: Method, path: LogitsPath) -> runtime.HeadSite | None:
    """Reports one head. Its edits are made even if something is in the way, which may go later."""
    lm_head = resolve_head(method, path.head)
    # transformers' classifiers call `self.loss_function` too.
    is_expected = _makes_logits(plan) or (path.is_token_loss and not _is_from_transformers(plan))
    if not (is_expected or path.head.callee is None or linear_maps.modules_of(lm_head)):
        return None
    plan.notes.setdefault(_LM_HEADS, []).append(lm_head)
    reason = runtime.why_not_fused(plan.module, lm_head, path.is_token_loss, is_patched=False)
    if not conditions.is_avoidable(method, path.reads_logits, path.computes_loss):
        reason = READS_LOGITS
    if not reason:
        _report_replaced(plan, method, path)
    elif is_expected:
        plan.report_left("loss_head", reason)
    keeps_logits = _keeps_logits(plan, method, path)
    return runtime.HeadSite(not reason, keeps_logits, path.is_token_loss, path.needs_copy)


def add_to(plan: Plan) -> None:
    method = plan.method("forward")
    sites = []
    for path in find_paths(plan, method) if method else [plan.why_unreadable or _NO_FORWARD]:
        if method is None or isinstance(path, str):
            if _makes_logits(plan):
                plan.report_left("loss_head", str(path))
        elif site := _plan_head(plan, method, path):
            sites.append((path, site))
    if method is not None and sites:
        edit_model(method, sites, _add_skip_logits(plan, method))
    elif _makes_logits(plan):
        _let_take_skip_logits(plan)


def is_fused(plan: Plan) -> bool:
    """Whether the model's plan fuses its lm_head with the loss in training."""
    return _IS_FUSED in plan.notes


def modules_of_lm_head(plan: Plan) -> list[nn.Module]:
    """The modules that may have to run the loss of this plan's model inside their `forward`."""
    heads = (head for head in plan.notes.get(_LM_HEADS, ()) if isinstance(head, nn.Module))
    return [module for head in heads for module in linear_maps.modules_of(head)]


def add_to_lm_head(plan: Plan) -> None:
    if larger_heads.ending_of(plan.stock) is not None:
        method = plan.method("forward")
        if method is None or not larger_heads.add_front(method, linear_maps.front):
            return
    plan.wrap_forward(linear_maps.taking_loss)
    plan.add_marker(linear_maps.TAKES_LOSS)
