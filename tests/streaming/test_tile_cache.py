"""A cache holds what its plan says, notices damage, and under another plan reuses the bins that it has."""

import re

import numpy as np
import pytest

import oocgbm
from long_runs import flip_bit
from oocgbm.runtime.faults import DamagedCache
from oocgbm.streaming.plan import Tier
from oocgbm.streaming.tile_cache import TileCache
from paging import BLOCK_ROWS, PLACES, Paging, write_sample
from store_samples import Sample
from training_samples import QUIET

ROOMY = {"spare_bytes": 10**8}


@pytest.fixture(scope="module")
def twelve_blocks(tmp_path_factory):
    return write_sample(tmp_path_factory.mktemp("tall") / "store", rows=12 * BLOCK_ROWS)


@pytest.fixture
def tall(device, twelve_blocks):
    return Paging(device, *twelve_blocks)


def share_read(paging, **plan):
    """Changes the plan, and returns the share of the store that loading read.

    Packing reads a little more than the pages hold, since narrow features share their chunks with those of other pages.
    """
    device, held = paging.device, paging.cache.held_bytes(Tier.DEVICE)
    device.reset_peak()
    with paging.under(**plan) as bins:
        read = paging.traffic.bytes_from_disk
        if not device.is_host and not hasattr(device, "gpu_id"):
            assert paging.peak_of_adoption <= max(held, paging.plan.bin_bytes(Tier.DEVICE)) + paging.plan.spare_bytes
        paging.assert_pages(bins)
    paging.cache.verify()
    return read / paging.store.nbytes


@pytest.mark.parametrize("place", PLACES)
def test_the_same_plan_again_reads_nothing(mixed, place):
    share_read(mixed, **PLACES[place])
    held = list(map(mixed.cache.held_bytes, Tier))
    assert share_read(mixed, **PLACES[place]) == 0
    assert list(map(mixed.cache.held_bytes, Tier)) == held


@pytest.mark.parametrize(("on_device", "in_ram"), [(0.2, 0.5), (0.7, 0.1), (0.5, 0.5), (0.05, 0)])
def test_each_tier_is_filled_closely_within_its_room_and_from_all_over_the_store(tall, on_device, in_ram):
    with tall.under(on_device=on_device, in_ram=in_ram):
        for tier, room in tall.plan.chunk_room.items():
            assert 0.85 * room <= tall.cache.held_bytes(tier) <= room
            blocks = [block for shelf in tall.cache.chunks if shelf.tier == tier for block in shelf.chunks.blocks]
            assert set(np.array(blocks) // 3) == ({0, 1, 2, 3} if room else set())
        ids = np.concatenate([shelf.chunks.ids for shelf in tall.cache.chunks])
        assert len(set(ids)) == len(ids)


def test_pages_change_shape_without_a_read(tall):
    assert share_read(tall, pages=[True], span_blocks=2, shelf_groups=4) == pytest.approx(1, 0.05)
    assert share_read(tall, pages=[True], span_blocks=3, shelf_groups=7, **ROOMY) == 0
    assert share_read(tall, pages=[True], span_blocks=2, shelf_groups=5, **ROOMY) == 0


def test_when_other_shelves_become_pages_only_what_has_left_memory_is_read(tall):
    if tall.device.is_host:
        pytest.skip("the CPU has one tier of memory")
    cache, plan = tall.cache, {"in_ram": 1, **ROOMY}
    assert share_read(tall, pages=[True, False, False], span_blocks=2, shelf_groups=4, **plan) == pytest.approx(1, 0.05)
    for pages, span_blocks, groups in [
        ([False, True, False], 2, 4),
        ([False, True], 3, 7),
        ([False, False, True], 2, 5),
    ]:
        on_device, in_ram = cache.held_bytes(Tier.DEVICE), set(cache.chunks)
        share_read(tall, pages=pages, span_blocks=span_blocks, shelf_groups=groups, **plan)
        given_up = sum(len(shelf.buffer) for shelf in in_ram - set(cache.chunks))
        assert tall.traffic.bytes_from_disk <= on_device + given_up
        assert tall.traffic.bytes_from_disk < 0.6 * tall.store.nbytes


@pytest.mark.parametrize("place", ["device", "host"])
def test_pages_are_packed_from_the_chunks_in_memory_which_then_go(tall, place):
    first = share_read(tall, **PLACES[place])
    assert first + share_read(tall, pages=[True], **ROOMY) == pytest.approx(1, abs=0.05 * (first == 0))
    assert not list(tall.cache.chunks)


def test_what_is_not_in_memory_or_has_no_room_to_move_is_read(tall):
    assert share_read(tall, pages=[True, True, True, False], span_blocks=1, shelf_groups=7) == pytest.approx(
        3 / 4, 0.02
    )
    assert share_read(tall, pages=[True], span_blocks=2, shelf_groups=7) == pytest.approx(1 / 2, 0.02)
    assert 0 < share_read(tall, pages=[True], span_blocks=3, shelf_groups=7) <= 0.51


@pytest.mark.parametrize("place", ["pages", "device", "mixed"])
def test_a_run_on_other_features_is_not_served_those_of_the_last(mixed, place):
    for usable in (np.arange(0, 312, 2), np.arange(1, 312, 2), np.arange(100), None):
        share_read(mixed, **PLACES[place], usable=usable, **ROOMY)
        assert mixed.cache.held_bytes(Tier.HOST) <= mixed.plan.chunk_room[Tier.HOST]
        if place != "mixed":
            share_read(mixed, **PLACES[place], usable=usable)
            assert mixed.traffic.bytes_scanned == 0


def test_a_smaller_plan_gives_memory_back(mixed):
    share_read(mixed, **PLACES["device"])
    assert share_read(mixed, on_device=0.3) < 0.05
    assert 0 < mixed.cache.held_bytes(Tier.DEVICE) <= 0.3 * mixed.store.nbytes


def test_only_idle_caches_are_emptied(dense, mixed):
    for paging in (dense, mixed):
        share_read(paging, **PLACES["mixed"])
    mixed.cache.in_use = True
    TileCache.empty_idle()
    assert share_read(mixed, **PLACES["mixed"]) == 0
    assert not any(map(dense.cache.held_bytes, Tier))
    assert share_read(dense, **PLACES["mixed"]) > 0.3


@pytest.mark.parametrize("kind", ["page", "sparse chunk", "dense chunk"])
def test_a_shelf_that_changes_on_the_device_is_named_and_it_alone_is_read_again(mixed, kind):
    cache, plan = mixed.cache, PLACES["pages" if kind == "page" else "device"]
    share_read(mixed, **plan)
    if kind == "page":
        buffer, name = next(iter(cache.pages.buffers.values())), str(mixed.store.path)
    else:
        shelf = list(cache.chunks)[0 if kind == "sparse chunk" else -1]
        buffer, name = shelf.buffer, shelf.chunks.describe(0)
    flip_bit(mixed.device, buffer)
    memory = "RAM" if mixed.device.is_host else "GPU memory"
    with pytest.raises(DamagedCache, match=f"{re.escape(name)}.* has changed in {memory}$"):
        cache.verify()
    share_read(mixed, **plan)
    assert mixed.traffic.bytes_from_disk == pytest.approx(len(buffer), rel=0.15 if kind == "page" else 0)


def test_damage_is_still_found_after_the_pages_have_changed_shape(tall):
    share_read(tall, pages=[True])
    flip_bit(tall.device, next(iter(tall.cache.pages.buffers.values())))
    with tall.under(pages=[True], span_blocks=3, shelf_groups=2, **ROOMY), pytest.raises(DamagedCache):
        tall.cache.verify()


@pytest.mark.parametrize("paging_device", ["simulated"], indirect=True)
def test_a_run_with_a_few_more_leaves_reads_little_of_a_store_that_is_in_both_memories(paging_device, tmp_path):
    store = Sample.random(16_384, [20] * 1280).write(tmp_path / "store", chunk_rows=4096)
    data, params = oocgbm.Dataset(store.path), {"device_type": paging_device, "gpu_memory": "12MB", "look_ahead": False}
    first, second = (oocgbm.train(QUIET | params | {"num_leaves": leaves}, data, 1).report for leaves in (31, 40))
    assert first["bytes_from_disk"] == store.nbytes
    assert 0.2 * store.nbytes < data._cache.held_bytes(Tier.DEVICE) < 0.6 * store.nbytes
    assert second["bytes_from_disk"] < 0.1 * store.nbytes
