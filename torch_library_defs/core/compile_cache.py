"""Keeps torch.compile's on-disk caches from outliving the definitions that they were traced from.

The caches key on an op's name, not on its autograd formula, its composite body or its sharding
rule, so after an upgrade they would go on serving the old gradient.
"""

import hashlib
from collections.abc import Iterator
from importlib import resources
from typing import Any

import torch

_tags: list[str] = []


def _source_files(folder: Any) -> Iterator[Any]:
    """The Python files of a folder and of all its subfolders, in a fixed order."""
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir() and entry.name != "__pycache__":
            yield from _source_files(entry)
        elif entry.name.endswith((".py", ".pyc")):
            yield entry


def track(package: str, folder: str = "") -> None:
    """Makes the code of a package, or of a folder in it, part of the caches' keys."""
    digest = hashlib.sha256()
    for file in _source_files(resources.files(package) / folder):
        digest.update(file.name.encode() + file.read_bytes())
    _tags.append(f"+liger-{digest.hexdigest()[:16]}")
    apply_tags()


def apply_tags() -> None:
    """Runs again whenever an op is traced, since the user may have replaced the setting."""
    for tag in _tags:
        add_tag(tag)


def add_tag(tag: str) -> None:
    # The setting is shared with the user and with other libraries, so it is only appended to.
    if tag not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += tag
