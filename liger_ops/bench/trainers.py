"""The `trainers` suite: TRL's trainers with their defaults, before and after `patch_trainer`."""

import gc
import random
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import liger_ops
from liger_ops.bench.finetune.workloads import conversation_length
from liger_ops.bench.probe import Probe, pooled_bytes, synchronize
from liger_ops.bench.results import OURS, Record, Rows, describe
from liger_ops.bench.steps.models import MODELS, Model

STOCK = "stock"
# The options of `patch_trainer`, or None to do without.
SETUPS: dict[str, dict[str, Any] | None] = {
    STOCK: None,
    OURS: {},
    f"{OURS}, compile=True": {"compile": True},
}
_BATCH = 8  # TRL's default
# The first steps make the optimizer's state, and may compile.
_UNTIMED_STEPS = 4


class Job(NamedTuple):
    method: str
    model: Model = MODELS["Llama-3.2-1B"]
    steps: int = 24
    longest: int = 2048


JOBS = (Job("SFT"), Job("DPO", steps=14))


def _tokenizer(vocabulary: int) -> Any:
    """Each token's text is its number."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(token): token for token in range(vocabulary)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    # A special token is found inside other words, so these must be parts of no number.
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.add_special_tokens({"pad_token": "<pad>", "eos_token": "<eos>"})
    return tokenizer


def _conversations(job: Job, words: int) -> Iterator[dict[str, str]]:
    """The chat lengths of the `finetune` suite. A rejected answer has a length of its own."""
    generator = random.Random(0)

    def text(length: int) -> str:
        return "".join(f" {word}" for word in generator.choices(range(words), k=max(length, 1)))

    for _ in range(job.steps * _BATCH):
        length = conversation_length(generator, job.longest) - 1  # The trainer adds an end token.
        prompt = max(int(length * generator.uniform(0.2, 0.6)), 1)
        if job.method == "SFT":
            yield {"prompt": text(prompt), "completion": text(length - prompt)}
        else:
            other = int(conversation_length(generator, job.longest) * generator.uniform(0.4, 0.8))
            rejected = text(min(other, job.longest - 1 - prompt))
            yield {"prompt": text(prompt), "chosen": text(length - prompt), "rejected": rejected}


def _trainer(job: Job, device: torch.device, folder: str) -> Any:
    import datasets
    import trl

    datasets.disable_progress_bars()
    words = job.model.config["vocab_size"] - 2
    # Besides the length, these change only what is printed and saved.
    settings = getattr(trl, f"{job.method}Config")(
        folder,
        max_length=job.longest,
        max_steps=job.steps,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=device.type == "cpu",
    )
    reference = {"ref_model": job.model.build(device)} if job.method == "DPO" else {}
    trainer = getattr(trl, f"{job.method}Trainer")(
        model=job.model.build(device),
        args=settings,
        train_dataset=datasets.Dataset.from_list(list(_conversations(job, words))),
        processing_class=_tokenizer(words),
        **reference,
    )
    trainer.remove_callback(type(trainer.callback_handler.callbacks[-1]))  # It prints the logs.
    return trainer


def _time(trainer: Any, probe: Probe) -> Record:
    """Trains twice on the same batches. The second time, no shape is new."""
    from transformers import TrainerCallback

    marks: list[tuple[float, int]] = []

    class Stopwatch(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            if state.global_step in (_UNTIMED_STEPS, state.max_steps):
                synchronize(probe.device)
                marks.append((time.perf_counter(), trainer._total_train_tokens))

    trainer.add_callback(Stopwatch())
    loss = trainer.train().training_loss
    held = torch.cuda.memory_allocated()
    peak = probe.peak_bytes(trainer.train) + held + pooled_bytes(probe.device)
    first, second = (
        (tokens - before) / (end - start)
        for (start, before), (end, tokens) in (marks[:2], marks[2:])
    )
    return {"tokens_per_s": second, "first_tokens_per_s": first, "peak_bytes": peak, "loss": loss}


def measure(probe: Probe) -> Iterator[Record]:
    for job in JOBS:
        timings: Record = {}
        for name, options in SETUPS.items():
            try:
                with tempfile.TemporaryDirectory() as folder:
                    trainer = _trainer(job, probe.device, folder)
                    if options is not None:
                        liger_ops.patch_trainer(trainer, **options)
                    timings[name] = _time(trainer, probe)
            except Exception as error:
                timings[name] = {"failed": describe(error)}
            trainer = None
            gc.collect()
            torch.cuda.empty_cache()
        yield {"op": f"{job.method}Trainer", "case": job.model.name, "implementations": timings}


def rows(cases: list[Record]) -> Rows:
    table = [["Trainer", "Set-up", "tokens/s", "÷ stock", "first pass", "peak GiB", "mean loss"]]
    for case in cases:
        stock = case["implementations"].get(STOCK, {}).get("tokens_per_s")
        for name, timing in case["implementations"].items():
            figures = ["failed", *["-"] * 4]
            if "failed" not in timing:
                figures = [
                    f"{timing['tokens_per_s']:,.0f}",
                    f"{timing['tokens_per_s'] / stock:.2f}" if stock else "-",
                    f"{timing['first_tokens_per_s']:,.0f}",
                    f"{timing['peak_bytes'] / 2**30:.1f}",
                    f"{timing['loss']:.4f}",
                ]
            table.append([f"{case['op']}, {case['case']}", name, *figures])
    return table
