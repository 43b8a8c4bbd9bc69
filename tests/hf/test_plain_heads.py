"""The ways from a head to torch's cross entropy, in models that are not from transformers."""

import copy
import importlib.util
import itertools
import pickle
import sys
import textwrap
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import liger_ops
from tests.support.fresh_process import python

from .steps import FUSED_LOSS, Compiled, cpu_only, kinds, seen_ops

pytestmark = [cpu_only, pytest.mark.filterwarnings("error:patch. the stock code runs")]

VOCAB, WIDTH = 23, 16


class Larger(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.out = nn.Linear(WIDTH, 8), nn.Linear(8, VOCAB, bias=False)
        self.bias = nn.Parameter(torch.randn(VOCAB))

    def forward(self, x, shift=0.0):
        x = F.gelu(self.dense(x), approximate="tanh") + shift
        x = self.out(x) + self.bias
        return x.float()


class Softcap(nn.Module):
    cap = 1.5

    def forward(self, logits):
        return self.cap * torch.tanh(logits / self.cap)


class Parts(nn.Module):
    """What the bodies below are written with."""

    cap, penalty = 2.0, 0.0

    def __init__(self):
        super().__init__()
        self.embed, self.lm_head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.wide, self.larger, self.softcap = nn.Linear(WIDTH, VOCAB + 9), Larger(), Softcap()
        self.stack = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), Larger())
        self.bias = nn.Parameter(torch.randn(1, VOCAB))
        self.frozen, self.relu = nn.Linear(WIDTH, VOCAB).requires_grad_(False), nn.ReLU(True)
        self.query = nn.Parameter(torch.randn(WIDTH))
        self.register_buffer("classes", torch.rand(VOCAB) + 0.5)
        self.criterion = nn.CrossEntropyLoss(self.classes, ignore_index=3, label_smoothing=0.1)

    def warm_up(self):
        self.penalty = 0.1

    def score(self, logits, y):
        return F.cross_entropy(logits.flatten(0, 1).float(), y.flatten())


HEADER = f"""
import torch
import torch.nn.functional as F
from torch import nn
from {__name__} import VOCAB, Parts

def capped(values, cap=None):
    if cap is None:
        return values
    return cap * torch.tanh(values / cap)

def flat_loss(scores, labels):
    return F.cross_entropy(scores.flatten(0, 1), labels.flatten())

def pair_loss(main, extra, labels):
    return F.cross_entropy(main.mT, labels) + 0.3 * flat_loss(extra, labels)

class Model(Parts):
    def forward(self, tokens, y=None, flag=False):
        x = self.embed(tokens)
"""
FLAT = "F.cross_entropy(z.reshape(-1, z.size(-1)), y.reshape(-1))"
FUSED = {
    "one expression": "return F.cross_entropy(self.lm_head(x).flatten(0, 1), y.flatten())",
    "keywords": """
        z = self.lm_head(x).view(-1, VOCAB)
        return F.cross_entropy(input=z, target=y.view(-1), ignore_index=3, reduction="sum")""",
    "every option": """
        z = self.lm_head(x).flatten(end_dim=-2)
        return F.cross_entropy(z, y.flatten(), self.classes, None, 3, None, "none", 0.2)""",
    "module": "return self.criterion(self.lm_head(x).transpose(1, 2), y)",
    "new module": """
        loss_fct = nn.CrossEntropyLoss(reduction="none")
        return loss_fct(self.lm_head(x).permute(0, 2, 1), y)""",
    "shifted": """
        z = self.lm_head(x).float()
        shifted = z[..., :-1, :].contiguous()
        y = y[:, 1:].to(z.device)
        return nn.CrossEntropyLoss()(shifted.view(-1, shifted.shape[-1]), y.reshape(-1))""",
    "sizes read": """
        z = self.lm_head(x)
        B, T, C = z.shape
        return F.cross_entropy(z.view(B * T, -1), y.view(B * T)) / C""",
    "time first": "return F.cross_entropy(self.lm_head(x).transpose(0, 1).mT, y.t())",
    "moved classes": "return F.cross_entropy(self.lm_head(x).movedim(-1, 1), y)",
    "last token": "return F.cross_entropy(self.lm_head(x)[:, -1], y[:, -1])",
    "fewer classes": f"z = self.wide(x)[..., :VOCAB].double()\nreturn {FLAT}",
    "bias": f"z = self.lm_head(x) * 0.5 + self.bias.to(x.device)\nreturn {FLAT}",
    "in place": f"z = self.lm_head(x)\nz += self.bias\nz /= 3\nreturn {FLAT}",
    "softcap": f"z = self.cap * F.tanh((self.bias + self.lm_head(x)) / self.cap)\nreturn {FLAT}",
    "tied by F.linear": f"z = F.linear(x, self.embed.weight)\nreturn {FLAT}",
    "tied by a product": f"z = x @ self.embed.weight.T\nreturn {FLAT}",
    "larger": f"z = self.larger(x, shift=0.5)\nreturn {FLAT}",
    "sequential": f"z = self.stack(x)\nreturn {FLAT}",
    "one name": f"z = self.stack[0](x)\nz = self.lm_head(z.relu())\nreturn {FLAT}",
    "early return": f"z = self.lm_head(x)\nif y is None:\n    return z\nreturn {FLAT}",
    "conditional": f"z = self.lm_head(x)\nreturn z if y is None else {FLAT}",
    "returned on request": f"""
        z = self.lm_head(x)
        loss = {FLAT}
        if not flag:
            z = None
        return loss, z""",
    "optional penalty": f"""
        z = self.lm_head(x)
        loss = {FLAT}
        if self.penalty > 0:
            loss = loss + self.penalty * z.logsumexp(-1).square().mean()
        return loss""",
    "helper functions": "return flat_loss(capped(self.lm_head(x), cap=self.cap), y)",
    "helper module and method": "return self.score(self.softcap(self.lm_head(x)), y)",
    "two heads": f"z = self.lm_head(x)\nloss = {FLAT}\nz = self.larger(x)\nreturn loss + {FLAT}",
    "two heads in a helper": "return pair_loss(self.lm_head(x), self.larger(x), y)",
    "moved module": """
        loss_fct = nn.CrossEntropyLoss(self.classes)
        loss_fct.to(x.device)
        return loss_fct(self.lm_head(x).mT, y)""",
    "input overwritten": f"z = self.frozen(x[:, :])\nx += 1\nreturn {FLAT} + x.mean()",
    "input overwritten by a module": f"z = self.frozen(x)\nreturn self.relu(x).mean() + {FLAT}",
    "input overwritten later": f"z = self.frozen(x)\nloss = {FLAT}\nreturn loss + x.sin_().mean()",
}
# Their number of tokens depends on data, so they are not one graph.
FUSED_IN_EAGER_MODE = {"masked": "return F.cross_entropy(self.lm_head(x)[y > 5], y[y > 5])"}
# The source of each looks like a head, and the call shows that it is not.
BUILT_WITH_A_WARNING = {
    "probabilities": "return F.cross_entropy(self.lm_head(x)[0], F.one_hot(y[0], VOCAB).float())",
    "loss over tokens": "return F.cross_entropy(self.lm_head(x), y[:, :1].expand(-1, VOCAB) % 6)",
    "regrouped": "return F.cross_entropy(self.wide(x).view(-1, 16), y.view(-1).repeat(2) % 16)",
    "classes skipped": f"z = self.wide(x)[..., 9:]\nreturn {FLAT}",
    "negative scale": f"z = self.lm_head(x) * -2\nreturn {FLAT}",
    "scale by a tensor": f"scale = x.mean().exp()\nz = self.lm_head(x) * scale\nreturn {FLAT}",
    "bias after a cap": f"z = self.lm_head(x).tanh() + self.bias\nreturn {FLAT}",
    "old reduction": "return F.cross_entropy(self.lm_head(x)[0], y[0], size_average=False)",
}
LEFT = {
    "read": f"z = self.lm_head(x)\nreturn {FLAT} + z.mean()",
    "stored": f"z = self.last = self.lm_head(x)\nreturn {FLAT}",
    "written": f"z = self.lm_head(x)\nz[..., 0] = 0\nreturn {FLAT}",
    "changed through a view": f"z = self.lm_head(x)\npart = z[:, 1:]\npart *= 2\nreturn {FLAT}",
    "captured": f"mean = lambda: z.mean()\nz = self.lm_head(x)\nreturn {FLAT} + mean()",
    "in a loop": f"z = self.lm_head(x)\nfor _ in range(2):\n    z = z * 2\nreturn {FLAT}",
    "unpacked": f"z = self.lm_head(x)\nboth = z, x\nreturn {FLAT} + both[0].mean()",
    "other context": f"with torch.no_grad():\n    z = self.lm_head(x)\nreturn {FLAT} + x.mean()",
    "unknown test": f"z = self.lm_head(x)\nif y.any():\n    return {FLAT}\nreturn z",
    "test changed": f"z = self.lm_head(x)\nflag = True\nif flag:\n    return {FLAT}\nreturn z",
    "test changed by a method": f"""
        z = self.lm_head(x)
        self.warm_up()
        return {FLAT} + z.mean() if self.penalty > 0 else {FLAT}""",
    "test changed in place": f"""
        seen = []
        z = self.lm_head(x)
        seen.append({FLAT})
        return z.mean() if seen else seen[0]""",
    "weight changed": f"""
        z = self.frozen(x.detach())
        self.frozen.weight.mul_(0.5)
        return {FLAT} + x.mean()""",
    "product with a vector": "return F.cross_entropy(F.linear(x, self.query), y[:, 0] % 6)",
    "broadcast bias": f"z = F.linear(x, self.embed.weight, self.bias)\nreturn {FLAT}",
    "sum of heads": f"z = self.lm_head(x) + self.larger(x)\nreturn {FLAT}",
    "not linear": f"z = self.stack[1](self.lm_head(x))\nreturn {FLAT}",
}
_numbers = itertools.count()


@pytest.fixture
def pair(tmp_path, monkeypatch):
    """Writes a body into a file, since a rule needs the source of a `forward`."""

    def make(body, **options):
        file = tmp_path / f"model_{next(_numbers)}.py"
        file.write_text(HEADER + textwrap.indent(textwrap.dedent(body).strip(), " " * 8) + "\n")
        spec = importlib.util.spec_from_file_location(file.stem, file)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        monkeypatch.setitem(sys.modules, file.stem, module)
        torch.manual_seed(0)
        stock = module.Model()
        patched = copy.deepcopy(stock)
        return stock, patched, liger_ops.patch(patched, **options)

    return make


def batch():
    generator = torch.Generator().manual_seed(1)
    tokens, targets = torch.randint(VOCAB, (2, 3, 6), generator=generator)
    return tokens, targets.index_fill(1, torch.tensor([2]), 3)


def results(model, *extra, **options):
    """The tensors that the model returns, then its gradients, and the ops that ran."""
    module, call = (model.model, model.call) if isinstance(model, Compiled) else (model, model)
    module.zero_grad()
    with seen_ops() if module is model else warnings.catch_warnings() as ops:
        output = call(*batch(), *extra, **options)
    outputs = output if isinstance(output, tuple) else (output,)
    # Uneven output gradients expose values that are out of place.
    tensors = [part for part in outputs if part is not None]
    sum((part.flatten() * torch.arange(part.numel()).cos()).sum() for part in tensors).backward()
    gradients = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
    return (outputs, gradients), ops if module is model else model.ops


def compare(patched, stock, *extra):
    (actual, ops), (expected, _) = results(patched, *extra), results(stock, *extra)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    return ops


@pytest.mark.parametrize("name", [*FUSED, *FUSED_IN_EAGER_MODE])
def test_a_way_to_the_loss_is_fused(name, pair):
    stock, patched, report = pair({**FUSED, **FUSED_IN_EAGER_MODE}[name], strict=True)
    assert FUSED_LOSS in {entry.detail for entry in report.replaced}
    assert FUSED_LOSS in compare(patched, stock)
    assert FUSED_LOSS in compare(patched.eval(), stock.eval())
    if name in FUSED:
        assert FUSED_LOSS in compare(Compiled(patched, "eager", dynamic=True), stock)


@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize("name", BUILT_WITH_A_WARNING)
def test_a_call_that_the_op_cannot_serve_builds_the_logits(name, pair):
    stock, patched, _ = pair(BUILT_WITH_A_WARNING[name])
    with pytest.warns(UserWarning, match="the stock code runs for loss_head"):
        assert FUSED_LOSS not in compare(patched, stock)


@pytest.mark.parametrize("name", LEFT)
def test_any_other_use_of_the_logits_leaves_the_head(name, pair):
    stock, patched, report = pair(LEFT[name])
    assert kinds(report.left) == {"loss_head"} and "loss_head" not in kinds(report.replaced)
    assert FUSED_LOSS not in compare(patched, stock)


def test_the_graph_may_break_between_the_head_and_the_loss(pair):
    stock, patched, _ = pair("""
        z = self.larger(x) / 2
        loss_fct = nn.CrossEntropyLoss()
        torch._dynamo.graph_break()
        return loss_fct(z.mT, y)""")
    assert FUSED_LOSS in compare(Compiled(patched, fullgraph=False), stock)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch 2.11 cannot trace the stock loss")
def test_a_graph_may_select_the_logits_and_the_targets_apart(pair):
    stock, patched, _ = pair(FUSED_IN_EAGER_MODE["masked"])
    with pytest.warns(UserWarning, match="not known to be one for each row"):
        compare(Compiled(patched, "eager"), stock)


def test_a_branch_that_reads_the_logits_gets_them(pair):
    stock, patched, _ = pair(FUSED["returned on request"])
    assert compare(patched, stock, True) == {"embedding", "cross_entropy"}
    stock, patched, _ = pair(FUSED["optional penalty"])
    stock.penalty = patched.penalty = 0.1
    with pytest.warns(UserWarning, match="reads the logits for more than the loss"):
        assert FUSED_LOSS not in compare(patched, stock)
    assert kinds(liger_ops.patch(patched).left) == {"loss_head"}


def test_evaluation_may_read_the_logits_without_a_warning(pair):
    stock, patched, _ = pair(f"""
        z = self.lm_head(x)
        loss = {FLAT}
        return loss if self.training else (loss, z.amax(-1))""")
    assert FUSED_LOSS in compare(patched, stock)
    assert FUSED_LOSS not in compare(patched.eval(), stock.eval())


def test_skip_logits_needs_no_loss_from_a_second_head(pair):
    stock, patched, _ = pair(f"""
        loss = 0
        extra = self.larger(x)
        if flag:
            loss = flat_loss(extra, y)
        z = self.lm_head(x)
        return loss + {FLAT}, z""")
    torch.testing.assert_close(patched(*batch(), skip_logits=True), (stock(*batch())[0], None))


def test_a_parametrized_weight_is_computed_once_in_a_step(pair):
    stock, patched, _ = pair(FUSED["one expression"])
    for model in (stock, patched):
        torch.manual_seed(0)
        norm = nn.utils.parametrizations.spectral_norm(model.lm_head).parametrizations.weight[0]
        norm._v.normal_()  # Its power iteration is then far from done.
    assert FUSED_LOSS in compare(patched, stock)


def test_patching_takes_no_step_of_a_spectral_norm(pair):
    stock, patched, _ = pair(FUSED["tied by F.linear"].replace("embed", "lm_head"))
    liger_ops.unpatch(patched)
    for model in (stock, patched):
        torch.manual_seed(0)
        norm = nn.utils.parametrizations.spectral_norm(model.lm_head).parametrizations.weight[0]
        norm._v.normal_()
    assert "loss_head" in kinds(liger_ops.patch(patched).left)
    compare(patched, stock)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["one expression", "shifted", "fewer classes", "bias", "larger"])
def test_the_loss_has_the_stock_dtype(name, autocast, pair):
    stock, patched, _ = pair(FUSED[name])
    for model in () if autocast else (stock, patched):
        model.bfloat16()
    with torch.autocast("cpu", enabled=autocast), seen_ops() as ops:
        torch.testing.assert_close(patched(*batch()), stock(*batch()), rtol=2e-2, atol=0)
    assert FUSED_LOSS in ops


@pytest.mark.parametrize("place", ["larger", "larger.out", "softcap", "criterion"])
def test_a_hook_sees_what_it_would_in_the_stock_model(place, pair):
    stock, patched, _ = pair("return self.criterion(self.softcap(self.larger(x)).mT, y)")
    for model in (stock, patched):
        model.get_submodule(place).register_forward_hook(lambda module, args, out: out.sin())
    with pytest.warns(UserWarning, match="has a hook"):
        assert FUSED_LOSS not in compare(patched, stock)


@pytest.mark.parametrize("name", ["one expression", "module"])
def test_a_rebound_cross_entropy_is_not_bypassed(name, pair, monkeypatch):
    stock, patched, _ = pair(FUSED[name])
    compiled = Compiled(patched, "eager")
    compare(compiled, stock)
    monkeypatch.setattr(F, "cross_entropy", lambda z, y, **options: 2 * F.nll_loss(z, y))
    with pytest.warns(UserWarning, match="cross_entropy has been replaced"):
        assert FUSED_LOSS not in compare(patched, stock) | compare(compiled, stock)


def test_a_rebound_helper_is_not_bypassed(pair):
    stock, patched, _ = pair(FUSED["helper functions"])
    compiled = Compiled(patched, "eager")
    compare(compiled, stock)
    sys.modules[type(stock).__module__].capped = lambda values, cap: values.sin()
    with pytest.warns(UserWarning, match="takes the logits has been replaced"):
        assert FUSED_LOSS not in compare(patched, stock) | compare(compiled, stock)


def test_a_larger_head_that_comes_after_the_patch_is_fused(pair):
    stock, patched, _ = pair(FUSED["one expression"])
    stock.lm_head = nn.Sequential(nn.LayerNorm(WIDTH), Larger())
    patched.lm_head = copy.deepcopy(stock.lm_head)
    assert FUSED_LOSS in compare(patched, stock)


class GPT(nn.Module):
    """Returns its logits, of which it makes only the last token's when it has no targets."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"embed": nn.Embedding(VOCAB, WIDTH)})
        self.lm_head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.parts.embed.weight = self.lm_head.weight

    def forward(self, idx, targets=None):
        x = self.parts.embed(idx)
        if targets is not None:
            logits = self.lm_head(x)
            logits = 3 * torch.tanh(logits / 3)
            flat = logits.view(-1, logits.size(-1))
            loss = F.cross_entropy(flat, targets.view(-1), ignore_index=3)
        else:
            logits, loss = self.lm_head(x[:, [-1], :]), None
        return logits, loss


class Trainee(nn.Module):
    """Computes the loss of a model that returns only logits."""

    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Embedding(VOCAB, WIDTH), Larger())

    def forward(self, tokens, targets):
        return F.cross_entropy(self.model(tokens).flatten(0, 1), targets.flatten())


def _patched_copy(stock):
    patched = copy.deepcopy(stock)
    liger_ops.patch(patched, strict=True)
    return patched


@pytest.mark.parametrize("compiles", [False, True])
def test_returned_logits_stay_unless_the_call_skips_them(compiles):
    stock = GPT()
    patched = _patched_copy(stock)
    model = Compiled(patched) if compiles else patched
    assert FUSED_LOSS not in compare(model, stock)
    torch.testing.assert_close(patched(batch()[0]), stock(batch()[0]))
    ((logits, loss), gradients), ops = results(model, skip_logits=True)
    assert logits is None and FUSED_LOSS in ops
    stock.zero_grad()
    (expected := stock(*batch())[1]).backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients, {name: p.grad for name, p in stock.named_parameters()})


def test_a_whole_model_can_be_the_head_and_survives_a_pickle():
    stock = Trainee()
    loaded = pickle.loads(pickle.dumps(_patched_copy(stock)))
    assert FUSED_LOSS in compare(Compiled(loaded, "eager"), stock)
    torch.testing.assert_close(loaded.model(batch()[0]), stock.model(batch()[0]))


def test_a_plain_model_needs_no_transformers(tmp_path):
    (tmp_path / "plain.py").write_text(
        textwrap.dedent("""
        import torch

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.head = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.Linear(4, 5))

            def forward(self, x, y):
                return torch.nn.functional.cross_entropy(self.head(x), y)
        """)
    )
    printed = python(f"""
import sys
sys.modules["transformers"] = None
sys.path.append({str(tmp_path)!r})
import torch, liger_ops, plain
model, x, y = plain.Model(), torch.randn(3, 4), torch.arange(3)
expected = model(x, y)
print(liger_ops.patch(model, strict=True), torch.allclose(model(x, y), expected))
""")
    assert FUSED_LOSS in printed and printed.split()[-1] == "True"
