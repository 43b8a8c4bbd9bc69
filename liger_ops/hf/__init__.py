"""Patches Hugging Face models, one instance at a time. It imports transformers lazily.

Imports go one way: `verification` and `trainers` -> `patching` -> `rules` -> `engine`.
"""

from torch_library_defs.core.moved import keep_old_paths

from .patching import patch, unpatch
from .report import PatchReport
from .trainers.patching import patch_trainer, unpatch_trainer
from .verification.result import Verification
from .verification.verify import verify

__all__ = [
    "PatchReport",
    "Verification",
    "patch",
    "patch_trainer",
    "unpatch",
    "unpatch_trainer",
    "verify",
]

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
