"""Patches Hugging Face models, one instance at a time. It imports transformers lazily.

Imports go one way: `patching` -> `rules` -> `engine`.
"""

from .patching import patch, unpatch
from .report import PatchReport

__all__ = ["PatchReport", "patch", "unpatch"]
