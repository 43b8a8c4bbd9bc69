"""`quick` and `slow` choose tests by name, so renaming one must not move it unnoticed."""

from tests.support.markers import ENTRIES


def test_each_entry_selects_a_test(used_marker_entries):
    assert used_marker_entries == ENTRIES
