"""The record of every op, from all the families."""

from liger_ops.bench.single_ops import families
from liger_ops.bench.single_ops.record import Op

OPS: dict[str, Op] = {name: op for family in families.modules() for name, op in family.OPS.items()}
