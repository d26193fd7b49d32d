"""A copy of some features or rows holds the store's bins and entries, on the device or in the scratch file."""

from dataclasses import replace

import numpy as np
import pytest

from long_runs import flip_bit
from oocgbm.runtime.faults import DamagedCache
from oocgbm.streaming.copied_bins import CopiedBins, RowCopy
from oocgbm.streaming.copied_entries import CopiedRows
from oocgbm.streaming.places import Places
from oocgbm.streaming.plan import COPIED_BINS, Tier
from paging import PLACES

ROOMS = {"resident": (10**7, Tier.DEVICE), "partly spilled": (30_000, Tier.DISK), "spilled": (0, Tier.DISK)}
SMALL_LOADS = {"load_bytes": 1 << 13}


def new_copy(paging, places, room, span_rows=None):
    """`span_rows` gives the copy rows of its own."""
    (entry_room, tier), plan = ROOMS[room], paging.plan
    shape = replace(plan.shape, copied_widths=places.group_widths, copied_entry_bytes=10**7)
    if span_rows:
        shape = replace(shape, block_starts=np.cumsum([0, *span_rows]), live_blocks=np.ones(len(span_rows), bool))
        plan = replace(plan, span_blocks=[range(span, span + 1) for span in range(len(span_rows))])
    tiers = {COPIED_BINS: np.full(len(plan.span_blocks), tier)}
    plan = replace(plan, shape=shape, array_tiers=tiers, copied_page_groups=2, copied_entry_room=entry_room)
    return CopiedBins(places, paging.store.features, plan, paging.memory)


@pytest.mark.parametrize("room", ROOMS)
@pytest.mark.parametrize("place", ["pages", "mixed"])
def test_a_copy_holds_the_features_that_it_was_last_filled_with(mixed, place, room):
    table = mixed.store.features
    with mixed.under(**PLACES[place], **SMALL_LOADS) as bins:
        copy = new_copy(mixed, bins.places, room)
        dense, sparse = bins.places.features, bins.places.sparse
        for features in (np.arange(312), np.arange(5, 312, 3), dense[:9], sparse[-2:]):
            places = Places.of(table, features)
            assert copy.has_room_for(places)
            copy.fill(bins.repacked(places))
            mixed.assert_pages(copy)
            for some in (features[::7], features[-1:]):
                mixed.assert_pages(copy.narrowed(some))
            copy.verify()


@pytest.mark.parametrize("room", ROOMS)
def test_a_copy_of_some_rows_numbers_them_anew(mixed, room):
    """The first span of the copy has rows of two source spans, and source span 1 feeds both. Block 0 gives none."""
    random = np.random.default_rng(0)
    picks = [1024 + np.flatnonzero(random.random(1024) < 0.4), np.arange(5, 900, 2), np.arange(900, 2048), [0, 1026]]
    picks = [np.array(rows, np.int32) for rows in picks]
    copies = [CopiedRows(0, picks[0], 0), CopiedRows(1, picks[1], 0, len(picks[0]))]
    copies += [CopiedRows(1, picks[2], 1), CopiedRows(2, picks[3], 1, len(picks[2]))]
    with mixed.under(**PLACES["mixed"], **SMALL_LOADS) as bins:
        parts = [mixed.expected[:, mixed.plan.spans[own.source_span].start + own.rows] for own in copies]
        expected = [np.hstack(parts[:2]), np.hstack(parts[2:])]
        copy = new_copy(mixed, bins.places, room, [span.shape[1] for span in expected])
        dense = [RowCopy(own.source_span, mixed.device.put(own.rows), own.first_target_row) for own in copies]
        copy.copy(*copy.reading(bins), {0: dense[:2], 1: dense[2:]})
        copy.entries.fill(bins, bins.places, copies)
        for source in (copy, copy.narrowed(np.arange(0, 312, 3))):
            mixed.assert_pages(source, mixed.scan(source, [0, 1]), expected=expected)
        copy.verify()


def test_filling_again_takes_no_more_of_the_scratch_file(mixed):
    with mixed.under(**SMALL_LOADS) as bins:
        copy, ends = new_copy(mixed, bins.places, "spilled"), []
        for _ in range(2):
            copy.fill(bins.repacked(bins.places))
            ends.append(mixed.memory.spill.reserve(0))
        assert ends[0] == ends[1] > mixed.store.nbytes


def test_entries_that_change_on_the_device_are_noticed(mixed):
    with mixed.under() as bins:
        copy = new_copy(mixed, bins.places, "resident")
        copy.fill(bins.repacked(bins.places))
        flip_bit(mixed.device, copy.entries._buffer, 1000)
        with pytest.raises(DamagedCache, match="entries"):
            copy.verify()


def test_entries_that_change_in_the_scratch_file_are_noticed(mixed):
    with mixed.under() as bins:
        copy = new_copy(mixed, bins.places, "spilled")
        first = mixed.memory.spill.reserve(0)
        copy.fill(bins.repacked(bins.places))
        mixed.memory.spill.write(first, mixed.device.put(np.full(4, 255, np.uint8)))
        with pytest.raises(DamagedCache, match="entries"):
            mixed.assert_pages(copy)
