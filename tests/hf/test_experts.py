"""`patch` takes experts by what they compute, with and without peft's adapters on them."""

import contextlib
import copy
import pickle

import accelerate
import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import ACT2FN
from transformers.integrations import moe
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import liger_ops
from tests.support.checks import Recorder

from .adapters import changed_pair, either_order, lora, lora_config
from .families import batch, build, pair
from .steps import Compiled, assert_as_accurate, assert_same, compare, cpu_only, kinds, step
from .test_warnings import fallbacks

OP = "moe_experts"
ONE_LAYER = {"num_hidden_layers": 1}
BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def experts_of(model):
    return model.model.layers[0].mlp.experts


def details(entries, kind="experts"):
    return {entry.detail for entry in entries if entry.kind == kind}


def op_calls(model, inputs):
    """The arguments of each forward call of the op, by name."""
    forward = torch.ops.liger.moe_experts_forward.default
    with Recorder() as recorder:
        model(**inputs)
    names = [argument.name for argument in forward._schema.arguments]
    return [dict(zip(names, a, strict=False)) for f, a, *_ in recorder.calls if f is forward]


@pytest.mark.parametrize(
    ("hidden_act", "activation"),
    [
        *(("gelu", "gelu"), ("gelu_pytorch_tanh", "gelu_tanh"), ("gelu_new", "gelu_tanh")),
        *(("quick_gelu", "silu"), ("relu2", "relu_squared")),
    ],
)
def test_each_activation_is_told_from_the_others(hidden_act, activation):
    stock, patched = pair("mixtral", hidden_act=hidden_act, **ONE_LAYER)
    compare(patched, stock, batch())
    assert [call["activation"] for call in op_calls(patched, batch())] == [activation]


@cpu_only
def test_the_switch():
    stock, patched = build("mixtral"), build("mixtral")
    assert "experts" not in kinds(liger_ops.patch(patched, experts=False).replaced)
    assert compare(patched, stock, batch()).ops & {OP, "swiglu"} == {"swiglu"}
    liger_ops.compat.apply_liger_kernel_to_mixtral(swiglu=False, model=patched)
    assert not compare(patched, stock, batch()).ops & {OP, "swiglu"}


@cpu_only
def test_experts_that_are_left_count_for_strict_only_when_asked_for():
    model = build("mixtral", hidden_act="tanh")
    report = liger_ops.patch(model, strict=True, gated=False)
    assert details(report.left) == {"its experts are not MLPs of a form that moe_experts has"}
    with pytest.raises(ValueError, match="MixtralExperts"):
        liger_ops.patch(model, strict=True, gated=False, experts=True)


@cpu_only
def test_the_config_and_the_registry_are_untouched():
    stock, patched = pair("qwen3_moe")
    assert patched.config.to_json_string() == stock.config.to_json_string()
    assert patched.config._experts_implementation == stock.config._experts_implementation
    assert not any("liger" in name for name in moe.ALL_EXPERTS_FUNCTIONS)


@cpu_only
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_any_plain_implementation_may_be_chosen_later(implementation):
    stock, patched = pair("gpt_oss")
    patched.set_experts_implementation(implementation)
    assert OP in compare(patched, stock, batch()).ops


def doubled(function):
    return lambda *args: 2 * function(*args)


def register_another(experts, monkeypatch):
    functions = {"doubled": doubled(moe.batched_mm_experts_forward)}
    monkeypatch.setattr(moe.ALL_EXPERTS_FUNCTIONS, "_local_mapping", functions)
    experts.config._experts_implementation = "doubled"


def register_over(experts, monkeypatch):
    functions = {experts.config._experts_implementation: doubled(moe.batched_mm_experts_forward)}
    monkeypatch.setattr(moe.ALL_EXPERTS_FUNCTIONS, "_local_mapping", functions)


CHANGES = {
    "activation": lambda experts, _: setattr(experts, "act_fn", ACT2FN["gelu"]),
    "hook": lambda experts, _: experts.act_fn.register_forward_hook(lambda _, x, y: 2 * y),
    "own gate": lambda experts, _: setattr(experts, "_apply_gate", lambda y: y[:, ::2] * 1),
    "class's gate": lambda _, patch: patch.setattr(
        MixtralExperts, "_apply_gate", lambda self, y: y[:, ::2] * 1
    ),
    "product": lambda _, patch: patch.setattr(
        moe, "_grouped_mm", lambda x, weight, offs: x @ weight.sum(0)
    ),
    "another implementation": register_another,
    "same name": register_over,
}


@cpu_only
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_patch_is_obeyed(change, monkeypatch):
    stock, patched = pair("mixtral", **ONE_LAYER)
    for model in (stock, patched):
        CHANGES[change](experts_of(model), monkeypatch)
    with fallbacks() as warned:
        assert OP not in compare(patched, stock, batch()).ops
    assert "experts" in {kind for kind, *_ in warned}
    if change != "activation":
        liger_ops.patch(patched)
        with fallbacks():
            assert OP not in compare(patched, stock, batch()).ops


@cpu_only
def test_a_limit_that_changes_is_obeyed():
    stock, patched = pair("gpt_oss")
    experts_of(stock).limit = experts_of(patched).limit = 0.5
    with pytest.warns(UserWarning, match="GptOssExperts.limit has changed"):
        compare(patched, stock, batch())
    liger_ops.patch(patched)
    assert [call["limit"] for call in op_calls(patched, batch())] == [0.5, 7.0]


class Loop(nn.Module):
    """Experts as a user writes them, with no registry."""

    def __init__(self):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(3, 16, 16))
        self.down_proj = nn.Parameter(torch.randn(3, 16, 8))

    def expert(self, x, at):
        gate, up = (x @ self.gate_up_proj[at].T).chunk(2, -1)
        return (F.silu(gate) * up) @ self.down_proj[at].T

    def forward(self, x, chosen, weights):
        experts = range(len(self.down_proj))
        return sum(self.expert(x, e) * (weights * (chosen == e)).sum(1, True) for e in experts)


class UpFirst(Loop):
    def expert(self, x, at):
        up, gate = (x @ self.gate_up_proj[at].T).chunk(2, -1)
        return (F.silu(gate) * up) @ self.down_proj[at].T


class Clamped(Loop):
    def expert(self, x, at):
        return super().expert(x, at).clamp(max=60000)


class Dropped(Loop):
    def expert(self, x, at):
        return F.dropout(super().expert(x, at), 0.5, self.training)


class Detached(Loop):
    def forward(self, x, chosen, weights):
        return super().forward(x, chosen, weights.detach() + 0 * weights)


class WithIdentity(Loop):
    def forward(self, x, chosen, weights):
        passed = (weights * (chosen >= len(self.down_proj))).sum(1, True)
        return super().forward(x, chosen, weights) + x * passed


class Scaled(Loop):
    def __init__(self):
        super().__init__()
        self.register_buffer("factor", torch.tensor(2.0))

    def expert(self, x, at):
        return super().expert(x, at) * getattr(self, "factor", 1.0)


class WithCapacity(Loop):
    def forward(self, x, chosen, weights):
        places = F.one_hot(chosen, 4).sum(1).cumsum(0).gather(1, chosen)
        return super().forward(x, chosen, weights * (places <= 2 * chosen.numel() / 3))


class LastIsIdentity(Loop):
    def expert(self, x, at):
        return x if at == len(self.down_proj) - 1 else super().expert(x, at)


class UnweightedAlone(Loop):
    def forward(self, x, chosen, weights):
        return super().forward(x, chosen, weights if chosen.shape[1] > 1 else weights**0)


class InFloat32(Loop):
    def expert(self, x, at):
        gate, up = (x.float() @ self.gate_up_proj[at].float().T).chunk(2, -1)
        return (F.silu(gate) * up) @ self.down_proj[at].float().T

    def forward(self, x, chosen, weights):
        return super().forward(x, chosen, weights).to(x.dtype)


class Reduced(Loop):
    def forward(self, x, chosen, weights):
        result = super().forward(x, chosen, weights)
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(result)
        return result


@cpu_only
@pytest.mark.parametrize("cls", [Loop, *Loop.__subclasses__()])
def test_a_class_of_ones_own_is_taken_only_if_it_computes_the_same(cls):
    stock = cls().eval()
    patched = copy.deepcopy(stock)
    with contextlib.nullcontext() if cls is Loop else pytest.warns(match="nothing in"):
        report = liger_ops.patch(patched, gated=False)
    assert (bool(report.replaced), bool(report.left)) == (cls is Loop, cls is not Loop)
    x, routing = (
        torch.randn(5, 16),
        {"chosen": torch.randint(4, (5, 2)), "weights": torch.rand(5, 2)},
    )
    torch.testing.assert_close(patched(x, **routing), stock(x, **routing), rtol=1e-4, atol=1e-4)


@cpu_only
def test_a_pickle_from_before_the_switch_keeps_its_fused_activation():
    stock, patched = build("mixtral"), build("mixtral")
    liger_ops.patch(patched, experts=False)
    for module in patched.modules():
        vars(module).get("_liger_patch", {}).pop("experts", None)
    assert "swiglu" in compare(pickle.loads(pickle.dumps(patched)), stock, batch()).ops


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_the_kernels_with_frozen_experts_and_checkpointing(name, kernels, device):
    stock, patched = pair(name, device)
    for model in (stock, patched):
        experts_of(model).requires_grad_(False)
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert OP in compare(patched, stock, batch("padded", device)).ops


# LoRA


def on_experts(targets=BOTH, **options):
    return lora(["q_proj"], target_parameters=targets, lora_alpha=6, **options)


def assert_unmerged(patched, stock, adapted=("gate_up", "down"), device="cpu"):
    """Asserts that the steps match, and that the op got the adapters and the bare weights."""
    with fallbacks() as warned:
        compare(patched, stock, batch("padded", device))
    assert not warned
    calls = op_calls(patched, batch(device=device))
    assert calls
    for call in calls:
        assert isinstance(call["gate_up"], nn.Parameter) and isinstance(call["down"], nn.Parameter)
        found = [name for name in ("gate_up", "down") if call.get(f"{name}_lora_a") is not None]
        assert tuple(found) == adapted


@either_order
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_adapters_on_experts_are_not_merged(name, order, device):
    stock, patched = changed_pair(name, order, on_experts(), device=device)
    assert_unmerged(patched, stock, device=device)
    if order == "patch last":
        report = liger_ops.patch(patched, strict=True, lora=True, experts=True)
        assert details(report.replaced, "lora") == {OP, "lora_linear"}


@cpu_only
def test_an_adapter_on_one_weight_and_a_copy_of_it():
    stock, patched = changed_pair("mixtral", "patch first", on_experts(BOTH[1:]))
    assert_unmerged(copy.deepcopy(patched), stock, ("down",))


@cpu_only
def test_several_adapters_and_pefts_switches():
    def two_adapters(model):
        model = on_experts()(model)
        model.add_adapter("other", lora_config(["q_proj"], r=3, target_parameters=BOTH))
        model.base_model.set_adapter(["default", "other"])
        return model

    stock, patched = changed_pair("mixtral", "patch last", two_adapters, **ONE_LAYER)
    assert_unmerged(patched, stock)
    with torch.no_grad():
        with stock.disable_adapter(), patched.disable_adapter():
            torch.testing.assert_close(patched(**batch()).loss, stock(**batch()).loss)
        expected = stock(**batch()).loss
        merged = patched.merge_and_unload()
        torch.testing.assert_close(merged(**batch()).loss, expected)
        assert op_calls(merged, batch())


@cpu_only
def test_peft_merges_for_experts_with_a_hook():
    stock, patched = changed_pair("mixtral", "patch last", on_experts(), **ONE_LAYER)
    for model in (stock, patched):
        experts = experts_of(model.get_base_model()).get_base_layer()
        experts.register_forward_hook(lambda _, x, y: 2 * y)
    with fallbacks() as warned:
        assert OP in compare(patched, stock, batch()).ops
    cause = "the experts under an adapter have a hook or a wrapper"
    assert ("lora", cause) in [warning[:2] for warning in warned]
    assert details(liger_ops.patch(patched).left, "lora") == {cause}


@cpu_only
def test_the_hooks_of_a_device_map_do_not_make_peft_merge():
    def dispatched(model):
        places = dict.fromkeys(("model", "lm_head"), "cpu")
        return on_experts()(accelerate.dispatch_model(model, places, force_hooks=True))

    stock, patched = changed_pair("mixtral", "patch last", dispatched, **ONE_LAYER)
    assert "_hf_hook" in vars(experts_of(patched.get_base_model()).get_base_layer())
    assert_unmerged(patched, stock)


@cpu_only
@pytest.mark.parametrize("cause", ["on a bias", "a method of its own"])
def test_adapters_that_peft_has_to_merge_are_reported(cause):
    def change(model):
        bias = ["mlp.experts.down_proj_bias"] if cause == "on a bias" else []
        model = on_experts([*BOTH, *bias])(model)
        if not bias:
            experts_of(model.get_base_model())._activate_lora = lambda _: contextlib.nullcontext()
        return model

    stock, patched = changed_pair("gpt_oss", "patch last", change)
    assert any(cause in detail for detail in details(liger_ops.patch(patched).left, "lora"))
    with fallbacks():
        compare(patched, stock, batch())


@cpu_only
def test_an_adapter_on_the_router_is_left():
    stock, patched = changed_pair("mixtral", "patch last", on_experts(["mlp.gate.weight"]))
    assert details(liger_ops.patch(patched).left, "lora") == {
        "it adapts a parameter of a module that does not run moe_experts"
    }
    assert OP in compare(patched, stock, batch()).ops


def test_adapters_in_bf16(device):
    settings = dict(device=device, num_experts_per_tok=4, **ONE_LAYER)
    stock, patched = changed_pair("mixtral", "patch last", on_experts(), **settings)
    truth = step(stock, batch(device=device))
    for model in (stock, patched):
        for weight in model.parameters():
            weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()
    assert_as_accurate(*(step(m, batch(device=device)) for m in (patched, stock)), truth)


@cpu_only
def test_adapters_compile_to_one_graph_in_fp32():
    settings = dict(output_router_logits=False, **ONE_LAYER)
    stock, patched = changed_pair("mixtral", "patch last", on_experts(), **settings)
    assert isinstance(experts_of(patched.get_base_model()), peft.tuners.lora.ParamWrapper)
    actual = step(Compiled(patched), batch("padded"))
    assert OP in actual.ops
    assert_same(actual, step(stock, batch("padded")))
