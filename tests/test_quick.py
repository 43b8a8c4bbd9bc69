"""`pytest -m quick` chooses tests by name, so renaming one must not drop it unnoticed."""

from tests.support.quick import QUICK


def test_each_quick_entry_selects_a_test(used_quick_entries):
    assert used_quick_entries == set(QUICK)
