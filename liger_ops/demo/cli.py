"""Trains the compiled decoder and its eager twin on the same batches, and compares them."""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from liger_ops._cli import CommandError, default_device, environment, positive_int
from liger_ops.demo.model import CONTEXT, Decoder
from liger_ops.demo.text import read_text
from liger_ops.demo.twin import twin_loss
from torch_library_defs.core import torch_internals

BATCH = 16
LEARNING_RATE = 2e-3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="train on this file (default: Python's help text)"
    )
    parser.add_argument(
        "--steps", type=positive_int, default=100, metavar="N", help="steps to train (default: 100)"
    )
    parser.set_defaults(run=run)


def batches(text: Tensor, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    windows = text.unfold(0, CONTEXT + 1, 1)
    while True:
        batch = windows[torch.randint(len(windows), (BATCH,), generator=generator)].to(device)
        yield batch[:, :-1].long(), batch[:, 1:].long()


def count_graph_breaks(function: Callable[..., Tensor], *args: Tensor) -> int:
    """Trace with breaks allowed: under `fullgraph=True` the count could only ever be 0."""
    before = sum(torch_internals.graph_breaks().values())
    torch.compile(function, backend="eager")(*args)
    return sum(torch_internals.graph_breaks().values()) - before


def _update(optimizer: torch.optim.Optimizer, loss: Tensor) -> float:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def run(args: argparse.Namespace) -> int:
    started = time.perf_counter()
    text = read_text(args.text)
    device = default_device()
    if device.type == "cpu":
        if not torch_internals.has_cpp_compiler():
            raise CommandError(
                "on a CPU, torch.compile needs a C++ compiler; install g++ or clang++, or set CXX"
            )
        # On tensors this small threads gain little, and on a busy machine they cost minutes.
        torch.set_num_threads(1)
    # TF32 stays off, so that the model and its twin can be compared closely.
    warnings.filterwarnings("ignore", message="TensorFloat32 tensor cores")

    torch.manual_seed(0)
    model = Decoder().to(device)
    twin = {name: value.clone() for name, value in model.state_dict().items()}
    twin_parameters = [twin[name].requires_grad_() for name, _ in model.named_parameters()]
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    twin_optimizer = torch.optim.AdamW(twin_parameters, LEARNING_RATE)
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"Training {size:,} parameters on {len(text):,} bytes of {args.text or 'Python help'}.")
    print("Compiling with torch.compile(fullgraph=True) ...", flush=True)

    data = batches(text, device)
    graph_breaks = count_graph_breaks(model, *next(data))
    compiled = torch.compile(model, fullgraph=True)
    losses, twin_losses = [], []
    for step in range(1, args.steps + 1):
        batch = next(data)
        losses.append(_update(optimizer, compiled(*batch)))
        twin_losses.append(_update(twin_optimizer, twin_loss(twin, *batch)))
        if step in (1, args.steps) or step % max(1, args.steps // 10) == 0:
            print(
                f"step {step:>5}/{args.steps}  loss {losses[-1]:.4f}  twin {twin_losses[-1]:.4f}",
                flush=True,
            )

    # Tensor.max, unlike the builtin, returns NaN if any value is NaN.
    distance = (torch.tensor(losses) - torch.tensor(twin_losses)).abs().max().item()
    where = environment(device)
    print()
    print(f"device          {where['device']}")
    print(f"implementation  {where['implementation']}")
    print(f"graph breaks    {graph_breaks}")
    print(f"loss            {losses[0]:.4f} -> {losses[-1]:.4f} nats per byte")
    print(f"twin distance   {distance:.1e} (largest gap in loss from eager PyTorch at any step)")
    print(f"time            {time.perf_counter() - started:.0f} s")
    return 0
