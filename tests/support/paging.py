"""A store's bins under a plan that the test dictates, and what their pages must hold."""

import contextlib
import ctypes
import itertools
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from oocgbm.params import Params
from oocgbm.planning.design import design_run
from oocgbm.planning.workload import Table, Workload
from oocgbm.selection import RowRange
from oocgbm.streaming.bins import NO_GROUPS, PageRequest
from oocgbm.streaming.pager import Pager
from oocgbm.streaming.plan import Budgets, Ring, Tier, strip_bytes
from oocgbm.streaming.reader import ChunkReader
from oocgbm.streaming.repacking import PackBuffer
from oocgbm.streaming.row_state import Memory, SpillFile
from oocgbm.streaming.stored_bins import StoredBins
from oocgbm.streaming.tile_cache import TileCache
from oocgbm.streaming.traffic import Traffic
from store_samples import MIXED_BINS, Sample

BLOCK_ROWS = 1024
ROWS = 5 * BLOCK_ROWS + 3
PLACES = {
    "pages": {"pages": [True], "on_device": 1},
    "device": {"on_device": 1},
    "host": {"in_ram": 1},
    "disk": {},
    "mixed": {"pages": [False, True, False, False, False], "on_device": 0.25, "in_ram": 0.4},
}
"""Arguments of `Paging.under`. The CPU has no RAM beside its device, so there those bins stay on disk."""


def write_sample(path, density=None, rows=ROWS, bin_counts=MIXED_BINS * 3):
    """Returns a store and its bins. With a `density`, most features are sparse."""
    sample = Sample.random(rows, bin_counts) if density is None else Sample.mixed(rows, bin_counts, density=density)
    return sample.write(path, chunk_rows=BLOCK_ROWS, chunk_features=20), sample.bins


def flip_on_disk(store, block, feature):
    """Flips a bit of the feature's chunk, and returns a function that mends it, and the file."""
    chunk = store.find_chunks(block, [feature]).chunks
    path = Path(re.search(r" in (\S+)$", store.describe_chunk(block, int(chunk[0])))[1])
    content, own = path.read_bytes(), np.empty(store.chunk_sizes(block)[chunk[0]], np.uint8)
    store.read_chunks(block, chunk, own)
    damaged = bytearray(content)
    damaged[content.index(own.tobytes())] ^= 1
    path.write_bytes(damaged)
    return lambda: path.write_bytes(content), path


def bytes_at(device, location, size):
    if hasattr(device, "gpu_id"):
        import cupy

        memory = cupy.cuda.UnownedMemory(int(location), int(size), None)
        return device.get(cupy.ndarray(int(size), np.uint8, cupy.cuda.MemoryPointer(memory, 0))).tobytes()
    return ctypes.string_at(int(location), int(size))


def packed_strip(bins, places, group):
    """The bytes of one group of `places`, for `bins` [the table's features, rows]."""
    words, is_own = np.zeros((bins.shape[1], places.group_widths[group] // 4), "<u4"), places.first_bits // 256 == group
    for feature, bit in zip(places.features[is_own], places.first_bits[is_own] % 256, strict=True):
        words[:, bit // 32] |= bins[feature].astype(np.uint32) << np.uint32(bit % 32)
    return words.tobytes()


class Paging:
    """A store with a cache on `device`. `expected` are its bins, as [features, rows]."""

    def __init__(self, device, store, expected):
        self.device, self.store, self.expected, self.cache = device, store, expected, TileCache(store, device)

    @contextlib.contextmanager
    def under(self, *, load_bytes=1 << 16, slots=3, direct=False, remembered_bytes=0, **choices):
        """Gives the bins, once the cache has loaded under the plan that `choices` give to `table_plan`."""
        device, self.traffic = self.device, Traffic()
        plan, self.plan = self.table_plan(**choices)
        ring = Ring(slots, max(load_bytes, self.plan.shape.largest_chunk))
        plan = replace(
            plan, read_ring=ring._replace(slots=max(slots - 1, 1)), gpu_ring=Ring(0, 0) if device.is_host else ring
        )
        plan = replace(plan, remembered_bytes=remembered_bytes, remembered_table_bytes=remembered_bytes)
        self.cache.adopt(self.plan)
        self.peak_of_adoption = device.peak_bytes
        with (
            contextlib.closing(ChunkReader(device, plan, direct, self.traffic)) as reader,
            contextlib.closing(SpillFile(device, Path(tempfile.gettempdir()), 1 << 16, self.traffic)) as spill,
        ):
            try:
                pager = Pager(device, plan, reader, self.traffic)
                buffer = PackBuffer(
                    device, self.plan.page_groups * int(strip_bytes(max(self.plan.span_rows), np.array(32)))
                )
                self.memory = Memory(
                    device, spill, self.traffic, 1 << 16, device.empty(1 << 16, np.uint8), buffer, ring[1]
                )
                bins = StoredBins(self.cache, pager, buffer)
                self.cache.load(bins, pager, self.traffic)
                yield bins
            finally:
                device.synchronize()

    def table_plan(
        self, pages=(False,), on_device=0, in_ram=0, span_blocks=2, shelf_groups=3, usable=None, spare_bytes=0
    ):
        """`pages` is dealt to the shelves in turn. `on_device` and `in_ram` are shares of the remaining chunks."""
        store, is_host = self.store, self.device.is_host
        usable = np.arange(len(store.features)) if usable is None else usable
        workload = Workload.from_params(Params.parse(), [Table(store, [RowRange(0, store.rows)])], usable)
        plan = design_run(
            workload, Budgets(None if is_host else 10**9, 10**9, 2, self.device.kernels.row_list_bytes)
        ).plan
        shape, blocks = plan.tables[0].shape, range(len(store.block_starts) - 1)
        spans = [blocks[first : first + span_blocks] for first in blocks[::span_blocks]]
        table = replace(
            plan.tables[0],
            span_blocks=spans,
            page_groups=4,
            shelf_groups=shelf_groups,
            has_pages=np.resize(pages, (len(spans), -(-len(shape.group_widths) // shelf_groups))),
            array_tiers={name: np.full(len(spans), Tier.DISK, np.uint8) for name in shape.arrays},
            spare_bytes=spare_bytes,
        )
        packed_share = table.packed_bytes / (shape.rows * shape.row_bytes) if shape.row_bytes else 0
        rest = shape.stored_bytes - int(packed_share * shape.dense_bytes)
        sizes = {Tier.DEVICE: int(rest * on_device), Tier.HOST: 0 if is_host else int(rest * in_ram)}
        room = {tier: 2 * size if size == rest else size for tier, size in sizes.items()}
        return plan, replace(table, chunk_bytes=sizes | {Tier.DISK: rest - sum(sizes.values())}, chunk_room=room)

    def scan(self, source, spans=None):
        """Requests for all that `source` has, once."""
        groups, step = np.arange(len(source.places.group_widths), dtype=np.int32), source.page_groups
        pages = [(groups[first : first + step], None, range(0)) for first in range(0, len(groups), step)]
        pages += [(NO_GROUPS, None, range(len(self.expected)))] if len(source.places.sparse) else []
        return [PageRequest(span, *page) for span in spans or range(len(self.plan.spans)) for page in pages]

    def assert_pages(self, source, requests=None, stop_after=None, expected=None):
        """`expected[span]` are the bins of each span, if they are not the store's."""
        requests = self.scan(source) if requests is None else requests
        expected = expected or [self.expected[:, rows.start : rows.stop] for rows in self.plan.spans]
        wrong = []
        with source.pages(requests) as pages:
            for request, page in itertools.islice(zip(requests, pages, strict=True), stop_after):
                bins, places = expected[request.span], source.places if request.places is None else request.places
                assert (page.groups.tolist(), page.rows) == (request.groups.tolist(), bins.shape[1])
                for group, location in zip(request.groups, page.locations, strict=True):
                    strip = packed_strip(bins, places, group)
                    wrong += [(request.span, group)] * (bytes_at(self.device, location, len(strip)) != strip)
                features = places.sparse_within(request.sparse)
                lines, rows = np.nonzero(bins[features] != self.store.features.omitted_bin[features, None])
                entries = np.column_stack([features[lines], rows, bins[features[lines], rows]])
                wrong += [(request.span, request.sparse)] * (
                    not np.array_equal(self.entries_in(page, features), entries)
                )
        assert not wrong  # The pager may report damage only at the end.

    def entries_in(self, page, features):
        """The page's entries of `features`, as sorted lines of feature, row and bin."""
        found = [np.empty((0, 3), np.int64)]
        for entries in page.entries:
            assert self.device.get(entries.on_device).tobytes() == entries.table.tobytes()
            for location, count, first_feature, first_row, bits in entries.table.tolist():
                assert (count > 0, location % 4) == (True, 0)
                keys, bins = np.divmod(
                    np.frombuffer(bytes_at(self.device, location, 4 * count), "<u4").astype(int), 2**bits
                )
                found.append(np.column_stack([first_feature + keys // 65536, first_row + keys % 65536, bins]))
        found = np.concatenate(found)
        return found[np.lexsort(found.T[::-1])][np.isin(np.sort(found[:, 0]), features)]
