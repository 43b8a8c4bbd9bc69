"""`patch(model, compile=True)` compiles each kind of layer once, and takes the stock step."""

import copy
import pickle

import peft
import pytest
import torch
from torch._dynamo.utils import counters

import liger_ops

from .families import WIDTH, batch, build
from .steps import Step, assert_as_accurate, assert_same, checkpoint_for_one_graph, cpu_only, kinds


def step(model, inputs):
    """`steps.step` without its record of the ops, whose dispatch mode would switch Dynamo off."""
    model.zero_grad()
    output = model(**inputs)
    output.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return Step(output, {"loss": output.loss.detach(), **gradients}, set())


def graphs():
    """Asserts that no graph broke, and returns how many have been traced."""
    assert not counters["graph_break"]
    return counters["stats"]["unique_graphs"]


def compiled_pair(name, device="cpu", **settings):
    counters.clear()
    stock, patched = (build(name, device, **settings) for _ in range(2))
    assert "compile" in kinds(liger_ops.patch(patched, compile=True).replaced)
    return stock, patched


def test_all_layers_and_all_shapes_share_one_graph(device):
    stock, patched = compiled_pair("qwen3", device, num_hidden_layers=3)
    # The first lengths equal the hidden size and the head size, which Dynamo must not tie them to.
    # The config leaves the cache on.
    for length in (WIDTH, 16, 12, 33):
        inputs = batch("padded", device, length)
        assert_same(step(patched, inputs), step(stock, inputs))
    assert_same(*(step(model, batch("packed", device)) for model in (patched, stock)))
    assert graphs() <= 2


def test_a_retained_graph_takes_a_second_backward(device, request):
    if device.type == "cpu":
        request.getfixturevalue("without_inductor")
    stock, patched = compiled_pair("llama", device)
    inputs = batch("padded", device)
    for model in (stock, patched):
        step(model, inputs)  # A backward that is already compiled is the one that could refuse.
        loss = model(**inputs).loss
        loss.backward(retain_graph=True)
        loss.backward()
    for actual, expected in zip(patched.parameters(), stock.parameters(), strict=True):
        assert (actual.grad - expected.grad).norm() <= 1e-4 * expected.grad.norm()


@pytest.mark.gpu
def test_bf16_with_checkpointing(device):
    stock, patched = compiled_pair("gemma3", device)
    patched.bfloat16().gradient_checkpointing_enable()
    inputs = batch("padded", device, 40)
    truth = step(build("gemma3", device), inputs)
    assert_as_accurate(step(patched, inputs), step(stock.bfloat16(), inputs), truth)
    assert graphs() == 2


@cpu_only
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, without_inductor):
    stock, patched = compiled_pair("llama")
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for length in (12, 17):
        assert_same(*(step(model, batch("padded", length=length)) for model in (patched, stock)))
    assert graphs() == 1 + reentrant  # The reentrant kind first runs without gradients.


def test_dropout_in_a_checkpoint_is_drawn_again_with_the_same_mask(device):
    models = [build("llama", device, num_hidden_layers=1) for _ in range(2)]
    models[0].gradient_checkpointing_enable()
    steps = []
    for model in models:
        torch.manual_seed(0)
        config = peft.LoraConfig(
            target_modules=["v_proj"], lora_dropout=0.5, init_lora_weights=False
        )
        model = peft.get_peft_model(model, config)
        liger_ops.patch(model, compile=True)
        steps.append(step(model, batch("padded", device)))
    assert_same(*steps)


@cpu_only
def test_a_checkpoint_inside_the_graph_saves_only_the_inputs_of_a_layer(without_inductor):
    def saved_widths(model):
        widths = set()  # A batch has 24 tokens.
        pack = lambda x: widths.add(x.numel() / 24) or x  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            model(**batch("packed")).loss.backward()
        return widths

    _, patched = compiled_pair("llama", intermediate_size=72)
    assert 72 in saved_widths(patched)
    patched.gradient_checkpointing_enable()
    assert 72 not in saved_widths(patched)
    assert graphs() == 2  # A checkpoint round the first graph would not have needed another.
    liger_ops.unpatch(patched)
    assert 72 not in saved_widths(patched)


@cpu_only
@pytest.mark.parametrize("breaks", [False, True])
def test_a_loss_on_what_a_checkpointed_layer_lets_out(breaks, without_inductor):
    seen, steps = [], []

    def keep(module, args, result):
        if breaks:
            torch._dynamo.graph_break()
        seen.append(result)

    for model in compiled_pair("llama", num_hidden_layers=1):
        model.gradient_checkpointing_enable()
        model.model.layers[0].self_attn.v_proj.register_forward_hook(keep)
        seen.clear()
        loss = model(**batch("packed")).loss + seen[0].sin().mean()
        loss.backward()
        gradients = {name: p.grad for name, p in model.named_parameters()}
        steps.append(Step(None, {"loss": loss.detach(), **gradients}, set()))
    assert_same(*steps[::-1])
    assert graphs() == 1 if not breaks else counters["stats"]["unique_graphs"] > 1


@cpu_only
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_compiled_and_unpatch_undoes_it(duplicate, without_inductor):
    stock, patched = compiled_pair("llama")
    copied, inputs = duplicate(patched), batch("padded")
    liger_ops.unpatch(patched)
    assert [type(m) for m in patched.modules()] == [type(m) for m in stock.modules()]
    assert_same(step(patched, inputs), step(stock, inputs))
    assert graphs() == 0
    assert_same(step(copied, inputs), step(stock, inputs))
    assert graphs() == 1


@cpu_only
def test_a_hook_in_one_layer_is_obeyed_whenever_it_comes(without_inductor):
    models = compiled_pair("llama")
    step(models[1], batch("packed"))
    for model in models:
        model.model.layers[1].mlp.register_forward_hook(lambda module, args, y: y * 0.5)
    assert_same(*(step(model, batch("packed")) for model in models[::-1]))


@cpu_only
def test_a_cache_runs_uncompiled(without_inductor):
    stock, patched = compiled_pair("llama")
    with pytest.warns(UserWarning, match="use_cache=False"):
        assert patched(**batch(), use_cache=True).past_key_values.get_seq_length() == 12
    ids = batch()["input_ids"]
    assert torch.equal(*(m.eval().generate(ids, max_new_tokens=3) for m in (patched, stock)))
    assert graphs() == 0


@cpu_only
def test_experts_and_their_balancing_loss(without_inductor):
    stock, patched = compiled_pair("mixtral", experts_implementation="batched_mm")
    assert_same(*(step(model, batch("padded")) for model in (patched, stock)))


@cpu_only
@pytest.mark.parametrize("checkpoints", [False, True])
def test_inside_torch_compile_the_layers_join_its_graph(checkpoints):
    stock, patched = compiled_pair("llama", num_hidden_layers=2 - checkpoints)
    inputs = batch("padded")
    if checkpoints:
        checkpoint_for_one_graph(patched)
        inputs["use_cache"] = False
    loss = torch.compile(patched, backend="eager", fullgraph=True)(**inputs).loss
    torch.testing.assert_close(loss, stock(**inputs).loss)
    assert graphs() == 1


@cpu_only
def test_a_model_without_layers_is_reported():
    report = liger_ops.patch(torch.nn.Sequential(torch.nn.LayerNorm(4)), compile=True)
    assert kinds(report.left) == {"compile"}
