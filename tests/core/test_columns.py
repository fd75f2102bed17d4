"""Compares the NumPy key numbering and tree operations with plain Python."""

import random

import numpy as np
import pytest

from kvaudit.core.columns import NONE, at_or_below, below, subtree_sums, tops
from kvaudit.core.numbering import Numbering


def words(values):
    return np.array(values, np.uint64).reshape(-1, 3)


@pytest.mark.parametrize("batches", [(0, 1, 5), (700, 700, 3000), (70_000, 10)])
def test_values_are_numbered_in_the_order_met(batches):
    rng = random.Random(0)

    def draw(count):
        # Many values differ in one word only.
        return [tuple(rng.randrange(40) << shift for shift in (58, 0, 20)) for _ in range(count)]

    numbering, expected = Numbering(3), {}
    for values in map(draw, batches):
        numbers = [expected.setdefault(value, len(expected)) for value in values]
        assert numbering.number(words(values)).tolist() == numbers
        asked = draw(200)
        assert numbering.find(words(asked)).tolist() == [expected.get(v, NONE) for v in asked]
    assert list(map(tuple, numbering.values.tolist())) == list(expected)


def ancestors(parent, row):
    found = set()
    while (row := parent[row]) >= 0 and row not in found:
        found.add(row)
    return found


@pytest.mark.parametrize("seed", range(5))
def test_descendants_are_found_in_any_order_of_rows_and_despite_cycles(seed):
    rng = random.Random(seed)
    for _ in range(100):
        rows = range(rng.randrange(40))
        parent = [rng.choice([row - 1, row - 1, rng.randrange(-2, len(rows))]) for row in rows]
        marked = {row for row in rows if rng.random() < 0.1}
        columns = np.array(parent, np.int32), np.array([row in marked for row in rows], np.bool_)
        expected = [bool(ancestors(parent, row) & marked) for row in rows]
        assert below(*columns).tolist() == expected
        assert at_or_below(*columns).tolist() == [expected[r] or r in marked for r in rows]


def test_a_mark_reaches_the_end_of_a_long_chain_that_is_stored_backwards():
    parent = np.append(np.arange(1, 1025, dtype=np.int32), np.int32(NONE))
    assert at_or_below(parent, parent == NONE).all()


@pytest.mark.parametrize("distance", [1, 3, 200])
def test_tops_and_sums_are_those_of_a_walk(distance):
    rng = random.Random(distance)
    parent = np.array([max(row - rng.randint(1, distance), -1) for row in range(200)], np.int32)
    expected_tops, expected_sums = [], [0] * len(parent)
    for row in range(len(parent)):
        at = row
        while at >= 0:
            expected_sums[at] += row
            top, at = at, parent[at]
        expected_tops.append(top)
    assert tops(parent).tolist() == expected_tops
    assert subtree_sums(parent, np.arange(len(parent))).tolist() == expected_sums
