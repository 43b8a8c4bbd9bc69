"""Fine-tuning on batches as trainers make them. Only the workers import transformers."""

from . import report
from .setups import SETUPS, Task, default_tasks
from .worker import SUITE
from .workloads import WORKLOADS, Workload

__all__ = ["SETUPS", "SUITE", "WORKLOADS", "Task", "Workload", "default_tasks", "report"]
