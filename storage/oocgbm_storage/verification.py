"""Checks every file of a store."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from oocgbm_storage.array_reader import ArrayReader
from oocgbm_storage.errors import Inaccessible, StoreError
from oocgbm_storage.feature_file import check_arrow_file
from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.manifest import Manifest, read_manifest


def find_damage(
    folder: StoreFolder, manifest: Manifest, on_bytes: Callable[[int], object] | None, threads: int
) -> list[StoreError]:
    """Check the manifest and every file that it lists, and return one error for each that is damaged or missing.
    `on_bytes` is called with the bytes of bins in each tile that has been checked."""
    problems = _attempt(functools.partial(read_manifest, folder))
    for file in manifest.arrow_files():
        problems += _attempt(functools.partial(check_arrow_file, folder, file))

    def chunk_checks() -> Iterator[tuple[Callable[[], None], int]]:
        for entry in manifest.arrays():
            array, layout = ArrayReader(folder, entry), entry.layout
            problems.extend(_attempt(array.check_metadata) + _attempt(array.load_checksums))
            for slab, block in layout.each_chunk():
                size = len(layout.groups_in(slab)) * layout.rows_in(block) * layout.width
                yield functools.partial(array.check_chunk, slab, block), size if layout.holds_bins else 0

    with ThreadPoolExecutor(threads, thread_name_prefix="oocgbm-verify") as pool:
        started = ((pool.submit(_attempt, check), size) for check, size in chunk_checks())
        # Only a few checks are started ahead, since a store may have millions of chunks.
        pending = collections.deque(itertools.islice(started, 2 * threads))
        while pending:
            future, size = pending.popleft()
            pending.extend(itertools.islice(started, 1))
            problems.extend(future.result())
            if on_bytes is not None and size:
                on_bytes(size)
    return problems


def _attempt(check: Callable[[], object]) -> list[StoreError]:
    try:
        check()
    except Inaccessible:
        raise
    except StoreError as error:
        return [StoreError(*error.args)]  # A fresh error, since a traceback would keep the read buffers alive.
    return []
