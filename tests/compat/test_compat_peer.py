"""The adapters beside the installed liger-kernel: signatures, parameters and, on a GPU, values."""

import importlib
import inspect
from types import SimpleNamespace

import pytest
import torch

from liger_ops import compat
from tests.compat.compat_table import (
    ADAPTERS,
    APPLY_FUNCTIONS,
    CALLS,
    EVERY_REPORT,
    LOGITS,
    each_call,
)
from tests.support.checks import as_tuple, floating, run, tensors
from tests.support.inputs import Maker

pytest.importorskip("liger_kernel")

MODULES = (
    *("functional", "rms_norm", "layer_norm", "poly_norm", "fused_add_rms_norm", "rope"),
    *("llama4_rope", "qwen2vl_mrope", "swiglu", "geglu", "experimental.embedding", "tvd"),
    *("cross_entropy", "fused_linear_cross_entropy", "kl_div", "jsd", "fused_linear_jsd"),
    *("fused_linear_kl_div", "softmax", "relu_squared", "dyt", "group_norm"),
)
# liger-kernel gives these no gradient.
CONSTANT = {"cos", "sin", "freqs_cis", "ce_weight"}


@pytest.fixture(scope="module")
def peer():
    paths = ["liger_kernel.ops", *(f"liger_kernel.transformers.{name}" for name in MODULES)]
    names = {}
    for path in paths:
        names.update(vars(importlib.import_module(path)))
    return SimpleNamespace(**names)


def parameters(function, skip=0):
    found = list(inspect.signature(function).parameters.values())[skip:]
    return [(parameter.name, parameter.kind, parameter.default) for parameter in found]


@pytest.mark.parametrize("name", [*ADAPTERS, "CrossEntropyOutput"])
def test_arguments_have_the_same_names_order_and_defaults(name, peer):
    ours, theirs = getattr(compat, name), getattr(peer, name)
    if name.endswith("Function"):
        assert parameters(ours.apply) == parameters(theirs.forward, skip=1)
        return
    assert parameters(ours) == parameters(theirs)
    if hasattr(theirs, "forward"):
        assert parameters(ours.forward) == parameters(theirs.forward)


def test_the_patching_functions_are_the_same_in_names_order_and_defaults():
    pytest.importorskip("transformers")
    theirs = importlib.import_module("liger_kernel.transformers")
    assert (
        sorted(n for n in theirs.__all__ if n.startswith("apply_liger_kernel")) == APPLY_FUNCTIONS
    )
    for name in APPLY_FUNCTIONS:
        ours, expected = (parameters(getattr(library, name)) for library in (compat, theirs))
        if expected[-1][1] is inspect.Parameter.VAR_KEYWORD:
            # In place of `**kwargs`, ours name the other kinds.
            expected.pop()
            assert {kind for _, kind, _ in ours[len(expected) :]} == {
                inspect.Parameter.KEYWORD_ONLY
            }
            del ours[len(expected) :]
        assert ours == expected, name
    for method in ("from_pretrained", "from_config"):
        loaders = (getattr(each.AutoLigerKernelForCausalLM, method) for each in (compat, theirs))
        ours, expected = map(parameters, loaders)
        assert ours == expected, method


@pytest.mark.parametrize(
    "call", [call for call in CALLS if call.init is not None], ids=lambda call: call.name
)
def test_modules_start_from_the_same_state(call, peer, monkeypatch):
    # liger-kernel builds some linear layers twice, which moves their random numbers.
    monkeypatch.setattr(torch.nn.Linear, "reset_parameters", lambda self: self.weight.data.zero_())
    monkeypatch.setattr(torch, "empty", torch.zeros)  # Experts start uninitialised in both.
    states = []
    for library in (compat, peer):
        torch.manual_seed(0)
        states.append(getattr(library, call.name)(*call.init).state_dict())
    ours, theirs = states
    assert list(ours) == list(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def distance(ours, theirs):
    return ((ours.double() - theirs.double()).norm() / theirs.double().norm()).item()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)], ids=["fp32", "bf16"]
)
@each_call
def test_results_and_gradients_agree(call, dtype, tolerance, peer, device, monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")  # liger-kernel's experts would use TF32.
    values = []
    for library in (compat, peer):
        function, _, arguments = call.bind(library, Maker(device, dtype))
        constant = CONSTANT | ({"weight"} if "logits" in arguments else set())
        constant |= {"q"} if "p" in arguments else set()
        wanted = [name for name in floating(arguments) if name not in constant]

        def on_copies(function=function, **leaves):
            # liger-kernel writes over its inputs, and some of its losses are in 16 bits.
            copies = {name: x.clone() for name, x in tensors(leaves).items()}
            return [y.float() for y in as_tuple(function(**copies))]

        values.append(run(on_copies, arguments, wanted=wanted))
    ours, theirs = values
    for name in theirs:
        assert distance(ours[name], theirs[name]) <= tolerance, name


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_reports_agree(reduction, peer, device):
    logits, target = LOGITS(Maker(device)).values()
    target[2] = logits[2].argmax()
    identity = torch.eye(logits.shape[1], device=device)
    options = {"reduction": reduction, "lse_square_scale": 0.1, **EVERY_REPORT}

    def outputs(library):
        head = library.liger_fused_linear_cross_entropy
        return [
            vars(library.liger_cross_entropy(logits.clone(), target, **options)),
            vars(head(logits.clone(), identity, target, **options)),
            vars(head(logits.clone(), identity, target, use_token_scaling=True, **options)),
        ]

    torch.testing.assert_close(outputs(compat), outputs(peer))
