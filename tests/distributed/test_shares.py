"""Shares of a store and of a machine, against figures worked by hand."""

from unittest.mock import Mock

import numpy as np
import pytest

from oocgbm.dask_cluster.machines import Machine, allot
from oocgbm.params import Params
from oocgbm.planning.design import Table
from oocgbm.planning.shares import Offer, divide
from oocgbm.selection import RowRange
from oocgbm.streaming.plan import Budgets
from oocgbm_storage import Store
from store_samples import make_features

GB = 10**9
CARDS = ["0000:01:00.0", "0000:02:00.0", "0000:03:00.0"]


def shares(offers, *, rows=1000, blocks=100, groups=100, **settings):
    """Each worker's groups or blocks, of a store that is only a shape."""
    store = Mock(Store, rows=rows * blocks, features=make_features([256] * 32 * groups))
    store.block_starts = np.arange(blocks + 1) * rows
    division = divide(Params.parse(settings), [Table(store, [RowRange(0, store.rows)])], 1, offers)
    return [len(share.groups or share.rows[0][::rows]) for share in division.shares.values()], division.by_features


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


def machine(host="a", gpus=(), limit=None):
    return Machine(host, 1, cores=12, dask_threads=1, free_memory=60 * GB, memory_limit=limit, gpus=list(gpus))


def allotted(name, machines, used=(), **settings):
    return [own[name] for own in allot(Params.parse(settings), machines, used)]


def test_workers_share_their_machines_memory_and_keep_under_dasks_limit():
    machines = [machine(), machine(), machine(limit=10 * GB), machine("b")]
    assert allotted("host_memory", machines) == [20 * GB, 20 * GB, 7.2 * GB, 60 * GB]
    assert allotted("host_memory", machines, host_memory=60 * GB) == [60 * GB] * 4


def test_threads_are_dasks_or_a_share_of_the_cores():
    assert allotted("num_threads", [machine(), machine(gpus=CARDS)]) == [1, 4]
    assert allotted("num_threads", [machine()] * 2, num_workers=2) == [6, 6]
    assert allotted("num_threads", [machine()] * 2, num_threads=5) == [5, 5]


def test_each_worker_takes_the_least_used_card():
    three = [machine(gpus=CARDS)] * 3
    assert allotted("gpu_device_id", three) == allotted("gpu_device_id", three, gpu_device_id="0,1,2") == [0, 1, 2]
    assert allotted("gpu_device_id", three, gpu_device_id="2,2,0") == [2, 0, 2]
    assert allotted("gpu_share", three, gpu_device_id="2,2,0") == [0.5, 1, 0.5]
    assert allotted("gpu_device_id", [machine(gpus=CARDS), machine("b", CARDS)]) == [0, 0]
    assert allotted("gpu_device_id", three[:1], used=[("a", CARDS[0]), ("a", CARDS[2])]) == [1]


@pytest.mark.parametrize("firsts", [(0, 1, 2), (2, 1, 0), (1,)])
def test_given_ids_mean_the_same_cards_for_workers_with_rotated_lists(firsts):
    machines = [machine(gpus=CARDS[first:] + CARDS[:first]) for first in firsts]
    ids = allotted("gpu_device_id", machines, gpu_device_id="0,1")
    cards = [own.gpus[gpu] for own, gpu in zip(machines, ids, strict=True)]
    assert cards == [CARDS[0], CARDS[1], CARDS[0]][: len(firsts)]


def test_local_workers_number_the_cards_as_their_client_does():
    machines = [machine(gpus=CARDS[::-1])] * 2
    assert allotted("gpu_device_id", machines, gpu_device_id="0,1", num_workers=2) == [0, 1]


@pytest.mark.parametrize("visible", [1, 3])
def test_workers_whose_cards_are_renumbered_each_keep_their_first(visible):
    """dask-cuda rotates CUDA_VISIBLE_DEVICES, and Slurm shows each task one card."""
    machines = [machine(gpus=(CARDS[first:] + CARDS[:first])[:visible]) for first in (1, 0, 2)]
    assert (allotted("gpu_device_id", machines), allotted("gpu_share", machines)) == ([0] * 3, [1] * 3)
