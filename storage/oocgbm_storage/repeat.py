"""Makes stores larger than the disk, for benchmarks."""

import dataclasses
import os

from oocgbm_storage.linking import Linker
from oocgbm_storage.store import Store
from oocgbm_storage.transaction import Transaction


def repeat_rows(source_store: Store, path: str | os.PathLike[str], times: int, *, overwrite: bool = False) -> Store:
    """A store with the source's rows and columns `times` over, whose files are hard links to the source's.

    `path` must be on the source's file system. Either store can then be removed without harm to the other.
    """
    if times < 1:
        raise ValueError(f"times must be at least 1, not {times}")
    source = source_store._manifest
    with Transaction(path, overwrite) as transaction:
        linker = Linker(source_store._folder, transaction)
        manifest = dataclasses.replace(
            source,
            feature_segments=[linker.arrow_file("features", file) for file in source.feature_segments],
            row_segments=[linker.row_segment(segment) for _ in range(times) for segment in source.row_segments],
        )
        return Store(transaction.folder, transaction.commit(manifest))
