"""One training step, eager or compiled, and comparing it with the stock model's."""

import contextlib
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from transformers import GradientCheckpointingLayer

import liger_ops
from tests.support.checks import Recorder, as_tuple

FUSED_LOSS, ATTENTION = "fused_linear_cross_entropy", "varlen_attention"
# The inner ops as which composites, and activations before a linear layer, reach the dispatcher.
PUBLIC_NAMES = {
    "cross_entropy_rows": "cross_entropy",
    "linear_cross_entropy_rows": FUSED_LOSS,
    "linear_cross_entropy_total": FUSED_LOSS,
    "linear_cross_entropy_early": FUSED_LOSS,
    "linear_log_probs_rows": "fused_linear_log_probs",
    "linear_log_probs_early": "fused_linear_log_probs",
    "linear_divergence_rows": "fused_linear_divergence",
    "linear_divergence_early": "fused_linear_divergence",
    "varlen_attention_forward": ATTENTION,
    "swiglu_linear": "swiglu",
    "geglu_linear": "geglu",
    "lora_projections": "lora_linear",
    "lora_mlp": "lora_linear",
    "lora_mlp_finish": "lora_linear",
    "moe_experts_forward": "moe_experts",
}

CLOSE = {"rtol": 1e-4, "atol": 1e-4}

cpu_only = pytest.mark.skipif(
    torch.cuda.is_available(), reason="does not depend on the device, so it runs without a GPU"
)


class Step(NamedTuple):
    output: Any
    values: dict
    """The loss and every gradient, by name."""
    ops: set


def public_ops(names):
    names = (PUBLIC_NAMES.get(name, name) for name in names)
    return {name for name in names if name in liger_ops.__all__}


@contextlib.contextmanager
def seen_ops():
    """Gives a set that, after the block, holds the names of the public ops that ran in it."""
    ops = set()
    with Recorder() as recorder:
        yield ops
    ops |= public_ops(call[0].overloadpacket.__name__ for call in recorder.calls)


class TokenCounter(TorchFunctionMode):
    """Collects in `seen` how many tokens the last layer gets in each call.

    It watches one of the layer's matrix products, since a hook would make the padding stay.
    """

    def __init__(self, model):
        super().__init__()
        layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
        self.weight = next(p for p in layers[-1].parameters() if p.dim() == 2)
        self.seen = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (F.linear, torch.addmm, torch.ops.liger.lora_projections.default) and any(
            arg is self.weight for arg in args
        ):
            self.seen.add(as_tuple(result)[0].shape[:-1].numel())
        return result


class Compiled:
    """A model under torch.compile, as `call`.

    `graphs` counts the graphs traced. `ops` and `sdpa_masks` describe the graph that ran last.
    """

    def __init__(self, model, backend="aot_eager", dynamic=None, fullgraph=True):
        self.model, self.graphs, self.ops, self.sdpa_masks = model, 0, set(), []

        def inspect_then_compile(graph, inputs):
            self.graphs += 1
            contents = self._contents(graph)
            function = torch._dynamo.lookup_backend(backend)(graph, inputs)

            def run(*args):
                self.ops, self.sdpa_masks = contents
                return function(*args)

            return run

        self.call = torch.compile(
            model, backend=inspect_then_compile, fullgraph=fullgraph, dynamic=dynamic
        )

    @staticmethod
    def _contents(graph):
        """The graph's ops, and the shape of the mask, or None, of each SDPA call."""
        nodes = [
            node for part in graph.modules() if hasattr(part, "graph") for node in part.graph.nodes
        ]
        targets = (str(node.target) for node in nodes)
        masks = [
            n.kwargs.get("attn_mask") for n in nodes if n.target is F.scaled_dot_product_attention
        ]
        ops = public_ops(target.split(".")[1] for target in targets if target.startswith("liger."))
        return ops, [mask and mask.meta["example_value"].shape for mask in masks]


def step(model, inputs, autocast=None):
    """Forward and backward of a model, or of a `Compiled` one."""
    compiled = isinstance(model, Compiled)
    module, call = (model.model, model.call) if compiled else (model, model)
    module.zero_grad()
    casting = torch.autocast(next(module.parameters()).device.type, autocast, autocast is not None)
    with contextlib.nullcontext() if compiled else seen_ops() as ops, casting:
        output = call(**inputs)
    loss = output[0] if isinstance(output, tuple) else output["loss"]
    loss.backward()
    gradients = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
    assert gradients
    return Step(output, {"loss": loss.detach(), **gradients}, model.ops if compiled else ops)


def assert_same(actual, expected):
    """Two fp32 steps agree, in each tensor to 2e-4 of its largest entry."""
    assert actual.values.keys() == expected.values.keys()
    torch.testing.assert_close(actual.values["loss"], expected.values["loss"], rtol=1e-5, atol=0)
    # Some gradients, such as that of a key's bias, are zero but for rounding.
    floor = 1e-6 * max(x.abs().max().item() for n, x in expected.values.items() if n != "loss")
    for name, value in expected.values.items():
        atol = 2e-4 * value.abs().max().item() + floor
        torch.testing.assert_close(
            actual.values[name], value, rtol=0, atol=atol, msg=lambda text, n=name: f"{n}: {text}"
        )


def assert_as_accurate(actual, stock, truth):
    """A 16-bit step is at most twice as far from the fp32 step as the stock 16-bit step is."""
    assert actual.values.keys() == stock.values.keys()
    for name, exact in truth.values.items():
        assert actual.values[name].dtype == stock.values[name].dtype, name
        ours, theirs = ((s.values[name].float() - exact).norm().item() for s in (actual, stock))
        # The stock error of a single number can be small by chance, so allow half a bf16 ulp too.
        slack = 2**-8 * exact.norm().item() + 1e-6
        assert ours <= 2 * theirs + slack, f"{name}: error {ours:.3g}, stock {theirs:.3g}"


def compare(patched, stock, inputs):
    """Asserts that the two take the same step, and returns the patched one's."""
    actual, expected = step(patched, inputs), step(stock, inputs)
    assert not expected.ops
    assert_same(actual, expected)
    return actual


def tokens_in_layers(patched, stock, inputs):
    """Asserts that the two take the same step, and returns how many tokens the layers got."""
    with TokenCounter(patched) as tokens:
        compare(patched, stock, inputs)
    (count,) = tokens.seen
    return count


def checkpoint_for_one_graph(model):
    """The recipe of docs/fine-tuning.md. Skips the test where no stock model is one graph."""
    if any("_kernel_funcs" in vars(module) for module in model.modules()):
        pytest.skip("the kernels package sets a global inside each checkpoint, in stock models too")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()


def kinds(entries):
    return {entry.kind for entry in entries}
