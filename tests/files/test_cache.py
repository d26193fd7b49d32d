"""`cache_dir` as a tier for a remote store."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from oocgbm.files.locations import open_store
from oocgbm.params import Params
from oocgbm_storage import StoreError, StoreWriter
from store_samples import Sample

SAMPLE = Sample.random(4096, [256] * 32)
BLOCKS, TILE_BYTES = 4, 1024 * 32


@pytest.fixture
def opened(bucket, tmp_path):
    """Opens a store of four tiles, which it first uploads if need be."""

    def open_it(key="store", **settings):
        if not bucket.names(key):
            path = tmp_path / key
            with StoreWriter(path, SAMPLE.features, 4096, chunk_rows=1024, binning={}, overwrite=True) as writer:
                writer.write_bins(0, SAMPLE.numbers, SAMPLE.bins)
                writer.commit()
            bucket.put_folder(key, path)
        bucket.proxy.reset()
        params = Params.parse({"storage_options": bucket.options, "cache_dir": tmp_path / "cache"} | settings)
        return open_store(bucket.url(key), params)

    return open_it


def scan(store):
    bins = [store.read_feature_bins(block, range(32)) for block in range(BLOCKS)]
    np.testing.assert_array_equal(np.hstack(bins), SAMPLE.bins)


def tiles_in(tmp_path):
    return sorted((tmp_path / "cache").glob("*/*/bins-*/c/*/*"))


def test_a_second_run_asks_only_for_the_manifest(bucket, opened):
    scan(opened())
    scan(opened())
    assert {request.path for request in bucket.proxy.requests} == {f"/{bucket.name}/store/zarr.json"}


def test_a_small_cache_keeps_the_same_tiles_and_its_bound_whoever_shares_it(bucket, opened, tmp_path):
    opened(cache_dir=None)
    size = 3 * TILE_BYTES
    stores = [opened(cache_size=size) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(scan, stores))
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*") if path.is_file()) <= size
    scan(opened(cache_size=size))
    kept = tiles_in(tmp_path)
    scan(opened(cache_size=size))
    assert len([key for key in bucket.fetched() if "/c/" in key]) == BLOCKS - len(kept) < BLOCKS
    assert tiles_in(tmp_path) == kept


def test_a_damaged_copy_is_fetched_again_and_damage_at_the_source_is_found(bucket, opened, tmp_path):
    scan(opened())
    first, second = tiles_in(tmp_path)[:2]
    first.write_bytes(bytes(TILE_BYTES))
    second.write_bytes(b"short")
    scan(store := opened())
    (key,) = {key for key in bucket.fetched() if key.endswith("c/0/0")}
    bucket.put(key, bytes(TILE_BYTES))
    assert [key in str(problem) for problem in store.verify()] == [True]
    first.unlink()
    with pytest.raises(StoreError, match=f"{key} is damaged"):
        scan(store)
    assert not first.exists()


def test_the_tiles_of_an_idle_or_replaced_store_make_room(bucket, opened, tmp_path):
    scan(opened("first"))
    size = sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*") if path.is_file()) + 100
    for _ in range(2):
        before = tiles_in(tmp_path)
        scan(opened("second", cache_size=size))
        assert len(tiles_in(tmp_path)) == BLOCKS
        assert set(before).isdisjoint(tiles_in(tmp_path))
        for key in bucket.names("second"):
            bucket.delete(key)
