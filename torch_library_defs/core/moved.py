"""Keeps the import paths of earlier releases working after a module has moved."""

import importlib
import sys
from collections.abc import Mapping


def keep_old_paths(package: str, moves: Mapping[str, str]) -> None:
    """Makes each old path another name of the module at the new one. Both are within `package`."""
    for old, new in moves.items():
        module = sys.modules[f"{package}.{old}"] = importlib.import_module(f"{package}.{new}")
        parent, _, name = f"{package}.{old}".rpartition(".")
        setattr(importlib.import_module(parent), name, module)
