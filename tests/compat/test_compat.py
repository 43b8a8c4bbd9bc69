"""liger-kernel's names, against eager formulas."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from liger_ops import compat
from tests.compat.compat_table import (
    ADAPTERS,
    CALLS,
    EVERY_REPORT,
    HEAD,
    LOGITS,
    WIDTH,
    config,
    each_call,
)
from tests.support.checks import check, run, runnable
from tests.support.inputs import Maker


def check_against_formula(call, function, formula, arguments, **options):
    record = SimpleNamespace(name=call.name, rounds_like=None, class_weights=None)
    return check(record, arguments, function=function, formula=formula, **options)


def test_every_adapter_has_a_record():
    assert sorted({call.name for call in CALLS}) == ADAPTERS


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@each_call
def test_adapter_matches_its_formula(call, dtype, kernels, device):
    check_against_formula(call, *call.bind(compat, Maker(device, runnable(dtype, device))))


@each_call
def test_adapter_compiles_whole(call, reference):
    torch.compiler.reset()
    function, formula, arguments = call.bind(compat, Maker("cpu"))
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    check_against_formula(call, compiled, formula, arguments)


def test_inductor_returns_the_reports_for_any_number_of_tokens(kernels, device):
    torch.compiler.reset()
    head = compat.LigerFusedLinearCrossEntropyLoss(lse_square_scale=0.1, **EVERY_REPORT)

    def step(x, weight, target, bias):
        normed = compat.LigerRMSNormFunction.apply(x, bias[:16], 1e-6, 1.0, 1)
        plain = compat.liger_cross_entropy(F.linear(normed, weight), target, **EVERY_REPORT)
        fused = head(weight, normed, target, bias)
        return fused.loss, fused.z_loss, fused.predicted_tokens, plain.loss, plain.token_accuracy

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for tokens in (10, 7):
        x, weight, target, bias = HEAD(Maker(device)).values()
        arguments = {"x": x[:tokens], "weight": weight, "target": target[:tokens], "bias": bias}
        torch.testing.assert_close(run(compiled, arguments), run(step, arguments))


def both_losses(logits, target, **options):
    """The plain loss, and the fused one with an identity weight, which gives the same logits."""
    identity = torch.eye(logits.shape[-1], dtype=logits.dtype, device=logits.device)
    yield compat.liger_cross_entropy(logits, target, **options)
    yield compat.liger_fused_linear_cross_entropy(logits, identity, target, **options)


@pytest.mark.parametrize("grad", [False, True], ids=["no grad", "grad"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses_report_on_request(reduction, grad, backend, device):
    logits = torch.tensor([[0.0, 3, 1], [9, 0, 0], [2, 2, 0], [0, 1, 5]], device=device)
    target = torch.tensor([1, -100, 1, 2], device=device)
    z = 0.1 * (4 * torch.tanh(logits / 4)).logsumexp(-1).square() * (target >= 0)
    hits = torch.tensor([1.0, 0, 0, 1], device=device)
    options = {"reduction": reduction, "lse_square_scale": 0.1, "softcap": 4.0}
    logits.requires_grad_(grad)
    for loss, output in zip(
        both_losses(logits, target, **options),
        both_losses(logits, target, **options, **EVERY_REPORT),
        strict=True,
    ):
        torch.testing.assert_close(output.loss, loss)
        expected = {"mean": z.sum() / 3, "sum": z.sum(), "none": z}[reduction]
        torch.testing.assert_close(output.z_loss, expected)
        accuracy = hits if reduction == "none" else hits.sum() / 3
        torch.testing.assert_close(output.token_accuracy, accuracy)
        assert output.predicted_tokens.tolist() == [1, -1, 0, 2]
        assert output.loss.requires_grad == grad and not output.z_loss.requires_grad


@pytest.mark.parametrize("field", ["z_loss", "token_accuracy", "predicted_tokens"])
def test_only_what_is_asked_for_is_returned(field):
    for output in both_losses(*LOGITS(Maker("cpu")).values(), **{f"return_{field}": True}):
        assert {name for name, x in vars(output).items() if x is not None} == {"loss", field}


@pytest.mark.parametrize("tokens", [0, 3])
def test_reports_on_no_kept_tokens_are_zero(tokens):
    logits, target = torch.ones(tokens, 4), torch.full((tokens,), -100)
    options = {"lse_square_scale": 0.1, "return_z_loss": True, "return_token_accuracy": True}
    for output in both_losses(logits, target, **options):
        assert (output.loss, output.z_loss, output.token_accuracy) == (0, 0, 0)


def test_results_have_the_first_inputs_dtype():
    x, wide = torch.ones(2, 8, dtype=torch.float16), torch.ones(2, 8)
    results = [
        compat.liger_rms_norm(x, wide[0], 1e-6),
        *compat.liger_fused_add_rms_norm(x, wide, wide[0], 1e-6),
        compat.liger_swiglu(x, wide),
        compat.liger_geglu(x, wide),
    ]
    assert {y.dtype for y in results} == {torch.float16}


def test_the_head_takes_a_wider_bias_and_follows_autocast():
    x, weight, target, bias = HEAD(Maker("cpu")).values()
    loss = compat.liger_fused_linear_cross_entropy(x.bfloat16(), weight.bfloat16(), target, bias)
    with torch.autocast("cpu", torch.bfloat16):
        output = compat.liger_fused_linear_cross_entropy(
            x, weight, target, bias, return_z_loss=True
        )
    assert output.loss == loss


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_loss_dtype_is_honoured_and_in_place_writes_nothing(reduction, dtype, reference):
    logits, target = LOGITS(Maker("cpu", dtype)).values()
    before = logits.clone()
    options = {"reduction": reduction, "loss_dtype": torch.float32, "in_place": True}
    loss = compat.liger_cross_entropy(logits.requires_grad_(), target, **options)
    output = compat.LigerCrossEntropyLoss(return_z_loss=True, **options)(logits, target)
    expected = F.cross_entropy(logits.double(), target, reduction=reduction).float()
    torch.testing.assert_close((loss, output.loss), (expected, expected))
    assert output.z_loss.dtype is torch.float32
    gradients = [torch.autograd.grad(y.sum(), logits) for y in (loss, output.loss, expected)]
    torch.testing.assert_close(gradients[:2], gradients[2:] * 2)
    assert torch.equal(logits, before)


def test_a_block_size_changes_nothing():
    q, table = torch.randn(1, 3, 2, 8), torch.randn(3, 4, dtype=torch.complex64)
    apply = compat.LigerLlama4RopeFunction.apply
    torch.testing.assert_close(apply(q, q, table, 64), apply(q, q, table), rtol=0, atol=0)


def test_integer_casting_modes_are_the_named_ones(reference):
    maker = Maker("cpu", torch.bfloat16)
    x, weight = maker.activation(8, WIDTH), maker.param(WIDTH)
    found = {m: compat.liger_rms_norm(x, weight, 1e-6, 0.0, m) for m in (0, 1, "llama", "gemma")}
    assert torch.equal(found[0], found["llama"]) and torch.equal(found[1], found["gemma"])
    assert not torch.equal(found[0], found[1])


def test_mlps_have_the_biases_that_their_config_asks_for():
    mlp, x = compat.LigerFalconH1SwiGLUMLP(config(mlp_bias=True)), torch.randn(2, WIDTH)
    assert mlp.down_proj.bias is not None
    expected = 3 * mlp.down_proj(F.silu(0.5 * mlp.gate_proj(x)) * mlp.up_proj(x))
    torch.testing.assert_close(mlp(x), expected)


def test_class_weights_outlast_loading_into_an_empty_module():
    for module in (compat.LigerCrossEntropyLoss, compat.LigerFusedLinearCrossEntropyLoss):
        weights = torch.rand(3)
        loss = module(weights).bfloat16().to_empty(device="cpu")
        loss.load_state_dict({})
        assert getattr(loss, "weight", None) is weights or loss.ce_weight is weights


def test_legacy_reduction_flags_that_agree_are_accepted():
    logits, target = LOGITS(Maker("cpu")).values()
    loss = compat.liger_cross_entropy(logits, target, size_average=True, reduce=True)
    torch.testing.assert_close(loss, F.cross_entropy(logits, target))


def _linear_cross_entropy(**options):
    return compat.LigerFusedLinearCrossEntropyFunction.apply(**HEAD_ARGUMENTS, **options)


def _rope(rows=5, columns=8, **options):
    q, table = torch.ones(1, 2, 5, 8), torch.ones(1, rows, columns)
    return compat.liger_rope(q, q, table, table, **options)


LOGIT_ARGUMENTS = {"input": torch.ones(2, 3), "target": torch.tensor([0, 1])}
HEAD_ARGUMENTS = {
    "_input": torch.ones(2, 3),
    "weight": torch.eye(3),
    "target": torch.tensor([0, 1]),
}
UNSUPPORTED = {
    "ce_impl": lambda: _linear_cross_entropy(ce_impl="cutedsl"),
    "ce_mode": lambda: _linear_cross_entropy(ce_mode="persistent"),
    "accum_dtype": lambda: _linear_cross_entropy(accum_dtype=torch.float64),
    "size_average": lambda: compat.liger_cross_entropy(**LOGIT_ARGUMENTS, size_average=False),
    "reduce": lambda: compat.liger_cross_entropy(**LOGIT_ARGUMENTS, reduce=False),
    "impl": lambda: compat.LigerLayerNorm(8, impl="cutile"),
    "backend": lambda: compat.LigerLayerNorm(8, backend="cutile"),
    "position_ids": lambda: _rope(rows=9, position_ids=torch.arange(4, 9)[None]),
}
INVALID = {
    "hidden_act": lambda: compat.LigerSwiGLUMLP(config(hidden_act="relu")),
    "casting_mode": lambda: compat.LigerRMSNorm(8, casting_mode=2),
    "loss_dtype must be None": lambda: compat.LigerCrossEntropyLoss(loss_dtype=torch.float16),
    "loss_dtype": lambda: compat.liger_cross_entropy(**LOGIT_ARGUMENTS, loss_dtype=torch.int64),
    "init_fn": lambda: compat.LigerRMSNorm(8, init_fn="random"),
    "num_groups must divide": lambda: compat.LigerGroupNorm(6, 4),
    "num_channels=6": lambda: compat.LigerGroupNorm(6, 2)(torch.ones(2, 4, 3)),
    "needs its size": lambda: compat.LigerRMSNormForMuseGlimmer(),
    "rotary_dim must be even": lambda: _rope(rotary_dim=3),
    "seq_dim": lambda: compat.LigerStridedRopeFunction.apply(*torch.ones(4, 2, 2), seq_dim=2),
    "rotary_dim=8 needs tables": lambda: _rope(columns=2, rotary_dim=8),
    "fused_linear_cross_entropy: reduction": lambda: _linear_cross_entropy(
        reduction="max", return_z_loss=True
    ),
    "cross_entropy: reduction": lambda: compat.liger_cross_entropy(
        **LOGIT_ARGUMENTS, reduction="max", return_z_loss=True
    ),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_option_that_we_lack_raises_by_name(name):
    with pytest.raises(NotImplementedError, match=name):
        UNSUPPORTED[name]()


@pytest.mark.parametrize("message", INVALID)
def test_a_bad_option_raises_by_name(message):
    with pytest.raises(ValueError, match=message):
        INVALID[message]()


def test_the_names_stand_in_for_a_hugging_face_models_own(monkeypatch):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    settings = llama.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    stock, tokens = llama.LlamaForCausalLM(settings), torch.randint(50, (2, 7))
    expected = stock(tokens).logits
    monkeypatch.setattr(llama, "LlamaRMSNorm", compat.LigerRMSNorm)
    monkeypatch.setattr(llama, "LlamaMLP", compat.LigerSwiGLUMLP)
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", compat.liger_rotary_pos_emb)
    model = llama.LlamaForCausalLM(settings)
    model.load_state_dict(stock.state_dict())
    assert isinstance(model.model.norm, compat.LigerRMSNorm)
    torch.testing.assert_close(model(tokens).logits, expected)
