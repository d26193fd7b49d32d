"""Gives one store the parts of another, as hard links under new names."""

import dataclasses

from oocgbm_storage.errors import StoreError
from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.layout import CHECKSUMS_NAME, METADATA_NAME
from oocgbm_storage.manifest import ArrayEntry, ArrowEntry, RowSegment
from oocgbm_storage.transaction import Transaction


@dataclasses.dataclass
class Linker:
    """Adds parts of the store in `source` to a transaction, under new names. At a URL, the server copies them."""

    source: StoreFolder
    transaction: Transaction
    may_copy: bool = True  # whether to copy a file where the file system has no hard links

    def row_segment(self, segment: RowSegment) -> RowSegment:
        return dataclasses.replace(
            segment,
            bins=[[self.array("bins", array) for array in arrays] for arrays in segment.bins],
            columns={name: self.array("column", array) for name, array in segment.columns.items()},
            kept={name: [self.arrow_file("kept", file) for file in files] for name, files in segment.kept.items()},
            skipped=segment.skipped and self.array("column", segment.skipped),
        )

    def array(self, kind: str, entry: ArrayEntry) -> ArrayEntry:
        path = self.transaction.new_part(kind)
        chunk_keys = (entry.layout.chunk_key(panel, block) for panel, block in entry.layout.each_chunk())
        for key in (METADATA_NAME, CHECKSUMS_NAME, *chunk_keys):
            self.link(f"{path}/{key}", f"{entry.path}/{key}")
        return dataclasses.replace(entry, path=path)

    def arrow_file(self, kind: str, entry: ArrowEntry) -> ArrowEntry:
        path = self.transaction.new_part(kind, ".arrow")
        self.link(path, entry.path)
        return dataclasses.replace(entry, path=path)

    def link(self, name: str, source_name: str) -> None:
        if self.transaction.folder.is_remote:
            return self.transaction.link_soon(name, self.source, source_name)
        try:
            self.transaction.folder.link(name, self.source, source_name)
        except StoreError:
            if not self.may_copy:
                raise
            self.transaction.write(name, [self.source.read(source_name)])
