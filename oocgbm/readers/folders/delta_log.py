"""Replays the log of a Delta Lake table, to learn which of the Parquet files in its folder hold its rows."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from oocgbm.errors import InputError
from oocgbm.files.shard_names import DELTA_LOG_FOLDER
from oocgbm.readers.source import reading_file
from oocgbm.readers.typed.arrow_table import open_for_arrow, reading_arrow
from oocgbm_storage.locations import Location

EXPORT_ADVICE = "export its rows to plain Parquet, or pass a function that returns an Arrow reader of them"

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
# A table may declare the first three without using them. Their use is checked for.
_READABLE_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "v2Checkpoint",
    "timestampNtz",
    "typeWidening",
    "vacuumProtocolCheck",
    "variantType",
}


def live_files(table: Location) -> set[str]:
    """Return the files of the latest version, as paths below the table. Refuse a table that they do not make up."""
    try:
        return _replay(table)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        if isinstance(error, InputError):
            raise
        raise _unreadable(table, "a damaged log") from None


def _replay(table: Location) -> set[str]:
    has_deleted_rows: dict[str, bool] = {}  # by live file
    latest: dict[str, Mapping[str, Any]] = {"protocol": {}, "metaData": {}, "sidecar": {}}
    for actions in _versions(table):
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
            raise _unreadable(table, obstacle)
    return set(has_deleted_rows)


def _versions(table: Location) -> Iterator[list[dict[str, Any]]]:
    """Yield the actions of each file of the latest whole checkpoint, and then of each commit after it."""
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
        raise _unreadable(table, "a log that is incomplete or of an unknown kind")
    yield from map(_read_checkpoint, checkpoints[start, parts])
    for version in later:
        with reading_file(commits[version]):
            yield [json.loads(line) for line in commits[version].read_bytes().splitlines() if line.strip()]


def _read_checkpoint(file: Location) -> list[dict[str, Any]]:
    import pyarrow.parquet as pq

    with reading_arrow(file, "a checkpoint of Delta Lake"), open_for_arrow(file) as source:
        return pq.ParquetFile(source).read(list(_CHECKPOINT_COLUMNS)).to_pylist()


def _unreadable(table: Location, obstacle: str) -> InputError:
    return InputError(f"{table} is a Delta Lake table with {obstacle}, which cannot be read; {EXPORT_ADVICE}")
