import tracemalloc
from unittest.mock import patch

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from oocgbm import selection
from oocgbm.selection import RowList, RowRange, RowRule

KINDS = st.sampled_from(["range", "stepped", "list", "rule", "bitmap"])


def drawn(kind, rows, random):
    """A selection among `rows` rows, and the plain mask that it stands for."""
    mask = np.zeros(rows, bool)
    start = random.integers(rows)
    stop = random.integers(start, rows) + 1
    if kind in ("range", "stepped"):
        step = 1 if kind == "range" else random.integers(2, 40)
        mask[start:stop:step] = True
        return RowRange(start, stop, step), mask
    mask[start:stop] = random.random(stop - start) < random.choice([0.02, 0.5, 0.98])
    mask[random.integers(start, stop)] = True
    if kind == "list":
        return RowList(np.flatnonzero(mask)), mask
    rule = RowRule(lambda low, high: mask[low:high].copy(), start, stop)
    return rule if kind == "rule" else rule.compact(), mask


def assert_selects(chosen, mask, random):
    assert chosen.count == mask.sum()
    cuts = np.unique(np.r_[0, random.integers(0, len(mask), random.choice([1, 10, 100])), len(mask)])
    blocks = np.split(mask, cuts[1:-1])
    for start, block in zip(cuts.tolist(), blocks, strict=False):
        np.testing.assert_array_equal(chosen.mask(start, start + len(block)), block, strict=True)
        assert chosen.count_before(start) == mask[:start].sum()
    assert chosen.live_blocks(cuts).tolist() == [block.any() for block in blocks]


@settings(max_examples=300)
@given(KINDS, KINDS, st.integers(1, 400), st.integers(0, 10_000), st.booleans())
def test_every_kind_and_combination_matches_a_plain_mask(first_kind, second_kind, rows, seed, room_for_bitmaps):
    random = np.random.default_rng(seed)
    with patch.multiple(selection, RANGE_ROWS=24, _MOST_BITMAP_BYTES=1000 * room_for_bitmaps):
        first, mask = drawn(first_kind, rows, random)
        assert_selects(first, mask, random)
        numbers = np.flatnonzero(mask)
        np.testing.assert_array_equal(first.gather(np.arange), numbers)

        second, other_mask = drawn(second_kind, rows, random)
        assert_selects(first & second, mask & other_mask, random)

        positions, taken = drawn(second_kind, len(numbers), random)
        assert_selects(first.take(positions), np.isin(np.arange(rows), numbers[taken]), random)


def test_ranges_and_lists_of_billions_of_rows_cost_no_memory():
    billion = 10**9
    block_starts = np.arange(0, 8 * billion + 1, billion)
    tracemalloc.start()
    every_other = RowRange(3 * billion, 8 * billion).take(RowRange(billion, 4 * billion, 2))
    three = every_other.take(RowList(np.array([0, 1, billion])))
    assert (every_other.count, three.count) == (1_500_000_000, 3)
    assert np.flatnonzero(every_other.live_blocks(block_starts)).tolist() == [4, 5, 6]
    assert np.flatnonzero(three.live_blocks(block_starts)).tolist() == [4, 6]
    assert three.mask(6 * billion - 1, 6 * billion + 2).tolist() == [False, True, False]
    assert (RowRange(0, 5 * billion) & RowRange(billion, 8 * billion)).count == 4 * billion
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
