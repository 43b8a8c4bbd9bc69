"""Parts are recognised by what they compute: odd names are patched, and look-alikes are left."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import liger_ops

from .families import FAMILY, batch, build, fewest_layers, pair, randomise_vectors
from .steps import FUSED_LOSS, Compiled, compare, cpu_only, kinds, seen_ops

pytestmark = cpu_only


def _made_up(name):
    from . import made_up

    torch.manual_seed(0)
    return randomise_vectors(getattr(made_up, name)())


def test_a_family_with_odd_names():
    stock, patched = _made_up("Oracle"), _made_up("Oracle")
    liger_ops.patch(patched, strict=True)
    assert compare(patched, stock, batch()).ops == FAMILY["qwen3"].ops
    assert FUSED_LOSS in compare(Compiled(patched), stock, batch()).ops


def test_a_forward_that_reads_its_logits_keeps_them():
    stock, patched = _made_up("PenalisedOracle"), _made_up("PenalisedOracle")
    assert kinds(liger_ops.patch(patched).left) == {"loss_head"}
    ops = FAMILY["qwen3"].ops - {FUSED_LOSS}
    assert compare(patched, stock, batch()).ops == ops


@pytest.mark.parametrize(
    "activation, ops",
    [
        ("swish", {"swiglu"}),
        ("gelu", {"geglu"}),
        ("gelu_new", {"geglu"}),
        ("gelu_pytorch_tanh", {"geglu"}),
        ("sigmoid", {"glu"}),
        ("gelu_10", set()),
        ("quick_gelu", set()),
        ("relu", set()),
        ("mish", set()),
    ],
)
@pytest.mark.parametrize("name", ["llama", "phi3", "mixtral"])
def test_hidden_act(name, activation, ops):
    stock, patched = (build(name, hidden_act=activation, **fewest_layers(name)) for _ in range(2))
    assert kinds(liger_ops.patch(patched, experts=False).left) == (set() if ops else {"gated"})
    assert compare(patched, stock, batch()).ops & {"swiglu", "geglu", "glu"} == ops


def test_an_activation_or_epsilon_changed_after_the_patch():
    stock, patched = pair("qwen3")
    for model in (stock, patched):
        for layer in model.model.layers:
            layer.mlp.act_fn = nn.ReLU()
            layer.post_attention_layernorm.variance_epsilon = 0.5
            layer.self_attn.q_norm.variance_epsilon = 0.25
    assert "swiglu" not in compare(patched, stock, batch()).ops


def test_a_setting_of_an_activation_changed_after_the_patch():
    stock, patched = build("llama"), build("llama")
    for model in (stock, patched):
        model.model.layers[0].mlp.act_fn = nn.GELU()
    liger_ops.patch(patched)
    for model in (stock, patched):
        model.model.layers[0].mlp.act_fn.approximate = "tanh"
    x = torch.randn(3, 64, dtype=torch.float64)
    torch.testing.assert_close(*(m.double().model.layers[0].mlp(x) for m in (patched, stock)))


def _rotates_backwards(x):
    front, back = x.chunk(2, -1)
    return torch.cat((back, -front), -1)


def _reflects(x):
    return x.roll(x.shape[-1] // 2, -1)


def _adjacent_pairs(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


@pytest.mark.parametrize("when", ["before", "after another patch"])
@pytest.mark.parametrize(
    "rotate_half, left",
    [(_reflects, {"rotary"}), (_rotates_backwards, set()), (_adjacent_pairs, set())],
)
def test_llamas_rotary_function_over_another_rotate_half(rotate_half, left, when, monkeypatch):
    from transformers.models.llama import modeling_llama

    if when != "before":
        pair("llama")
    monkeypatch.setattr(modeling_llama, "rotate_half", rotate_half)
    stock, patched = build("llama"), build("llama")
    assert kinds(liger_ops.patch(patched).left) == left
    assert ("rope" in compare(patched, stock, batch()).ops) == (not left)


def test_a_rotary_function_rebound_after_the_patch(monkeypatch):
    from transformers.models.llama import modeling_llama

    stock, patched = pair("llama")
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, -k))
    assert "rope" not in compare(patched, stock, batch()).ops


class PlainNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), 1e-6

    def normalised(self, x, dim=-1):
        return x * torch.rsqrt(x.square().mean(dim, keepdim=True) + self.eps)

    def forward(self, x):
        return self.weight * self.normalised(x)


class ClampedNorm(PlainNorm):
    def forward(self, x):
        return self.weight * self.normalised(x.clamp(-100, 100))


class ClampedResultNorm(PlainNorm):
    def forward(self, x):
        return (self.weight * self.normalised(x)).clamp(-30, 30)


class EpsilonOutsideNorm(PlainNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps)


class GroupedNorm(PlainNorm):
    def forward(self, x):
        return self.weight * self.normalised(x.unflatten(-1, (2, -1))).flatten(-2)


class DetachedNorm(PlainNorm):
    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.detach().square().mean(-1, keepdim=True) + self.eps)


class DropoutNorm(PlainNorm):
    def forward(self, x):
        return F.dropout(self.weight * self.normalised(x), 0.1, self.training)


class SecondDimensionNorm(PlainNorm):
    def forward(self, x):
        return self.weight * self.normalised(x, 1)


class ChannelsFirstNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class InstanceNorm(nn.InstanceNorm1d):
    pass


class OnePlusLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x, self.normalized_shape, 1 + self.weight, self.bias, self.eps)


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(width, width), nn.Linear(width, width)
        self.act_fn = nn.SiLU()


class ClampedActivation(Gated):
    def forward(self, x):
        return self.act_fn(self.gate_proj(x)).clamp(max=7) * self.up_proj(x)


class ReusedActivation(Gated):
    def forward(self, x):
        active = self.act_fn(self.gate_proj(x))
        return active * self.up_proj(x) + active


class ClampedOperands(Gated):
    def forward(self, x):
        return self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x).clamp(-7, 7)


class BroadcastGate(Gated):
    def forward(self, x):
        return self.act_fn(self.gate_proj(x)[..., :1]) * self.up_proj(x)


def _patch_and_compare(make):
    """Asserts that patching changes no value or gradient, and returns the report and the ops."""
    model = nn.Sequential(randomise_vectors(make(8)), nn.Identity())
    model.lookup = nn.Embedding(2, 2)  # A patch that replaces nothing would warn.
    x = (torch.randn(8, 8, 8) * torch.logspace(-4, 3, 8)[:, None, None]).requires_grad_()
    upstream = torch.randn(8, 8, 8)

    def run():
        torch.manual_seed(1)
        y = model[0](x)
        return [y, *torch.autograd.grad(y, [x, *model[0].parameters()], upstream)]

    expected, report = run(), liger_ops.patch(model)
    with seen_ops() as ops:
        actual = run()
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6 * theirs.abs().max().item())
    return report, ops


LOOK_ALIKES = {
    **{cls.__name__: cls for cls in PlainNorm.__subclasses__()},
    **{cls.__name__: cls for cls in (OnePlusLayerNorm, ClampedActivation, ReusedActivation)},
    "two dimensions": lambda width: nn.LayerNorm((width, width)),
    "two dimensions, no weight": lambda width: nn.LayerNorm((8, 8), elementwise_affine=False),
    "InstanceNorm": lambda width: InstanceNorm(width, affine=True),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_left_and_reported(name):
    report, ops = _patch_and_compare(LOOK_ALIKES[name])
    assert not ops
    assert [entry.path for entry in report.left] == ["0"]


@pytest.mark.parametrize(
    "make, expected",
    [
        (PlainNorm, {"rms_norm"}),
        (lambda width: nn.RMSNorm(width, eps=1e-5), {"rms_norm"}),
        (nn.LayerNorm, {"layer_norm"}),
        (lambda width: nn.LayerNorm(width, bias=False), {"layer_norm"}),
        (ChannelsFirstNorm, {"layer_norm"}),
        (ClampedOperands, {"swiglu"}),
        (BroadcastGate, set()),
    ],
)
def test_true_norms_and_gated_products_are_replaced(make, expected):
    report, ops = _patch_and_compare(make)
    assert ops == expected and not report.left


@pytest.mark.parametrize(
    "option", [{"max_norm": 1.0}, {"sparse": True}, {"scale_grad_by_freq": True}]
)
def test_embeddings_with_other_gradients_are_left(option):
    model = nn.Sequential(nn.Embedding(5, 8, **option), nn.LayerNorm(8))
    assert kinds(liger_ops.patch(model).left) == {"embeddings"}
    with seen_ops() as ops:
        model(torch.tensor([1, 1, 3]))
    assert ops == {"layer_norm"}


def test_a_forward_without_source_is_left_and_reported():
    names = {}
    exec("def forward(self, x): return self.act_fn(self.gate_proj(x)) * self.up_proj(x)", names)
    report, ops = _patch_and_compare(type("Typed", (Gated,), {"forward": names["forward"]}))
    assert not ops
    assert ["no source" in entry.detail for entry in report.left] == [True]


class GainNorm(nn.Module):
    def __init__(self, width=8, gain=1.0):
        super().__init__()
        self.weight, self.eps, self.gain = nn.Parameter(torch.ones(width)), 1e-6, gain

    def forward(self, x):
        return self.gain * F.rms_norm(x, self.weight.shape, self.weight, self.eps)


def test_a_norm_that_reads_a_tensor_attribute_keeps_its_meaning():
    ones = torch.ones(2048, dtype=torch.bfloat16)
    gaps = ones.index_fill(0, torch.arange(100, 200), 0)
    assert repr(ones) == repr(gaps)
    model, x = nn.Sequential(GainNorm(2048, ones), GainNorm(2048, gaps)), torch.randn(2, 2048)
    expected = model(x)
    with pytest.warns(UserWarning, match="nothing"):
        assert len(liger_ops.patch(model).left) == 2
    torch.testing.assert_close(model(x), expected)


def test_a_setting_of_a_norm_changed_after_the_patch():
    norm, x = GainNorm(), torch.randn(2, 8)
    assert liger_ops.patch(norm).replaced
    before, norm.gain = norm(x), 2.0
    torch.testing.assert_close(norm(x), 2 * before)


def test_a_norm_whose_class_got_another_forward_is_probed_again(monkeypatch):
    assert liger_ops.patch(GainNorm()).replaced
    forward = GainNorm.forward
    monkeypatch.setattr(GainNorm, "forward", lambda self, x: 2 * forward(self, x))
    with pytest.warns(UserWarning, match="nothing"):
        assert liger_ops.patch(GainNorm()).left


def test_a_norm_whose_helper_was_replaced_is_probed_again(monkeypatch):
    assert liger_ops.patch(GainNorm()).replaced
    rms_norm = F.rms_norm
    monkeypatch.setattr(F, "rms_norm", lambda *args: 2 * rms_norm(*args))
    with pytest.warns(UserWarning, match="nothing"):
        assert liger_ops.patch(GainNorm()).left


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copied_norm_is_probed_again(monkeypatch, clone):
    norm, x = GainNorm(), torch.randn(2, 8)
    assert liger_ops.patch(norm).replaced
    before, rms_norm = norm(x), F.rms_norm
    monkeypatch.setattr(F, "rms_norm", lambda *args: 2 * rms_norm(*args))
    torch.testing.assert_close(clone(norm)(x), 2 * before)


def test_pytorchs_norms_without_a_weight_or_an_epsilon():
    model = nn.Sequential(nn.RMSNorm(8, 1e-6, False), nn.LayerNorm(8, 1e-5, False), nn.RMSNorm(8))
    x = torch.randn(2, 8)
    expected, report = model(x), liger_ops.patch(model)
    assert [entry.detail for entry in report.replaced] == ["rms_norm", "layer_norm", "rms_norm"]
    torch.testing.assert_close(model(x), expected)


def test_the_librarys_own_modules_are_not_reported():
    own = (liger_ops.nn.Embedding(4, 8), liger_ops.nn.SwiGLUMLP(8, 8), liger_ops.nn.PolyNorm())
    model = nn.Sequential(*own, liger_ops.compat.LigerRMSNorm(8), nn.LayerNorm(8))
    assert [entry.path for entry in liger_ops.patch(model, strict=True).replaced] == ["4"]
