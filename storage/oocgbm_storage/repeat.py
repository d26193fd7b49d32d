"""Makes huge stores for benchmarks, which take no more disk space, by repeating a store's rows with hard links."""

import dataclasses
import os
from pathlib import Path

from oocgbm_storage.access import Access
from oocgbm_storage.folders.local import restricted_store
from oocgbm_storage.locations import full_name, to_location
from oocgbm_storage.manifest import MANIFEST_NAME
from oocgbm_storage.store import Store
from oocgbm_storage.transaction import Transaction


def repeat_rows(source_store: Store, path: str | os.PathLike[str], times: int, *, overwrite: bool = False) -> Store:
    """Write a store that has the source's rows `times` over, in files that are hard links to the source's.

    `path` must be on the source's file system. Either store can then be removed without harm to the other.
    """
    if times < 1:
        raise ValueError(f"times must be at least 1, not {times}")
    repeated = dataclasses.replace(source_store.manifest, row_segments=source_store.manifest.row_segments * times)
    root = full_name(source_store.path, follow_links=True)
    access = Access.of([str(root), str(root / MANIFEST_NAME)] if isinstance(root, Path) else [])
    with restricted_store(to_location(path), access), Transaction(path, overwrite) as transaction:
        return transaction.commit(transaction.adopt(repeated, source_store, may_copy=False))
