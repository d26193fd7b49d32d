"""Damage to a chunk is an error that says where it happened, and no scan leaves the pager unusable."""

import re
import threading

import numpy as np
import pytest

from long_runs import flip_bit
from oocgbm.runtime.faults import Mismatch
from oocgbm.streaming.plan import Tier
from oocgbm.streaming.reader import ChunkReader
from oocgbm_kernels import DeviceError
from oocgbm_storage import StoreError
from paging import PLACES, Paging, flip_on_disk, write_sample

on_a_simulated_gpu = pytest.mark.parametrize("paging_device", ["simulated"], indirect=True)
on_any_gpu = pytest.mark.parametrize(
    "paging_device", ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture
def own(device, tmp_path):
    """A store that the test may damage."""
    return Paging(device, *write_sample(tmp_path / "store", density=0.5, rows=2100, bin_counts=[200, 16, 3] * 30))


@pytest.fixture
def gathered(monkeypatch):
    """The bytes of each gathering of chunks in RAM."""
    sizes, start = [], ChunkReader.start_gathering
    monkeypatch.setattr(ChunkReader, "start_gathering", lambda *given: sizes.append(given[2].sum()) or start(*given))
    return sizes


def first_feature(paging, is_sparse):
    return np.flatnonzero(paging.store.features.is_sparse == is_sparse)[0]


@pytest.mark.parametrize(("block", "is_sparse"), [(1, False), (2, False), (1, True)])
@pytest.mark.parametrize("place", ["pages", "device", "host", "disk"])
def test_a_flipped_bit_names_its_file(own, place, block, is_sparse):
    _, path = flip_on_disk(own.store, block, first_feature(own, is_sparse))
    with pytest.raises(StoreError, match=re.escape(str(path))), own.under(**PLACES[place]) as bins:
        own.assert_pages(bins)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("oocgbm-read")]


def test_a_damaged_chunk_that_no_page_needs_is_not_read(own):
    flip_on_disk(own.store, 1, damaged := first_feature(own, False))
    with own.under() as bins:
        own.assert_pages(bins.narrowed(np.setdiff1d(np.arange(90), damaged)))


@on_a_simulated_gpu
@pytest.mark.parametrize(
    ("place", "source"), [("pages", "on disk"), ("device", "on disk"), ("disk", "on disk"), ("host", "in RAM")]
)
def test_a_copy_damaged_on_its_way_to_the_gpu_blames_the_hardware(own, device, place, source, monkeypatch):
    copy, view, load_tables = device.copy, device.view, []

    def note_tables(buffer, shape, dtype):
        load_tables.append(buffer)
        return view(buffer, shape, dtype)

    def copy_badly(target, offset, source):
        arriving = source.copy()
        arriving[-1] ^= not any(target is tables for tables in load_tables)
        copy(target, offset, arriving)

    with monkeypatch.context() as patch:
        patch.setattr(device, "copy", copy_badly)
        patch.setattr(device, "view", note_tables)
        message = rf"'f\d+'.* in {re.escape(str(own.store.path))}.* is sound {source}, but reached the GPU damaged"
        with pytest.raises(DeviceError, match=message), own.under(**PLACES[place]) as bins:
            own.assert_pages(bins)
    with own.under(**PLACES[place]) as bins:
        own.assert_pages(bins)


@on_any_gpu
def test_scattered_chunks_in_ram_are_gathered_and_runs_of_them_are_copied_as_they_lie(dense, gathered):
    wide = np.flatnonzero(dense.store.features.bits == 16)
    with dense.under(**PLACES["host"]) as bins:
        dense.assert_pages(bins.narrowed(wide[:2]))
        assert not gathered
        dense.assert_pages(bins.narrowed(wide[::2]))
        assert gathered
    assert dense.traffic.bytes_from_disk == dense.store.nbytes


@on_any_gpu
@pytest.mark.parametrize("checks_at_once", [1024, 2])
@pytest.mark.parametrize("shelf", [0, -1], ids=["sparse", "dense"])
def test_a_shelf_that_changes_in_ram_is_named_and_read_again(mixed, shelf, checks_at_once, monkeypatch):
    monkeypatch.setattr("oocgbm.streaming.pager._CHECKS_AT_ONCE", checks_at_once)
    with mixed.under(**PLACES["host"]) as bins:
        mixed.assert_pages(bins)
        shelf = list(mixed.cache.chunks)[shelf]
        flip_bit(mixed.device, shelf.buffer)
        with pytest.raises(Mismatch, match=re.escape(f"{shelf.chunks.describe(0)} has changed in RAM")):
            mixed.assert_pages(bins)
    with mixed.under(**PLACES["host"]) as bins:
        mixed.assert_pages(bins)
    assert mixed.traffic.bytes_from_disk == len(shelf.buffer)
    assert mixed.cache.held_bytes(Tier.HOST) == mixed.store.nbytes


@pytest.mark.parametrize("place", ["disk", "mixed"])
@pytest.mark.parametrize("slots", [1, 3])
def test_abandoned_scans_leave_the_pager_usable(mixed, place, slots):
    with mixed.under(**PLACES[place], slots=slots, load_bytes=1 << 14) as bins:
        for pages in (0, 1, 1, 2, 3, len(mixed.scan(bins)), None):
            mixed.assert_pages(bins, stop_after=pages)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("direct", [False, True], ids=["read at once", "read by threads"])
def test_failed_scans_leave_the_pager_usable(own, is_sparse, direct):
    with own.under(load_bytes=1 << 13, direct=direct) as bins:
        mend, _ = flip_on_disk(own.store, 1, first_feature(own, is_sparse))
        for _ in range(4):
            with pytest.raises(StoreError):
                own.assert_pages(bins)
        mend()
        own.assert_pages(bins)
