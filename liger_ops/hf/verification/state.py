"""Changes a model for the length of a step, and puts everything back."""

import contextlib
import copy
import random
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..engine.class_swap import stock_class
from .wrappers import remove_autocast

# The instance attributes of the patch start with this.
_PATCH_PREFIX = "_liger"
# The names under which modules and configs keep the strength of their randomness.
_RANDOMNESS = re.compile(r"drop|jitter|noise")
_DROPOUTS = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout),
)


def _modules_and(model: nn.Module, *prefixes: str) -> list[Any]:
    """The modules, and the objects that they hold under names with these prefixes."""
    modules = list(model.modules())
    held = (v for module in modules for k, v in vars(module).items() if k.startswith(prefixes))
    return [*modules, *{id(one): one for one in held if _has_attributes(one)}.values()]


def _has_attributes(value: Any) -> bool:
    # A class has a read-only view in the place of a dict.
    return isinstance(getattr(value, "__dict__", None), dict)


@contextlib.contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    """Puts back every module's class and attributes, though not the values inside tensors.

    Parameters, buffers and hooks are entries of dicts among the attributes, so they are covered.
    """
    classes = [(module, type(module)) for module in model.modules()]
    containers: list[Any] = []
    for owner in _modules_and(model, "config", _PATCH_PREFIX):
        attributes = vars(owner)
        containers += [attributes, *(v for v in attributes.values() if isinstance(v, (dict, set)))]
    contents = [copy.copy(container) for container in containers]
    try:
        yield
    finally:
        for module, cls in classes:
            if type(module) is not cls:
                module.__class__ = cls
        for container, content in zip(containers, contents, strict=True):
            if not _same_entries(container, content):
                container.clear()
                container.update(content)


def _same_entries(first: Any, second: Any) -> bool:
    if isinstance(first, set):
        return first == second
    return list(first) == list(second) and all(first[key] is second[key] for key in first)


def is_patched(model: nn.Module) -> bool:
    return any(stock_class(module) is not type(module) for module in model.modules())


def make_stock(model: nn.Module) -> None:
    for module in model.modules():
        attributes, stock = vars(module), stock_class(module)
        if stock is not type(module):
            module.__class__ = stock
        for name in [name for name in attributes if name.startswith(_PATCH_PREFIX)]:
            del attributes[name]
        remove_autocast(module)


def train_without_randomness(model: nn.Module) -> None:
    for module in model.modules():
        # An overridden `train` may do what cannot be put back, such as unmerging adapters.
        module.training = True
        if isinstance(module, _DROPOUTS):
            module.p = 0.0
    for owner in _modules_and(model, "config"):
        attributes = vars(owner)
        for name, value in attributes.items():
            if isinstance(value, float) and _RANDOMNESS.search(name):
                attributes[name] = 0.0


def devices_of(model: nn.Module) -> list[torch.device]:
    return list(dict.fromkeys(parameter.device for parameter in model.parameters()))


def random_state(devices: list[torch.device]) -> list[bytes]:
    others = (device for device in devices if device.type != "cpu")
    states = [torch.get_rng_state(), *(torch.get_device_module(d).get_rng_state(d) for d in others)]
    return [bytes(state.tolist()) for state in states]


@contextlib.contextmanager
def random_state_restored(devices: list[torch.device]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for device in devices:
            if device.type != "cpu":
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield
