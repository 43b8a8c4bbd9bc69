"""Trains a small Llama on padded batches, stock and patched, and compares the losses.

python examples/loss_curve.py --compile --plot loss_curve.png

Needs transformers and matplotlib, and peft for --lora. The text is read as bytes, so nothing is
downloaded.
"""

import argparse
import copy
import random
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    ByT5Tokenizer,
    DataCollatorForLanguageModeling,
    LlamaConfig,
    get_cosine_schedule_with_warmup,
)

import liger_ops
from liger_ops._cli import CommandError, default_device, environment, positive_int
from liger_ops.demo.text import read_passages

LEARNING_RATE = 1e-3
BATCH, LONGEST = 8, 1024


def build(layers: int, device: torch.device) -> nn.Module:
    config = LlamaConfig(
        vocab_size=384,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).train()


def with_lora(model: nn.Module) -> nn.Module:
    import peft

    return peft.get_peft_model(
        model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    )


def padded_batches(
    passages: list[str], steps: int, device: torch.device
) -> list[dict[str, Tensor]]:
    tokenizer, generator = ByT5Tokenizer(), random.Random(0)
    rows = [tokenizer(text, truncation=True, max_length=LONGEST) for text in passages]
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return [dict(collate(generator.choices(rows, k=BATCH)).to(device)) for _ in range(steps)]


def train(model: nn.Module, batches: list[dict[str, Tensor]], autocast: bool) -> Tensor:
    """The loss at each step."""
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95))
    # Without warm-up and clipping, loss spikes turn any rounding difference into another curve.
    schedule = get_cosine_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    losses = []
    for batch in batches:
        with torch.autocast(batch["input_ids"].device.type, torch.bfloat16, enabled=autocast):
            loss = model(**batch).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).float().cpu()


def draw(stock: Tensor, patched: Tensor, label: str, title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    curves, gap = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    steps = range(1, len(stock) + 1)
    curves.plot(steps, stock.tolist(), color="#999999", linewidth=3, label="stock, eager")
    curves.plot(steps, patched.tolist(), color="#0072b2", linewidth=1, label=label)
    curves.set_ylabel("Loss, nats per byte")
    curves.set_title(title, loc="left")
    curves.legend(frameon=False)
    gap.axhline(0, color="#999999", linewidth=0.8)
    gap.plot(steps, (patched - stock).tolist(), color="#0072b2", linewidth=1)
    gap.set(xlabel="AdamW step", ylabel="Patched − stock")
    for axes in (curves, gap):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, format="png", dpi=120)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="train on this file (default: Python's help)")
    parser.add_argument("--steps", type=positive_int, default=200, help="default: 200")
    parser.add_argument("--layers", type=positive_int, default=4, help="default: 4")
    parser.add_argument("--compile", action="store_true", help="patch with compile=True")
    parser.add_argument("--lora", action="store_true", help="train fp32 adapters, under autocast")
    parser.add_argument(
        "--plot", type=Path, default=Path("loss_curve.png"), help="default: loss_curve.png"
    )
    args = parser.parse_args(argv)
    if not args.plot.parent.is_dir():
        parser.error(f"{args.plot.parent} is not a directory")
    try:
        passages = read_passages(args.text)
    except CommandError as error:
        parser.error(str(error))

    device = default_device()
    stock_model = build(args.layers, device)
    stock_model = with_lora(stock_model) if args.lora else stock_model
    model = copy.deepcopy(stock_model)
    print(
        liger_ops.patch(model, strict=True, unpad=True, lora=True, compile=args.compile), flush=True
    )
    batches = padded_batches(passages, args.steps, device)
    stock, patched = (train(each, batches, args.lora) for each in (stock_model, model))

    label = "patched, compiled" if args.compile else "patched, eager"
    gaps = (patched - stock).abs()
    print(f"{'stock, eager':<19}{stock[0]:.4f} -> {stock[-1]:.4f} nats per byte")
    print(f"{label:<19}{patched[0]:.4f} -> {patched[-1]:.4f}")
    print(f"{'largest gap':<19}{gaps.max():.4f} at step {int(gaps.argmax()) + 1}")
    print(f"{'final gap':<19}{gaps[-1]:.4f}")
    where = environment(device)["device"]
    what = "LoRA on a Llama" if args.lora else "A Llama"
    title = f"{what} of {args.layers} layers in bf16, on padded batches; {where}"
    draw(stock, patched, label, title, args.plot)
    print(f"{'plot':<19}{args.plot}")


if __name__ == "__main__":
    main()
