"""The modules against their torch.nn and Hugging Face counterparts."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import liger_ops
from liger_ops import nn

pytestmark = pytest.mark.usefixtures("reference")

WITH_PARAMETERS = {
    "RMSNorm": (8,),
    "LayerNorm": (8,),
    "PolyNorm": (),
    "GatedRMSNorm": (8,),
    "GroupNorm": (2, 8),
    "DyT": (8,),
    "SwiGLUMLP": (8, 12),
    "GEGLUMLP": (8, 12),
    "Embedding": (10, 8),
}


def assert_stands_in(ours, theirs, x):
    """`ours` loads the state of `theirs`, and then gives its result and gradients."""
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    outcomes = []
    for module in (ours, theirs):
        module.to(x.device)
        y = module(x)
        y.backward(torch.linspace(-1, 1, y.numel(), device=x.device).view(y.shape))
        outcomes.append((y, {name: p.grad for name, p in module.named_parameters()}))
    assert_close(*outcomes, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RMSNorm", {"eps": 0.1}),
        ("LayerNorm", {"eps": 0.1}),
        ("LayerNorm", {"bias": False}),
    ],
)
def test_norm_stands_in_for_torch(name, options, device):
    ours, theirs = (getattr(package, name)((8,), **options) for package in (nn, torch.nn))
    assert isinstance(ours, type(theirs))
    assert_stands_in(ours, theirs, torch.randn(2, 3, 8, device=device))


def test_group_norm_and_softmax_stand_in_for_torch(device):
    x = torch.randn(2, 6, 3, 5, device=device)
    assert_stands_in(nn.GroupNorm(2, 6, eps=0.1), torch.nn.GroupNorm(2, 6, eps=0.1), x)
    assert_close(nn.GroupNorm(3, 6, affine=False)(x), F.group_norm(x, 3))
    assert_close((nn.Softmax()(x), nn.Softmax(3)(x)), (x.softmax(-1),) * 2)


def test_activations_start_as_their_formulas():
    x = torch.randn(3, 8)
    assert_close(nn.ReLUSquared()(x), x.relu() ** 2)
    for options, names in [
        ({}, ["alpha", "weight", "bias"]),
        ({"bias": False}, ["alpha", "weight"]),
        ({"elementwise_affine": False}, ["alpha"]),
    ]:
        module = nn.DyT(8, 0.8, **options)
        assert list(module.state_dict()) == names
        assert_close(module(x), torch.tanh(0.8 * x))


def test_gated_norm_stands_in_for_hugging_face():
    qwen = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    zamba = pytest.importorskip("transformers.models.zamba2.modeling_zamba2")
    x, gate = torch.randn(2, 3, 8)
    for ours, theirs in [
        (nn.GatedRMSNorm(8), qwen.Qwen3NextRMSNormGated(8)),
        (
            nn.GatedRMSNorm(8, 0.1, gate_first=True, group_size=4),
            zamba.Zamba2RMSNormGated(8, 4, 0.1),
        ),
    ]:
        torch.nn.init.normal_(theirs.weight)
        ours.load_state_dict(theirs.state_dict())
        assert_close(ours(x, gate), theirs(x, gate))


def test_embedding_stands_in_for_torch(device):
    ours, theirs = (package.Embedding(10, 8, padding_idx=-1) for package in (nn, torch.nn))
    assert not ours.weight[9].any()
    assert_stands_in(ours, theirs, torch.tensor([[9, 1, 1], [0, 9, 4]], device=device))


def test_embedding_from_pretrained():
    table = torch.randn(5, 4)
    module = nn.Embedding.from_pretrained(table)
    assert type(module) is nn.Embedding
    assert not module.weight.requires_grad
    assert_close(module(torch.tensor([3])), table[3:4])


def test_stands_in_for_hugging_face(device):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    gemma = pytest.importorskip("transformers.models.gemma.modeling_gemma")
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    for ours, theirs in [
        (nn.RMSNorm(8), llama.LlamaRMSNorm(8)),
        (nn.RMSNorm(8, offset=1.0, casting_mode="gemma"), gemma.GemmaRMSNorm(8)),
        (nn.SwiGLUMLP(8, 12, bias=True), llama.LlamaMLP(llama.LlamaConfig(**sizes, mlp_bias=True))),
        (nn.GEGLUMLP(8, 12), gemma.GemmaMLP(gemma.GemmaConfig(**sizes))),
    ]:
        assert_stands_in(ours, theirs, torch.randn(2, 3, 8, device=device))


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("offset", [0.0, 1.0, 0.25])
def test_rms_norm_starts_at_unit_scale(offset, affine):
    x, residual = torch.randn(2, 3, 8)
    module = nn.RMSNorm(8, elementwise_affine=affine, offset=offset)
    assert_close(module(x), F.rms_norm(x, (8,), eps=1e-6))
    assert_close(module(x, residual), (module(x + residual), x + residual))


def test_poly_norm_starts_as_the_mean_of_its_terms():
    x = torch.randn(3, 8)
    terms = [F.rms_norm(x**power, (8,), eps=0.1) for power in (1, 2, 3)]
    assert_close(nn.PolyNorm(eps=0.1)(x), sum(terms) / 3)


def test_exact_gelu():
    module, x = nn.GEGLUMLP(8, 12, approximate="none"), 3 * torch.randn(3, 8)
    assert_close(module(x), module.down_proj(F.gelu(module.gate_proj(x)) * module.up_proj(x)))


@pytest.mark.parametrize("name", WITH_PARAMETERS)
def test_built_on_meta_then_reset(name):
    module = getattr(nn, name)(*WITH_PARAMETERS[name], device="meta", dtype=torch.bfloat16)
    assert {(p.device.type, p.dtype) for p in module.parameters()} == {("meta", torch.bfloat16)}
    module = copy.deepcopy(module).to_empty(device="cpu")
    for parameter in module.parameters():
        torch.nn.init.constant_(parameter, torch.nan)
    module.reset_parameters()
    assert all(parameter.isfinite().all() for parameter in module.parameters())
    assert repr(module).startswith(name)


def test_losses_pass_every_option_on():
    x, weight, bias = torch.randn(4, 8), torch.randn(6, 8), torch.randn(6)
    target, class_weight = torch.tensor([1, 2, 5, 0]), torch.rand(6)
    options = {
        "ignore_index": 2,
        "reduction": "none",
        "label_smoothing": 0.1,
        "softcap": 3.0,
        "lse_square_scale": 0.01,
    }
    logits = 0.5 * F.linear(x, weight, bias)
    wanted = liger_ops.cross_entropy(logits, target, class_weight, **options)
    assert_close(nn.CrossEntropyLoss(class_weight, **options)(logits, target), wanted)
    fused = nn.FusedLinearCrossEntropyLoss(class_weight, **options, logit_scale=0.5)
    assert_close(fused(x, weight, target, bias), wanted)
    with pytest.raises(ValueError, match="memory_budget"):
        nn.FusedLinearCrossEntropyLoss(memory_budget=-1)(x, weight, target)

    p, q = torch.rand(2, 4, 6)
    assert_close(nn.TVDLoss("sum", 2)(p, q, target), 0.5 * (p - q)[target != 2].abs().sum())


def test_cross_entropy_loads_torch_state():
    ours, theirs = nn.CrossEntropyLoss(torch.ones(6)), torch.nn.CrossEntropyLoss(torch.rand(6))
    ours.load_state_dict(theirs.state_dict())
    logits, target = torch.randn(4, 6), torch.tensor([1, -100, 5, 0])
    assert_close(ours(logits, target), theirs(logits, target))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.RMSNorm((2, 4)), "one dimension"),
        (lambda: nn.LayerNorm((2, 4)), "one dimension"),
        (lambda: nn.RMSNorm(4, eps=None), "eps"),
        (lambda: nn.RMSNorm(4, casting_mode="mistral"), "casting_mode"),
        (lambda: nn.RMSNorm(4, elementwise_affine=False)(torch.ones(5)), r"\[..., 4\]"),
        (lambda: nn.LayerNorm(4, elementwise_affine=False)(torch.ones(5)), r"\[..., 4\]"),
        (lambda: nn.GEGLUMLP(4, 4, approximate="fast"), "approximate"),
        (lambda: nn.GatedRMSNorm(4, activation="relu"), "activation"),
        (lambda: nn.GatedRMSNorm(4, group_size=3), "group_size"),
        (lambda: nn.Softmax(0)(torch.ones(2, 3)), "dim must be the last"),
        (lambda: nn.DyT(4, elementwise_affine=False)(torch.ones(5)), r"\[..., 4\]"),
        (lambda: nn.TVDLoss("median"), "reduction"),
        (lambda: nn.CrossEntropyLoss(reduction="batchmean"), "reduction"),
    ],
)
def test_bad_options_raise(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("option", ["max_norm", "scale_grad_by_freq", "sparse"])
def test_embedding_refuses_what_it_lacks(option):
    with pytest.raises(NotImplementedError, match=option):
        nn.Embedding(4, 4, **{option: 1})
    module = nn.Embedding(4, 4)
    setattr(module, option, 1)
    with pytest.raises(NotImplementedError, match=option):
        module(torch.tensor([0]))


def test_poly_norm_refuses_a_width():
    with pytest.raises(ValueError, match="takes no width"):
        liger_ops.nn.PolyNorm(4096)


def test_a_loss_prints_the_options_that_change_it():
    text = repr(liger_ops.nn.FusedLinearCrossEntropyLoss(softcap=30.0, logit_scale=0.5))
    assert "softcap=30.0" in text and "logit_scale=0.5" in text
