"""`verify`: its verdicts, what it leaves alone, and the wrappers that it takes or refuses."""

import contextlib
import random
from types import MethodType

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import liger_ops
from liger_ops.hf.verification import step as verified_step
from liger_ops.hf.verification import yardsticks
from torch_library_defs.core.op import OPS

from .families import WIDTH, batch, build, ops_on_uneven_batches
from .steps import FUSED_LOSS, Compiled, cpu_only, step

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def patched(name, device="cpu", **settings):
    model = build(name, device, **settings)
    liger_ops.patch(model)
    return model


@pytest.fixture
def plant(monkeypatch):
    """Makes an op's results wrong by a factor, whichever kernel fills them."""

    def plant(name, factor):
        (op,) = (op for op in OPS if op.name == name)

        def wrong(body):
            def call(*args, deferred=None):
                results = body(*args)
                if deferred is not None:
                    deferred.append(lambda: None)
                for result in results if isinstance(results, (tuple, list)) else [results]:
                    if result is not None:
                        result.mul_(factor)
                return results

            return call

        for key, body in op.bodies.items():
            monkeypatch.setitem(op.bodies, key, wrong(body))

    return plant


def does_not_fit(*args):
    raise torch.OutOfMemoryError


def snapshot(model):
    """Everything that `verify` must leave, in a form that `==` compares."""
    tensors = [*model.parameters(), *model.buffers()]
    tensors += [p.grad for p in model.parameters() if p.grad is not None]

    def identities(mapping):
        return {
            k: {n: id(x) for n, x in v.items()} if isinstance(v, dict) else id(v)
            for k, v in mapping.items()
        }

    return {
        "tensors": [(id(t), t.requires_grad, t._version, t.tolist()) for t in tensors],
        "modules": [(type(module), identities(vars(module))) for module in model.modules()],
        "config": model.config.to_dict(),
        "random": (torch.get_rng_state().tolist(), random.getstate()),
        "gpu": torch.cuda.is_available() and torch.cuda.get_rng_state().tolist(),
    }


@pytest.mark.parametrize(
    ("name", "kind", "dtype", "autocast"),
    [
        ("llama", "plain", FP32, None),
        ("llama", "packed", BF16, None),
        ("llama", "padded", FP16, None),
        ("llama", "padded", FP32, BF16),
        ("qwen3", "plain", FP32, FP16),
        ("gpt2", "padded", FP32, None),
        ("gpt2", "plain", BF16, None),
        ("mixtral", "plain", FP32, None),
        ("mixtral", "plain", BF16, None),
        ("qwen2_vl", "image", FP32, None),
    ],
    ids=str,
)
def test_honest_steps_agree(name, kind, dtype, autocast, device):
    model = patched(name, device).to(dtype)
    with torch.autocast(device.type, autocast, autocast is not None):
        result = liger_ops.verify(model, **batch(kind, device))
    assert result, result
    assert FUSED_LOSS in result.ops
    assert result.gradients.rounding < (0.5 if autocast or dtype != FP32 else 1e-4)


@cpu_only
def test_a_router_s_flipped_tie_is_no_alarm():
    model = patched("qwen3_moe").to(BF16)
    ids = torch.randint(3, 90, (2, 28), generator=torch.Generator().manual_seed(16))
    result = liger_ops.verify(model, input_ids=ids, labels=ids)
    assert result, result


class Peaked(nn.Module):
    """Like a trained head, it gives most classes less than the last digit of the likeliest."""

    def __init__(self, classes=2**16):
        super().__init__()
        self.head = nn.Linear(4, classes, bias=False)
        self.head.weight.data *= 0.1
        self.head.weight.data[0, 0] = 18

    def loss(self, x, labels):
        if hasattr(self, "_liger_fused"):
            return liger_ops.fused_linear_cross_entropy(x, self.head.weight, labels)
        return nn.functional.cross_entropy(self.head(x).float(), labels)

    def forward(self, x, labels):
        return checkpoint(self.loss, x, labels, use_reentrant=False)


@pytest.mark.parametrize(("dtype", "upcasts"), [(FP32, True), (FP32, False), (torch.float64, True)])
def test_the_stock_loss_s_own_rounding_is_no_alarm(dtype, upcasts, monkeypatch, device):
    model = Peaked().to(device, dtype)
    monkeypatch.setattr(verified_step, "patch", lambda model: setattr(model, "_liger_fused", True))
    if not upcasts:
        monkeypatch.setattr(yardsticks, "precise_step", does_not_fit)
    x = torch.randn(8, 4, device=device, dtype=dtype)
    x[:, 0] = 1
    result = liger_ops.verify(model, x=x, labels=torch.arange(8, device=device) // 7)
    assert result and result.ops == (FUSED_LOSS,), result
    assert result.yardstick.startswith("a stock step in float64") == upcasts
    assert result.gradients.rounding < 5e-3


def test_the_figures_are_those_of_two_ordinary_steps(device):
    stock, model = build("llama", device).to(BF16), patched("llama", device).to(BF16)
    inputs = batch("padded", device)
    result = liger_ops.verify(model, **inputs)
    losses = [step(one, inputs).output.loss.item() for one in (stock, model)]
    want, got = (
        torch.cat([p.grad.float().flatten() for p in m.parameters()]) for m in (stock, model)
    )
    assert [result.stock_loss, result.patched_loss] == pytest.approx(losses)
    assert result.gradients.measured == pytest.approx(
        ((got - want).norm() / want.norm()).item(), 0.1
    )
    assert set(result.ops) == ops_on_uneven_batches("llama")
    for part in ("Agrees", result.worst_parameter, "swiglu", "bfloat16", "a stock step in float32"):
        assert part in str(result)


@pytest.mark.parametrize(
    ("op", "dtype", "factor"),
    [
        ("swiglu_linear", FP32, 1.005),
        ("swiglu_linear_backward", FP32, 1.005),
        ("rope_backward", FP32, 1.005),
        ("swiglu_linear_backward", BF16, 1.25),
        ("swiglu_linear_backward", FP32, torch.nan),
    ],
    ids=str,
)
def test_a_planted_error_is_caught(op, dtype, factor, plant, device):
    model = patched("llama", device).to(dtype)
    plant(op, factor)
    result = liger_ops.verify(model, **batch("plain", device))
    assert not result and result.verdict.startswith("Differs"), result
    assert not result.worst.is_explained


def test_a_model_too_big_to_upcast_gets_a_verdict(plant, monkeypatch, device):
    monkeypatch.setattr(yardsticks, "precise_step", does_not_fit)
    model, inputs = patched("llama", device).to(BF16), batch("plain", device)
    result = liger_ops.verify(model, **inputs)
    assert result and "does not fit in memory" in result.yardstick, result
    plant("swiglu_linear_backward", 1.25)
    assert not liger_ops.verify(model, **inputs)


def test_the_precise_step_is_that_of_an_upcast_model(device):
    model, inputs = build("llama", device).to(BF16), batch("plain", device)
    precise = yardsticks.precise_step(model, inputs, FP32)
    assert precise.loss == pytest.approx(step(model.float(), inputs).output.loss.item())
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(precise.gradients[name], parameter.grad.to("cpu", BF16))


@pytest.mark.parametrize("failing_call", [None, 1, 3, 4], ids="fails in call {}".format)
@pytest.mark.parametrize("make", [build, patched])
def test_everything_is_left_as_it_was(make, failing_call, device):
    model, inputs = make("gpt2", device, resid_pdrop=0.5, attn_pdrop=0.5), batch("plain", device)
    model.register_buffer("calls", torch.zeros((), device=device))
    step(model, inputs)
    model.transformer.wpe.weight.grad = None
    model.eval().transformer.h[0].train()
    aliases, modes = [model.transformer.ln_f.bias], []

    def misbehave(module, args, output):
        modes.append(module.training)
        module.calls += torch.rand((), device=device) * 0 + random.random()
        if len(modes) == failing_call:
            raise KeyboardInterrupt
        return output.loss + 0 * aliases[0].sum()

    model.register_forward_hook(misbehave)
    before = snapshot(model)
    with pytest.raises(KeyboardInterrupt) if failing_call else contextlib.nullcontext():
        with torch.no_grad():
            result = liger_ops.verify(model, **inputs)
        assert result and "layer_norm" in result.ops, result
    assert snapshot(model) == before
    assert all(modes)


def test_only_the_patched_step_sees_the_patch(device):
    model, seen = patched("llama", device), []
    model._liger_extra = True

    def look(module, args, kwargs):
        has_state = any(k.startswith("_liger") for m in module.modules() for k in vars(m))
        is_stock = type(module) is transformers.LlamaForCausalLM
        seen.append((is_stock, has_state, kwargs.pop("skip_logits", None)))
        return args, kwargs

    model.register_forward_pre_hook(look, with_kwargs=True)
    assert liger_ops.verify(model, **batch("plain", device), skip_logits=True)
    assert set(seen) == {(True, False, None), (False, True, True)}
    assert model._liger_extra


def test_the_batch_is_left_as_it_was(device):
    model, cache = patched("llama", device), transformers.DynamicCache()
    model(batch("plain", device)["input_ids"][:, :4], past_key_values=cache, use_cache=True)
    embeddings = torch.randn(2, 12, WIDTH, device=device, requires_grad=True)
    labels = batch("plain", device)["labels"]
    result = liger_ops.verify(model, inputs_embeds=embeddings, labels=labels, past_key_values=cache)
    assert result, result
    assert embeddings.grad is None and cache.get_seq_length() == 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_checkpointing(reentrant, plant, device):
    peft = pytest.importorskip("peft")
    model, inputs = patched("llama", device), batch("padded", device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.3, init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    result = liger_ops.verify(model, **inputs)
    assert result and "lora" in result.worst_parameter and FUSED_LOSS in result.ops, result
    assert result.yardstick.startswith("a stock step in float64")
    plant("lora_projections_backward", 1.005)
    assert not liger_ops.verify(model, **inputs)


def test_a_compiled_model_goes_back_to_its_own_graph(device):
    compiled, inputs = Compiled(build("llama", device, num_hidden_layers=1)), batch("plain", device)
    inputs["use_cache"] = False
    assert not step(compiled, inputs).ops
    result = liger_ops.verify(compiled.call, **inputs)
    assert result and set(result.ops) == compiled.ops >= {FUSED_LOSS}, result
    assert not step(compiled, inputs).ops
    assert compiled.graphs == 2


@pytest.fixture
def accelerator(device):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=device.type == "cpu")
    accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize("make", [build, patched])
def test_a_model_that_accelerate_prepared(make, accelerator, device):
    model, inputs = accelerator.prepare(make("llama", device)), batch("plain", device)
    before = snapshot(model)
    result = liger_ops.verify(model, **inputs)
    assert result and "swiglu" in result.ops and "bfloat16 autocast" in result.setup, result
    assert snapshot(model) == before
    assert result.stock_loss == pytest.approx(
        step(build("llama", device), inputs, BF16).output.loss.item()
    )


def test_a_forward_that_a_trainer_wrapped(accelerator, plant, device):
    """TRL's trainers keep the bound forward in a closure, and accelerate wraps theirs."""
    model, inputs = patched("llama", device), batch("plain", device)
    original = model.forward

    def forward(self, *, factor=2, **inputs):
        return factor * original(**inputs).loss

    model.forward = MethodType(forward, model)
    result = liger_ops.verify(accelerator.prepare(model), **inputs)
    assert result and FUSED_LOSS in result.ops, result
    plant("linear_cross_entropy_total", 1.25)
    assert not liger_ops.verify(model, **inputs)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@cpu_only
def test_ddp_reduces_nothing(one_rank):
    model, reduced = nn.parallel.DistributedDataParallel(patched("llama")), []

    def note(state, bucket):
        reduced.append(bucket.index())
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    model.register_comm_hook(None, note)
    assert liger_ops.verify(model, **batch()) and not reduced
    step(model, batch())
    assert reduced


@cpu_only
def test_fsdp_is_refused(one_rank):
    from torch.distributed.fsdp import fully_shard

    model = patched("llama")
    fully_shard(model.model.layers[0], mesh=dist.init_device_mesh("cpu", (1,)))
    with pytest.raises(ValueError, match=r"model\.layers\.0 is wrapped by FSDP"):
        liger_ops.verify(model, **batch())


def add_noise(model):
    model.model.norm.register_forward_hook(lambda module, args, x: x + torch.randn_like(x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: setattr(model.lm_head.weight, "ds_id", 0), "lm_head has sharded weights"),
        (lambda model: model.lm_head.to("meta"), "lm_head has weights that are offloaded"),
        (lambda model: model.requires_grad_(False), "no parameter requires a gradient"),
        (add_noise, "changes from call to call"),
    ],
)
def test_models_that_cannot_be_checked(change, message, device):
    model = patched("llama", device)
    change(model)
    with pytest.raises(ValueError, match=message):
        liger_ops.verify(model, **batch("plain", device))


def test_bad_arguments(device):
    model, ids = patched("llama", device), batch("plain", device)["input_ids"]
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        liger_ops.verify("llama", input_ids=ids)
    for return_dict in (True, False):
        with pytest.raises(ValueError, match="put labels in the batch"):
            liger_ops.verify(model, input_ids=ids, return_dict=return_dict)
    result = liger_ops.verify(model, input_ids=ids, labels=torch.full_like(ids, -100))
    assert not result and result.verdict.startswith("Cannot tell"), result


def test_it_says_when_no_op_ran(device):
    model = nn.Linear(4, 1, device=device)
    with pytest.warns(UserWarning, match="nothing in Linear was replaced"):
        result = liger_ops.verify(model, input=torch.ones(4, device=device))
    assert result and not result.ops and "no op of liger_ops ran" in result.verdict
