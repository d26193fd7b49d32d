"""Writes and reads feature tables as Arrow IPC files, with a row for each feature.

Arrays go to and from Arrow as raw buffers. That copies nothing (the edges of 100,000 features take 200 MB), and it
avoids pyarrow's own conversions, which import pandas.
"""

import contextlib
import copy
import io
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from oocgbm_storage.checksums import file_checksum, read_checked, run_checksums, text_checksum
from oocgbm_storage.features import NUMBER_FIELDS, FeatureTable, all_dense
from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.names import Names
from oocgbm_storage.parts import ArrowEntry, FeatureFileEntry
from oocgbm_storage.retries import retried

EDGE_BYTES = 8
# Format 1 cuts a packed row into *groups* of this many bytes.
GROUP_BYTES = 32
# A table with fewer bytes of dense features' edges than this, for each feature, is compressed and read whole. It is
# mostly statistics, which compress well, and a sparse feature's row may well be larger than its entries.
_MOST_COMPRESSED_EDGE_BYTES = 256

# A validation store has the table of its training store, and one copy of the edges is enough.
_loaded: "weakref.WeakValueDictionary[tuple[str, ...], FeatureTable]" = weakref.WeakValueDictionary()
# The packing of format 1's segments is noted when their table is read, to save reading its file again.
_packings: "weakref.WeakKeyDictionary[FeatureTable, dict[str, StripPlaces]]" = weakref.WeakKeyDictionary()


class StripPlaces(NamedTuple):
    """Where format 1 keeps the features of one feature segment in a packed row."""

    first_bits: np.ndarray  # int64
    bits: np.ndarray  # uint8
    groups: np.ndarray  # int64: the group of each feature
    group_widths: np.ndarray  # int64 [groups], in bytes


class _BufferList(io.RawIOBase):
    """A writable file that keeps a reference to each buffer written to it, instead of copying the bytes."""

    def __init__(self) -> None:
        self.buffers: list[Any] = []

    def writable(self) -> bool:
        return True

    def write(self, buffer: Any) -> int:
        self.buffers.append(memoryview(buffer).cast("B"))
        return len(self.buffers[-1])


def encode_features(segment: FeatureTable) -> list[Any]:
    """Return the bytes of the Arrow IPC file that stores the feature table `segment`, as a list of buffers."""
    numbers = {field: getattr(segment, field).astype(dtype, copy=False) for field, dtype in NUMBER_FIELDS.items()}
    batch = feature_batch(segment, numbers, lists_names=not segment.names.are_defaults)
    sizes = EDGE_BYTES * np.diff(segment.edge_offsets)
    if sizes.sum(where=~segment.is_sparse) <= _MOST_COMPRESSED_EDGE_BYTES * len(segment):
        return encode_batch(batch, "zstd")
    checksums = run_checksums(np.ascontiguousarray(segment.edges).view(np.uint8), sizes)
    return encode_batch(batch.append_column("edges_checksum", _arrow_numbers(checksums)))


def _arrow_numbers(values: np.ndarray) -> Any:
    import pyarrow as pa

    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def feature_batch(segment: FeatureTable, numbers: Mapping[str, np.ndarray], *, lists_names: bool) -> Any:
    """Return a record batch of the names (or nulls), the columns `numbers`, the edges and the categories."""
    import pyarrow as pa

    def column(kind: Any, buffers: Sequence[Any], children: Sequence[Any] | None = None) -> Any:
        return pa.Array.from_buffers(kind, len(segment), [None, *map(pa.py_buffer, buffers)], children=children)

    def categories(kind: Any, text: bool) -> Any:
        chosen = {
            feature: values
            for feature, values in segment.categories.items()
            if any(isinstance(value, str) for value in values) == text
        }
        lists = pa.large_list(kind)
        return pa.array(map(chosen.get, range(len(segment))), lists) if chosen else pa.nulls(len(segment), lists)

    names = column(pa.large_string(), segment.names.utf8()[::-1]) if lists_names else pa.nulls(len(segment))
    names.validate(full=True)
    return pa.record_batch(
        {
            "name": names,
            **{field: _arrow_numbers(values) for field, values in numbers.items()},
            "edges": column(pa.large_list(pa.float64()), [segment.edge_offsets], [_arrow_numbers(segment.edges)]),
            "category_names": categories(pa.large_string(), text=True),
            "category_codes": categories(pa.int64(), text=False),
        }
    )


def with_place_of_edges(entry: ArrowEntry, buffers: Sequence[Any], segment: FeatureTable) -> ArrowEntry:
    """Return the `entry` of a file from `encode_features`, with the place of its edges if they are uncompressed."""
    for index, buffer in enumerate(buffers):
        if len(buffer) == segment.edges.nbytes > 0 and np.may_share_memory(buffer, segment.edges):
            start, outline = sum(map(len, buffers[:index])), text_checksum([*buffers[:index], *buffers[index + 1 :]])
            return FeatureFileEntry(
                entry.path, entry.rows, entry.size, entry.checksum, start, start + len(buffer), outline
            )
    return entry


def encode_batch(batch: Any, compression: str | None = None) -> list[Any]:
    """Return an Arrow IPC file that holds one record batch, as a list of buffers."""
    import pyarrow as pa

    sink = _BufferList()
    with pa.ipc.new_file(sink, batch.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_batch(batch)
    return sink.buffers


@retried
def check_arrow_file(folder: StoreFolder, entry: ArrowEntry) -> None:
    if file_checksum(folder, entry.path, entry.size) != entry.checksum:
        raise folder.damaged(entry.path)


def read_features(folder: StoreFolder, entries: Sequence[ArrowEntry]) -> FeatureTable:
    key = tuple(entry.checksum for entry in entries)
    table = _loaded.get(key)
    if table is None:
        packings: dict[str, StripPlaces] = {}
        table = _loaded[key] = FeatureTable.join([read_segment(folder, entry, packings) for entry in entries])
        _packings[table] = packings
        _release_arrow_memory()
    else:
        for entry in entries:
            check_arrow_file(folder, entry)
    return table


def _release_arrow_memory() -> None:
    """Hand back what Arrow has freed after decompressing. Its allocator would keep that, and NumPy cannot use it."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()


def _names_in(column: Any) -> Names:
    """Return the names in an Arrow array of large strings, or default names for an array of nulls."""
    import pyarrow as pa

    if column.type == pa.null():
        return Names.defaults(len(column))
    if column.type != pa.large_string() or column.null_count:
        raise ValueError("its names are not all text")
    _, offsets, text = column.buffers()
    return Names.from_utf8(text or b"", np.frombuffer(offsets, np.int64, len(column) + 1))


def read_strip_places(folder: StoreFolder, table: FeatureTable, entry: ArrowEntry) -> StripPlaces:
    """Return the places in a packed row that the feature file `entry` of format 1 gives, for a store with `table`."""
    packings = _packings.setdefault(table, {})
    if entry.checksum not in packings:
        with opened_batch(folder, entry) as batch:
            packings[entry.checksum] = _strip_places(batch)
    return packings[entry.checksum]


def _strip_places(batch: Any) -> StripPlaces:
    offsets, bits = numbers_of(batch["byte_offset"], np.int64), numbers_of(batch["bits"], np.uint8).copy()
    row_bytes = (int((offsets + (bits + 7) // 8).max()) + 3) // 4 * 4
    widths = np.minimum(GROUP_BYTES, row_bytes - np.arange(0, row_bytes, GROUP_BYTES))
    return StripPlaces(8 * offsets + numbers_of(batch["bit_shift"], np.uint8), bits, offsets // GROUP_BYTES, widths)


def read_segment(
    folder: StoreFolder, entry: ArrowEntry, packings: dict[str, StripPlaces] | None = None
) -> FeatureTable:
    """Return the table in one feature file. If that is of format 1, add its packing to `packings`."""
    with opened_batch(folder, entry) as batch:
        if packings is not None and "byte_offset" in batch.schema.names:
            packings[entry.checksum] = _strip_places(batch)
        return as_table(batch)


def as_table(batch: Any) -> FeatureTable:
    categories = {
        feature: values
        for column in (batch["category_names"], batch["category_codes"])
        if column.null_count < len(column)
        for feature, values in enumerate(column.to_pylist())
        if values is not None
    }
    numbers = {} if "omitted_bin" in batch.schema.names else all_dense(len(batch))
    # Models share the ranges and the names. As views, those would keep all the edges in memory.
    numbers |= {field: numbers_of(batch[field], np.float64).copy() for field in ("minimum", "maximum")}
    return FeatureTable(
        copy.deepcopy(_names_in(batch["name"])),
        numbers_of(batch["edges"].values, np.float64),
        numbers_of(batch["edges"].offsets, np.int64),
        categories,
        np.array([0, len(batch)], np.int64),
        **numbers,
        **{field: numbers_of(batch[field], dtype) for field, dtype in NUMBER_FIELDS.items() if field not in numbers},
    )


@contextlib.contextmanager
def opened_batch(folder: StoreFolder, entry: ArrowEntry, content: np.ndarray | None = None) -> Iterator[Any]:
    """Yield the record batch of a feature table, and report as damage any failure to make sense of it. The file is read
    unless its `content` is given."""
    import pyarrow as pa

    if content is None:
        content = read_checked(folder, entry.path, entry.size, entry.checksum)
    try:
        batch = pa.ipc.open_file(pa.py_buffer(content)).get_batch(0)
        batch.validate(full=True)
        yield batch
    except (ValueError, KeyError, pa.ArrowException) as error:
        raise folder.damaged(entry.path, f"it is not a feature table ({error})") from error


def numbers_of(array: Any, dtype: Any) -> np.ndarray:
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array))
