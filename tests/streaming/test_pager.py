"""Pages hold the store's bytes whichever tier they come from, and damage on the way is an error."""

import contextlib
import ctypes
import itertools
import json
import re
import threading
from dataclasses import replace

import numpy as np
import pytest
import zarr

from oocgbm.params import Params
from oocgbm.planning.design import design_run
from oocgbm.planning.workload import Table, Workload
from oocgbm.runtime.devices import choose_device
from oocgbm.selection import RowRange
from oocgbm.streaming.bins import PageRequest
from oocgbm.streaming.pager import Pager, StoredBins
from oocgbm.streaming.plan import Budgets, Ring, Tier
from oocgbm.streaming.reader import StripReader
from oocgbm.streaming.tile_cache import TileCache
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels import DeviceError
from oocgbm_storage import StoreError
from store_samples import MIXED_BINS, Sample

# The last block's narrow strip is too short for the GPU's checksum, so both ways of checking are used.
BLOCK_ROWS, ROWS, GROUPS = 256, 5 * 256 + 3, 7
SPANS = [range(0, 2), range(2, 3), range(3, 4), range(4, 6)]
PAGE_GROUPS, SHELF_GROUPS = 4, 3
MIXED = [Tier.DISK, Tier.DEVICE, Tier.HOST, Tier.HOST, Tier.DISK]
PLACES = {"device": [Tier.DEVICE], "host": [Tier.HOST], "disk": [Tier.DISK], "mixed": MIXED}
SCAN = [
    PageRequest(span, np.array(groups, np.int32))
    for span in range(len(SPANS))
    for groups in ([0, 1, 2, 3], [4, 5, 6], [0, 2, 5, 6], [3])
]


@pytest.fixture
def store(tmp_path):
    store = Sample.random(ROWS, MIXED_BINS * 3).write(tmp_path / "store", chunk_rows=BLOCK_ROWS, chunk_features=100)
    assert (len(store.features.group_widths), store.features.group_widths[-1] < 32) == (GROUPS, True)
    return store


@pytest.fixture
def device(paging_device):
    device = choose_device(Params.parse({"device_type": paging_device}))
    with device.activate():
        yield device


def bin_arrays(store):
    manifest = json.loads((store.path / "zarr.json").read_text())["attributes"]["oocgbm"]
    return [store.path / array["path"] for array in manifest["row_segments"][0]["bins"][0]]


def groups_by_zarr(store):
    """uint8 [rows, width] for each group."""
    return [group for path in bin_arrays(store) for group in zarr.open_array(path, mode="r")[:]]


def flip_a_bit(store, block):
    """In the block's first group. Returns the file."""
    path = bin_arrays(store)[0] / "c" / "0" / str(block) / "0"
    content = bytearray(path.read_bytes())
    content[40] ^= 4
    path.write_bytes(content)
    return path


@contextlib.contextmanager
def paging(store, device, tiers, direct=False):
    """The store's bins and the traffic, with `tiers` dealt to the shelves in turn. The CPU has no host tier."""
    budgets = Budgets(None if device.is_host else 10**8, 10**8, 2, device.kernels.row_list_bytes)
    plan = design_run(Workload.from_params(Params.parse(), [Table(store, [RowRange(0, ROWS)])]), budgets).plan
    tiers = [Tier.DISK if tier == Tier.HOST and device.is_host else tier for tier in tiers]
    shelf_tiers = np.resize(np.array(tiers, np.uint8), (len(SPANS), -(-GROUPS // SHELF_GROUPS)))
    cuts = {"span_blocks": SPANS, "page_groups": PAGE_GROUPS, "shelf_groups": SHELF_GROUPS}
    ring = Ring(2, PAGE_GROUPS * 2 * BLOCK_ROWS * 32)
    plan = replace(plan, read_ring=ring, gpu_ring=Ring(0, 0) if device.is_host else ring._replace(slots=3))
    cache, traffic = TileCache(store, device), Traffic()
    cache.adopt(replace(plan.tables[0], shelf_tiers=shelf_tiers, **cuts))
    with contextlib.closing(StripReader(device, plan, direct, traffic)) as reader:
        try:
            cache.load(reader, traffic)
            yield StoredBins(cache, Pager(device, plan, reader, traffic)), traffic
        finally:
            device.synchronize()


def bytes_at(device, address, size):
    if hasattr(device, "gpu_id"):
        import cupy

        memory = cupy.cuda.UnownedMemory(address, size, None)
        return device.get(cupy.ndarray(size, np.uint8, cupy.cuda.MemoryPointer(memory, 0))).tobytes()
    return ctypes.string_at(address, size)


def assert_scan(device, bins, expected, stop_after=None):
    with bins.pages(SCAN) as pages:
        for (span, groups), page in itertools.islice(zip(SCAN, pages, strict=True), stop_after):
            assert page.groups.tolist() == groups.tolist()
            for group, address in zip(groups, page.locations.tolist(), strict=True):
                strip = expected[group][SPANS[span].start * BLOCK_ROWS : SPANS[span].stop * BLOCK_ROWS]
                assert page.rows == len(strip)
                assert bytes_at(device, address, strip.size) == strip.tobytes(), (span, group)


@pytest.mark.parametrize(("place", "direct"), [*((place, False) for place in PLACES), ("mixed", True)])
def test_pages_hold_the_bytes_that_zarr_reads(store, device, place, direct):
    expected = groups_by_zarr(store)
    with paging(store, device, PLACES[place], direct) as (bins, _):
        for _ in range(2):
            assert_scan(device, bins, expected)


@pytest.mark.parametrize("place", ["device", "host", "disk"])
def test_traffic_counts_what_was_not_at_hand(store, device, place):
    expected = groups_by_zarr(store)
    # A scan asks for every group once, and then again for groups 0, 2, 3, 5 and 6.
    asked = store.nbytes + sum(expected[group].size for group in (0, 2, 3, 5, 6))
    with paging(store, device, PLACES[place]) as (bins, traffic):
        assert_scan(device, bins, expected)
    assert traffic.bytes_scanned == (store.nbytes if place == "device" else asked)
    streams = place == "disk" or (place == "host" and device.is_host)
    assert traffic.bytes_from_disk == (asked if streams else store.nbytes)
    assert traffic.bytes_to_device == (0 if device.is_host else traffic.bytes_scanned)


@pytest.mark.parametrize("block", [1, 5])
@pytest.mark.parametrize("place", ["device", "host", "disk"])
def test_a_flipped_bit_names_its_file(store, device, place, block):
    expected, path = groups_by_zarr(store), flip_a_bit(store, block)
    with pytest.raises(StoreError, match=re.escape(str(path))), paging(store, device, PLACES[place]) as (bins, _):
        assert_scan(device, bins, expected)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("oocgbm-read")]


@pytest.mark.parametrize("paging_device", ["simulated"], indirect=True)
@pytest.mark.parametrize("place", ["device", "disk"])
def test_a_copy_damaged_on_its_way_to_the_gpu_blames_the_hardware(store, device, place, monkeypatch):
    expected, copy = groups_by_zarr(store), device.copy

    def copy_badly(target, offset, source):
        arriving = source.copy()
        arriving[9] ^= 1
        copy(target, offset, arriving)

    monkeypatch.setattr(device, "copy", copy_badly)
    message = "group 0 of the tile .*0.0.0 is sound on disk, but reached the GPU damaged"
    with pytest.raises(DeviceError, match=message), paging(store, device, PLACES[place]) as (bins, _):
        assert_scan(device, bins, expected)


@pytest.mark.parametrize("place", ["disk", "mixed"])
def test_abandoned_scans_leave_the_pager_usable(store, device, place):
    expected = groups_by_zarr(store)
    with paging(store, device, PLACES[place]) as (bins, _):
        for pages in (0, 1, 1, 2, 7, len(SCAN), None):
            assert_scan(device, bins, expected, stop_after=pages)


def test_failed_scans_leave_the_pager_usable(store, device):
    expected = groups_by_zarr(store)
    with paging(store, device, PLACES["disk"]) as (bins, _):
        flip_a_bit(store, 2)
        for _ in range(4):
            with pytest.raises(StoreError):
                assert_scan(device, bins, expected)
        flip_a_bit(store, 2)
        assert_scan(device, bins, expected)
