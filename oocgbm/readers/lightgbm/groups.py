"""Walks a binary Dataset's groups of features, to learn each feature's bins and where its rows lie in the file.

A group stores its features' bins in one *column*, as a *value* for each row. Each feature has its own range of values,
and any other value stands for its commonest bin. A *multi-value* group has a column for each feature instead.
"""

import struct
from typing import BinaryIO, NamedTuple

import numpy as np

from oocgbm.errors import InputError
from oocgbm.readers.lightgbm.fields import Damage, Section
from oocgbm.readers.lightgbm.header import Header
from oocgbm.runtime.progress import task
from oocgbm.runtime.user_text import quote
from oocgbm_storage import MISSING_NAN
from oocgbm_storage.features import MOST_BINS
from oocgbm_storage.locations import Location

DENSE = -1
# How LightGBM bins one used feature.
MAPPER = np.dtype(
    [
        ("bins", "<i4"),
        ("missing", "<i4"),
        ("is_categorical", "<i4"),
        ("commonest_bin", "<i4"),
        ("commonest_share", "<f8"),
        ("minimum", "<f8"),
        ("maximum", "<f8"),
    ]
)
COLUMN = np.dtype(
    [
        ("offset", "<i8"),  # of its values, or of the gaps between a sparse column's rows, which its values follow
        ("entries", "<i8"),  # of a sparse column, or DENSE
        ("bits", "<i8"),  # of a value
        ("values", "<i8"),  # the number of possible values, counting 0
        ("first_mapper", "<i8"),
        ("mappers", "<i8"),
    ]
)
_MAPPER_FIELDS, _COLUMN_FIELDS = struct.Struct("<4i3d"), struct.Struct("<6q")
# From this share of rows in the commonest bin, a multi-value group stores a feature as a sparse column.
_SPARSE_SHARE = 0.7
# A category's code is a Python object in the feature table, which takes as much memory as this many edges.
_EDGES_PER_CATEGORY = 3


class Groups(NamedTuple):
    """The mappers and columns of all groups, in the file's order."""

    mappers: np.ndarray
    columns: np.ndarray
    bounds: np.ndarray  # float64: the upper bound of each bin of each numerical feature
    codes: np.ndarray  # int32: the category of each bin of each categorical feature
    edges: int  # how many edges those two are worth in memory. They are incomplete if that is over `most_edges`


class GroupReader:
    """Reads the groups of the file at `path`. It keeps bounds and codes for as long as they fit `most_edges`."""

    def __init__(self, path: Location, header: Header, most_edges: int) -> None:
        self._path, self._header, self._most_edges = path, header, most_edges
        self._mappers, self._columns, self._bounds, self._codes = bytearray(), bytearray(), bytearray(), bytearray()
        self._edges = self._features = 0

    def read(self, file: BinaryIO, size: int, start: int) -> Groups:
        """Read the groups, which go from the byte `start` to the end of the file."""
        header, count = self._header, len(self._header.group_sizes)
        with task("Reading bin edges", len(header.used), "features") as bar:
            for number, features in enumerate(map(int, header.group_sizes), 1):
                section = Section(file, size, start, header.version, f"group {number:,} of its {count:,} groups")
                self._read_group(section, features)
                start = section.finish()
                bar.advance(features)
        mappers = np.frombuffer(self._mappers, MAPPER)
        raw_bytes = 4 * header.rows * int(np.count_nonzero(mappers["is_categorical"] == 0)) * header.has_raw
        if size != start + raw_bytes:
            raise Damage(f"it has {size:,} bytes, but its sections call for {start + raw_bytes:,}")
        bounds, codes = np.frombuffer(self._bounds, "<f8"), np.frombuffer(self._codes, "<i4")
        return Groups(mappers, np.frombuffer(self._columns, COLUMN), bounds, codes, self._edges)

    def _read_group(self, section: Section, features: int) -> None:
        version, first = section.version, self._features
        *flags, is_sparse, count = section.scalars(
            "BBBi" if version >= (3, 1) else "BBi" if version >= (3, 0) else "Bi"
        )
        if count != features:
            raise Damage(f"{section.name} has {count:,} features, but the header gives it {features:,}")
        values, shares = zip(*(self._read_mapper(section) for _ in range(features)), strict=True)
        if flags and flags[0]:
            for rank in range(features):
                self._add_column(section, 1 + values[rank], shares[rank] >= _SPARSE_SHARE, first + rank, 1)
        else:
            self._add_column(section, 1 + sum(values), is_sparse, first, features)

    def _read_mapper(self, section: Section) -> tuple[int, float]:
        """Read a feature's mapper. Return how many values it has in a column, and the share of its commonest bin."""
        # Before 3.0, the bin of zero counts as the commonest.
        codes = "iiBdiddii" if section.version >= (3, 0) else "iiBdiddi"
        bins, missing, _, share, is_categorical, minimum, maximum, *_, commonest = section.scalars(codes)
        if not (0 <= commonest < bins and 0 <= missing <= MISSING_NAN and is_categorical in (0, 1) and 0 <= share <= 1):
            raise Damage(f"the bins of {self._name_feature()} are impossible, in {section.name}")
        size = bins * (4 if is_categorical else 8)
        if bins >= MOST_BINS:
            section.skip(size)
            raise InputError(
                f"{self._path}: {self._name_feature()} has {bins:,} bins, but the limit is {MOST_BINS - 1:,}; "
                "give the raw data, or save it with a lower max_bin or fewer categories"
            )
        listed = section.raw(size, is_padded=False)
        self._edges += bins * (_EDGES_PER_CATEGORY if is_categorical else 1)
        if self._edges <= self._most_edges:
            (self._codes if is_categorical else self._bounds).extend(listed)
        self._mappers += _MAPPER_FIELDS.pack(bins, missing, is_categorical, commonest, share, minimum, maximum)
        self._features += 1
        return bins - (commonest == 0), share

    def _add_column(self, section: Section, values: int, is_sparse: bool, first_mapper: int, mappers: int) -> None:
        bits = 32 if values > 1 << 16 else 16 if values > 1 << 8 else 8 if values > 1 << 4 or is_sparse else 4
        if is_sparse:
            (entries,) = section.scalars("i")
            offset = section.skip(entries + 1)
            section.skip(entries * bits // 8)
        else:
            entries, offset = DENSE, section.skip(-(-self._header.rows * bits // 8))
        self._columns += _COLUMN_FIELDS.pack(offset, entries, bits, values, first_mapper, mappers)

    def _name_feature(self) -> str:
        return f"the feature {quote(self._header.names[self._header.used[self._features]])}"
