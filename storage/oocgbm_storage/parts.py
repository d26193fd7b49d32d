"""The manifest's entries, each of which describes one part of a store: an array or an Arrow file."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from oocgbm_storage.dense_layout import DenseLayout
from oocgbm_storage.layout import CHECKSUMS_NAME, METADATA_NAME, Layout
from oocgbm_storage.sparse_layout import COUNTS_KEY, ENTRY_BYTES, SparseLayout


@dataclasses.dataclass(frozen=True)
class ArrowEntry:
    """One Arrow IPC file. `size` is in bytes."""

    path: str
    rows: int
    size: int
    checksum: str

    def file_sizes(self) -> Iterator[tuple[str, int]]:
        yield self.path, self.size


@dataclasses.dataclass(frozen=True)
class FeatureFileEntry(ArrowEntry):
    """A feature table whose edges can be read one feature at a time. They are the bytes [edges_start, edges_stop)."""

    edges_start: int
    edges_stop: int
    outline_checksum: str  # of all the other bytes


@dataclasses.dataclass(frozen=True)
class ArrayEntry:
    """A zarr array of whole rows: a column such as the labels, or bins in format 1."""

    path: str
    layout: Layout
    metadata_checksum: str
    strips_checksum: str

    @property
    def index_checksum(self) -> str:
        return self.strips_checksum

    @property
    def nbytes(self) -> int:
        return self.layout.groups * self.layout.rows * self.layout.width

    def file_sizes(self) -> Iterator[tuple[str, int]]:
        """Yield the name and size in bytes of each of the array's files: its metadata, checksums and chunks."""
        layout = self.layout
        yield f"{self.path}/{METADATA_NAME}", len(layout.zarr_metadata())
        yield f"{self.path}/{CHECKSUMS_NAME}", 8 * layout.blocks * layout.groups
        yield from ((f"{self.path}/{layout.chunk_key(*at)}", layout.chunk_bytes) for at in layout.each_chunk())


@dataclasses.dataclass(frozen=True)
class DenseEntry:
    """An array of column chunks. Its zarr.json lists its features."""

    path: str
    layout: DenseLayout
    metadata_size: int
    metadata_checksum: str
    index_checksum: str
    kind: str = "dense"

    index_tables = 1  # checksums

    @property
    def nbytes(self) -> int:
        return self.layout.features * self.layout.blocks * self.layout.column_bytes

    def file_sizes(self) -> Iterator[tuple[str, int]]:
        layout = self.layout
        yield from _index_sizes(self)
        for block, slab in itertools.product(range(layout.blocks), range(layout.slabs)):
            yield f"{self.path}/{layout.tile_key(slab, block)}", layout.tile_bytes


@dataclasses.dataclass(frozen=True)
class SparseEntry:
    """An array of the entries of sparse features. Its zarr.json lists its features and bundles."""

    path: str
    layout: SparseLayout
    metadata_size: int
    metadata_checksum: str
    index_checksum: str
    tile_entries: list[list[int]]  # by block and slab; a tile without entries has no files
    kind: str = "sparse"

    index_tables = 2  # checksums and counts

    @functools.cached_property
    def nbytes(self) -> int:
        return ENTRY_BYTES * sum(map(sum, self.tile_entries))

    def counts_file(self) -> tuple[str, int]:
        """Return the name and size of the file with the number of entries of each block and bundle."""
        return f"{self.path}/{COUNTS_KEY}", 4 * self.layout.blocks * self.layout.chunks

    def derived_files(self) -> Iterator[tuple[str, bytes]]:
        """Yield the name and content of each file that follows from this entry, and that only zarr needs."""
        tiles = itertools.starmap(self.layout.tile_metadata, self._tiles())
        for key, content in itertools.chain([self.layout.counts_metadata()], tiles):
            yield f"{self.path}/{key}", content

    def file_sizes(self) -> Iterator[tuple[str, int]]:
        layout = self.layout
        yield from _index_sizes(self)
        yield self.counts_file()
        yield from ((name, len(content)) for name, content in self.derived_files())
        for slab, block, entries in self._tiles():
            yield f"{self.path}/{layout.tile_key(slab, block)}", ENTRY_BYTES * entries

    def _tiles(self) -> Iterator[tuple[int, int, int]]:
        for block, slabs in enumerate(self.tile_entries):
            yield from ((slab, block, entries) for slab, entries in enumerate(slabs) if entries)


BinEntry = DenseEntry | SparseEntry | ArrayEntry


def _index_sizes(entry: DenseEntry | SparseEntry) -> Iterator[tuple[str, int]]:
    yield f"{entry.path}/{METADATA_NAME}", entry.metadata_size
    yield f"{entry.path}/{CHECKSUMS_NAME}", 8 * entry.layout.blocks * (entry.index_tables + entry.layout.chunks)


def parse_file(fields: Mapping[str, Any]) -> ArrowEntry:
    return _build(FeatureFileEntry if "outline_checksum" in fields else ArrowEntry, fields)


def parse_array(fields: Mapping[str, Any]) -> ArrayEntry:
    layout = fields["layout"]
    return _build(ArrayEntry, fields, layout=Layout(layout["dtype"], tuple(layout["shape"]), tuple(layout["chunks"])))


def parse_bins(fields: Mapping[str, Any]) -> BinEntry:
    if "kind" not in fields:
        return parse_array(fields)
    entry, layout = {"dense": (DenseEntry, DenseLayout), "sparse": (SparseEntry, SparseLayout)}[fields["kind"]]
    return _build(entry, fields, layout=_build(layout, fields["layout"]))


def _build(kind: Any, fields: Mapping[str, Any], **parsed: Any) -> Any:
    """Make the dataclass `kind` from JSON `fields`, ignoring unknown keys so that adding one needs no new version."""
    return kind(**{name: fields[name] for name in kind.__dataclass_fields__} | parsed)
