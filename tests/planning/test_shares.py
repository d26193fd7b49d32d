"""Each worker's share of a store, against figures worked by hand."""

from unittest.mock import Mock

import numpy as np
import pytest

from oocgbm.params import Params
from oocgbm.planning.shares import Offer, divide
from oocgbm.planning.workload import Table, Workload
from oocgbm.selection import RowRange
from oocgbm.streaming.plan import Budgets
from oocgbm_storage import Store
from store_samples import make_features

GB = 10**9


def shares(offers, *, rows=1000, blocks=100, groups=100, **settings):
    """Each worker's groups of 32 features, or its blocks, of a store that is only a shape."""
    store = Mock(Store, rows=rows * blocks, features=make_features([256] * 32 * groups))
    store.block_starts = np.arange(blocks + 1) * rows
    store.feature_bytes = np.full(32 * groups, float(store.rows))
    tables = [Table(store, [RowRange(0, store.rows)])]
    division = divide(Workload.from_params(Params.parse(settings), tables, np.arange(32 * groups)), offers)
    owned = [share.features[::32] if share.features else share.rows[0][::rows] for share in division.shares.values()]
    return list(map(len, owned)), division.by_features


def cpu(memory=1000 * GB, speed=1e9):
    return Offer(Budgets(None, memory, 1, 0), speed)


@pytest.mark.parametrize("learner", ["feature", "data"])
def test_shares_follow_speed_where_memory_is_plenty(learner):
    offers = [cpu(speed=1e9), cpu(speed=3e9), cpu(speed=6e9)]
    assert shares(offers, tree_learner=learner) == ([10, 30, 60], learner == "feature")


def test_a_fast_worker_gets_only_what_fits_while_another_has_room():
    # A block has 3.2 MB of bins and 28 kB of state, and 80% of a budget is for those.
    assert shares([cpu(81_000_000, speed=9e9), cpu()], tree_learner="data")[0] == [20, 80]


def test_what_fits_nowhere_is_read_evenly():
    assert shares([cpu(40_350_000), cpu(121_050_000)], tree_learner="data")[0] == [10 + 30, 30 + 30]


def test_a_gpu_that_pages_from_ram_is_held_back_by_its_link():
    paging = Offer(Budgets(0, 1000 * GB, 1, 0), kernel_rate=12e9, link_rate=4e9)
    assert shares([paging, cpu(speed=1e9)], tree_learner="data")[0] == [75, 25]


def test_wide_stores_are_shared_by_features_and_tall_or_small_ones_as_they_can_be():
    assert shares([cpu()] * 4, blocks=8) == ([25] * 4, True)
    assert shares([cpu()] * 4, rows=10**6, groups=4) == ([25] * 4, False)
    assert shares([cpu()] * 4, rows=10**6, blocks=2, groups=1) == ([1, 1], False)
