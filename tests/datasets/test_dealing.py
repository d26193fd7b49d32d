"""Rows are dealt into folds evenly, at random, and without memory for each row."""

import tracemalloc

import numpy as np
import pytest

from oocgbm import selection
from oocgbm.datasets.dealing import Dealer
from oocgbm.selection import RowRange


def one_class(start, stop):
    return np.zeros(stop - start, np.int32)


@pytest.mark.parametrize("rows", [10, 1024, 3000])
def test_any_two_rows_share_a_fold_as_often_as_chance_has_it(rows):
    seeds = 1500
    folds = np.array([Dealer(RowRange(0, rows), one_class, 1, 5, seed).folds_of(0, rows) for seed in range(seeds)])
    for row in (0, 1, rows // 2):
        shares = np.delete((folds == folds[:, [row]]).mean(axis=0), row)
        assert np.abs(shares - (rows / 5 - 1) / (rows - 1)).max() < 5 * 0.4 / seeds**0.5


def test_dealing_billions_of_rows_keeps_nothing_for_each_row():
    rows, last = 5 * 2**30, 2 * selection.RANGE_ROWS
    # The selection spans two billion rows, but few of them are selected, which keeps the counting short.
    sparse = selection.RowList(np.r_[3 * 2**30, rows - last : rows])
    tracemalloc.start()
    folds = Dealer(sparse, one_class, 1, 5, 0).folds_of(rows - last, rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.ptp(np.bincount(folds)) <= 1
    assert peak < 50_000_000
