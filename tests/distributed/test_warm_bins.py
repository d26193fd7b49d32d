"""Workers keep their bins from one run to the next."""

import shutil

import pytest

import oocgbm
from clusters import patched_worker, wait_until
from oocgbm.dask_cluster.kept_memory import free_kept
from training_samples import QUIET, mixed_table, trees_of

PARAMS = {"device_type": "cpu", "num_leaves": 4, "verbosity": 0}


@pytest.fixture
def store(client, tmp_path):
    client.wait_for_workers(3)
    oocgbm.build_store(mixed_table(900, 120, seed=7), tmp_path / "store", QUIET | {"chunk_rows": 128})
    yield tmp_path / "store"
    client.run(free_kept)


def bytes_read(client, store, **settings):
    """Trains on a Dataset of its own, as another process would, and checks the trees."""
    booster = oocgbm.train(PARAMS | settings, oocgbm.Dataset(store), 2, client=client)
    assert trees_of(booster) == trees_of(oocgbm.train(PARAMS | settings, oocgbm.Dataset(store), 2))
    return booster.report["bytes_from_disk"]


def held_bytes(client):
    def look():
        from oocgbm.streaming.plan import Tier
        from oocgbm.streaming.tile_cache import _living

        return sum(cache.held_bytes(tier) for cache in list(_living) for tier in (Tier.DEVICE, Tier.HOST))

    return sum(client.run(look).values())


@pytest.mark.parametrize("learner", ["feature", "data"])
def test_a_run_with_other_settings_reads_no_bins(client, store, learner):
    assert bytes_read(client, store, tree_learner=learner) > 0
    assert bytes_read(client, store, tree_learner=learner, num_leaves=9, learning_rate=0.5) == 0


def test_a_worker_with_a_gpu_keeps_its_share(client, store):
    def simulate(_):
        from simulated_gpu import SimulatedGpu

        return lambda params, device=SimulatedGpu(): device  # noqa: B008

    with patched_worker(client, "oocgbm.distributed.worker:choose_device", simulate):
        assert [bool(bytes_read(client, store)) for _ in range(2)] == [True, False]
    assert bytes_read(client, store) > 0


def test_bins_are_known_by_their_content_and_not_by_their_path(client, store, tmp_path):
    cold = bytes_read(client, store, tree_learner="data")
    moved = shutil.move(store, tmp_path / "moved")
    assert bytes_read(client, moved, tree_learner="data") == 0
    assert bytes_read(client, moved, tree_learner="feature") > 0
    before = held_bytes(client)
    oocgbm.build_store(mixed_table(900, 120, seed=8), store, QUIET | {"chunk_rows": 128})
    assert bytes_read(client, store, tree_learner="data") == pytest.approx(cold, rel=0.2)
    assert held_bytes(client) < 1.5 * before


def test_bins_are_freed_on_time_and_for_other_work(client, store):
    bytes_read(client, store, worker_keep_time=0)
    assert not held_bytes(client)
    bytes_read(client, store, worker_keep_time=0.2)
    wait_until(lambda: not held_bytes(client), 20)
    booster = oocgbm.train(PARAMS, oocgbm.Dataset(store), 1, client=client)
    assert held_bytes(client)
    booster.predict(store, client=client)
    assert not held_bytes(client)
