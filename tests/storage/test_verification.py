"""Any damage to any file is an error that names that file, from `verify` and from reading."""

import os
import re
import shutil
from pathlib import Path

import pytest

from oocgbm_storage import Store, StoreError, is_store
from store_samples import Sample, files_in, read_chunks

FORMAT_1 = Path(__file__).with_name("format_1.zarr")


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
    assert len(store.features)
    read_chunks(store, direct=direct)
    store.read_feature_bins(0, [0])
    store.read_feature_bins(len(store.block_starts) - 2, [0])
    store.read_column("label")


def assert_found(store, path):
    [problem] = store.verify()
    assert str(path) in str(problem)
    for direct in (False, True):
        with pytest.raises(StoreError, match=re.escape(str(path))):
            read_everything(store.path, direct)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("version", [1, 2])
def test_damage_to_each_file(tmp_path, version, damage):
    if version == 1:
        store = Store.open(shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True))
    else:  # The last tile of each block has padding.
        store = Sample.random(200, [256] * 100).write(tmp_path, chunk_rows=128, chunk_features=64)
    assert len(files_in(tmp_path)) == {1: 18, 2: 13}[version]
    for path in files_in(tmp_path):
        original = path.read_bytes()
        DAMAGE[damage](path)
        assert is_store(tmp_path)
        assert_found(store, path)
        path.write_bytes(original)
    assert store.verify() == []


def test_a_read_of_one_row_or_one_feature_is_checked(tmp_path):
    store = Sample.random(128, [256] * 64).write(tmp_path)
    [labels], [bins] = tmp_path.glob("column-*/c/0"), tmp_path.glob("bins-*/c/0/0")
    flip(labels, 1000)
    flip(bins, 128 * 32)
    with pytest.raises(StoreError, match=re.escape(str(labels))):
        store.read_column("label", 0, 1)
    with pytest.raises(StoreError, match=re.escape(str(bins))):
        store.read_feature_bins(0, [32])
    os.truncate(bins, size(bins) - 1)
    with pytest.raises(StoreError, match="8,191 bytes instead of 8,192"):
        store.read_feature_bins(0, [0])


def test_swapped_chunks_are_found(tmp_path):
    store = Sample.random(256, [256] * 32).write(tmp_path, chunk_rows=128)
    first, second = sorted(tmp_path.glob("bins-*/c/0/*"))
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])
    assert [str(problem).split(" is damaged")[0] for problem in store.verify()] == [str(first), str(second)]


def test_verify_lists_every_problem_and_counts_every_byte(tmp_path):
    store = Sample.mixed(1000).write(tmp_path, chunk_rows=128, chunk_features=4)
    lost = [path for path in files_in(tmp_path) if path != tmp_path / "zarr.json"]
    for path in lost:
        path.unlink()
    counts = []
    problems = Store.open(tmp_path).verify(counts.append, threads=2)
    assert sorted(str(problem).partition(" (reading")[0] for problem in problems) == sorted(
        f"{path} is missing" for path in lost
    )
    assert sum(counts) == store.nbytes
