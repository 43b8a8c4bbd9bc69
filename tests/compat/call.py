"""One way of calling an adapter, with the formula that it should equal."""

import dataclasses
from collections.abc import Callable

import torch


@dataclasses.dataclass(frozen=True)
class Call:
    """`adapter(*tensors.values(), *options)`, which should equal `formula(*tensors.values())`."""

    name: str
    # Takes a Maker, and returns the tensor arguments by name, in order.
    tensors: Callable
    formula: Callable
    options: tuple = ()
    # For a module: its constructor's arguments. The formula then takes the parameters too, by name.
    init: tuple | None = None
    # The results to judge, from what the adapter returns.
    pick: Callable = lambda results: results

    def bind(self, library, maker):
        """The adapter and the formula as functions of the same arguments, and those arguments."""
        adapter, inputs = getattr(library, self.name), self.tensors(maker)
        parameters = {}
        if self.init is not None:
            adapter = adapter(*self.init)
            for name, value in adapter.named_parameters():
                fan_in = value.shape[-1] if value.ndim > 1 else 4
                parameters[name] = maker.param(*value.shape, mean=0.5 / fan_in, std=fan_in**-0.5)

        def function(**arguments):
            args = (*(arguments[name] for name in inputs), *self.options)
            if self.init is None:
                return self.pick(getattr(adapter, "apply", adapter)(*args))
            state = {name: arguments[name] for name in parameters}
            return self.pick(torch.func.functional_call(adapter, state, args))

        def formula(**arguments):
            state = {name.removesuffix(".weight"): arguments[name] for name in parameters}
            return self.formula(*(arguments[name] for name in inputs), **state)

        return function, formula, {**inputs, **parameters}
