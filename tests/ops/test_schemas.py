"""Exported programs name ops, inner and backward ones included, so every schema is pinned."""

from pathlib import Path

import pytest
import torch

from tests.support.op_table import OPS

# Each public op's record pins its schemas. These two serve `patch`, and belong to no public op.
WITHOUT_A_RECORD = [
    "liger::find_runs(Tensor values) -> (Tensor, Tensor)",
    "liger::true_indices(Tensor flags, SymInt at_least) -> Tensor",
]
# The schemas of the first release. This file never changes.
RELEASED = Path(__file__).with_name("released_schemas.txt").read_text().splitlines()


def registered_schemas():
    """Every schema in the namespace by its name, as torch's dispatcher has it."""
    schemas = torch._C._jit_get_all_schemas()
    ours = [schema for schema in schemas if schema.name.startswith("liger::")]
    assert not any(schema.overload_name for schema in ours)
    return {schema.name: schema for schema in ours}


def test_the_registered_schemas_are_the_pinned_ones():
    pinned = {str(schema) for op in OPS for schema in op.pinned_schemas}
    assert set(map(str, registered_schemas().values())) == {*pinned, *WITHOUT_A_RECORD}


def test_no_released_schema_has_left_the_list():
    assert len(set(RELEASED)) == 34


@pytest.mark.parametrize("text", RELEASED, ids=lambda text: text.partition("(")[0])
def test_calls_of_a_released_schema_still_fit(text):
    """An op may only gain arguments at its end, with defaults."""
    released = torch._C.parse_schema(text)
    current = registered_schemas()[released.name]
    arguments, _, results = text.partition(") -> ")
    current_arguments, _, current_results = str(current).partition(") -> ")
    assert f"{current_arguments}, ".startswith(f"{arguments}, ")
    assert all(added.has_default_value() for added in current.arguments[len(released.arguments) :])
    assert current_results == results
