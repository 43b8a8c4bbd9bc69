"""Keeps torch.compile's on-disk caches from outliving the definitions that they were traced from.

The caches key on an op's name, not on its autograd formula or its composite body, so after an
upgrade they would go on serving the old gradient.
"""

import hashlib
from importlib import resources

import torch


def definitions_digest() -> str:
    digest = hashlib.sha256()
    for file in sorted(resources.files(__package__).iterdir(), key=lambda file: file.name):
        if file.name.endswith((".py", ".pyc")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def tag_with_definitions() -> None:
    tag = f"+liger-{definitions_digest()}"
    # The tag is shared with the user and with other libraries, so it is only ever appended to.
    if tag not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += tag
