"""Any damage to any file is an error that names that file, from `verify` and from reading."""

import os
import re

import numpy as np
import pytest

from oocgbm_storage import Store, StoreError, is_store
from store_samples import Sample, files_in, read_packed


def flip(path, position):
    with open(path, "r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1 << position % 8]))


def size(path):
    return path.stat().st_size


DAMAGE = {
    "first bit": lambda path: flip(path, 0),
    "middle bit": lambda path: flip(path, size(path) // 2),
    "last bit": lambda path: flip(path, size(path) - 1),
    "cut by a byte": lambda path: os.truncate(path, size(path) - 1),
    "emptied": lambda path: os.truncate(path, 0),
    "grown": lambda path: os.truncate(path, size(path) + 1),
    "lost": lambda path: path.unlink(),
}


def read_everything(path, direct=False):
    store = Store.open(path)
    read_packed(store, direct=direct)
    store.read_column("label")


def assert_found(store, path):
    [problem] = store.verify()
    assert str(path) in str(problem)
    for direct in (False, True):
        with pytest.raises(StoreError, match=re.escape(str(path))):
            read_everything(store.path, direct)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_each_file(tmp_path, damage):
    # 3 full groups in tiles of 2, and 200 rows in blocks of 128: padding in both directions.
    sample = Sample.random(200, [256] * 100)
    store = sample.write(tmp_path, chunk_rows=128, chunk_features=64)
    sample.assert_stored_in(store)
    assert len(files_in(tmp_path)) == 15
    for path in files_in(tmp_path):
        original = path.read_bytes()
        DAMAGE[damage](path)
        assert is_store(tmp_path)
        assert_found(store, path)
        path.write_bytes(original)
    assert store.verify() == []


def test_damage_in_tall_strips_and_their_padding(tmp_path):
    store = Sample.random(40_001, [256] * 64).write(tmp_path)
    [chunk] = tmp_path.glob("bins-*/c/0/0/0")
    for position in (0, 40_001 * 32 - 1, 40_001 * 32, size(chunk) // 2 + 5, size(chunk) - 1):
        flip(chunk, position)
        assert_found(store, chunk)
        with pytest.raises(StoreError, match=re.escape(str(chunk))):
            Store.open(tmp_path).read_feature_bins(0, [0, 63])
        flip(chunk, position)


def test_a_read_of_one_row_or_one_group_is_checked(tmp_path):
    store = Sample.random(128, [256] * 64).write(tmp_path)
    [labels], [bins] = tmp_path.glob("column-*/c/0"), tmp_path.glob("bins-*/c/0/0/0")
    strip = np.empty(128 * 32, np.uint8)
    store.read_strips(0, 0, [strip])
    flip(labels, 1000)
    flip(bins, 128 * 32)
    with pytest.raises(StoreError, match=re.escape(str(labels))):
        store.read_column("label", 0, 1)
    with pytest.raises(StoreError, match=re.escape(str(bins))):
        store.read_strips(0, 1, [strip])
    os.truncate(bins, size(bins) - 1)
    with pytest.raises(StoreError, match="8,191 bytes instead of 8,192"):
        store.read_strips(0, 0, [strip])


def test_swapped_chunks_are_found(tmp_path):
    store = Sample.random(256, [256] * 32).write(tmp_path, chunk_rows=128)
    first, second = sorted(tmp_path.glob("bins-*/c/0/*/0"))
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])
    assert [str(problem).split(" is damaged")[0] for problem in store.verify()] == [str(first), str(second)]


def test_verify_lists_every_problem_and_counts_every_byte(tmp_path):
    store = Sample.random(1000).write(tmp_path, chunk_rows=128, chunk_features=1)
    lost = [path for path in files_in(tmp_path) if path != tmp_path / "zarr.json"]
    for path in lost:
        path.unlink()
    counts = []
    problems = Store.open(tmp_path).verify(counts.append, threads=2)
    assert sorted(map(str, problems)) == sorted(f"{path} is missing" for path in lost)
    assert sum(counts) == store.nbytes
