"""A job reads the columns that it uses and little else. The operating system does the counting."""

import numpy as np
import psutil
import pytest

import oocgbm
from command_line import call, succeeded
from training_samples import QUIET, least_budgets

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts the bytes read from the page cache")

ROWS, FEATURES = 32_768, 1000
PARAMS = QUIET | {"num_leaves": 8, "max_depth": 3, "learning_rate": 0.8}
# The labels are 0.8% of the store, and a run reads them up to three times.
BESIDE_THE_BINS = 0.03


class Counter:
    def __init__(self, store):
        self.store, self.size = store, sum(file.stat().st_size for file in store.rglob("*") if file.is_file())

    def reads_of(self, job):
        """Returns the reads and the result of a second call, since the first may import and compile."""
        job()
        before = psutil.Process().io_counters().read_chars
        result = job()
        return (psutil.Process().io_counters().read_chars - before) / self.size, result

    def training(self, params, rounds, **options):
        return self.reads_of(lambda: oocgbm.train(PARAMS | params, oocgbm.Dataset(self.store), rounds, **options))


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    random, store = np.random.default_rng(0), tmp_path_factory.mktemp("columns") / "store.zarr"
    X = random.integers(0, 30, (ROWS, FEATURES), np.uint8)
    y = X[:, ::25] @ random.normal(size=FEATURES // 25)
    oocgbm.build_store((X, y), store, QUIET | {"chunk_rows": 8192, "bin_construct_sample_cnt": 2000})
    return Counter(store)


@pytest.fixture(scope="module")
def model(counter):
    return oocgbm.train(PARAMS | {"device_type": "cpu"}, oocgbm.Dataset(counter.store), 4)


def share_used(booster):
    return np.mean(booster.feature_importance() > 0)


def tightest(counter, params):
    return params | least_budgets(PARAMS | params, oocgbm.Dataset(counter.store))


def test_a_tree_reads_its_tenth_once_if_that_fits(counter, paging_device):
    params = tightest(counter, {"device_type": paging_device, "feature_fraction": 0.1})
    params["host_memory"] += counter.size // 3
    reads, booster = counter.training(params, 5)
    assert 0.05 < reads / 5 <= 0.13
    assert booster.report["bytes_from_disk"] / counter.size == pytest.approx(reads, abs=BESIDE_THE_BINS)


def test_a_scan_reads_only_the_trees_tenth_if_it_does_not_fit(counter, paging_device):
    reads, booster = counter.training(tightest(counter, {"device_type": paging_device, "feature_fraction": 0.1}), 3)
    assert reads > 0.25
    assert reads / booster.report["passes"] <= 0.13


def test_training_on_a_hundredth_of_the_columns(counter, paging_device):
    names = oocgbm.Dataset(counter.store).construct().get_feature_name()[::100]
    reads, booster = counter.training({"device_type": paging_device, "use_columns": names}, 10)
    assert 0.01 < reads <= 0.03
    assert set(np.flatnonzero(booster.feature_importance()) % 100) == {0}


def test_predicting_reads_the_models_columns(counter, model):
    reads, _ = counter.reads_of(lambda: model.predict(counter.store))
    assert share_used(model) <= reads + 0.001 <= 2 * share_used(model) + 0.01


def test_validating_reads_the_columns_of_each_new_tree(counter, paging_device, tmp_path):
    params, small = {"device_type": paging_device}, tmp_path / "small.zarr"
    succeeded(call("rewrite", counter.store, "-o", small, "rows=0:512"))

    def train(valid):
        return oocgbm.train(PARAMS | params, oocgbm.Dataset(small), 3, [oocgbm.Dataset(store) for store in valid])

    (alone, _), (reads, booster) = counter.reads_of(lambda: train([])), counter.reads_of(lambda: train([counter.store]))
    assert share_used(booster) < reads - alone <= booster.feature_importance().sum() / FEATURES + BESIDE_THE_BINS


def test_replaying_a_model_reads_its_columns(counter, model, paging_device):
    params = tightest(counter, {"device_type": paging_device, "feature_fraction": 0.02, "num_leaves": 2})
    (afresh, _), (reads, _) = counter.training(params, 1), counter.training(params, 1, init_model=model)
    assert 0 < reads - afresh <= 2 * share_used(model) + 0.01
