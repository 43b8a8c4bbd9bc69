"""The text that the demo and the examples train on."""

import random
import re
from pathlib import Path

import torch
from torch import Tensor

from liger_ops._cli import CommandError
from liger_ops.demo.model import CONTEXT

MAX_TEXT_BYTES = 2**26


def read_text(path: Path | None) -> Tensor:
    """The first bytes of the file. Without a path, those of Python's help text."""
    if path is None:
        try:
            from pydoc_data.topics import topics
        except ImportError:
            raise CommandError("this Python ships no help text; pass --text FILE") from None
        data = "\n".join(topics.values()).encode()
    else:
        try:
            with path.open("rb") as file:
                data = file.read(MAX_TEXT_BYTES)
        except OSError as error:
            raise CommandError(f"cannot read {path}: {error.strerror}") from None
    if len(data) <= CONTEXT:
        raise CommandError(f"{path} has {len(data)} bytes; at least {CONTEXT + 1} are needed")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def read_passages(path: Path | None) -> list[str]:
    """The same text in shuffled pieces of one to eight paragraphs, so that lengths are uneven."""
    try:
        text = bytes(read_text(path).tolist()).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CommandError(f"{path} is not UTF-8 text: {error}") from None
    lines = "\n".join(text.splitlines())
    paragraphs = [part for part in re.split(r"\n\s*\n", lines) if part.strip()]
    generator, passages, start = random.Random(0), [], 0
    while start < len(paragraphs):
        end = start + generator.randint(1, 8)
        passages.append("\n\n".join(paragraphs[start:end]))
        start = end
    if len(passages) < 2:
        raise CommandError(f"{path} has too few paragraphs; part them with blank lines")
    generator.shuffle(passages)
    return passages
