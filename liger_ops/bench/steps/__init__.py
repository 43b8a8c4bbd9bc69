"""Whole training steps of Hugging Face models. Only the workers import transformers."""

from . import report
from .models import MODELS, Model
from .runner import run_tasks
from .tasks import Settings, Task, Variant, default_tasks, patched, with_max_autotune
from .worker import Training

__all__ = [
    "MODELS",
    "Model",
    "Settings",
    "Task",
    "Training",
    "Variant",
    "default_tasks",
    "patched",
    "report",
    "run_tasks",
    "with_max_autotune",
]
