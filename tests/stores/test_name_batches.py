"""Sorting many names of a folder at once gives what sorting each name gives."""

import pytest

from kvaudit.core import kernel
from kvaudit.engines.vllm.engine import ENGINE
from kvaudit.stores.names import KnownLayouts, NameSorter


def name(number, rank=0):
    digits = f"{number * 0xABCDEF123457:016x}" * 4
    return f"model_0123456789ab_r{rank}/{digits[:3]}/{digits[3:5]}_g0/{digits}.bin"


NAMES = [name(number, rank=2 - number % 3) for number in range(9)]


def sorter(only=None):
    return NameSorter(ENGINE.layouts[0], KnownLayouts(ENGINE.layouts), only)


def test_entries_keep_their_order_and_their_forms():
    at_once, one_by_one = sorter(), sorter()
    assert at_once.add_entries(NAMES) == kernel.IN_USE
    assert not any(map(one_by_one.add, NAMES))
    if kernel.IN_USE:
        entries = at_once.entries()
        assert [entries.name(row) for row in range(len(entries))] == NAMES
        assert entries.forms == one_by_one.entries().forms


@pytest.mark.parametrize(
    "odd",
    [f"{name(9)}\n", f"{name(9)}\n{name(10)}", name(9).replace("/000/", "/fff/"), name(9).upper()],
)
def test_one_name_that_is_no_entry_leaves_all_to_be_sorted_one_by_one(odd):
    names = sorter()
    assert not names.add_entries([*NAMES, odd])
    assert not len(names.entries())


def test_only_is_not_skipped():
    assert not sorter(only="_r0/").add_entries(NAMES)
