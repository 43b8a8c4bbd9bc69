"""Layers that are replayed as CUDA graphs take the stock step. The CPU simulates the graphs."""

import gc
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from torch._dynamo.utils import counters

import liger_ops
from liger_ops.hf.engine.class_swap import RUNTIME_STATE
from liger_ops.hf.rules.attention.runtime import VarlenLayout
from liger_ops.hf.rules.cuda_graphs.backend import CompiledGraph
from liger_ops.hf.rules.cuda_graphs.buckets import Batch
from liger_ops.hf.rules.cuda_graphs.payoff import Payoff

from . import simulated_graphs
from .families import batch, build, randomise_vectors
from .steps import Step, assert_as_accurate, assert_same
from .trl_trainers import make_trainer

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


@pytest.fixture
def graphs(request, monkeypatch):
    """Returns a function that finds a patched model's graphs."""
    counters.clear()
    if not ON_GPU:
        request.getfixturevalue("reference")
        request.getfixturevalue("without_inductor")
        simulated_graphs.simulate(monkeypatch)
    return lambda model: getattr(model.get_decoder(), RUNTIME_STATE).graphs


def pair(name, prepare=lambda model: model, **settings):
    stock, patched = (prepare(build(name, DEVICE, **settings)) for _ in range(2))
    liger_ops.patch(patched, compile=True, cuda_graphs=True)
    return stock, patched


def padded(length):
    return batch("padded", DEVICE, length)


def one_row(length):
    inputs = batch("packed", DEVICE, length)
    return {name: x.view(1, -1) if torch.is_tensor(x) else x for name, x in inputs.items()}


def collect(model, loss):
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return Step(None, {"loss": loss.detach(), **gradients}, set())


def step(model, *batches):
    """Accumulates the gradients of the batches."""
    model.zero_grad()
    for inputs in batches:
        loss = model(**inputs).loss
        loss.backward()
    return collect(model, loss)


def compare(models, run, *args):
    stock, patched = models
    assert_same(run(patched, *args), run(stock, *args))


def two_losses(model):
    model.zero_grad()
    loss = model(**padded(13)).loss + 2 * model(**padded(20)).loss
    loss.backward()
    return collect(model, loss)


def two_backwards(model):
    model.zero_grad()
    loss = model(**padded(13)).loss
    loss.backward(retain_graph=True)
    model(**padded(20))
    loss.backward()
    return collect(model, loss)


def with_lora(model, dropout=0.0):
    model.gradient_checkpointing_enable()
    config = peft.LoraConfig(
        r=4, target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False
    )
    torch.manual_seed(0)
    return peft.get_peft_model(model, config)


def test_replays_follow_batches_and_weights(graphs):
    """One test, since tracing the layer takes most of its time."""
    stock, patched = models = pair("qwen3")
    # The first step is an ordinary one. The lengths fall into two buckets.
    steps = [step(patched, padded(length)) for length in (12, 90, 14, 17, 95, 15)]
    assert (graphs(patched).captures, graphs(patched).replays) == (2, 3)
    for length, actual in zip((12, 90, 14, 17, 95, 15), steps, strict=True):
        assert_same(actual, step(stock, padded(length)))
    compare(models, step, padded(14), padded(90), padded(19))
    assert graphs(patched).replays == 6

    # The second forward finds the pools in use.
    with pytest.warns(UserWarning, match="still awaits its backward"):
        compare(models, two_losses)
    compare(models, two_backwards)
    assert graphs(patched).replays == 8
    # A forward that gets no backward gives them up with its loss.
    patched(**padded(14))
    for model in models:
        torch.manual_seed(1)
        randomise_vectors(model)
    compare(models, step, padded(14))
    assert graphs(patched).replays == 10

    for model in models:
        weight = model.model.layers[1].mlp.up_proj.weight
        weight.data = 2 * weight.data
    for _ in range(3):
        compare(models, step, padded(14))
    assert graphs(patched).captures == 4  # New pools begin with the largest bucket.
    assert counters["stats"]["unique_graphs"] == 1

    # A large batch whose step does not finish, as when memory runs out, leaves no large pools.
    patched(**padded(400))
    compare(models, step, padded(14))
    assert graphs(patched)._capacity == 256

    with ThreadPoolExecutor(1) as other_thread:
        replays = graphs(patched).replays
        other_thread.submit(compare, models, step, padded(90)).result()
    assert graphs(patched).replays == replays

    loss = patched(**padded(14)).loss
    weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    del loss
    gc.collect()
    loss = patched(**padded(14)).loss
    weight.data = weight.data.clone()
    with pytest.raises(RuntimeError, match="a weight has moved"):
        loss.backward()


def test_lora_with_checkpointing_on_one_packed_row(graphs):
    _, patched = models = pair("llama", with_lora)
    for length in (12, 15, 16, 14):
        compare(models, step, one_row(length))
    assert (graphs(patched).captures, graphs(patched).replays) == (1, 2)
    with pytest.MonkeyPatch.context() as patch:  # The caller's own capture leaves them alone.
        patch.setattr("liger_ops.hf.rules.cuda_graphs.pools.is_capturing", lambda: True)
        compare(models, step, one_row(15))
    compare(models, step, one_row(15))
    assert (graphs(patched).captures, graphs(patched).replays) == (1, 3)


@pytest.mark.parametrize("make", [padded, one_row])
def test_filler_does_not_reach_the_balancing_loss(graphs, make):
    _, patched = models = pair("mixtral", experts_implementation="batched_mm")
    for length in (12, 15, 14):
        compare(models, step, make(length))
    # transformers 5.17 breaks the graph to record router logits, and one piece returns a view.
    assert graphs(patched).replays == (0 if counters["graph_break"] else 1)


def test_plain_batches_are_replayed_while_their_shape_repeats(graphs):
    _, patched = models = pair("mistral")
    for _ in range(3):
        compare(models, step, batch("plain", DEVICE))
    assert graphs(patched).replays == 1
    with pytest.warns(UserWarning, match="without CUDA graphs, because the batches vary"):
        compare(models, step, batch("plain", DEVICE, 14))


def test_the_stock_attention_takes_a_row_with_filler(graphs):
    _, patched = models = pair("llama", attn_implementation="eager")
    for make in (padded, one_row):
        for length in (12, 15, 14):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("liger_ops.hf.rules.attention.runtime._why_not_op", lambda *_: "x; y")
                patch.setattr("liger_ops.hf.engine.fallback._warned", {("attention", "x; y")})
                compare(models, step, make(length))
    assert graphs(patched).captures


def test_hooks_and_outer_checkpoints_run_without_graphs(graphs):
    _, patched = models = pair("llama")
    for length in (12, 15):
        compare(models, step, one_row(length))
    with pytest.warns(UserWarning, match="a hook outside"), torch.autograd.graph.save_on_cpu():
        compare(models, step, one_row(14))
    patched.gradient_checkpointing_enable({"use_reentrant": True})
    for length in (14, 13):
        compare(models, step, one_row(length))
    patched.gradient_checkpointing_disable()
    for model in models:
        model.model.layers[1].mlp.register_forward_hook(lambda module, args, y: y * 0.5)
    with pytest.warns(UserWarning, match="without CUDA graphs, because a LlamaMLP has a hook"):
        compare(models, step, one_row(14))
    assert graphs(patched).replays == 0


def test_ddp_and_autocast(graphs, tmp_path):
    def run(model, *lengths):
        model.zero_grad()
        for length in lengths:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=model is not truth):
                loss = model(**padded(length), use_cache=False).loss
            loss.backward()
        return collect(getattr(model, "module", model), loss)

    truth, (stock, patched) = build("llama", DEVICE), pair("llama")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(patched, bucket_cap_mb=0.01)
        for lengths in ((12,), (15, 17), (20, 14)):
            assert_as_accurate(*(run(model, *lengths) for model in (wrapped, stock, truth)))
    finally:
        torch.distributed.destroy_process_group()
    assert graphs(patched).replays == 3


@pytest.mark.gpu
def test_dropout_under_a_checkpoint_has_the_masks_of_ordinary_steps(graphs):
    ordinary, replayed = pair("llama", lambda model: with_lora(model, 0.5))
    liger_ops.patch(ordinary, compile=True, cuda_graphs=False)

    def steps(model):
        torch.manual_seed(0)
        return [step(model, one_row(64)) for _ in range(4)]

    actual, wanted = steps(replayed), steps(ordinary)
    assert graphs(replayed).replays == 2
    assert actual[2].values["loss"] != actual[3].values["loss"]
    for each in zip(actual, wanted, strict=True):
        assert_same(*each)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_bf16_in_bounded_memory(graphs, name):
    truth = build(name, DEVICE)
    stock, patched = pair(name, lambda model: model.bfloat16())

    def pooled(empties_cache=True):
        if empties_cache:
            torch.cuda.empty_cache()
        pools = (s for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] != (0, 0))
        return sum(segment["total_size"] for segment in pools)

    for _ in range(2):
        step(patched, padded(4000))
    for_largest = pooled()
    for length in range(3900, 20, -97):
        step(patched, padded(length))
    assert graphs(patched).captures > 20 and pooled() <= 1.25 * for_largest
    for length in (700, 40, 690):
        inputs = padded(length)
        assert_as_accurate(step(patched, inputs), step(stock, inputs), step(truth, inputs))
    with torch.no_grad():
        patched.eval()(**padded(12))
    assert pooled(empties_cache=False) < for_largest


def test_a_graph_that_changes_its_input_is_found_though_its_first_run_failed():
    failures = [torch.OutOfMemoryError()]

    def run(count):
        if failures:
            raise failures.pop()
        return [count.add_(1) * 2]

    compiled = CompiledGraph(run, "")
    with pytest.raises(torch.OutOfMemoryError):
        compiled.run_first((torch.zeros(1),))
    assert not compiled.has_run
    compiled.run_first((torch.zeros(1),))
    assert "in place" in compiled.why_not_replayed


def test_dpo_takes_the_stock_steps(graphs, tmp_path):
    pytest.importorskip("trl")
    stock, patched = (make_trainer("DPO", tmp_path, max_steps=3) for _ in range(2))
    liger_ops.patch_trainer(patched, compile=True, cuda_graphs=True)
    for trainer in (stock, patched):
        trainer.train()
    assert graphs(patched.model).replays
    torch.testing.assert_close(patched.model.state_dict(), stock.model.state_dict())


def test_graphs_need_compile_and_a_decoder():
    with pytest.warns(UserWarning, match="has no decoder"):
        liger_ops.patch(torch.nn.LayerNorm(4), compile=True, cuda_graphs=True)
    with pytest.raises(ValueError, match="needs compile=True"):
        liger_ops.patch(torch.nn.LayerNorm(4), cuda_graphs=True)


def test_a_bucket_holds_its_batch_and_wastes_little():
    shapes = set()
    for tokens in range(2048, 16385, 61):
        offsets = torch.tensor([0, 5, 1200, tokens], dtype=torch.int32)
        rows, length, layout = bucket = Batch(
            1, tokens, VarlenLayout(offsets, max(tokens - 1200, 1195))
        ).in_bucket()
        assert rows == 1 and tokens <= length < 1.125 * tokens
        assert torch.equal(layout.cu_seqlens[:4], offsets)
        assert (layout.cu_seqlens[4:] == length).all()
        assert layout.cu_seqlens.diff().max() <= layout.max_seqlen
        shapes.add(bucket.shape())
    assert len(shapes) < 32


@pytest.mark.parametrize(
    ("trains_embeddings", "replayed_ms", "pays"),
    [(True, 10, True), (True, 40, False), (False, 10, True)],
)
def test_a_trial_starts_and_ends_without_changing_a_step(
    graphs, monkeypatch, trains_embeddings, replayed_ms, pays
):
    if not ON_GPU:
        simulated_graphs.simulate_events(monkeypatch)
    # Other processes may have filled the GPU.
    monkeypatch.setattr("liger_ops.hf.rules.cuda_graphs.pools.has_room", lambda *_: True)
    add, timed_backward = Payoff.add, set()

    def add_made_up(payoff, timing):
        timed_backward.add(timing.backward_ms > 0)
        device_ms = replayed_ms if timing.is_replayed else 30
        add(payoff, timing._replace(host_ms=30, forward_ms=device_ms, backward_ms=0))

    monkeypatch.setattr(Payoff, "add", add_made_up)
    models = _, patched = pair("llama")
    for model in models:
        model.get_input_embeddings().requires_grad_(trains_embeddings)
    liger_ops.patch(patched, compile=True)
    for _ in range(16):
        compare(models, step, one_row(14))
    replays = graphs(patched).replays
    compare(models, step, one_row(14))
    assert replays >= 8 and graphs(patched).replays == replays + pays
    assert timed_backward == {trains_embeddings}
