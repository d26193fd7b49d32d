"""Every mode keeps to its budgets on a store with entries, and grows the same trees within any of them."""

import functools

import numpy as np
import pytest

import oocgbm
from long_runs import before_round, flip_bit, once
from oocgbm_storage import Store
from store_samples import Sample
from training_samples import QUIET, least_budgets, trees_of

MB, ROUNDS = 10**6, 5
PARAMS = QUIET | {"num_leaves": 6, "look_ahead": False}
REFRESH = {"working_set_refresh": 3}
MODES = {
    "plain": {},
    "narrowed": {"feature_fraction": 0.2, "bagging_fraction": 0.7, "bagging_freq": 1},
    "look-ahead": {"look_ahead": True, "feature_fraction": 0.6},
    "features": {"working_set_features": 40, **REFRESH},
    "rows": {"working_set_rows": 0.4, **REFRESH},
    "both": {"working_set_features": 40, "working_set_rows": 0.4, **REFRESH},
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """About 3 MB of entries and 1 MB of dense bins. Features of both kinds decide the labels."""
    sample = Sample.mixed(15_000, [40, 2, 17, 4, 9] * 80, density=0.25)
    sample.labels += 5 * (sample.bins[::23] != np.maximum(sample.features.omitted_bin[::23, None], 0)).sum(axis=0)
    return sample.write(tmp_path_factory.mktemp("sparse") / "store", chunk_rows=4096).path


@functools.cache
def roomy(path, mode):
    booster = oocgbm.train(PARAMS | MODES[mode] | {"device_type": "cpu"}, oocgbm.Dataset(path), ROUNDS)
    assert set(Store.open(path).features.is_sparse[booster.feature_importance() > 0]) == {0, 1}
    return trees_of(booster)


@pytest.mark.parametrize("mode", MODES)
def test_budgets_hold_and_do_not_change_the_trees(path, paging_device, mode):
    params, data = PARAMS | MODES[mode] | {"device_type": paging_device}, oocgbm.Dataset(path)
    least = least_budgets(params, data)
    for spare in (0, 2 * MB, 12 * MB):
        budgets = {name: size + spare for name, size in least.items()}
        booster = oocgbm.train(params | budgets, data, ROUNDS)
        assert (trees_of(booster), booster.report["healed"]) == (roomy(path, mode), [])
        assert booster.report["peak_gpu_bytes"] <= budgets.get("gpu_memory", 0)
        assert spare or booster.report["bytes_from_disk"] > booster.report["store_bytes"]


@pytest.mark.parametrize("mode", ["features", "both"])
def test_a_resumed_working_set_has_its_entries_again(path, paging_device, tmp_path, mode):
    params = PARAMS | MODES[mode] | {"device_type": paging_device, "checkpoint_dir": tmp_path}
    oocgbm.train(params, oocgbm.Dataset(path), 2)
    resumed = oocgbm.train(params | least_budgets(params, oocgbm.Dataset(path)), oocgbm.Dataset(path), ROUNDS)
    assert (resumed.report["resumed_from"], trees_of(resumed)) == (2, roomy(path, mode))


@pytest.mark.parametrize("byte", range(4))
@pytest.mark.parametrize("mode", ["plain", "look-ahead"])
def test_entries_that_change_in_the_cache_are_healed(path, paging_device, mode, byte):
    """The four bytes of an entry hold its bin, its row and its feature."""
    data = oocgbm.Dataset(path)

    def damage():
        for shelf in data._cache.chunks:
            for index in np.arange(byte, len(shelf.buffer), 4000).tolist():
                flip_bit(data._cache.device, shelf.buffer, index, 0x90)

    params = PARAMS | MODES[mode] | {"device_type": paging_device}
    booster = oocgbm.train(params, data, ROUNDS, callbacks=[before_round(3, once(damage))])
    assert trees_of(booster) == roomy(path, mode)
    assert "has changed in" in booster.report["healed"][0]
