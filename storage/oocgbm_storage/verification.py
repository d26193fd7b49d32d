"""Checks every file of a store."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from oocgbm_storage.array_reader import ArrayReader
from oocgbm_storage.bin_readers import DenseReader, SparseReader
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
    checks = itertools.chain(_row_checks(folder, manifest, problems), _TileChecks(folder, manifest, problems))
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


def _row_checks(folder: StoreFolder, manifest: Manifest, problems: list[StoreError]) -> Iterator[_Check]:
    """Yield the checks of the arrays of whole rows: columns such as the labels, and bins in format 1."""
    for entry in manifest.arrays():
        if isinstance(entry, ArrayEntry):
            array, layout = ArrayReader(folder, entry), entry.layout
            problems.extend(_attempt(array.check_metadata) + _attempt(array.load_checksums))
            for slab, block in layout.each_chunk():
                size = len(layout.groups_in(slab)) * layout.rows_in(block) * layout.width
                yield functools.partial(array.check_chunk, slab, block), size if layout.holds_bins else 0


class _TileChecks:
    """The checks of the dense and sparse arrays. Damage that shows while they are listed is added to `problems`."""

    def __init__(self, folder: StoreFolder, manifest: Manifest, problems: list[StoreError]) -> None:
        self._folder, self._manifest, self._problems = folder, manifest, problems
        self._bins = StoreBins(folder, manifest)

    def __iter__(self) -> Iterator[_Check]:
        for entry in self._manifest.arrays():
            for name, content in entry.derived_files() if isinstance(entry, SparseEntry) else ():
                yield functools.partial(read_checked, self._folder, name, len(content), text_checksum([content])), 0
        for first, stop in itertools.pairwise(self._bins.first_blocks):
            span, _ = self._bins.locate(first)
            self._problems += (faults := _attempt(span.check_features))
            for index, (reader, _, _) in enumerate(span.arrays):
                if isinstance(reader, DenseReader | SparseReader):
                    self._problems += _attempt(functools.partial(getattr, reader, "features"))
                    for block in range(stop - first):
                        yield from self._of_block(span, index, reader, block, is_described=not faults)

    def _of_block(
        self, span: BlockReader, index: int, reader: DenseReader | SparseReader, block: int, is_described: bool
    ) -> Iterator[_Check]:
        """Yield a check for each tile of an array in a block. Without its index, only the tiles' sizes are checked."""
        faults = _attempt(functools.partial(reader.checksums, block))
        self._problems += faults
        for slab in range(reader.layout.slabs):
            if size := reader.used_bytes(slab, block):
                check = functools.partial(_check_chunks, span, index) if is_described and not faults else _check_file
                yield functools.partial(check, reader, slab, block), size


@retried
def _check_file(reader: DenseReader | SparseReader, slab: int, block: int) -> None:
    with reader.folder.reading(*reader.tile(slab, block)) as file:
        reader.check_padding(file, slab, block)


def _check_chunks(span: BlockReader, index: int, reader: DenseReader | SparseReader, slab: int, block: int) -> None:
    chunks = np.array(reader.chunks_in(slab))
    sizes = reader.locate(block, chunks).sizes
    for some in batches(sizes, READ_STEP_BYTES):
        out = np.empty(sizes[some].sum(), np.uint8)
        span.read(block, span.first_chunks[index] + chunks[some], out, direct=False, check=True)
    if reader.folder.is_remote and reader.used_bytes(slab, block) < reader.tile(slab, block)[1]:
        _check_file(reader, slab, block)


def _attempt(check: Callable[[], object]) -> list[StoreError]:
    try:
        check()
    except Inaccessible:
        raise
    except StoreError as error:
        return [StoreError(*error.args)]  # A fresh error, since a traceback would keep the read buffers alive.
    return []
