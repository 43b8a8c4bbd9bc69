"""Fine-tunes through transformers.Trainer on padded batches, stock and then patched.

python examples/finetune.py --compile

Needs transformers and accelerate. By default nothing is downloaded: the model has random weights
and reads bytes. On a GPU it has the shape of Llama-3.2-1B, and without one it is tiny.
"""

import argparse
import gc
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

import liger_ops
from liger_ops._cli import CommandError, default_device, positive_int
from liger_ops.bench.steps import MODELS
from liger_ops.demo.text import read_passages

DEVICE = default_device()
ON_GPU = DEVICE.type == "cuda"
TINY = {
    "vocab_size": 384,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}


class Meter(transformers.TrainerCallback):
    """Times all but the first fifth of the steps, in which kernels and layers are compiled."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in (max(args.max_steps // 5, 1), args.max_steps):
            torch.get_device_module(DEVICE).synchronize()
            now, tokens = time.perf_counter(), int(state.num_input_tokens_seen)
            if state.global_step < args.max_steps:
                self.start_time, self.start_tokens = now, tokens
            else:
                self.tokens_per_second = (tokens - self.start_tokens) / (now - self.start_time)


def load_model(name: str | None) -> Any:
    if name is not None:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    llama = MODELS["Llama-3.2-1B"]
    return (llama if ON_GPU else replace(llama, config=llama.config | TINY)).build(DEVICE)


def load_tokenizer(name: str | None) -> Any:
    if name is None:
        return transformers.ByT5Tokenizer()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def train(model: Any, tokenizer: Any, rows: list[Any], steps: int) -> str:
    """Returns the speed, the peak memory and the mean loss, formatted as a row of the table."""
    meter = Meter()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=8,
            learning_rate=2e-5,
            include_num_input_tokens_seen="non_padding",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = transformers.Trainer(model, arguments, collator, rows, callbacks=[meter])
        trainer.remove_callback(transformers.PrinterCallback)
        loss = trainer.train().training_loss
    peak = f"{torch.cuda.max_memory_allocated() / 2**30:.1f}" if ON_GPU else "-"
    return f"{meter.tokens_per_second:>10,.0f}{peak:>10}{loss:>11.4f}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="the name or folder of a pretrained model")
    parser.add_argument("--text", type=Path, help="train on this file (default: Python's help)")
    parser.add_argument("--steps", type=positive_int, default=50, help="default: 50")
    parser.add_argument("--compile", action="store_true", help="patch with compile=True")
    args = parser.parse_args(argv)
    if args.steps < 2:
        parser.error("--steps must be at least 2, since the first is not timed")
    try:
        passages, tokenizer = read_passages(args.text), load_tokenizer(args.model)
    except (CommandError, OSError) as error:
        parser.error(str(error))

    lines = [f"{'':<9}{'tokens/s':>10}{'peak GiB':>10}{'mean loss':>11}"]
    for name in ("stock", "patched"):
        model = load_model(args.model)
        longest = min(getattr(model.config, "max_position_embeddings", 2048), 2048)
        rows = [dict(tokenizer(text, truncation=True, max_length=longest)) for text in passages]
        if name == "patched":
            print(liger_ops.patch(model, compile=args.compile), flush=True)
        lines.append(f"{name:<9}{train(model, tokenizer, rows, args.steps)}")
        del model
        gc.collect()
    print("\n".join(lines))


if __name__ == "__main__":
    main()
