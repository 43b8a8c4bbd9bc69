"""Takes the steps, and words the verdict."""

import contextlib
import sys
from typing import Any

import torch
from torch import nn

from liger_ops import backend
from torch_library_defs.core.torch_internals import unwrapped

from ..engine.guards import plain_floats
from . import state, step, wrappers, yardsticks
from .comparison import Comparison
from .result import Verification
from .step import Batch, Step

# Two steps that are each as far from the precise one are about 1.4 times as far from each other.
_PRECISE_FACTOR = 2.0
# A perturbed step's distance is between two rounded steps already.
_PERTURBED_FACTOR = 1.25
_PERTURBED_STEPS = 16


def _stock_step(model: nn.Module, batch: Batch) -> Step:
    """Raises if it is random, since that would pass for rounding and hide any error."""
    devices = state.devices_of(model)
    before = state.random_state(devices)
    try:
        stock = step.run_stock(model, batch)
    except torch.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(
            "verify: the stock step does not fit in memory; pass fewer or shorter rows"
        ) from error
    if not stock.gradients:
        raise ValueError("verify: the loss depends on no parameter that requires a gradient")
    # Atomic sums may move the last digits of a step that draws no numbers from torch.
    drew = state.random_state(devices) != before
    slack = 0.0 if drew else 4 * yardsticks.working_eps(model) * abs(stock.loss)
    if abs(step.run_stock(model, batch, backward=False).loss - stock.loss) > slack:
        raise ValueError(
            "verify: the stock loss changes from call to call even without dropout; switch off "
            "the model's other randomness for the check"
        )
    return stock


def _use_precise_step(model: nn.Module, batch: Batch, comparison: Comparison) -> tuple[bool, str]:
    """Returns whether it could be taken, and the words for the result."""
    if not plain_floats(*model.parameters()):
        return False, "the weights cannot be upcast"
    dtype = torch.float32 if yardsticks.working_dtype(model).itemsize < 4 else torch.float64
    title = f"a stock step in {_name(dtype)}"
    try:
        distances = comparison.distances(yardsticks.precise_step(model, batch, dtype))
    except torch.OutOfMemoryError:
        return False, f"{title} does not fit in memory"
    except Exception as error:  # The same step has just run, so the dtype is the cause.
        first_line = str(error).partition("\n")[0][:100]
        return False, f"{title} raised {type(error).__name__}: {first_line}"
    if not distances.is_finite():
        return False, f"{title} is not finite"
    comparison.allow(distances, _PRECISE_FACTOR)
    return True, title


def _measure_rounding(model: nn.Module, batch: Batch, comparison: Comparison) -> str:
    """Returns the words for how it was measured."""
    if not comparison.measured.is_finite():
        return "none"
    has_precise, words = _use_precise_step(model, batch, comparison)
    # One step can be close by chance: in a single number, or if it flips no near tie of a router.
    trials = 0
    while trials < _PERTURBED_STEPS and not (comparison.is_explained() and (has_precise or trials)):
        distances = comparison.distances(yardsticks.perturbed_step(model, batch, trials))
        if distances.is_finite():
            comparison.allow(distances, _PERTURBED_FACTOR)
        trials += 1
    perturbed = f"{trials} perturbed stock step{'' if trials == 1 else 's'}"
    if not has_precise:
        return f"{perturbed} ({words})"
    return f"{words}, and {perturbed}" if trials else words


def _verdict(comparison: Comparison, ran_ops: bool) -> tuple[bool, str]:
    name, worst = comparison.worst()
    if not comparison.sizes.is_finite():
        return False, "Cannot tell: the stock step has NaN or infinity."
    if not comparison.measured.is_finite():
        return False, "Differs: only the patched step has NaN or infinity."
    if not worst.is_explained and name in comparison.missing:
        return False, f"Differs: the patched step gives {name} no gradient."
    if not comparison.is_explained():
        what = "the loss" if worst.is_explained else f"the gradient of {name}"
        return False, f"Differs: rounding does not explain the difference in {what}."
    if comparison.gradients().rounding >= 1:
        return False, "Cannot tell: rounding alone swamps the gradients; try a wider dtype."
    if not ran_ops:
        return True, "Agrees, but no op of liger_ops ran; see the report that patch returns."
    return True, "Agrees: rounding explains the difference between the patched and stock steps."


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _setup(model: nn.Module) -> str:
    device = state.devices_of(model)[0]
    precision = "TF32" if yardsticks.uses_tf32(model) else _name(yardsticks.working_dtype(model))
    precision += " autocast" if torch.is_autocast_enabled(device.type) else ""
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    parts = [type(unwrapped(model)).__name__, precision, where, backend.implementation(device)]
    packages = filter(sys.modules.get, ("liger_ops", "torch", "transformers"))
    return ", ".join([*parts, *(f"{name} {sys.modules[name].__version__}" for name in packages)])


def verify(model: nn.Module, /, **batch: Any) -> Verification:
    """Takes one training step stock and patched, and says whether rounding explains the difference.

    A patched model is checked as it is, and any other with `patch`'s defaults. Dropout is off for
    the check. Weights, gradients, buffers, modes, the random state, the patch and the batch are
    left as they were. Call it inside `torch.autocast` to check mixed precision.

    Args:
        batch: the model's keywords, with the labels that make it return a loss.

    Returns:
        A printable result, which is true if rounding explains the difference.
    """
    model = wrappers.local_model(model)
    devices, ops = state.devices_of(model), set[str]()
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        state.random_state_restored(devices),
        state.restored(model),
        contextlib.ExitStack() as autocasts,
    ):
        for autocast in wrappers.accelerate_autocasts(model):
            autocasts.enter_context(autocast)
        state.train_without_randomness(model)
        comparison = Comparison(
            _stock_step(model, batch),
            step.run_patched(model, batch, ops),
            yardsticks.working_eps(model),
            devices[0],
        )
        yardstick, setup = _measure_rounding(model, batch, comparison), _setup(model)
    agrees, verdict = _verdict(comparison, bool(ops))
    worst_parameter, worst = comparison.worst()
    return Verification(
        agrees=agrees,
        verdict=verdict,
        stock_loss=comparison.stock_loss,
        patched_loss=comparison.patched_loss,
        loss=comparison.loss(),
        gradients=comparison.gradients(),
        worst=worst,
        worst_parameter=worst_parameter,
        ops=tuple(sorted(ops)),
        yardstick=yardstick,
        setup=setup,
    )
