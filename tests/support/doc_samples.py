"""The code samples and shell commands of the README and the docs."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def blocks(page):
    """The language and code of each block, padded so that its lines keep their numbers."""
    text = page.read_text(encoding="utf-8")
    return [(b[1], "\n" * text.count("\n", 0, b.start(2)) + b[2]) for b in BLOCK.finditer(text)]


def commands():
    """Every shell command, without the variables before it or the folder of its program."""
    scripts = [code for page in PAGES for language, code in blocks(page) if language == "sh"]
    found = []
    for part in re.split(r"\n|&&", "\n".join(scripts)):
        words = [w for w in shlex.split(part, comments=True) if not re.match(r"[A-Z_0-9]+=", w)]
        if words:
            found.append(shlex.join([Path(words[0]).name, *words[1:]]))
    return list(dict.fromkeys(found))


def documented(start):
    """The words of the one command that begins with `start`."""
    (command,) = (command for command in commands() if command.startswith(start))
    return shlex.split(command)
