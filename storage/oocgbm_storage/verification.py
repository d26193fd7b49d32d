"""Checks every file of a store."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from oocgbm_storage.array_reader import ArrayReader
from oocgbm_storage.block_reader import BlockReader
from oocgbm_storage.checksums import READ_STEP_BYTES, read_checked, text_checksum
from oocgbm_storage.chunks import batches
from oocgbm_storage.errors import Inaccessible, StoreError
from oocgbm_storage.feature_file import check_arrow_file
from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.manifest import Manifest, read_manifest
from oocgbm_storage.parts import ArrayEntry, SparseEntry
from oocgbm_storage.retries import retried
from oocgbm_storage.store_bins import StoreBins

# A check, and the bytes of bins that it covers.
_Check = tuple[Callable[[], object], int]


def find_damage(
    folder: StoreFolder, manifest: Manifest, on_bytes: Callable[[int], object] | None, threads: int
) -> list[StoreError]:
    """Check the manifest and every file that it lists, and return one error for each that is damaged or missing.
    `on_bytes` is called with the bytes of bins in each tile that has been checked."""
    problems = _attempt(functools.partial(read_manifest, folder))
    for file in manifest.arrow_files():
        problems += _attempt(functools.partial(check_arrow_file, folder, file))
    checks = itertools.chain(_column_checks(folder, manifest, problems), _bin_checks(folder, manifest, problems))
    with ThreadPoolExecutor(threads, thread_name_prefix="oocgbm-verify") as pool:
        started = ((pool.submit(_attempt, check), size) for check, size in checks)
        # Only a few checks are started ahead, since a store may have millions of chunks.
        pending = collections.deque(itertools.islice(started, 2 * threads))
        while pending:
            future, size = pending.popleft()
            pending.extend(itertools.islice(started, 1))
            problems.extend(future.result())
            if on_bytes is not None and size:
                on_bytes(size)
    # The fault of a file that other checks need is found by each of them.
    return list({str(problem): problem for problem in problems}.values())


def _column_checks(folder: StoreFolder, manifest: Manifest, problems: list[StoreError]) -> Iterator[_Check]:
    """Yield the checks of all arrays but for their tiles of bins. Add to `problems` the damage that shows at once."""
    for entry in manifest.arrays():
        if isinstance(entry, ArrayEntry):
            array = ArrayReader(folder, entry)
            problems.extend(_attempt(array.check_metadata) + _attempt(array.load_checksums))
            for block in () if entry.layout.holds_bins else range(entry.layout.blocks):
                yield functools.partial(array.check_block, block), 0
        elif isinstance(entry, SparseEntry):
            yield functools.partial(_check_size, folder, *entry.counts_file()), 0
            for name, content in entry.derived_files():
                yield functools.partial(read_checked, folder, name, len(content), text_checksum([content])), 0


def _bin_checks(folder: StoreFolder, manifest: Manifest, problems: list[StoreError]) -> Iterator[_Check]:
    """Yield a check for each tile of bins, which goes as far as the intact metadata allows. Add to `problems` the
    damage in that metadata."""
    bins = StoreBins(folder, manifest)
    for first_block, stop in itertools.pairwise(bins.first_blocks):
        span, _ = bins.locate(first_block)
        problems += (span_faults := _attempt(span.check_features))
        for index, (reader, first, _) in enumerate(span.arrays):
            problems += (list_faults := _attempt(functools.partial(getattr, reader, "features")))
            for block in range(stop - first_block):
                problems += (index_faults := _attempt(functools.partial(reader.checksums, first + block)))
                # The span's own reading needs the indexes of all its arrays.
                is_described = not span_faults and not _attempt(functools.partial(span.checksums, block))
                is_indexed = not index_faults and not (reader.is_sparse and list_faults)
                for slab in range(reader.slabs):
                    if size := reader.used_bytes(slab, first + block):
                        check = functools.partial(_check_tile, span, index, slab, block, is_indexed, is_described)
                        yield check, size


def _check_tile(span: BlockReader, index: int, slab: int, block: int, is_indexed: bool, is_described: bool) -> None:
    """Check a tile of the span's array `index`: its size, its checksums if the array `is_indexed`, and its entries if
    the store's features are known (`is_described`)."""
    reader, first, _ = span.arrays[index]
    if is_indexed:
        chunks = np.array(reader.chunks_in(slab))
        sizes = reader.locate(first + block, chunks).sizes
        for some in batches(sizes, READ_STEP_BYTES):
            out = np.empty(sizes[some].sum(), np.uint8)
            if is_described:
                span.read(block, span.first_chunks[index] + chunks[some], out, direct=False, check=True)
            else:
                spots, name = reader.locate(first + block, chunks[some]), functools.partial(span.name, index)
                reader.read(first + block, spots, out, False, True, name)
    if not is_indexed or reader.used_bytes(slab, first + block) < reader.tile(slab, first + block)[1]:
        reader.check_tile(slab, first + block)


@retried
def _check_size(folder: StoreFolder, name: str, size: int) -> None:
    with folder.reading(name, size):
        pass


def _attempt(check: Callable[[], object]) -> list[StoreError]:
    try:
        check()
    except Inaccessible:
        raise
    except StoreError as error:
        return [StoreError(*error.args)]  # A fresh error, since a traceback would keep the read buffers alive.
    return []
