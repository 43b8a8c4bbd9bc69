"""The cases of each suite of single ops, from all the families."""

from liger_ops.bench.single_ops import families
from liger_ops.bench.single_ops.record import Case

DEFAULT_SUITES = ("ops", "fused", "head", "host")


def _gather() -> dict[str, list[Case]]:
    suites: dict[str, list[Case]] = {name: [] for name in DEFAULT_SUITES}
    for family in families.modules():
        for name, cases in family.SUITES.items():
            suites.setdefault(name, []).extend(cases)
    return suites


SUITES = _gather()
