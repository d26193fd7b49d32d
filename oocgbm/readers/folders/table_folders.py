"""Folders where not every file holds current rows: Delta Lake, Iceberg and Hudi tables, and the output of Spark."""

import bisect
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from oocgbm.errors import InputError
from oocgbm.files.shard_names import DELTA_LOG_FOLDER, STREAM_LOG_FOLDER, is_partition
from oocgbm.readers.source import reading_file
from oocgbm.readers.typed.arrow_table import open_for_arrow, reading_arrow
from oocgbm_storage.locations import Location, full_name
from oocgbm_storage.remote.connection import Declined

_HUDI_MARKS = (".hoodie", ".hoodie_partition_metadata", ".hoodie_partition_metadata.parquet")
_RANDOM_PREFIX_CHARACTERS = 2
_STREAM_LOG_FILE = re.compile(r"(\d+)(\.compact)?")
_EXPORT_ADVICE = "export its rows to plain Parquet, or pass a function that returns an Arrow reader of them"

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
_CHECKPOINT_COLUMNS = (
    "add.path",
    "add.deletionVector",
    "sidecar.path",
    "protocol",
    "metaData.partitionColumns",
    "metaData.configuration",
)
# A Delta table may declare the first three features without using them. It is refused only if it uses them.
_READABLE_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "v2Checkpoint",
    "timestampNtz",
    "typeWidening",
    "vacuumProtocolCheck",
    "variantType",
}


class TableFolders:
    """Finds the Delta Lake table or Spark stream that each input file is in, to leave out files that are outdated."""

    def __init__(self) -> None:
        self._tables: dict[Location, Location | None] = {}  # by folder, the table with a log that it belongs to
        self._live: dict[Location, list[str]] = {}  # by Delta table, the sorted names of its files
        self._committed: dict[Location, set[str]] = {}  # by folder of a Spark stream

    def current_files(self, pattern: Location, files: Sequence[Location]) -> list[Location]:
        """Return `files`, the matches of `pattern`, less those that a Delta or Spark log does not list as current."""
        current = [file for file in files if self._is_current(file)]
        if files and not current and pattern in files:
            raise InputError(
                f"{pattern} is not part of the latest version of its Delta Lake table or Spark stream; "
                "give the table's folder, or a glob in quotes"
            )
        folder = full_name(pattern)
        if (table := self._tables.get(folder)) and table in self._live:
            expected = self._live_from(table, "".join(f"{name}/" for name in folder.parts[len(table.parts) :]))
            if lost := min(set(expected) - {_name_in(table, file) for file in current}, default=None):
                raise InputError(f"the Delta Lake table {table} lacks its file {lost}; was it copied in full?")
        return current

    def _live_from(self, table: Location, prefix: str) -> list[str]:
        """Return those current files of the Delta table in the folder `table` whose paths start with `prefix`."""
        names = self._live[table]
        first = bisect.bisect_left(names, prefix)
        return names[first : bisect.bisect_right(names, prefix, first, key=lambda name: name[: len(prefix)])]

    def _is_current(self, file: Location) -> bool:
        table = self._table_around(full_name(file))
        if table in self._committed:
            return file.name in self._committed[table]
        if table is None or not (file.suffix == ".parquet" or file.name.startswith("deletion_vector_")):
            return True
        name = _name_in(table, file)
        return name in self._live_from(table, name)

    def _table_around(self, entry: Location) -> Location | None:
        """Return the folder of the Delta table or Spark stream that holds `entry`, if any. Refuse Iceberg and Hudi."""
        folder = entry.parent
        if folder not in self._tables:
            self._tables[folder] = None
            refuse_unread_folder(entry)
            if _has_sibling(entry, DELTA_LOG_FOLDER):
                self._tables[folder], self._live[folder] = folder, sorted(_live_files(folder))
            elif _has_sibling(entry, STREAM_LOG_FOLDER):
                self._tables[folder], self._committed[folder] = folder, _committed_files(folder)
            elif folder.parent != folder and _is_inner(folder):
                self._tables[folder] = self._table_around(folder)
        return self._tables[folder]


def refuse_unread_folder(entry: Location) -> None:
    """Raise if the file or folder `entry` lies in an Iceberg or Hudi table, or in an unfinished Spark job's output."""
    folder = full_name(entry).parent
    if any(_has_sibling(entry, mark) for mark in _HUDI_MARKS):
        raise _with_old_files(folder, "a Hudi")
    for table in _iceberg_tables(full_name(entry)):
        raise _with_old_files(table, "an Iceberg")
    # Hadoop's committer keeps a folder for each attempt at a job, and moves the files of finished tasks out of it.
    if _has_sibling(entry, "_temporary") and (folder / "_temporary/0").is_dir() and not _has_sibling(entry, "_SUCCESS"):
        raise InputError(
            f"{folder} is the output of a Spark or Hadoop job that has not finished, so rows may be missing; "
            "run the job to its end, or delete the folder _temporary to accept the files that are there"
        )


def _iceberg_tables(entry: Location) -> Iterator[Location]:
    for data in (entry, *entry.parents):
        is_data = data.name == "data" and data.parent != data  # and not a bucket of that name
        if is_data and _has_sibling(data, "metadata") and (metadata := data.parent / "metadata").is_dir():
            with reading_file(metadata):
                if any(file.name.endswith((".metadata.json", ".metadata.json.gz")) for file in metadata.iterdir()):
                    yield data.parent


def _with_old_files(folder: Location, kind: str) -> InputError:
    return InputError(f"{folder} holds {kind} table, whose files may have deleted or replaced rows; {_EXPORT_ADVICE}")


def _is_inner(folder: Location) -> bool:
    """Return whether `folder` may be a table's subfolder: key=value, or Delta's random prefix of two characters."""
    return is_partition(folder.name) or len(folder.name) == _RANDOM_PREFIX_CHARACTERS


def _has_sibling(entry: Location, name: str) -> bool:
    """Return whether `name` exists in the same folder as `entry`. False on a web server, or if access is denied."""
    try:
        return not getattr(entry, "is_web", False) and entry.with_name(name).exists()
    except (Declined, PermissionError):
        return False  # Permission to read the input need not extend to what is around it.


def _name_in(table: Location, file: Location) -> str:
    return "/".join(full_name(file).parts[len(table.parts) :])


def _committed_files(table: Location) -> set[str]:
    """Return the names of the files that a Spark stream's log lists. Others are left from failed attempts.

    Spark gives each file a unique name, so its folder does not matter.
    """
    log = table / STREAM_LOG_FOLDER
    with reading_file(log):
        batches = {int(found[1]): file for file in log.iterdir() if (found := _STREAM_LOG_FILE.fullmatch(file.name))}
        # A compact file repeats the entries of all the batches before it.
        first = max((number for number, file in batches.items() if file.suffix), default=0)
        try:
            files = [batches[number] for number in range(first, max(batches) + 1)]
            # Each file starts with a line that gives its version.
            entries = (json.loads(line) for file in files for line in file.read_bytes().splitlines()[1:])
            return {unquote(entry["path"]).rpartition("/")[2] for entry in entries if entry["action"] == "add"}
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{log}, the log of a Spark stream, is incomplete or damaged; delete it to accept all files in {table}"
            ) from None


def _live_files(table: Location) -> set[str]:
    """Return the paths, below `table`, of a Delta table's current files. Refuse features such as deletion vectors."""
    try:
        return _replay_delta_log(table)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        if isinstance(error, InputError):
            raise
        raise _unreadable_delta(table, "a damaged log") from None


def _replay_delta_log(table: Location) -> set[str]:
    has_deleted_rows: dict[str, bool] = {}  # by live file
    latest: dict[str, Mapping[str, Any]] = {"protocol": {}, "metaData": {}, "sidecar": {}}
    for actions in _delta_versions(table):
        # One commit may remove a file and add it again, in either order.
        for action in actions:
            if removed := action.get("remove"):
                has_deleted_rows.pop(unquote(removed["path"]), None)
        for action in actions:
            if added := action.get("add"):
                has_deleted_rows[unquote(added["path"])] = bool(added.get("deletionVector"))
            latest.update((name, action[name]) for name in action.keys() & latest.keys() if action[name])

    features = sorted(set(latest["protocol"].get("readerFeatures") or ()) - _READABLE_FEATURES)
    configuration = dict(latest["metaData"].get("configuration") or {})
    is_partitioned = bool(latest["metaData"].get("partitionColumns"))
    obstacles = {
        f"the feature {', '.join(features)}": bool(features),
        "deletion vectors": any(has_deleted_rows.values()),
        "column mapping": configuration.get("delta.columnMapping.mode", "none") != "none",
        "a checkpoint in sidecar files": bool(latest["sidecar"]),
        "files outside its folder": any(re.match(r"/|\w+:/", name) for name in has_deleted_rows),
        "partitions that its folders do not name": is_partitioned and any("=" not in name for name in has_deleted_rows),
    }
    for obstacle, is_present in obstacles.items():
        if is_present:
            raise _unreadable_delta(table, obstacle)
    return set(has_deleted_rows)


def _delta_versions(table: Location) -> Iterator[list[dict[str, Any]]]:
    """Yield the entries of a Delta table's log, file by file: the latest whole checkpoint, then each later commit."""
    commits, checkpoints = {}, defaultdict(list)
    with reading_file(table / DELTA_LOG_FOLDER):
        for file in (table / DELTA_LOG_FOLDER).iterdir():
            if match := _COMMIT.fullmatch(file.name):
                commits[int(match[1])] = file
            elif match := _CHECKPOINT.fullmatch(file.name):
                checkpoints[int(match[1]), int(match[2] or 1)].append(file)
    start, parts = max((key for key, files in checkpoints.items() if len(files) == key[1]), default=(-1, 0))
    later = sorted(version for version in commits if version > start)
    if later != list(range(start + 1, start + 1 + len(later))) or not (later or parts):
        raise _unreadable_delta(table, "a log that is incomplete or of an unknown kind")
    yield from map(_read_checkpoint, checkpoints[start, parts])
    for version in later:
        with reading_file(commits[version]):
            yield [json.loads(line) for line in commits[version].read_bytes().splitlines() if line.strip()]


def _read_checkpoint(file: Location) -> list[dict[str, Any]]:
    import pyarrow.parquet as pq

    with reading_arrow(file, "a checkpoint of Delta Lake"), open_for_arrow(file) as source:
        return pq.ParquetFile(source).read(list(_CHECKPOINT_COLUMNS)).to_pylist()


def _unreadable_delta(table: Location, obstacle: str) -> InputError:
    return InputError(f"{table} is a Delta Lake table with {obstacle}, which cannot be read; {_EXPORT_ADVICE}")
