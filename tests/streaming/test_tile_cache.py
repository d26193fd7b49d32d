"""A cache that is given another plan makes the new shelves from those in memory."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

from oocgbm.params import Params
from oocgbm.planning.design import design_run
from oocgbm.planning.workload import Table, Workload
from oocgbm.runtime.devices import choose_device
from oocgbm.selection import RowRange
from oocgbm.streaming.plan import Budgets, Ring, Tier
from oocgbm.streaming.reader import StripReader
from oocgbm.streaming.tile_cache import TileCache
from oocgbm.streaming.traffic import Traffic
from store_samples import MIXED_BINS, Sample

BLOCK_ROWS, BLOCKS, GROUPS = 256, 12, 7
ROWS = BLOCKS * BLOCK_ROWS - 5


@pytest.fixture
def change_plan(tmp_path, paging_device):
    """Takes blocks to a span, groups to a shelf and tiers to deal in turn. Gives the share of the store it read."""
    store = Sample.random(ROWS, MIXED_BINS * 3).write(tmp_path / "store", chunk_rows=BLOCK_ROWS, chunk_features=100)
    device = choose_device(Params.parse({"device_type": paging_device}))
    budgets = Budgets(None if device.is_host else 10**8, 10**8, 2, device.kernels.row_list_bytes)
    plan = design_run(Workload.from_params(Params.parse(), [Table(store, [RowRange(0, ROWS)])]), budgets).plan
    plan, cache = replace(plan, read_ring=Ring(2, GROUPS * BLOCK_ROWS * 32)), TileCache(store, device)

    def change(span_blocks, shelf_groups, tiers):
        spans = [range(first, first + span_blocks) for first in range(0, BLOCKS, span_blocks)]
        shelf_tiers = np.resize(np.array(tiers, np.uint8), (len(spans), -(-GROUPS // shelf_groups)))
        cuts = {"span_blocks": spans, "shelf_groups": shelf_groups, "shelf_tiers": shelf_tiers}
        on_disk = {name: np.full(len(spans), Tier.DISK, np.uint8) for name in plan.tables[0].array_tiers}
        held, traffic = cache.held_bytes(Tier.DEVICE), Traffic()
        device.reset_peak()
        cache.adopt(replace(plan.tables[0], **cuts, array_tiers=on_disk))
        with contextlib.closing(StripReader(device, plan, False, traffic)) as reader:
            if paging_device == "cuda" and not hasattr(device, "gpu_id"):
                pages = 2 * span_blocks * BLOCK_ROWS * shelf_groups * 32 * (not cache.is_on_device)
                assert device.peak_bytes <= max(held, cache.plan.bin_bytes(Tier.DEVICE)) + pages
            cache.load(reader, traffic)
            device.synchronize()
        cache.verify(1)  # against the store's checksums
        return traffic.bytes_from_disk / store.nbytes

    with device.activate():
        yield change


def test_shelves_change_tier_and_shape_without_a_read(change_plan, paging_device):
    if paging_device == "cpu":
        pytest.skip("the CPU has one tier of memory")
    gpu, ram = Tier.DEVICE, Tier.HOST
    assert change_plan(2, 4, [gpu, ram, ram]) == pytest.approx(1, 0.01)
    assert change_plan(2, 4, [ram, gpu, ram]) == 0
    assert change_plan(3, 7, [ram, gpu]) == 0
    assert change_plan(2, 5, [ram, ram, gpu]) == 0


def test_what_is_not_in_memory_or_has_no_room_to_move_is_read(change_plan):
    assert change_plan(1, 7, [Tier.DEVICE, Tier.DEVICE, Tier.DEVICE, Tier.DISK]) == pytest.approx(3 / 4, 0.01)
    assert change_plan(2, 7, [Tier.DEVICE]) == pytest.approx(1 / 2, 0.01)
    # A plan that is all on the device has no pages whose room could be borrowed.
    assert 0 < change_plan(3, 7, [Tier.DEVICE]) <= 0.51
