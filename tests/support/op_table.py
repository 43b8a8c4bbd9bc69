"""Every record in `support.records`, and the way to run a test over them."""

import importlib
import pkgutil
from types import SimpleNamespace

import pytest

from tests.support import records
from tests.support.records.record import OpRecord


def _find_records():
    for module in pkgutil.iter_modules(records.__path__):
        family = importlib.import_module(f"{records.__name__}.{module.name}")
        for value in vars(family).values():
            if isinstance(value, OpRecord) and value.family == module.name:
                yield value


OP = {op.name: op for op in _find_records()}
OPS = tuple(op for op in OP.values() if not op.inner)
# For tests whose setup costs too much to repeat for each op. The small families share a group.
_LARGE_FAMILIES = ("norms", "rotary", "losses", "token_losses")
GROUPS = {name: [op for op in OPS if op.family == name] for name in _LARGE_FAMILIES}
GROUPS["others"] = [op for op in OPS if op.family not in GROUPS]
# The eager formulas under the names of their ops, so that this can stand in for `liger_ops`.
formulas = SimpleNamespace(**{op.name: op.formula for op in OPS})


def each_op(*names, where=lambda op: True):
    """Parametrizes `op` over the named records, or the public ones, that satisfy `where`."""
    chosen = [op for op in [OP[name] for name in names] or OPS if where(op)]
    return pytest.mark.parametrize("op", chosen, ids=lambda op: op.name)
