"""Finds the form that computes what a norm module does, if any does."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_library_defs import gated_rms_norm, layer_norm, rms_norm
from torch_library_defs.core.checks import FLOATS
from torch_library_defs.core.torch_internals import own_parameters, set_own_parameters

from ...engine import probe
from ...engine.class_swap import stock_class
from ...engine.guards import Settings
from .form import GateForm, NormForm, NormOps, eps_of, normalize

_REFERENCES = NormOps(rms_norm.reference, layer_norm.reference, gated_rms_norm.reference)
_TORCH_NORMS = (
    *(F.layer_norm, F.rms_norm, F.group_norm),
    *(torch.layer_norm, torch.rms_norm, torch.group_norm),
)
_LARGEST_EPS = 0.01
# Without a gate, each group takes a call of the op.
_MOST_GROUPS = 8


class Subject(NamedTuple):
    """All that the probe knows of a module beside its class. Equal ones share a probe."""

    # The names of `forward`'s inputs: x, and perhaps a gate.
    parameters: tuple[str, ...]
    weights: tuple[str, ...]
    width: int
    settings: Settings
    code: str
    # Whether each call checks all that the code reads, so that a constant in it stays one.
    is_self_contained: bool


class Upcasting(TorchFunctionMode):
    """Runs PyTorch's norms in fp32, as autocast does on some devices."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.float() if func in _TORCH_NORMS else result


def copy_with(module: nn.Module, weights: dict[str, Tensor], attributes: dict[str, Any]) -> Any:
    """A stock module like this one, but for those."""
    copied = object.__new__(stock_class(module))
    vars(copied).update(vars(module), **attributes, **weights)
    set_own_parameters(copied, {**dict(own_parameters(module).items()), **weights})
    return copied


class _Trial:
    """Runs the module's stock code and a form on the same tensors: x, any gate, and the weights."""

    def __init__(self, module: nn.Module, form: NormForm, width: int) -> None:
        self.module, self.form, self.width = module, form, width
        self.names = [name for name in (form.weight_name, form.bias_name) if name]
        self.input_count = 1 if form.gate is None else 2

    def _copy(self, weights: Any, attributes: dict[str, Any]) -> Any:
        return copy_with(self.module, dict(zip(self.names, weights, strict=True)), attributes)

    def stock(self, *tensors: Any, **attributes: Any) -> Any:
        copied = self._copy(tensors[self.input_count :], attributes)
        return type(copied).forward(copied, *tensors[: self.input_count])

    def ours(self, *tensors: Any, **attributes: Any) -> Tensor:
        x, gate, *_ = *tensors[: self.input_count], None
        weight, bias, *_ = *tensors[self.input_count :], None, None
        copied = self._copy(tensors[self.input_count :], attributes)
        # A dtype with no known eps is run only to see the result's dtype.
        eps = eps_of(self.form, copied, x.dtype) or eps_of(self.form, copied, torch.float32)
        return normalize(self.form, _REFERENCES, eps, x, gate, weight, bias)

    def sample(self, *leading: int, size: float = 1.0, others: float = 1.0) -> list[Tensor]:
        x = (probe.sample(*leading, self.width) + 0.5) * size
        x = x.movedim(-1, 1).contiguous() if self.form.channels_first else x
        shapes = [x.shape] * (self.input_count - 1) + [(self.width,)] * len(self.names)
        return [x, *(probe.sample(*shape) * others for shape in shapes)]

    def agrees(self, tensors: list[Tensor], **attributes: Any) -> bool:
        stock, ours = partial(self.stock, **attributes), partial(self.ours, **attributes)
        return probe.agree(stock, ours, *tensors)

    def agrees_or_raises(self, tensors: list[Tensor]) -> bool:
        return self.agrees(tensors) or probe.attempt(self.stock, *tensors) is None

    def dtypes(self, tensors: list[Tensor]) -> tuple[Any, Any]:
        """Those of the stock result, or None if there is none, and of the form's."""
        found = probe.attempt(self.stock, *tensors)
        return found and found[0].dtype, self.ours(*tensors).dtype


def _matches(trial: _Trial) -> bool:
    form = trial.form
    leading = (2, 3, 5)[: form.channels_first[0] - 1] if form.channels_first else (2, 3)
    runs: list[tuple[float, float, dict[str, Any]]] = [
        (1.0, 1.0, {}),
        (eps_of(form, trial.module, torch.float32) ** 0.5, 1.0, {}),  # Shows where eps is added.
        (1e4, 1.0, {}),  # Large inputs expose a clamp.
        (1.0, 1e4, {}),  # So do large weights and gates, also one on the result.
    ]
    if isinstance(form.eps, str):  # Another eps shows that the attribute is really read.
        runs.append((0.1, 1.0, {form.eps: 0.03}))
    for training, (size, others, attributes) in itertools.product((True, False), runs):
        tensors = trial.sample(*leading, size=size, others=others)
        if not trial.agrees(tensors, training=training, **attributes):
            return False
    if probe.writes_to_input(trial.stock, *tensors):
        return False
    if form.channels_first:
        # Later code may rely on the result's order in memory.
        return trial.stock(*trial.sample(*leading)).movedim(1, -1).is_contiguous()
    # Without a weight, nothing says how wide the real inputs are.
    wider = _Trial(trial.module, form, 2 * trial.width)
    if not trial.names and not wider.agrees_or_raises(wider.sample(*leading)):
        return False
    # Other ranks expose a norm over some other dimension. Gated norms often refuse some.
    agrees = trial.agrees if form.gate is None else trial.agrees_or_raises
    return all(agrees(trial.sample(*other)) for other in ((3,), (1, 2, 3)))


def _tiny(dtype: torch.dtype) -> float:
    return 2.0**-14 if dtype is torch.float16 else 2.0**-30


def _measured_eps(trial: _Trial, dtype: torch.dtype) -> float:
    """Finds eps from how much less a tiny input is normalised than a large one. NaN if it fails."""
    signs = torch.zeros(trial.width)
    signs[: trial.width // 2 * 2] = torch.tensor([1.0, -1.0]).repeat(trial.width // 2)
    ranks = trial.form.channels_first
    signs = signs.repeat(*[2] * (ranks[0] - 1 if ranks else 2), 1)
    signs = signs.movedim(-1, 1).contiguous() if ranks else signs
    # A gate of 32 passes its activation unchanged, or as 1, and the bias is 0.
    gate = [torch.full_like(signs, 32.0)] * (trial.input_count - 1)
    weights = [torch.ones(trial.width), torch.zeros(trial.width)][: len(trial.names)]
    tiny, sizes = _tiny(dtype), []
    # A square of the large size, times a gate, has to fit in fp16.
    for size in (tiny, 4.0 if dtype is torch.float16 else 128.0):
        found = probe.attempt(trial.stock, *(t.to(dtype) for t in (signs * size, *gate, *weights)))
        sizes.append(found[0].double().abs().sum() if found else torch.tensor(math.nan))
    form = trial.form.gate
    tiny *= 32 if form and form.is_first and form.activation == "silu" else 1
    return float(signs.square().mean() * tiny**2 * ((sizes[1] / sizes[0]) ** 2 - 1))


def _shows(found: float, eps: float, dtype: torch.dtype) -> bool:
    # An eps far below the square of the tiny input does not show.
    return math.isclose(found, eps, rel_tol=0.1, abs_tol=64 * _tiny(dtype) ** 2)


def _overrides_eps(trial: _Trial) -> bool:
    """Whether 16-bit inputs get another eps than the attribute's."""
    for dtype in (torch.bfloat16, torch.float16) if isinstance(trial.form.eps, str) else ():
        found = _measured_eps(trial, dtype)
        if math.isfinite(found) and not _shows(
            found, eps_of(trial.form, trial.module, dtype), dtype
        ):
            return True
    return False


def _fixed_eps(trial: _Trial) -> tuple[tuple[torch.dtype, float | None], ...] | None:
    """The eps of code that has it as a literal, or that takes a dtype's, as nn.RMSNorm does."""
    measured = _measured_eps(trial, torch.float32)
    if not 0 < measured <= _LARGEST_EPS:
        return None
    of_fp32 = torch.finfo(torch.float32).eps
    usual = of_fp32 if math.isclose(measured, of_fp32, rel_tol=1e-4) else float(f"{measured:.4g}")

    def for_dtype(dtype: torch.dtype) -> float | None:
        found, known = _measured_eps(trial, dtype), (usual, torch.finfo(dtype).eps)
        return next((eps for eps in known if _shows(found, eps, dtype)), None)

    return tuple((d, usual if d is torch.float32 else for_dtype(d)) for d in FLOATS)


def _with_gate_options(trial: _Trial) -> NormForm:
    form, gate = trial.form, trial.form.gate
    assert gate is not None
    x, _, *weights = trial.sample(2, 3)
    ungated = _Trial(trial.module, form._replace(gate=None), trial.width)
    is_optional = _matches(ungated) and probe.agree(
        lambda x, *weights: trial.stock(x, None, *weights), ungated.ours, x, *weights
    )
    keeps_single_tokens = trial.agrees_or_raises(trial.sample(2, 1))
    gate = gate._replace(is_optional=is_optional, keeps_single_tokens=keeps_single_tokens)
    x, *others = trial.sample(2, 3)
    narrow = [x.bfloat16(), others[0].bfloat16(), *others[1:]]
    return form._replace(gate=gate._replace(promotes=trial.dtypes(narrow)[0] is torch.float32))


def _with_dtypes(trial: _Trial) -> NormForm | None:
    """Completes the form with how the module rounds in bf16, and how it treats mixed dtypes."""
    ranks = trial.form.channels_first
    wide = trial.sample(1024 // trial.width + 1, *(2, 1)[: ranks[0] - 2 if ranks else 1])
    narrow = [tensor.bfloat16() for tensor in wide]
    result = probe.attempt(trial.stock, *narrow)
    if result is None or result[0].dtype != torch.bfloat16:
        return None
    forms = (trial.form._replace(casting_mode=mode) for mode in ("gemma", "llama"))
    trials = (_Trial(trial.module, form, trial.width) for form in forms)
    trial = max(trials, key=lambda each: int((each.ours(*narrow) == result[0]).sum()))
    # The bias has the weight's dtype.
    count = trial.input_count
    choices = itertools.product((wide, narrow), repeat=count + 1)
    mixed = ([*(c[at][at] for at in range(count)), *c[count][count:]] for c in choices)
    mixes_dtypes = all(stock == ours for stock, ours in map(trial.dtypes, mixed))
    with Upcasting():
        follows_autocast = trial.dtypes(narrow)[0] is torch.float32
    return trial.form._replace(mixes_dtypes=mixes_dtypes, follows_autocast=follows_autocast)


def _group_sizes(subject: Subject) -> list[int | None]:
    """Any of the module's integers may be the size of a group, or the number of groups."""
    width = subject.width
    numbers = [n for _, n in subject.settings if type(n) is int and 1 < n < width]
    sizes = [size for n in numbers if width % n == 0 for size in (n, width // n)]
    return [None, *dict.fromkeys(sizes if subject.weights else ())]


def _variants(subject: Subject) -> Iterator[dict[str, Any]]:
    """The fields that set one kind of norm apart from another. The plainest come first."""
    has_bias, sizes = len(subject.weights) > 1, _group_sizes(subject)
    if len(subject.parameters) > 1:
        options = itertools.product(sizes, gated_rms_norm.ACTIVATIONS, (False, True))
        for size, activation, is_first in () if has_bias else options:
            yield {"gate": GateForm(subject.parameters, activation, is_first), "group_size": size}
        return
    rms_norms: list[dict[str, Any]] = [] if has_bias else [{"offset": 0.0}, {"offset": 1.0}]
    for ranks, kind in itertools.product(((), (4,), (3,)), (*rms_norms, {"is_layer_norm": True})):
        yield {**kind, "channels_first": ranks}
    for size, kind in itertools.product(filter(None, sizes), rms_norms):
        if subject.width <= _MOST_GROUPS * size:
            yield {**kind, "group_size": size}


def _candidates(module: nn.Module, subject: Subject) -> Iterator[NormForm]:
    """Tries each small float attribute as eps, and each weight as the weight or the bias."""
    settings = subject.settings
    eps_names = [name for name, x in settings if type(x) is float and 0 < x <= _LARGEST_EPS]
    eps_names += [""] if subject.is_self_contained else []
    orders = list(itertools.permutations(subject.weights))
    for name, variant, order in itertools.product(eps_names, _variants(subject), orders):
        weight_name, bias_name = [*order, None, None][:2]
        others = tuple(setting for setting in settings if setting[0] != name)
        form = NormForm(False, name, weight_name, bias_name, subject.code, others)
        form = form._replace(**variant)
        if name:
            yield form
        elif eps := _fixed_eps(_Trial(module, form, subject.width)):
            yield form._replace(eps=eps)


def find_form(module: nn.Module, subject: Subject) -> NormForm | None:
    def trial(form: NormForm) -> _Trial:
        return _Trial(module, form, subject.width)

    with probe.probing():
        form = next((each for each in _candidates(module, subject) if _matches(trial(each))), None)
        if form is None or _overrides_eps(trial(form)):
            return None
        if form.gate is not None:
            form = _with_gate_options(trial(form))
        if form.channels_first == (4,) and _matches(trial(form._replace(channels_first=(3,)))):
            form = form._replace(channels_first=(4, 3))
        return _with_dtypes(trial(form))
