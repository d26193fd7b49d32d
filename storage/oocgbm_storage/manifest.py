"""The manifest: the one file that says which arrays and files make up a store. It is the zarr group's zarr.json."""

import dataclasses
import itertools
import json
import re
import secrets
from collections.abc import Iterator
from typing import Any

from oocgbm_storage.checksums import text_checksum
from oocgbm_storage.errors import StoreError, suppress_damage
from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.layout import METADATA_NAME, ROW_BITS, BlockRange, block_ranges
from oocgbm_storage.parts import ArrayEntry, ArrowEntry, BinEntry, DenseEntry, parse_array, parse_bins, parse_file
from oocgbm_storage.remote.path import RemotePath
from oocgbm_storage.remote.writing import read_if_present
from oocgbm_storage.retries import retried

FORMAT_VERSION = 2
MANIFEST_NAME = METADATA_NAME
LOCK_NAME = "oocgbm-writer.lock"
STAGING_NAME = "oocgbm-appending"

_PART_NAME = re.compile(
    r"(bins|entries|column|journal)-[0-9a-f]{16}|(features|kept)-[0-9a-f]{16}\.arrow|manifest-[0-9a-f]{16}\.json"
)
_SUFFIXES = {"features": ".arrow", "kept": ".arrow", "manifest": ".json"}
_SIGNATURE = re.compile(rb'"attributes":\s*\{\s*"oocgbm":')
_OWN_CHECKSUM = re.compile(rb'"manifest_checksum": "([0-9a-f]{16})"')
_NO_CHECKSUM = "0" * 16


@dataclasses.dataclass(frozen=True)
class RowSegment:
    """A range of a store's rows that was written at one time: its bins for every feature, and its columns."""

    rows: int
    block_rows: int
    bins: list[list[BinEntry]]  # by feature segment; the last array that lists a feature holds it
    columns: dict[str, ArrayEntry]
    kept: dict[str, list[ArrowEntry]] = dataclasses.field(default_factory=dict)
    input_rows: int | None = None  # the rows of the input, skipped ones included; None if that was not recorded
    skipped: ArrayEntry | None = None  # uint8: a bit for each row of that input, if any was skipped

    def bin_arrays(self) -> list[BinEntry]:
        return [array for segment in self.bins for array in segment]

    def content_arrays(self) -> list[BinEntry]:
        """Return the zarr arrays of bins and columns, which the fingerprint covers, but not the skipped rows' flags."""
        return [*self.bin_arrays(), *self.columns.values()]


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The list of the arrays and Arrow files that make up a store (its *parts*), and how its data was binned."""

    binning: dict[str, Any]
    feature_segments: list[ArrowEntry]
    row_segments: list[RowSegment]
    generation: int = 1
    fingerprint: str = ""
    format_version: int = FORMAT_VERSION
    appended: list[str] = dataclasses.field(default_factory=list)  # ids of column appends, to notice a repeat
    column_record: dict[str, Any] = dataclasses.field(default_factory=dict)  # what each column is, if recorded
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)  # where its rows and bins came from, if recorded
    # By feature segment, from the first on: the feature table of format 1 that says how its strips are packed, if any.
    strip_tables: list[ArrowEntry | None] = dataclasses.field(default_factory=list)

    def strip_table(self, index: int) -> ArrowEntry:
        return (self.strip_tables[index] if index < len(self.strip_tables) else None) or self.feature_segments[index]

    def arrays(self) -> Iterator[BinEntry]:
        for segment in self.row_segments:
            yield from segment.content_arrays()
        yield from (segment.skipped for segment in self.row_segments if segment.skipped is not None)

    def arrow_files(self) -> Iterator[ArrowEntry]:
        yield from self.feature_segments
        yield from (file for file in self.strip_tables if file and file not in self.feature_segments)
        for segment in self.row_segments:
            for files in segment.kept.values():
                yield from files

    def parts(self) -> list[BinEntry | ArrowEntry]:
        return [*self.arrow_files(), *self.arrays()]

    def part_names(self) -> set[str]:
        return {part.path for part in self.parts()}

    def sealed(self, generation: int) -> "Manifest":
        """Return a copy to commit, with `generation` (the count of commits) and a `fingerprint` of its content."""
        arrays = [array for segment in self.row_segments for array in segment.content_arrays()]
        strip_tables = [
            self.strip_table(index) if any(isinstance(array, ArrayEntry) for array in itertools.chain(*bins)) else None
            for index, bins in enumerate(zip(*(segment.bins for segment in self.row_segments), strict=True))
        ]
        self = dataclasses.replace(self, strip_tables=strip_tables)
        content = {
            "binning": self.binning,
            "columns": [[*segment.columns, *segment.kept] for segment in self.row_segments],
            "arrays": [[array.metadata_checksum, array.index_checksum] for array in arrays],
            "files": [file.checksum for file in self.arrow_files()],
        }
        fingerprint = text_checksum([json.dumps(content, sort_keys=True).encode()])
        # A store that gains only a column such as the labels stays readable by releases that know only format 1.
        is_format_1 = strip_tables == self.feature_segments and all(isinstance(array, ArrayEntry) for array in arrays)
        version = 1 if is_format_1 else FORMAT_VERSION
        return dataclasses.replace(self, generation=generation, fingerprint=fingerprint, format_version=version)

    def encode(self) -> bytes:
        fields = {"manifest_checksum": _NO_CHECKSUM, "format_version": self.format_version, **dataclasses.asdict(self)}
        group = {"zarr_format": 3, "node_type": "group", "attributes": {"oocgbm": fields}}
        blank = json.dumps(group, allow_nan=False).encode()
        return blank.replace(_NO_CHECKSUM.encode(), text_checksum([blank]).encode(), 1)


def new_part_name(kind: str) -> str:
    """Return a random name for a new file or array of a store, of a `kind` such as "bins". No name is used twice, so no
    reader or cache can take an old file for a new one."""
    return f"{kind}-{secrets.token_hex(8)}{_SUFFIXES.get(kind, '')}"


def is_part_name(name: str) -> bool:
    """Return whether `name` is one that a writer gives its files and arrays. Clean-ups remove only such names."""
    return _PART_NAME.fullmatch(name) is not None


def holds_store(folder: StoreFolder) -> bool:
    """Return whether the folder holds a store, even a damaged or half-written one."""
    with suppress_damage():
        if any(name == LOCK_NAME or is_part_name(name) for name in folder.names()):
            return True
        return _SIGNATURE.search(folder.read(MANIFEST_NAME, 4096)) is not None
    return False


@retried
def read_manifest(folder: StoreFolder) -> Manifest:
    name = folder.describe(MANIFEST_NAME)
    if isinstance(folder.path, RemotePath):
        # Try the usual case first, because each of the checks below would cost a request.
        text = read_if_present(folder.path / MANIFEST_NAME)
        if text is not None and _SIGNATURE.search(text):
            return _decode(folder, text)
    if not folder.exists():
        raise StoreError(f"{folder.path} does not exist")
    if not folder.is_folder():
        raise StoreError(f"{folder.path} is not a store: a store is a folder")
    folder.names()  # This raises if the folder may not be read.
    if not folder.exists(MANIFEST_NAME):
        if holds_store(folder):
            raise StoreError(f"{folder.path} is half-written: {name} is missing; bin the data again")
        raise StoreError(f"{folder.path} is not a store: {name} is missing")
    if not holds_store(folder):
        raise StoreError(f"{folder.path} is not a store: oocgbm did not write {name}")
    return _decode(folder, folder.read(MANIFEST_NAME))


def _decode(folder: StoreFolder, text: bytes) -> Manifest:
    stated = _OWN_CHECKSUM.search(text)
    intact = stated is not None and stated[1].decode() == text_checksum(
        [text[: stated.start(1)], _NO_CHECKSUM.encode(), text[stated.end(1) :]]
    )
    try:
        fields = json.loads(text)["attributes"]["oocgbm"]
        if fields["format_version"] > FORMAT_VERSION:
            raise StoreError(
                f"{folder.describe(MANIFEST_NAME)} {'' if intact else 'is damaged or '}has format version "
                f"{fields['format_version']}, and this oocgbm reads versions up to {FORMAT_VERSION}; "
                "a newer store needs a newer oocgbm"
            )
        if intact:
            return _parse(fields)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        if intact:
            raise folder.damaged(MANIFEST_NAME, f"it does not describe a store ({error!r})") from error
    raise folder.damaged(MANIFEST_NAME)


def _parse(fields: dict[str, Any]) -> Manifest:
    """Build a manifest from its JSON `fields`, ignoring unknown keys so that adding one needs no new format version."""

    def arrow_files(entries: list[dict[str, Any]]) -> list[ArrowEntry]:
        return list(map(parse_file, entries))

    is_newer = fields["format_version"] > 1
    row_segments = [
        RowSegment(
            segment["rows"],
            segment["block_rows"],
            [list(map(parse_bins, entries)) for entries in segment["bins"]],
            {name: parse_array(entry) for name, entry in segment["columns"].items()},
            {name: arrow_files(entries) for name, entries in segment["kept"].items()},
            segment.get("input_rows"),
            parse_array(segment["skipped"]) if segment.get("skipped") else None,
        )
        for segment in fields["row_segments"]
    ]
    manifest = Manifest(
        fields["binning"],
        arrow_files(fields["feature_segments"]),
        row_segments,
        fields["generation"],
        fields["fingerprint"],
        fields["format_version"],
        list(fields.get("appended", [])),
        dict(fields.get("column_record", {})),
        dict(fields.get("origin", {})),
        [entry and parse_file(entry) for entry in fields["strip_tables" if is_newer else "feature_segments"]],
    )
    check_grid(manifest)
    return manifest


def _cover(arrays: list[BinEntry], segment: RowSegment) -> bool:
    """Return whether each of `arrays` has a possible layout for `segment`, and each block has an array."""
    spans, covered = set(block_ranges(segment.rows, segment.block_rows)), set()
    for array in arrays:
        span = BlockRange(array.layout.first_row, array.layout.rows, array.layout.block_rows)
        if isinstance(array, ArrayEntry):
            fits = span == BlockRange(0, segment.rows, segment.block_rows)
        elif isinstance(array, DenseEntry):
            layout = array.layout
            is_ordered = 1 <= layout.features_per_checksum <= layout.tile_features <= layout.features
            fits = span in spans and layout.bits in (1, 2, 4, 8, 16) and is_ordered
        else:
            is_listed = list(map(len, array.tile_entries)) == [array.layout.slabs] * span.blocks
            fits = span in spans and span.block_rows <= 1 << ROW_BITS and array.layout.chunks > 0 and is_listed
        if not fits:
            return False
        covered |= spans if isinstance(array, ArrayEntry) else {span}
    return covered == spans


def check_grid(manifest: Manifest) -> None:
    """Raise ValueError unless every row segment (the first rows, or one append's) has all the features and columns,
    with row counts that agree, and every listed file has a valid name."""

    def outline(segment: RowSegment) -> object:
        columns = {name: (array.layout.dtype, array.layout.shape[1:]) for name, array in segment.columns.items()}
        return columns, set(segment.kept)

    first = outline(manifest.row_segments[0])
    for index, segment in enumerate(manifest.row_segments):
        if len(segment.bins) != len(manifest.feature_segments) or not all(
            _cover(bins, segment) for bins in segment.bins
        ):
            raise ValueError(f"the bins of row segment {index} do not cover its rows and features")
        if any(sum(file.rows for file in files) != segment.rows for files in segment.kept.values()):
            raise ValueError(f"the kept columns of row segment {index} do not cover its rows")
        input_rows = segment.input_rows or segment.rows
        skipped_bytes = segment.skipped.layout.rows if segment.skipped else 0
        if input_rows < segment.rows or skipped_bytes != (input_rows > segment.rows) * -(-input_rows // 8):
            raise ValueError(f"the rows and skipped rows of row segment {index} do not add up to its input's")
        if outline(segment) != first:
            raise ValueError(f"row segment {index} has other columns than the first")
    for feature_segment in zip(*(segment.bins for segment in manifest.row_segments), strict=True):
        groups = {tuple(a.layout.shape[::2] for a in arrays if isinstance(a, ArrayEntry)) for arrays in feature_segment}
        if len(groups - {()}) > 1:
            raise ValueError("the strips of some row segments have other groups than the rest")
    for name in manifest.part_names():
        if not is_part_name(name):
            raise ValueError(f"{name!r} is not the name of a part")
