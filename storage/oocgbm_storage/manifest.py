"""The manifest: the one file that says which arrays and files make up a store. It is the zarr group's zarr.json."""

import dataclasses
import json
import re
import secrets
from collections.abc import Iterator
from typing import Any

from oocgbm_storage.checksums import text_checksum
from oocgbm_storage.errors import StoreError, suppress_damage
from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.layout import CHECKSUMS_NAME, METADATA_NAME, Layout
from oocgbm_storage.remote.path import RemotePath
from oocgbm_storage.remote.writing import read_if_present
from oocgbm_storage.retries import retried

FORMAT_VERSION = 1
MANIFEST_NAME = METADATA_NAME
LOCK_NAME = "oocgbm-writer.lock"
STAGING_NAME = "oocgbm-appending"

_PART_NAME = re.compile(
    r"(bins|column|journal)-[0-9a-f]{16}|(features|kept)-[0-9a-f]{16}\.arrow|manifest-[0-9a-f]{16}\.json"
)
_SUFFIXES = {"features": ".arrow", "kept": ".arrow", "manifest": ".json"}
_SIGNATURE = re.compile(rb'"attributes":\s*\{\s*"oocgbm":')
_OWN_CHECKSUM = re.compile(rb'"manifest_checksum": "([0-9a-f]{16})"')
_NO_CHECKSUM = "0" * 16


@dataclasses.dataclass(frozen=True)
class ArrayEntry:
    """The manifest's entry for one zarr array, with the checksums of its metadata file and of its `checksums` file."""

    path: str
    layout: Layout
    metadata_checksum: str
    strips_checksum: str

    def file_sizes(self) -> Iterator[tuple[str, int]]:
        """Yield the name and size in bytes of each of the array's files: its metadata, checksums and chunks."""
        layout = self.layout
        yield f"{self.path}/{METADATA_NAME}", len(layout.zarr_metadata())
        yield f"{self.path}/{CHECKSUMS_NAME}", 8 * layout.blocks * layout.groups
        yield from ((f"{self.path}/{layout.chunk_key(*at)}", layout.chunk_bytes) for at in layout.each_chunk())


@dataclasses.dataclass(frozen=True)
class ArrowEntry:
    """The manifest's entry for one Arrow IPC file. `size` is in bytes."""

    path: str
    rows: int
    size: int
    checksum: str

    def file_sizes(self) -> Iterator[tuple[str, int]]:
        yield self.path, self.size


@dataclasses.dataclass(frozen=True)
class RowSegment:
    """A range of a store's rows that was written at one time: its bins for every feature, and its columns."""

    rows: int
    block_rows: int
    bins: list[list[ArrayEntry]]  # by feature segment: the arrays that hold its groups, in order
    columns: dict[str, ArrayEntry]
    kept: dict[str, list[ArrowEntry]] = dataclasses.field(default_factory=dict)
    input_rows: int | None = None  # the rows of the input, skipped ones included; None if that was not recorded
    skipped: ArrayEntry | None = None  # uint8: a bit for each row of that input, if any was skipped

    def bin_arrays(self) -> list[ArrayEntry]:
        return [array for segment in self.bins for array in segment]

    def content_arrays(self) -> list[ArrayEntry]:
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

    def arrays(self) -> Iterator[ArrayEntry]:
        for segment in self.row_segments:
            yield from segment.content_arrays()
        yield from (segment.skipped for segment in self.row_segments if segment.skipped is not None)

    def arrow_files(self) -> Iterator[ArrowEntry]:
        yield from self.feature_segments
        for segment in self.row_segments:
            for files in segment.kept.values():
                yield from files

    def parts(self) -> list[ArrayEntry | ArrowEntry]:
        return [*self.arrow_files(), *self.arrays()]

    def part_names(self) -> set[str]:
        return {part.path for part in self.parts()}

    def sealed(self, generation: int) -> "Manifest":
        """Return a copy to commit, with `generation` (the count of commits) and a `fingerprint` of its content."""
        arrays = [array for segment in self.row_segments for array in segment.content_arrays()]
        content = {
            "binning": self.binning,
            "columns": [[*segment.columns, *segment.kept] for segment in self.row_segments],
            "arrays": [[array.metadata_checksum, array.strips_checksum] for array in arrays],
            "files": [file.checksum for file in self.arrow_files()],
        }
        fingerprint = text_checksum([json.dumps(content, sort_keys=True).encode()])
        return dataclasses.replace(self, generation=generation, fingerprint=fingerprint)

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

    def array(entry: dict[str, Any]) -> ArrayEntry:
        layout = Layout(entry["layout"]["dtype"], tuple(entry["layout"]["shape"]), tuple(entry["layout"]["chunks"]))
        return ArrayEntry(entry["path"], layout, entry["metadata_checksum"], entry["strips_checksum"])

    def arrow_files(entries: list[dict[str, Any]]) -> list[ArrowEntry]:
        return [ArrowEntry(entry["path"], entry["rows"], entry["size"], entry["checksum"]) for entry in entries]

    row_segments = [
        RowSegment(
            segment["rows"],
            segment["block_rows"],
            [[array(entry) for entry in entries] for entries in segment["bins"]],
            {name: array(entry) for name, entry in segment["columns"].items()},
            {name: arrow_files(entries) for name, entries in segment["kept"].items()},
            segment.get("input_rows"),
            array(segment["skipped"]) if segment.get("skipped") else None,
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
    )
    check_grid(manifest)
    return manifest


def check_grid(manifest: Manifest) -> None:
    """Raise ValueError unless every row segment (the first rows, or one append's) has all the features and columns,
    with row counts that agree, and every listed file has a valid name."""

    def outline(segment: RowSegment) -> object:
        groups = [[(array.layout.groups, array.layout.width) for array in arrays] for arrays in segment.bins]
        columns = {name: (array.layout.dtype, array.layout.shape[1:]) for name, array in segment.columns.items()}
        return groups, columns, set(segment.kept)

    first = outline(manifest.row_segments[0])
    for index, segment in enumerate(manifest.row_segments):
        blocks = {(array.layout.rows, array.layout.block_rows) for array in segment.bin_arrays()}
        if len(segment.bins) != len(manifest.feature_segments) or blocks != {(segment.rows, segment.block_rows)}:
            raise ValueError(f"the bins of row segment {index} do not cover its rows and features")
        if any(sum(file.rows for file in files) != segment.rows for files in segment.kept.values()):
            raise ValueError(f"the kept columns of row segment {index} do not cover its rows")
        input_rows = segment.input_rows or segment.rows
        skipped_bytes = segment.skipped.layout.rows if segment.skipped else 0
        if input_rows < segment.rows or skipped_bytes != (input_rows > segment.rows) * -(-input_rows // 8):
            raise ValueError(f"the rows and skipped rows of row segment {index} do not add up to its input's")
        if outline(segment) != first:
            raise ValueError(f"row segment {index} has other groups or columns than the first")
    for name in manifest.part_names():
        if not is_part_name(name):
            raise ValueError(f"{name!r} is not the name of a part")
