"""Which file systems count as a network's, and `cache_dir` as a tier for a store on one."""

import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from chunk_samples import MixedSample
from oocgbm.files.locations import open_store
from oocgbm.files.mounts import is_on_a_network
from oocgbm.params import Params
from oocgbm_storage import StoreError
from store_samples import files_in, read_bins

COLUMN_BYTES = 16 << 10
SAMPLE = MixedSample.random(COLUMN_BYTES, 50, bin_counts=[256], densities=[1])


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Makes the system report file systems of these kinds at these folders, inside a local one."""

    def report(**kinds):
        points = {tmp_path.resolve() / name: kind for name, kind in ({"": "ext4"} | kinds).items()}
        mounts = [SimpleNamespace(mountpoint=str(point), fstype=kind) for point, kind in points.items()]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)

    return report


@pytest.fixture
def opened(tmp_path, mount):
    mount(store="nfs4")
    SAMPLE.write(tmp_path / "store", block_rows=COLUMN_BYTES)
    return lambda **settings: open_store(tmp_path / "store", Params.parse({"cache_dir": tmp_path / "cache"} | settings))


def check(store, features):
    np.testing.assert_array_equal(read_bins(store, features), SAMPLE.bins[features])


def test_kinds_of_file_system(tmp_path, mount):
    for kind in ["nfs", "nfs4", "lustre", "cifs", "smbfs", "fuse.sshfs", "ceph", "gpfs", "wekafs"]:
        mount(share=kind)
        assert (is_on_a_network(tmp_path / "share/new"), is_on_a_network(tmp_path / "shared")) == (True, False)
    for kind in ["ext4", "xfs", "zfs", "btrfs", "tmpfs", "overlay", "apfs", "NTFS", "exfat", "fuseblk", ""]:
        mount(share=kind)
        assert not is_on_a_network(tmp_path / "share")


@pytest.mark.parametrize("kinds", [{}, {"store": "nfs", "cache": "nfs"}])
def test_a_store_is_not_copied_unless_that_brings_it_nearer(tmp_path, opened, mount, kinds):
    mount(**kinds)
    check(opened(), [3])
    assert not (tmp_path / "cache").exists()


def test_only_the_columns_that_are_read_are_copied_and_later_runs_read_the_copies(tmp_path, opened):
    check(opened(), [3, 4, 40])
    check(opened(), [4, 5, 49])
    shutil.rmtree(next(tmp_path.glob("store/bins-*")))
    check(pickle.loads(pickle.dumps(store := opened())), [3, 4, 5, 40, 49])
    with pytest.raises(StoreError, match=r"store.bins-.* is missing \(reading feature 'f6'\)"):
        check(store, [6])
    assert store.verify()


@pytest.mark.parametrize("position", [0, 2 * COLUMN_BYTES - 8, 2 * COLUMN_BYTES + 8])
def test_a_damaged_excerpt_is_read_again(tmp_path, opened, position):
    check(opened(), [0, 7])
    [copy] = tmp_path.glob("cache/*/*/bins-*/c/0/*/*")
    with copy.open("r+b") as file:
        file.seek(position)
        file.write(bytes(16))
    check(opened(), [0, 7])


def test_excerpts_keep_to_cache_size(tmp_path, opened):
    size = 10 * COLUMN_BYTES
    for feature in range(0, 50, 2):
        check(opened(cache_size=size), [feature])
    taken = sum(file.stat().st_size for file in files_in(tmp_path / "cache"))
    assert size - 2 * COLUMN_BYTES < taken <= size
