"""Gated and grouped norms, norms with no attribute for eps, and sums before a nested norm."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import ACT2FN, SiLUActivation
from transformers.models.falcon_h1.modeling_falcon_h1 import FalconH1RMSNormGated
from transformers.models.olmo.modeling_olmo import OlmoLayerNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated
from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

from .parts import details, patched_pair, same_call, same_on_some_rows
from .steps import Compiled, cpu_only

pytestmark = [cpu_only, pytest.mark.filterwarnings("error:patch. the stock code runs")]

WIDTH = 16
GATED = {"gated_rms_norm"}


def rows(dtype=torch.float32, size=1.0):
    return (torch.randn(2, 5, WIDTH) * size).to(dtype)


def stock_runs():
    return pytest.warns(UserWarning, match="the stock code runs for norms")


class Valve(nn.Module):
    """A gated norm by other names, which looks its activation up in each call."""

    def __init__(self, curve="silu"):
        super().__init__()
        self.gain, self.tiny, self.curve = nn.Parameter(torch.ones(WIDTH)), 1e-5, curve

    def level(self, flow):
        return self.gain * flow.float() / (flow.float().square().mean(-1, True) + self.tiny).sqrt()

    def forward(self, flow, tap):
        return (self.level(flow) * ACT2FN[self.curve](tap.float())).to(flow.dtype)


GATED_NORMS = {
    "qwen3_next": lambda: Qwen3NextRMSNormGated(WIDTH),
    "zamba2": lambda: Zamba2RMSNormGated(WIDTH, group_size=8),
    "falcon_h1, gate last": lambda: FalconH1RMSNormGated(WIDTH, n_groups=2),
    "falcon_h1, gate first": lambda: FalconH1RMSNormGated(WIDTH, 1e-6, 2, norm_before_gate=False),
    "sigmoid": lambda: Valve("sigmoid"),
}


@pytest.mark.parametrize("name", GATED_NORMS)
def test_a_gated_norm_keeps_its_result_in_every_mix_of_dtypes(name):
    stock, patched, report = patched_pair(GATED_NORMS[name]())
    assert [entry.detail for entry in report.replaced] == [*GATED] and not report.left
    for weight, x, gate in itertools.product((torch.float32, torch.bfloat16), repeat=3):
        assert same_call(patched.to(weight), stock.to(weight), rows(x), rows(gate)) == GATED
        with torch.autocast("cpu"):
            assert same_call(patched, stock, rows(x), rows(gate)) == GATED


def test_a_gate_by_keyword_or_none():
    stock, patched, _ = patched_pair(GATED_NORMS["zamba2"]())
    assert same_call(patched, stock, rows(), gate=rows()) == GATED
    assert same_call(patched, stock, gate=rows(), hidden_states=rows()) == GATED
    assert same_call(patched, stock, rows(), None) == {"rms_norm"}
    assert same_call(patched, stock, rows()) == {"rms_norm"}
    with stock_runs():
        assert not same_call(patched, stock, rows(), rows()[..., :1])


def test_a_single_token_keeps_the_stock_shape(recwarn):
    """Some releases drop its dimension, and the stock code then runs with a warning."""
    stock, patched, _ = patched_pair(GATED_NORMS["falcon_h1, gate first"]())
    for index in (slice(1), 0):
        same_call(patched, stock, rows()[:, index], rows()[:, index])


@pytest.mark.parametrize("name", ["qwen3_next", "zamba2"])
def test_compiled_code_uses_the_op_only_if_the_token_count_depends_on_data(name):
    stock, patched, _ = patched_pair(GATED_NORMS[name]())
    assert not same_call(Compiled(patched), stock, rows(), rows())
    assert same_on_some_rows(patched, stock, rows(), rows()) == GATED


CHANGES = {
    "the table's entry": lambda patch, _: patch.setitem(ACT2FN, "silu", nn.Tanh),
    "the entry's code": lambda patch, _: patch.setattr(SiLUActivation, "forward", lambda _, x: x),
    "the key": lambda patch, norms: [patch.setattr(norm, "curve", "relu") for norm in norms],
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_activation_that_is_looked_up_may_change_after_the_patch(change, monkeypatch):
    stock, patched, _ = patched_pair(Valve())
    assert same_on_some_rows(patched, stock, rows(), rows()) == GATED
    with monkeypatch.context() as patch:
        # monkeypatch would put an instance back, since that is what a lookup gives.
        patch.setattr(type(ACT2FN), "get", dict.get)
        CHANGES[change](patch, (stock, patched))
        with stock_runs():
            assert not same_call(patched, stock, rows(), rows())
        assert not same_on_some_rows(patched, stock, rows(), rows())


class ClampedGateNorm(Valve):
    def forward(self, flow, tap):
        return self.level(flow) * F.silu(tap.clamp(max=50))


class DetachedGateNorm(Valve):
    def forward(self, flow, tap):
        return self.level(flow) * F.silu(tap.detach())


class ResidualNorm(Valve):
    def forward(self, flow, residual):
        return self.level(flow + residual)


class TanhGateNorm(Valve):
    def forward(self, flow, tap):
        return self.level(flow) * tap.tanh()


@pytest.mark.parametrize("cls", Valve.__subclasses__())
def test_look_alikes_of_a_gated_norm_are_left(cls):
    stock, patched, report = patched_pair(cls())
    assert [entry.kind for entry in report.left] == ["norms"]
    assert not same_call(patched, stock, rows(), rows(size=100)) & GATED


class LiteralNorm(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))
        self.bias = nn.Parameter(torch.zeros(WIDTH)) if bias else None

    def forward(self, x):
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, 3e-5)


class OwnDtypeNorm(nn.Module):
    def forward(self, x):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return (wide * (wide.square().mean(-1, True) + torch.finfo(x.dtype).eps).rsqrt()).to(
            x.dtype
        )


class GroupedNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.groups = nn.Parameter(torch.zeros(WIDTH)), 2

    def forward(self, x):
        groups = x.unflatten(-1, (self.groups, -1))
        return F.rms_norm(groups, groups.shape[-1:], eps=1e-6).flatten(-2) * (1 + self.weight)


FIXED_EPS = {
    "nn.RMSNorm": (lambda: nn.RMSNorm(WIDTH), "rms_norm"),
    "no weight": (lambda: nn.RMSNorm(WIDTH, elementwise_affine=False), "rms_norm"),
    "the input's dtype": (OwnDtypeNorm, "rms_norm"),
    "groups": (GroupedNorm, "rms_norm"),
    "a literal": (LiteralNorm, "layer_norm"),
    "no bias": (lambda: LiteralNorm(bias=False), "layer_norm"),
    "olmo": (lambda: OlmoLayerNorm(WIDTH), "layer_norm"),
}


@pytest.mark.parametrize("name", FIXED_EPS)
def test_an_eps_that_no_attribute_holds(name):
    make, op = FIXED_EPS[name]
    stock, patched, report = patched_pair(make())
    assert details(report.replaced) == {op} and not report.left
    assert same_on_some_rows(patched, stock, rows(size=1e-3)) == {op}
    # At these sizes the result depends on eps.
    for dtype, size in ((torch.float64, 1e-8), (torch.float32, 3e-4), (torch.bfloat16, 3e-4)):
        assert same_call(patched.to(dtype), stock.to(dtype), rows(dtype, size)) == {op}


@pytest.mark.parametrize("name", ["nn.RMSNorm", "olmo"])
def test_norms_that_autocast_leaves_alone(name):
    make, op = FIXED_EPS[name]
    stock, patched, _ = patched_pair(make())
    with torch.autocast("cpu"):
        assert same_call(patched.bfloat16(), stock.bfloat16(), rows(torch.bfloat16)) == {op}


def test_an_eps_that_is_set_after_the_patch():
    stock, patched, _ = patched_pair(nn.RMSNorm(WIDTH))
    stock.eps = patched.eps = 0.5
    with stock_runs():
        assert not same_call(patched, stock, rows())


class ConfiguredNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(eps=1e-5)

    def forward(self, x):
        return F.rms_norm(x, x.shape[-1:], eps=self.config.eps)


def test_an_eps_that_cannot_be_checked_is_not_taken_for_a_literal():
    assert [entry.kind for entry in patched_pair(ConfiguredNorm())[2].left] == ["norms"]


class Squash(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.gain = (nn.Parameter(torch.ones(WIDTH)) for _ in range(2))
        self.slope = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return self.shift + self.gain * (x * self.slope).tanh()


def level(x):
    return F.rms_norm(x, (x.size(-1),))


class CallsAFunction(nn.Module):
    def forward(self, x):
        return x * level(level(x) + 1)


OTHER_NORMS = {
    "groups": (lambda: nn.GroupNorm(2, 2), "group_norm"),
    "groups, no weight": (lambda: nn.GroupNorm(1, 2, affine=False), "group_norm"),
    "dynamic tanh": (Squash, "dyt"),
    "a function": (CallsAFunction, "rms_norm"),
}


@pytest.mark.parametrize("name", OTHER_NORMS)
def test_other_norms(name):
    make, op = OTHER_NORMS[name]
    stock, patched, report = patched_pair(make())
    assert details(report.replaced) == {op} and not report.left
    x = rows()[:, :2]
    assert same_call(patched, stock, x) == {op}
    assert not same_call(Compiled(patched), stock, x)
    with torch.autocast("cpu"):
        assert same_call(patched.bfloat16(), stock.bfloat16(), x.bfloat16()) == {op}


@pytest.mark.parametrize("make", [Squash, CallsAFunction])
def test_other_norms_on_a_token_count_that_depends_on_data(make):
    stock, patched, report = patched_pair(make())
    assert same_on_some_rows(patched, stock, rows()) == details(report.replaced)


def test_other_norms_that_change_after_the_patch(monkeypatch):
    stock, patched, _ = patched_pair(CallsAFunction())
    monkeypatch.setitem(globals(), "level", torch.tanh)
    with stock_runs():
        assert not same_call(patched, stock, rows())
    stock, patched, _ = patched_pair(nn.GroupNorm(5, 5))
    stock.num_groups = patched.num_groups = 1
    with stock_runs():
        assert not same_call(patched, stock, rows())
    stock, patched, _ = patched_pair(Squash())
    with stock_runs():
        assert not same_call(patched, stock, rows(torch.bfloat16))


class SquashedTwice(Squash):
    def forward(self, x):
        return super().forward(x).tanh()


class ActivatedGroupNorm(nn.GroupNorm):
    def forward(self, x):
        return F.silu(super().forward(x))


@pytest.mark.parametrize("make", [SquashedTwice, lambda: ActivatedGroupNorm(2, 4)])
def test_look_alikes_of_other_norms(make):
    assert not patched_pair(make())[2].replaced


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.w1, self.w2, self.w3 = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def mlp(self, x):
        return self.w2(x)

    def forward(self, x):
        h = x + self.w1(self.first(x))
        return h + self.mlp(self.second(h))


class ChangedBeforeItsNorm(Block):
    def forward(self, x):
        h = x + self.w1(self.first(x))
        return h.mul_(2) + self.w2(self.second(h))


class GatedBlock(Block):
    def forward(self, x):
        x = x + self.first(x)
        x = x + self.w1(self.second(x))
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


@pytest.mark.parametrize(
    "cls, ops",
    [
        (Block, {"fused_add_rms_norm"}),
        (ChangedBeforeItsNorm, set()),
        (GatedBlock, {"fused_add_rms_norm", "swiglu"}),
    ],
)
def test_a_sum_is_fused_into_a_norm_that_is_the_next_call(cls, ops):
    stock, patched, report = patched_pair(cls())
    assert same_call(patched, stock, rows()) == details(report.replaced) == {"rms_norm", *ops}


class EpsByDtypeNorm(nn.Module):
    def forward(self, x):
        eps = 1e-5 if x.dtype == torch.float32 else 1e-4
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_literal_eps_that_depends_on_the_dtype(dtype):
    stock, patched, _ = patched_pair(EpsByDtypeNorm())
    x = torch.randn(2, 3, 16) * 0.01
    assert same_call(patched, stock, x) == {"rms_norm"}
    with pytest.warns(UserWarning, match="another eps for this dtype"):
        assert not same_call(patched, stock, x.to(dtype))


class OverridesEpsNorm(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.weight, self.eps, self.dtype = nn.Parameter(torch.ones(WIDTH)), 1e-6, dtype

    def forward(self, x):
        eps = 1e-4 if x.dtype == self.dtype else self.eps
        return self.weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, None])
def test_an_attribute_for_eps_that_one_dtype_overrides(dtype):
    stock, patched, _ = patched_pair(OverridesEpsNorm(dtype).to(dtype))
    ops = same_call(patched, stock, rows(dtype, size=0.01))
    assert ops == ({"rms_norm"} if dtype is None else set())


class CastsBackGroupNorm(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x).type_as(x)


@pytest.mark.parametrize(
    ("cls", "dtype"), [(nn.GroupNorm, torch.float32), (CastsBackGroupNorm, torch.bfloat16)]
)
def test_a_group_norm_where_autocast_runs_it_in_fp32(cls, dtype, monkeypatch):
    monkeypatch.setattr("liger_ops.hf.rules.norms.runtime._is_upcast", lambda op, device: True)
    _, patched, report = patched_pair(cls(2, 8))
    assert details(report.replaced) == {"group_norm"}
    with torch.autocast("cpu"):
        assert patched(torch.randn(2, 8, 3).bfloat16()).dtype is dtype
