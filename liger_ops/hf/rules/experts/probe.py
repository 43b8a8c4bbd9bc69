"""Finds the options of `moe_experts` that compute what a class of experts does, if any do.

The class's code runs on a small stand-in, which has only the attributes that each call checks.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_library_defs import experts_math
from torch_library_defs.core.torch_internals import own_parameters, without_dispatch_modes
from torch_library_defs.experts_math import ACTIVATIONS, Experts, Gate

from ...engine import guards, probe
from .runtime import Names

_EXPERTS, _HIDDEN, _INNER = 4, 8, 12
# The last expert has no token.
_INDEX = [[0, 1], [2, 0], [1, 2], [0, 2], [2, 1], [0, 1], [1, 0]]
_CROWD = 512
# Large inputs expose a clamp.
_SIZES = (1, 32, 8192)
# With it, SiLU approximates GELU.
_QUICK_GELU = 1.702


class Layout(NamedTuple):
    transposed: bool
    gated: bool
    experts: int
    hidden: int
    inner: int


class Subject(NamedTuple):
    """All that the probe knows of a module. Those with equal reprs share one probe."""

    names: Names
    layouts: tuple[Layout, ...]
    settings: guards.Settings
    # For each module that it holds, its class and attributes. For a function, itself and None.
    parts: tuple[tuple[str, Any, dict[str, Any] | None], ...]
    # The first is the one whose results are searched for.
    implementations: tuple[str | None, ...]
    code: str


class Finding(NamedTuple):
    transposed: bool
    gate: Gate
    implementations: tuple[str | None, ...]


class _Config:
    """No call checks the rest of a config, so code that reads any must fail, even by `getattr`."""

    def __init__(self, implementation: str) -> None:
        self._experts_implementation = implementation

    def __getattr__(self, name: str) -> Any:
        raise LookupError(name)


def _empty(cls: Any, attributes: dict[str, Any]) -> Any:
    module = object.__new__(cls)
    nn.Module.__init__(module)
    vars(module).update(attributes)
    return module


def _stand_in(stock: type, subject: Subject, layout: Layout, experts: int) -> Any:
    sizes = {layout.inner: _INNER, layout.hidden: _HIDDEN}
    attributes = {
        name: sizes.get(value, value) if name.endswith(("_dim", "_size")) else value
        for name, value in subject.settings
        if value != guards.INHERITED
    }
    twin = _empty(stock, {**attributes, "num_experts": experts, "_is_expert_parallel": False})
    for name, kind, own in subject.parts:
        setattr(twin, name, kind if own is None else _empty(kind, own))
    return twin


def _exact_sample(*shape: int) -> Tensor:
    """Eighths, whose products are exact, so that any order of summing clamps the same values."""
    return (probe.sample(*shape) * 4).round() / 8


def _sample(names: Names, layout: Layout, experts: int, index: Tensor) -> list[Tensor]:
    """x, the router's weights, and those of `names` that exist."""
    width = _INNER * (1 + layout.gated)
    order = -1 if layout.transposed else 1
    shapes = ((width, _HIDDEN)[::order], (_HIDDEN, _INNER)[::order], (width,), (_HIDDEN,))
    weights = [_exact_sample(experts, *s) for name, s in zip(names, shapes, strict=True) if name]
    return [_exact_sample(len(index), _HIDDEN), probe.sample(*index.shape), *weights]


def _run_stock(
    twin: Any, names: Names, index: Tensor, x: Tensor, scores: Tensor, *weights: Tensor
) -> Any:
    own_parameters(twin).update(zip(filter(None, names), weights, strict=True))
    return type(twin).forward(twin, x, index.clone(), scores)


def _run_op(
    names: Names,
    transposed: bool,
    gate: Gate,
    index: Tensor,
    x: Tensor,
    scores: Tensor,
    *weights: Any,
) -> Tensor:
    fields = [field for field, name in zip(Names._fields, names, strict=True) if name]
    tensors = dict(zip(fields, weights, strict=True))
    call = Experts(x, top_k_index=index, top_k_weights=scores, transposed=transposed, **tensors)
    return experts_math.forward(call, gate)[0]


def _gates(subject: Subject, gated: bool) -> Iterator[Gate]:
    """The plainest come first. Any of the module's numbers may be a limit or an alpha."""
    values = [value for _, value in subject.settings]
    values += [value for _, _, own in subject.parts for value in (own or {}).values()]
    numbers = [float(x) for x in values if type(x) in (int, float) and 0 < x < float("inf")]
    alphas = dict.fromkeys([*numbers, _QUICK_GELU])
    activations = [*((name, 1.0) for name in ACTIVATIONS), *(("silu", a) for a in alphas)]
    options: Any = [(False, None, 0.0)]
    if gated:
        options = itertools.product((False, True), dict.fromkeys([None, *numbers]), (0.0, 1.0))
    for (interleaved, limit, offset), (name, alpha) in itertools.product(options, activations):
        yield Gate(name, gated, interleaved, alpha, limit, offset)


def _find_gate(
    stock_run: Callable[..., Any], subject: Subject, layout: Layout, samples: list[list[Tensor]]
) -> Gate | None:
    index = torch.tensor(_INDEX)
    expected = [probe.attempt(stock_run, index, *sample) for sample in samples]
    if None in expected:
        return None
    for gate in _gates(subject, layout.gated):
        ours = partial(_run_op, subject.names, layout.transposed, gate, index)
        found = ([ours(*sample)] for sample in samples)
        if all(map(probe.same_results, found, expected)):
            return gate
    return None


def _own_code_agrees(stock: type, subject: Subject, layout: Layout, gate: Gate) -> bool:
    """Tries the class's own loop at the real number of experts, on routings that strain it."""
    count, names = layout.experts, subject.names
    twin = _stand_in(stock, subject, layout, count)
    twin.config = _Config("eager")
    stock_run, ours = (
        partial(_run_stock, twin, names),
        partial(_run_op, names, layout.transposed, gate),
    )
    # The second would exceed any capacity.
    every_expert = torch.arange(3 * count).view(count, 3) % count
    for index in (every_expert, torch.zeros(_CROWD, 1, dtype=torch.int64)):
        sample = _sample(names, layout, count, index)
        if not probe.same_results(probe.attempt(stock_run, index, *sample), [ours(index, *sample)]):
            return False
    # The op rounds its products to the weights' dtype, where some classes take care not to.
    narrow = [tensor.bfloat16() for tensor in sample]
    rounded = probe.attempt(stock_run, index, *narrow)
    wide = ours(index, *(tensor.float() for tensor in narrow)).bfloat16()
    if rounded and (rounded[0] == wide).float().mean() > 0.99:
        return False
    # The op skips this index. Code that takes it for an expert of another kind differs.
    index[::2] = count
    marked = probe.attempt(stock_run, index, *sample)
    return not marked or probe.same_results(marked, [ours(index, *sample)])


def _probe_layout(stock: type, subject: Subject, layout: Layout) -> Finding | None:
    twin, index = _stand_in(stock, subject, layout, _EXPERTS), torch.tensor(_INDEX)
    x, *others = _sample(subject.names, layout, _EXPERTS, index)
    samples = [[x * size, *others] for size in _SIZES]
    stock_run = partial(_run_stock, twin, subject.names)
    twin.config = _Config(subject.implementations[0] or "eager")
    gate = _find_gate(stock_run, subject, layout, samples)
    if gate is None:
        return None
    ours = partial(_run_op, subject.names, layout.transposed, gate)

    @cache
    def agrees(implementation: str) -> bool:
        twin.config = _Config(implementation)
        if implementation == "eager" and not _own_code_agrees(stock, subject, layout, gate):
            return False
        runs = [(False, samples[0]), *((True, sample) for sample in samples)]
        sides = partial(stock_run, index), partial(ours, index)
        return all(twin.train(mode) and probe.agree(*sides, *sample) for mode, sample in runs)

    alike = tuple(name for name in subject.implementations if agrees(name or "eager"))
    return Finding(layout.transposed, gate, alike) if subject.implementations[0] in alike else None


def recognise(stock: type, subject: Subject) -> Finding | None:
    with without_dispatch_modes(), probe.probing():
        findings = (_probe_layout(stock, subject, layout) for layout in subject.layouts)
        return next(filter(None, findings), None)
