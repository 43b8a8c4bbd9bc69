"""The ops to time. Every module here is found without being listed, and defines two tables.

`OPS` has an `Op` for each name that `--op` takes. `SUITES` has the cases that it adds to each
suite, which may be a new one.
"""

import importlib
import pkgutil
from types import ModuleType


def modules() -> list[ModuleType]:
    names = sorted(found.name for found in pkgutil.iter_modules(__path__))
    return [importlib.import_module(f"{__name__}.{name}") for name in names]
