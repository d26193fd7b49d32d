"""With `feature_fraction`, a tree reads only the features that it draws, wherever that pays."""

import numpy as np
import pytest

import oocgbm
from oocgbm.params import Params
from oocgbm.planning.design import design_run
from oocgbm.planning.workload import Table, Workload
from oocgbm.selection import RowRange
from oocgbm.streaming.plan import Budgets, Tier
from store_samples import Sample
from training_samples import QUIET, least_budgets, trees_of

MB = 10**6
ROWS, FEATURES = 8192, 1280
PARAMS = QUIET | {"num_leaves": 4, "look_ahead": False}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """10.5 MB of bins, in which each feature has chunks of its own."""
    return Sample.random(ROWS, [20] * FEATURES).write(tmp_path_factory.mktemp("wide") / "store", chunk_rows=2048)


def plan_of(store, host_bytes=1000 * MB, gpu_bytes=None, warmth=(), **settings):
    tables = [Table(store, [RowRange(0, store.rows)])]
    workload = Workload.from_params(Params.parse(PARAMS | settings), tables, np.arange(len(store.features)))
    return design_run(workload, Budgets(gpu_bytes, host_bytes, 2, 12, False, *warmth)).plan


@pytest.mark.parametrize(
    ("fraction", "host_bytes", "narrows"), [(1, 5 * MB, False), (0.9, 5 * MB, True), (0.9, 999 * MB, False)]
)
def test_a_large_share_is_narrowed_only_if_that_saves_reading(store, fraction, host_bytes, narrows):
    assert plan_of(store, host_bytes, feature_fraction=fraction).job.narrows == narrows


def test_a_small_table_in_memory_is_not_narrowed(tmp_path):
    assert not plan_of(Sample.random().write(tmp_path / "store"), feature_fraction=0.1).job.narrows


@pytest.mark.parametrize("budgets", [(999 * MB, None), (6 * MB, None), (999 * MB, 6 * MB)])
def test_a_small_share_is_copied_to_the_device_for_each_tree(store, budgets):
    (table,) = plan_of(store, *budgets, feature_fraction=0.1).tables
    assert 0.1 * store.nbytes <= table.copied_bytes(Tier.DEVICE) <= 0.16 * store.nbytes
    assert not table.has_pages.any()


def test_pages_that_an_earlier_run_left_stay_pages(store):
    assert plan_of(store, warmth=(True, True), feature_fraction=0.1).tables[0].has_pages.all()


@pytest.mark.parametrize(("rounds", "is_warm", "is_cached"), [(9, False, False), (10, False, True), (9, True, True)])
def test_bins_that_are_wanted_less_than_once_are_not_loaded(store, rounds, is_warm, is_cached):
    (table,) = plan_of(store, warmth=[is_warm], feature_fraction=0.1, num_iterations=rounds).tables
    assert table.bin_bytes(Tier.DEVICE) == is_cached * store.nbytes


@pytest.mark.parametrize(("fraction", "trees", "share"), [(0.25, 1, 0.25), (0.5, 3, 0.875)])
def test_classes_share_a_scan_of_the_disk_only_if_that_reads_less(store, fraction, trees, share):
    plan = plan_of(store, 6 * MB, feature_fraction=fraction, objective="multiclass", num_class=3)
    assert (plan.trees_at_once, plan.job.tree_share) == (trees, share)


def test_each_tree_reads_its_features_once(store, paging_device):
    params = PARAMS | {"feature_fraction": 0.1, "device_type": paging_device}
    report = oocgbm.train(params, oocgbm.Dataset(store.path), 3).report
    assert report["bytes_from_disk"] == 3 * ROWS * FEATURES // 10


@pytest.mark.parametrize(("fraction", "look_ahead"), [(0.1, False), (0.1, True), (0.6, False)])
def test_the_trees_are_those_of_whole_scans(store, paging_device, monkeypatch, fraction, look_ahead):
    params = PARAMS | {"feature_fraction": fraction, "look_ahead": look_ahead, "device_type": paging_device}
    least = least_budgets(params, oocgbm.Dataset(store.path))
    budgets = [{name: size + spare for name, size in least.items()} for spare in (0, 3 * MB, 100 * MB)]
    models = {trees_of(oocgbm.train(params | budget, oocgbm.Dataset(store.path), 2)) for budget in budgets}
    monkeypatch.setattr("oocgbm.boosting.engine.TreeFeatures", lambda *_: None)
    assert models == {trees_of(oocgbm.train(params | {"look_ahead": False}, oocgbm.Dataset(store.path), 2))}
