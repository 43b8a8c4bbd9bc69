"""Real text in pieces of uneven length, for the examples."""

import random
import re
from pathlib import Path

from liger_ops._cli import CommandError
from liger_ops.demo.cli import read_text


def read_passages(path: Path | None) -> list[str]:
    """Runs of one to eight paragraphs, shuffled. Without a path, those of Python's help text."""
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
