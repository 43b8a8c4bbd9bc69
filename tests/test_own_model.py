"""examples/own_model.py: every way takes the plain model's step, and its command runs."""

import pytest
import torch

import liger_ops
from examples import own_model
from tests.support.doc_samples import documented

# FlexAttention needs more tokens than one block, and the GPU's attention a usual head size.
SIZES = own_model.TINY._replace(width=256, layers=2, tokens=320, longest=100)


def step(way, device):
    torch.compiler.reset()
    model = own_model.build(way, SIZES, device, torch.float32)
    model.compile(fullgraph=True, backend="aot_eager" if device.type == "cpu" else "inductor")
    torch.manual_seed(1)
    with liger_ops.use_reference(device.type == "cpu"):
        loss = model(*own_model.inputs_of(way, own_model.random_batch(SIZES, device)))
        loss.backward()
    return {"loss": loss, **{name: weight.grad for name, weight in model.named_parameters()}}


def test_every_way_gives_the_plain_loss_and_gradients(device):
    expected = step("plain", device)
    for way in ("patched", "ops"):
        actual = step(way, device)
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            atol = 2e-4 * value.abs().max().item()
            torch.testing.assert_close(actual[name], value, rtol=0, atol=atol, msg=f"{way}: {name}")


def test_patch_finds_every_part_but_attention():
    report = liger_ops.patch(own_model.Llama(own_model.TINY))
    kinds = {entry.kind for entry in report.replaced}
    assert kinds == {"embeddings", "norms", "rotary", "gated", "loss_head"} and not report.left


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU it compiles a full-size model")
def test_the_command_prints_one_loss_for_all_ways(capsys):
    with liger_ops.use_reference():
        arguments = documented("python examples/own_model.py")[2:]
        own_model.main([*arguments, "--steps", "1", "--backend", "eager"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert tuple(row[0] for row in rows) == own_model.WAYS
    assert [float(row[-1]) for row in rows] == pytest.approx([float(rows[0][-1])] * 3, abs=2e-4)
