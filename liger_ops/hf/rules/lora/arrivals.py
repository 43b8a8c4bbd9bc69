"""Patches the LoRA layers that peft puts into a model after `patch`.

Their parents may have no patched class that could notice them, so torch's hook on the registration
of submodules does. It does nothing for a module that is not watched.
"""

from collections.abc import Iterable
from functools import cache
from weakref import WeakValueDictionary

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ...engine import class_swap, fallback, guards
from ...engine.plan import Plan
from .match import add_to
from .probe import has_adapters

# They are held by id, because the hook also sees modules that cannot be hashed.
_watched: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()


def _patch_arrival(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # Dynamo traces this when a forward slices its layers, and fails if `_watched` then shrinks.
    if guards.compiling():
        return
    if child is None or id(parent) not in _watched or not has_adapters(child):
        return
    if class_swap.STATE in vars(child) or class_swap.hiding_forward(child):
        return
    plan = Plan(child, {"lora": True, "experts": True})
    add_to(plan, is_reported=False)
    if edits := plan.edits():
        state = class_swap.state(is_in_lm_head=False, **plan.options)
        class_swap.set_class(child, class_swap.patched_class(plan.stock), state, edits)
    else:
        fallback.warn("lora", f"a {plan.stock.__name__} has come, and {plan.findings[0].detail}")


@cache
def _register_hook() -> None:
    register_module_module_registration_hook(_patch_arrival)


def watch(modules: Iterable[nn.Module], is_on: bool = True) -> None:
    if is_on:
        _register_hook()
    for module in modules:
        if is_on:
            _watched[id(module)] = module
        else:
            _watched.pop(id(module), None)
