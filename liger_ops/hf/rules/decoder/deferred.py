"""Lets a model that builds its decoder's masks, as multimodal ones do, leave that to it."""

import ast
import copy
from typing import Any, NamedTuple

import torch
from torch import nn

from torch_library_defs.core.torch_internals import needs_static_shapes, unwrapped

from ...engine import bindings, guards, probe
from ...engine.class_swap import member
from ...engine.plan import Plan
from ...engine.source import Method, assigned_name
from ...engine.twin import small_config
from .request import TAKES_REQUEST

# Marks a model whose masks for plain text reach its decoder as `DeferredMasks`.
DEFERS_MASKS = "_liger_defers_masks"
_CREATE_MASKS = ("create_masks_for_generate", "create_masks_for_vision_model")
# The argument that numbers the images, whose tokens see each other. It is -1 at text.
_BLOCKS = "block_sequence_ids"


class DeferredMasks(NamedTuple):
    """Stands for `{layer_type: create(**arguments) for layer_type, create in functions}`."""

    functions: dict[str, Any]
    arguments: dict[str, Any]


def _functions(config: Any) -> dict[str, Any]:
    from transformers.masking_utils import LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING

    by_type = LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING
    return {layer_type: by_type.get(layer_type) for layer_type in config.layer_types}


def _is_text(blocks: Any) -> bool:
    """Reading the blocks waits for the device, which a graph cannot."""
    if blocks is None:
        return True
    return not (guards.compiling() or needs_static_shapes(blocks) or (blocks >= 0).any())


def defer_masks(probed: Any, code: str, create: Any, decoder: Any, /, **arguments: Any) -> Any:
    """Takes the place of `create(**arguments)`, whose result goes only to the decoder."""
    takes_them = member(unwrapped(decoder), TAKES_REQUEST) and all(
        guards.only_hooked_by(each, guards.HARMLESS_HOOKS) for each in (decoder, unwrapped(decoder))
    )
    if takes_them and create is probed and not bindings.changed(code):
        functions = _functions(arguments["config"])
        if all(map(callable, functions.values())) and _is_text(arguments.get(_BLOCKS)):
            return DeferredMasks(functions, {**arguments, _BLOCKS: None})
    return create(**arguments)


def _is_one_mask_by_layer_type(create: Any, config: Any) -> bool:
    mask, packed = torch.tensor([[0, 1, 1, 1, 1, 1, 0]]), torch.tensor([[0, 1, 2, 3, 4, 0, 1]])
    config = small_config(config)
    for given in (mask, None):
        positional = (config, probe.sample(*mask.shape, 1), given, None, packed)
        try:
            stock = create(*positional, **{_BLOCKS: torch.full(mask.shape, -1)})
            ours = {name: function(*positional) for name, function in _functions(config).items()}
            if stock.keys() != ours.keys() or not all(stock[k].equal(ours[k]) for k in ours):
                return False
        except Exception:  # Such a model keeps its dense masks.
            return False
    return True


def _only_reader(method: Method, name: str) -> ast.expr | None:
    """The child whose `attention_mask` is the variable's only use."""
    reads = method.mentions(name, ast.Load)
    for call in method.nodes(ast.Call):
        if any(each.arg == "attention_mask" and [each.value] == reads for each in call.keywords):
            return call.func if isinstance(method.resolve(call.func), nn.Module) else None
    return None


def add_to(plan: Plan) -> None:
    method = plan.method("forward")
    if method is None or method.names.isdisjoint(_CREATE_MASKS):
        return
    for statement in method.nodes(ast.Assign):
        name, call = assigned_name(statement), statement.value
        if not (name and isinstance(call, ast.Call) and ast.unparse(call.func) in _CREATE_MASKS):
            continue
        create, child = method.resolve(call.func), _only_reader(method, name)
        code = bindings.reach(create)
        if child is None or call.args or code.foreign or bindings.is_foreign(create):
            continue
        with probe.probing():
            config = getattr(method.resolve(child), "config", None)
            if config is None or not _is_one_mask_by_layer_type(create, config):
                continue
        operands = (
            method.constant(create),
            ast.Constant(code.key),
            call.func,
            copy.deepcopy(child),
        )
        method.replace(call, method.call(defer_masks, *operands, keywords=call.keywords))
        plan.add_marker(DEFERS_MASKS)
