"""Makes stores larger than the disk, for benchmarks."""

import dataclasses
import os

from oocgbm_storage.files import Folder
from oocgbm_storage.layout import CHECKSUMS_NAME, METADATA_NAME
from oocgbm_storage.manifest import ArrayEntry, ArrowEntry, RowSegment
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
        linker = _Linker(source_store._folder, transaction)
        manifest = dataclasses.replace(
            source,
            feature_segments=[linker.arrow_file("features", file) for file in source.feature_segments],
            row_segments=[linker.row_segment(segment) for _ in range(times) for segment in source.row_segments],
        )
        return Store(transaction.folder, transaction.commit(manifest))


@dataclasses.dataclass
class _Linker:
    source: Folder
    transaction: Transaction

    def row_segment(self, segment: RowSegment) -> RowSegment:
        return dataclasses.replace(
            segment,
            bins=[[self.array("bins", array) for array in arrays] for arrays in segment.bins],
            columns={name: self.array("column", array) for name, array in segment.columns.items()},
            kept={name: [self.arrow_file("kept", file) for file in files] for name, files in segment.kept.items()},
        )

    def array(self, kind: str, entry: ArrayEntry) -> ArrayEntry:
        path = self.transaction.new_part(kind)
        chunk_keys = (entry.layout.chunk_key(panel, block) for panel, block in entry.layout.each_chunk())
        for key in (METADATA_NAME, CHECKSUMS_NAME, *chunk_keys):
            self.transaction.folder.link(f"{path}/{key}", self.source, f"{entry.path}/{key}")
        return dataclasses.replace(entry, path=path)

    def arrow_file(self, kind: str, entry: ArrowEntry) -> ArrowEntry:
        path = self.transaction.new_part(kind, ".arrow")
        self.transaction.folder.link(path, self.source, entry.path)
        return dataclasses.replace(entry, path=path)
