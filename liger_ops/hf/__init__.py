"""Patches Hugging Face models, one instance at a time. It imports transformers lazily.

Imports go one way: `patching` -> `rules` -> `engine`.
"""

from torch_library_defs.core.moved import keep_old_paths

from .patching import patch, unpatch
from .report import PatchReport

__all__ = ["PatchReport", "patch", "unpatch"]

keep_old_paths(
    __name__,
    {
        "attention": "rules.attention.match",
        "classes": "engine.class_swap",
        "embedding": "rules.embedding.match",
        "gated": "rules.gated.match",
        "guards": "engine.guards",
        "head": "rules.lm_head.match",
        "norms": "rules.norms.match",
        "plan": "engine.plan",
        "probe": "engine.probe",
        "rotary": "rules.rotary.match",
        "source": "engine.source",
        "unbuilt": "rules.lm_head.runtime",
    },
)
