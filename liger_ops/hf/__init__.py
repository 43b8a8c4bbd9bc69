"""Patches Hugging Face models, one instance at a time. Nothing here needs transformers to import."""

from .patching import patch, unpatch
from .report import PatchReport

__all__ = ["PatchReport", "patch", "unpatch"]
