"""Which calls of projections in a user's own module are joined into one op."""

import copy
from functools import partial

import peft
import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import liger_ops

from .adapters import lora_calls, lora_config
from .steps import cpu_only
from .test_down_projection import Checkpointed, Nested, gradients


class _Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(8, 8) for _ in range(4))


class FourOfOneInput(_Projections):
    def forward(self, x):
        first, second = self.a(x), self.b(x).sin()
        scale = first.sigmoid()
        x = self.c(x) * self.d(x)
        return x + scale * second


class Reassigned(_Projections):
    def forward(self, x):
        x = self.a(x)
        y = self.b(x)
        x = x + y
        return self.c(x) + self.d(y)


class ChangedThroughAnAlias(_Projections):
    def forward(self, x):
        alias = x = x.clone()
        y = self.a(x).detach()
        alias = alias.mul_(2)
        z = self.b(x).detach()
        alias += 1
        return self.c(x) + self.d(y + z)


class Conditional(_Projections):
    def forward(self, x):
        y = self.a(x) if self.training else self.b(x)
        return self.c(x) + self.d(y)


@cpu_only
@pytest.mark.parametrize(
    ("cls", "calls"),
    [
        (FourOfOneInput, {3: 1, 1: 1}),
        (Reassigned, {1: 4}),
        (ChangedThroughAnAlias, {1: 4}),
        (Conditional, {1: 3}),
    ],
)
def test_only_calls_that_see_the_same_input_are_joined(cls, calls):
    stock = peft.get_peft_model(cls(), lora_config(list("abcd")))
    patched, x, found = copy.deepcopy(stock), torch.randn(3, 8), []
    liger_ops.patch(patched)
    assert lora_calls(lambda: found.append(patched(x))) == calls
    torch.testing.assert_close(found[0], stock(x))


@cpu_only
@pytest.mark.parametrize(
    ("policy", "forward", "again"),
    [
        (None, ["lora_mlp_start", "lora_mlp_finish"], ["lora_mlp_start"]),
        ([torch.ops.liger.lora_mlp.default], ["lora_mlp"], []),
    ],
    ids=["plain", "selective"],
)
def test_a_compiled_checkpoint_does_not_repeat_the_last_product(policy, forward, again):
    def note_ops(graph, inputs):
        targets = [str(node.target).split(".") for node in graph.graph.nodes]
        graphs.append([target[1] for target in targets if target[0] == "liger"])
        return make_boxed_func(graph)

    graphs, options = [], {"use_reentrant": False}
    if policy:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, policy)
    stock = peft.get_peft_model(Nested(), lora_config(["gate", "up", "down"])).base_model.model
    patched = copy.deepcopy(stock)
    liger_ops.patch(patched)
    backend = aot_autograd(fw_compiler=note_ops, partition_fn=min_cut_rematerialization_partition)
    compiled = torch.compile(Checkpointed(patched, **options), backend=backend, fullgraph=True)
    expected = gradients(Checkpointed(stock, use_reentrant=False))
    torch.testing.assert_close(gradients(compiled), expected)
    assert graphs == [forward, [*again, "lora_mlp_backward"]]
