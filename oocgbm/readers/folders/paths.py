"""Finds the files that paths, folders and globs stand for, and the columns that folders named key=value add."""

import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.files.shard_names import (
    ALL_SUFFIXES,
    companion_names,
    is_auxiliary,
    is_partition,
    names_beside,
)
from oocgbm.readers.folders.table_folders import TableFolders, refuse_unread_folder
from oocgbm.readers.source import (
    ColumnKind,
    reading_file,
)
from oocgbm.readers.values.strings import numbers_of
from oocgbm_storage import is_store
from oocgbm_storage.locations import Location, full_name, to_location
from oocgbm_storage.remote.path import RemotePath

_ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
_MISSING_VALUE = "__HIVE_DEFAULT_PARTITION__"
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def find_files(patterns: Sequence[str | os.PathLike[str]]) -> list[tuple[Location, dict[str, str | None]]]:
    """Return each file or zarr array that `patterns` match, and the keys and values of its folders named key=value.

    Folders that all patterns start with give no keys. Files outdated by a Delta Lake or Spark log are left out.
    """
    places = [
        Path(os.path.expanduser(place)) if isinstance(place, Path) else place for place in map(to_location, patterns)
    ]
    if not places:
        raise InputError("no input files were given")
    found = [_expand(place) for place in places]
    # One file that is named alone is read as it is. Several may be a glob that the shell has expanded.
    if found != [places]:
        folders = TableFolders()
        found = [folders.current_files(place, files) for place, files in zip(places, found, strict=True)]
    if not (paths := [path for files in found for path in files]):
        raise InputError(f"{places[0]} has no file that the log of its Delta Lake table or Spark stream lists")
    if beside := {(path.parent, name) for path in paths for name in names_beside(path.name)}:
        paths = [path for path in paths if (path.parent, path.name) not in beside]
    levels = zip(*(_folders(_fixed_folder(place)) for place in places), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return [(path, _keys_of(_folders(path.parent)[shared:])) for path in paths]


def _folders(path: Location) -> tuple[str, ...]:
    return full_name(path).parts


def _exists(path: Location) -> bool:
    """Return whether the path exists. Unlike `Path.exists`, this does not raise for a name that is too long."""
    return path.exists() if isinstance(path, RemotePath) else os.path.exists(path)


def _fixed_folder(pattern: Location) -> Location:
    """Return the deepest folder in `pattern` whose path has no wildcard."""
    if _exists(pattern):
        return pattern if pattern.is_dir() else pattern.parent
    return next((folder for folder in pattern.parents if not glob.has_magic(str(folder))), pattern.parent)


def _expand(pattern: Location) -> list[Location]:
    if _exists(pattern):
        return _files_at(pattern)
    if not glob.has_magic(str(pattern)):
        raise InputError(f"{pattern} does not exist")
    folder = _fixed_folder(pattern)
    fixed = len(folder.parts)
    matches: list[Location]
    if isinstance(folder, RemotePath):
        matches = list(dict.fromkeys(_glob(folder, pattern.parts[fixed:])))
    else:
        matches = [Path(match) for match in glob.glob(str(pattern), recursive=True)]
    matches = [path for path in matches if not any(map(is_auxiliary, path.parts[fixed:]))]
    if "**" in str(pattern):
        # ** matches a folder and also what is in it, but no file must be read twice.
        arrays = {path for path in matches if path.is_dir() and _is_zarr(path)}
        matches = [
            path for path in matches if (path in arrays or not path.is_dir()) and arrays.isdisjoint(path.parents)
        ]
    if not matches:
        raise InputError(f"no file matches {pattern}")
    return [path for match in sorted(matches, key=_natural_order) for path in _files_at(match, may_be_empty=True)]


def _glob(folder: RemotePath, names: Sequence[str]) -> Iterator[RemotePath]:
    """Yield the paths below `folder` that match a glob, which is split at its slashes into `names`.

    Each path keeps its folder's listing, so that looking for a file beside it needs no request.
    """
    name, *rest = names
    if name == "**" and rest:
        yield from _glob(folder, rest)
    for entry in folder.iterdir():
        if fnmatch.fnmatchcase(entry.name, name):
            if not rest:
                yield entry
            if entry.is_dir() and (name == "**" or rest):
                yield from _glob(entry, names if name == "**" else rest)


def _files_at(path: Location, *, may_be_empty: bool = False) -> list[Location]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} is not a regular file; the input is read more than once, so it cannot be a pipe")
    if is_store(path):
        raise InputError(f"{path} is a store, not a table of raw values")
    if _is_zarr(path):
        return [path]
    with reading_file(path):
        entries = sorted((entry for entry in path.iterdir() if not is_auxiliary(entry.name)), key=_natural_order)
    for entry in entries:
        if entry.is_dir() and not (is_partition(entry.name) or _is_zarr(entry)):
            refuse_unread_folder(entry)
            raise InputError(
                f"{path} has a folder in it, {entry.name}, that is not named key=value; "
                f"give a glob such as '{path}/**/*.parquet'"
            )
    files = [file for entry in entries for file in _files_at(entry, may_be_empty=True)]
    if not files and not (may_be_empty and is_partition(path.name)):
        raise InputError(f"the folder {path} has no files")
    return files


def _is_zarr(path: Location) -> bool:
    return any((path / name).is_file() for name in _ZARR_METADATA)


def _natural_order(path: Location) -> tuple[list[str | int], str]:
    """Return a sort key by which part-2 comes before part-10."""
    words = re.split(r"([0-9]+)", str(path))
    return [int(word) if index % 2 else word for index, word in enumerate(words)], str(path)


def find_side_files(paths: Sequence[Location]) -> list[Location]:
    """Return the files that are read with `paths`, such as LightGBM's train.csv.weight or PLINK's .bim and .fam."""
    return [
        side
        for path in filter(may_have_side_files, paths)
        for name in (*(path.name + suffix for suffix in ALL_SUFFIXES), *companion_names(path.name))
        if (side := path.with_name(name)).is_file()
    ]


def may_have_side_files(path: Location) -> bool:
    """Return whether files like train.csv.weight can be sought beside `path`: not at a signed URL or a web server."""
    # A signed URL opens one file only, and a web server may answer to any name.
    return not (isinstance(path, RemotePath) and (path.is_web or path.url.query)) and bool(path.name)


def _keys_of(folders: Sequence[str]) -> dict[str, str | None]:
    """Return the key and value of each folder named key=value. Hive's name for a missing value becomes None."""
    pairs = (name.split("=", 1) for name in folders if is_partition(name))
    return {unquote(key): None if value == _MISSING_VALUE else unquote(value) for key, value in pairs}


def key_kinds(all_keys: Sequence[Mapping[str, str | None]]) -> dict[str, ColumnKind]:
    """Return the `ColumnKind` of each column that folders named key=value add. `all_keys` has each file's pairs."""
    kinds = {}
    for key in dict.fromkeys(key for keys in all_keys for key in keys):
        texts = list({keys.get(key) or "" for keys in all_keys})
        numbers, is_word = numbers_of(pa.array(texts, pa.large_string()))
        present = [text.strip().lower() for text, number in zip(texts, numbers, strict=True) if not np.isnan(number)]
        if is_word.any() or not present:
            kinds[key] = ColumnKind.TEXT if is_word.any() else ColumnKind.EMPTY
        elif set(present) <= {"true", "false"}:
            kinds[key] = ColumnKind.BOOLEAN
        else:
            kinds[key] = ColumnKind.DATE if all(map(_DATE.match, present)) else ColumnKind.NUMBER
    return kinds
