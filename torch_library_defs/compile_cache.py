"""Keeps torch.compile's on-disk caches from outliving the definitions that they were traced from.

The caches key on an op's name, not on its autograd formula, its composite body or its sharding
rule, so after an upgrade they would go on serving the old gradient.
"""

import hashlib
from importlib import resources

import torch

_tags: list[str] = []


def track(package: str, folder: str = "") -> None:
    """Makes the code of a package, or of a folder in it, part of the caches' keys."""
    digest = hashlib.sha256()
    for file in sorted((resources.files(package) / folder).iterdir(), key=lambda file: file.name):
        if file.name.endswith((".py", ".pyc")):
            digest.update(file.read_bytes())
    _tags.append(f"+liger-{digest.hexdigest()[:16]}")
    apply_tags()


def apply_tags() -> None:
    """Called again whenever an op is traced: the setting may since have been replaced."""
    for tag in _tags:
        # The setting is shared with the user and with other libraries, so it is only appended to.
        if tag not in torch.compiler.config.cache_key_tag:
            torch.compiler.config.cache_key_tag += tag
