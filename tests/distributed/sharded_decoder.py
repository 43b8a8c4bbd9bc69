"""A small decoder, written once for the ops and for the eager formulas, and ways to shard it."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

import liger_ops
from tests.distributed.sharded_checks import as_dtensor, assert_close, device_type
from tests.support.op_table import formulas

VOCABULARY, WIDTH, HEAD_SIZE, BATCH, SEQ = 37, 32, 8, 4, 6


def _weight(*shape):
    return nn.Parameter(torch.randn(shape) / shape[-1] ** 0.5 + (len(shape) == 1))


def _placed(x, placement):
    return x.redistribute(placements=[placement]) if isinstance(x, DTensor) else x


def _attend(q, k, v):
    if not isinstance(q, DTensor):
        # Written out, so that every device lays its results out alike.
        scores = q @ k.mT / HEAD_SIZE**0.5 + q.new_full((SEQ, SEQ), -torch.inf).triu(1)
        return scores.softmax(-1) @ v
    local = _attend(q.to_local(), k.to_local(), v.to_local())
    return DTensor.from_local(local, q.device_mesh, q.placements)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp_norm = _weight(WIDTH), _weight(WIDTH)
        self.q_norm, self.k_norm = _weight(HEAD_SIZE), _weight(HEAD_SIZE)
        self.q, self.k, self.v, self.o = (_weight(WIDTH, WIDTH) for _ in range(4))
        self.gate, self.up, self.down = _weight(48, WIDTH), _weight(48, WIDTH), _weight(WIDTH, 48)

    def forward(self, x, cos, sin, stock):
        ops = formulas if stock else liger_ops
        h = _placed(ops.rms_norm(x, self.norm), Replicate())
        q, k, v = (
            F.linear(h, weight).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
            for weight in (self.q, self.k, self.v)
        )
        q, k = ops.qk_norm_rope(q, k, self.q_norm, self.k_norm, cos, sin)
        h = F.linear(_attend(q, k, v).transpose(1, 2).flatten(2), self.o)
        h, x = ops.fused_add_rms_norm(_placed(h, Shard(1)), x, self.mlp_norm)
        h = _placed(h, Replicate())
        h = F.linear(ops.swiglu(F.linear(h, self.gate), F.linear(h, self.up)), self.down)
        return x + _placed(h, Shard(1))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = _weight(VOCABULARY, WIDTH), _weight(VOCABULARY, WIDTH)
        self.block, self.norm = Block(), _weight(WIDTH)
        angles = torch.randn(SEQ, HEAD_SIZE)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, tokens, labels, stock=False):
        """The sum of the tokens' losses."""
        ops = formulas if stock else liger_ops
        x = _placed(ops.embedding(self.table, tokens), Shard(1))
        x = ops.rms_norm(self.block(x, self.cos, self.sin, stock), self.norm)
        loss = ops.fused_linear_cross_entropy(
            x, self.head, labels, reduction="sum", label_smoothing=0.1
        )
        return loss.full_tensor() if isinstance(loss, DTensor) else loss


def tensor_parallel(model, mesh):
    """Megatron's layout, with the residual stream sharded by sequence and the head by class."""
    dims = {**dict.fromkeys(("q", "k", "v", "gate", "up", "head"), 0), "o": 1, "down": 1}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            placement = Shard(dims[name]) if name in dims else Replicate()
            setattr(module, name, nn.Parameter(as_dtensor(weight, mesh, [placement])))


def batch():
    """Tokens, and labels of which the first rank keeps fewer."""
    tokens = torch.randint(VOCABULARY, (BATCH, SEQ)).to(device_type())
    labels = tokens.clone()
    labels[0, :4] = -100
    return tokens, labels


def assert_trains_alike(model, loss_of, twin, twin_loss_of, data=None, watch=None):
    """Asserts that two steps of SGD give `model` the losses and gradients of its unsharded `twin`.

    `loss_of(tokens, labels)` is a sum over tokens. The ranks of the mesh `data` share out the
    batch, and the model's second step runs inside the context manager `watch`.
    """
    ranks, rank = (1, 0) if data is None else (data.size(), data.get_local_rank())
    for step in range(2):
        tokens, labels = batch()
        kept = (labels != -100).sum()
        expected = twin_loss_of(tokens, labels) / kept
        expected.backward()
        with watch if step and watch else torch.enable_grad():
            # Data parallelism averages the gradients.
            loss = loss_of(tokens.chunk(ranks)[rank], labels.chunk(ranks)[rank]) / kept * ranks
            loss.backward()
        loss = loss.detach() / ranks
        if data is not None:
            dist.all_reduce(loss, group=data.get_group())
        assert_close(loss, expected.detach(), "loss", 1e-5)
        theirs = dict(twin.named_parameters())
        assert theirs.keys() == dict(model.named_parameters()).keys()
        for name, weight in model.named_parameters():
            if theirs[name].grad is None:
                assert weight.grad is None, name
            else:
                assert_close(weight.grad, theirs[name].grad, f"step {step}, {name}", 1e-4)
        for trained in (model, twin):
            torch.optim.SGD(trained.parameters(), lr=0.1, foreach=False).step()
            trained.zero_grad()


def decoder_and_twin():
    """The model, a copy, and the copy's loss by the eager formulas."""
    model = Decoder().to(device_type())
    twin = copy.deepcopy(model)
    return model, twin, lambda *batch: twin(*batch, stock=True)
