import itertools

import numpy as np
import pytest

from oocgbm.modes.row_slices import blocks_of, choose_slice, slices_in


def test_a_table_is_sliced_only_if_each_slice_has_enough_rows():
    assert [slices_in(rows, 500_000) for rows in (10, 999_999, 1_000_000, 4_000_000)] == [1, 1, 2, 8]


@pytest.mark.parametrize("interval", [25, 50, 100, 200, 400])
def test_slices_are_evenly_spread_and_move_from_one_refresh_to_the_next(interval):
    slices = [np.flatnonzero(choose_slice(np.ones(64, int), 8, interval * turn, False)) for turn in range(1, 30)]
    assert all(len(ranges) == 8 and np.diff([0, *ranges, 63]).max() <= 13 for ranges in slices)
    assert all(len(np.intersect1d(*pair)) <= 3 for pair in itertools.pairwise(slices))
    assert len(np.unique(slices)) == 64


def test_the_slices_of_models_with_other_rows_or_gradients_overlap():
    even, uneven = np.ones(64, int), np.repeat([0, 1, 2, 1], [9, 20, 2, 33])
    for index in range(0, 1000, 25):
        smaller, larger = (choose_slice(even, slices, index, False) for slices in (8, 5))
        assert (smaller.sum(), larger.sum(), (smaller | larger).sum()) == (8, 13, 13)
        assert (smaller | choose_slice(uneven, 8, index, False)).sum() <= 10


def test_no_slice_misses_a_range_with_most_of_the_gradients_or_takes_one_without_any():
    weights = np.array([0] * 20 + [1] * 60 + [30])
    for index in range(0, 1000, 25):
        ranges = choose_slice(weights, 8, index, index % 2 == 0)
        assert (ranges[-1], ranges[:20].any()) == (True, False)
        assert ranges.sum() == 8


def test_a_block_is_read_if_it_shares_a_row_with_the_slice():
    starts = np.array([0, 65_536, 65_537, 131_072, 131_073, 200_000])
    assert blocks_of(np.array([False, True, False, False]), starts).tolist() == [False, True, True, False, False]
    assert blocks_of(np.array([False, False, False, True]), starts).tolist() == [False, False, False, False, True]
