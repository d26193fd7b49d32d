"""Tracks the files that an output is made from, which decide what it may replace and who may read it.

Every writer hands its `Origins` to `oocgbm.files.output`. docs/command-line.md#outputs has the rules.
"""

import contextlib
import dataclasses
import fnmatch
import glob
import itertools
import os
import re
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from oocgbm.errors import InputError
from oocgbm.files.shard_names import (
    ALL_SUFFIXES,
    DELTA_LOG_FOLDER,
    STREAM_LOG_FOLDER,
    companion_names,
    is_auxiliary,
    is_partition,
)
from oocgbm.params import Params
from oocgbm.params.column_lists import files_of_lists
from oocgbm_storage import Store, is_store
from oocgbm_storage.access import PRIVATE, Access
from oocgbm_storage.errors import Inaccessible
from oocgbm_storage.locations import Location, full_name, to_location
from oocgbm_storage.manifest import MANIFEST_NAME
from oocgbm_storage.remote.path import RemotePath
from oocgbm_storage.scratch_stores import Lease

_Name = str | os.PathLike[str]
_ZARR_METADATA = (MANIFEST_NAME, ".zarray", ".zgroup")

# The names of the files that oocgbm keeps in a folder of the user's.
LOCK_NAME = ".oocgbm-lock"
CHECKPOINT_NAME = re.compile(r"checkpoint-(\d{1,18})\.oocgbm")


class _File(NamedTuple):
    """One local input file: its name as the user gave it, its resolved path, and the suffixes of the side files that
    are read with it, such as LightGBM's `.weight`."""

    shown: str
    real: str
    side_suffixes: tuple[str, ...] = ()


class _Place(NamedTuple):
    """An input given as a folder, glob or URL. `folder` is its path before any wildcard, and `pattern` is the rest."""

    shown: str
    folder: tuple[str, ...]
    pattern: tuple[str, ...]
    side_suffixes: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Origins:
    """The input files that an output is made from. The output may not overwrite them, nor have more readers than they.

    `|` combines two. The permissions are those at the time of reading, so they still count after a file is removed.
    """

    access: Access = dataclasses.field(default_factory=Access)
    has_unknown_readers: bool = False  # Some of the data is in memory or at a URL.
    places: tuple[_Place, ...] = ()
    files: tuple[_File, ...] = ()

    def __or__(self, other: "Origins") -> "Origins":
        return Origins(
            self.access.joined(other.access),
            self.has_unknown_readers or other.has_unknown_readers,
            tuple(dict.fromkeys(self.places + other.places)),
            tuple(dict.fromkeys(self.files + other.files)),
        )

    def replaceable(self) -> "Origins":
        """Return a copy that still limits who may read an output, but lets the output overwrite these inputs."""
        return Origins(self.access, self.has_unknown_readers)

    def without_access(self) -> "Origins":
        """Return a copy that still keeps outputs from overwriting these inputs, but lets anyone read the outputs."""
        return Origins(places=self.places, files=self.files)

    @property
    def access_to_copies(self) -> Access:
        """Who may read copies of these inputs in `cache_dir`: only this user, if any input is in memory or at a URL."""
        return PRIVATE if self.has_unknown_readers else self.access

    def check(self, output: _Name, *, in_folder: _Name | None = None) -> None:
        """Raise InputError if writing `output` would alter an input, store or checkpoint, or add a shard to an input.

        Call it before the long work. `in_folder` is the folder that the user named, if oocgbm chose the file's name.
        """
        self.check_harmless(output, in_folder=in_folder)
        destination = full_name(to_location(output), follow_links=True)
        for place in self.places:
            if (below := _below(place.folder, destination)) is not None and _would_read(place.pattern, below):
                raise InputError(
                    f"the output {in_folder or output} would be read as part of the input {place.shown} "
                    "the next time; write it elsewhere"
                )

    def check_harmless(self, output: _Name, *, in_folder: _Name | None = None) -> None:
        """Raise InputError if writing `output` would overwrite or alter an input, a store or a checkpoint. `in_folder`
        is the folder that the user named, if oocgbm chose the file's name."""
        path, shown = to_location(output), in_folder or output
        destination = full_name(path, follow_links=True)
        if harmed := next(self._harmed_inputs(path, destination), None):
            raise InputError(f"the output {shown} would overwrite or alter the input {harmed}")
        if store := next(filter(_is_store, destination.parents), None):
            raise InputError(f"the output {shown} would overwrite or alter the store {store}; write it elsewhere")
        if in_folder is None and (
            CHECKPOINT_NAME.fullmatch(destination.name) or destination.name.startswith(LOCK_NAME)
        ):
            raise InputError(f"the output {shown} has a name that oocgbm keeps for its own files; choose another")

    def _harmed_inputs(self, path: Location, destination: Location) -> Iterator[str]:
        for place in self.places:
            below = _below(place.folder, destination)
            if below is not None and _is_part_of(place, destination, below):
                yield place.shown
        if isinstance(destination, RemotePath):
            yield from self._side_files_at_url(destination)
            return
        yield from (file.shown for file in self._files_at(destination))
        if os.path.isdir(destination) and is_store(destination):
            inside = [
                place.shown for place in self.places if _below(destination.parts, Path(*place.folder)) is not None
            ]
            yield from inside + [file.shown for file in self.files if file.real.startswith(f"{destination}{os.sep}")]
        for name in (path, destination):
            if name.suffix in ALL_SUFFIXES:
                tables = [file for file in self._files_at(name.with_suffix("")) if name.suffix in file.side_suffixes]
                yield from (_as_side_file(file.shown, name.suffix) for file in tables)

    def _side_files_at_url(self, destination: RemotePath) -> Iterator[str]:
        for place in self.places:
            if destination.suffix in place.side_suffixes:
                below = _below(place.folder, table := destination.with_suffix(""))
                if below is not None and _would_read(place.pattern, below):
                    yield _as_side_file(str(table), destination.suffix)

    def _files_at(self, path: _Name) -> Iterator[_File]:
        """Yield the input files that are the same file as `path`, even if reached through a hard or symbolic link."""
        if os.path.isfile(path):
            status = os.stat(path)
            for file in self.files:
                with contextlib.suppress(OSError):
                    if os.path.samestat(status, os.stat(file.real)):
                        yield file


NO_ORIGINS, IN_MEMORY = Origins(), Origins(has_unknown_readers=True)
_STAND_INS: "weakref.WeakValueDictionary[str, Origins]" = weakref.WeakValueDictionary()


def stand_in(lease: Lease, origins: Origins) -> None:
    """Record that the temporary store or model in `lease.folder` was made from the input files `origins`. While the
    lease lasts, the `origins_of_*` functions return those inputs in place of the temporary path."""
    lease.made_from = _STAND_INS.setdefault(os.path.abspath(lease.folder), origins)


def origins_of_files(*paths: _Name | None) -> Origins:
    """Return the `Origins` of an output made from `paths`, such as stores or models. Ignore side files and Nones."""
    return _find(filter(None, paths), ())


def origins_of_store(store: Store | None) -> Origins:
    """Return the `Origins` for an output made from `store`, even if the working folder has changed since it opened."""
    return NO_ORIGINS if store is None else origins_of_files(store.folder.path_to_read(""))


def origins_of_data(data: Any, side_suffixes: tuple[str, ...] = ALL_SUFFIXES) -> Origins:
    """Return the `Origins` of an output made from `data`: a path, a glob, a table in memory or a list of them. They
    include a table's backing files, and side files that add one of `side_suffixes`, such as `train.csv.weight`."""
    items = data if isinstance(data, list | tuple) else [data]
    if all(isinstance(item, str | os.PathLike) for item in items):
        return _find(items, side_suffixes)
    return IN_MEMORY | origins_of_files(*itertools.chain.from_iterable(map(_files_behind, items)))


def _files_behind(table: Any) -> Sequence[_Name | None]:
    """Return the local files of a memory map, zarr array or Arrow dataset, without importing their libraries."""
    match type(table).__module__.partition(".")[0], type(table).__name__:
        case "numpy", "memmap":
            return [table.filename]
        case "zarr", "Array" if type(table.store).__name__ == "LocalStore":
            return [table.store.root / table.path]
        case "pyarrow", "FileSystemDataset" if table.filesystem.type_name == "local":
            return table.files
    return []


def origins_of_settings(params: Params) -> Origins:
    """Return the files that parameters name, such as `reference` and `fold_file`, as the `Origins` of an output. The
    output may overwrite `input_model`, and may have more readers than `config`."""
    selections = [text for text in (params.rows, params.valid_rows) if text and ("://" in text or os.path.isfile(text))]
    return (
        origins_of_files(params.reference, params.fold_file, params.group_file, *selections, *params.join)
        | origins_of_files(params.input_model).replaceable()
        | origins_of_files(params.config, *_name_files(params)).without_access()
    )


def origins_of_binning(data: Any, params: Params) -> Origins:
    """Return the `Origins` of a store binned from `data`: the data's files, and any `reference` and `input_model`."""
    lists = origins_of_files(*_name_files(params)).without_access()
    return origins_of_data(data) | origins_of_files(params.reference, params.input_model, *params.join) | lists


def _name_files(params: Params) -> list[str]:
    paths = (*files_of_lists(params), params.forcedbins_filename, params.forcedsplits_filename, params.grid)
    return [path for path in paths if path and os.path.isfile(path)]


def _find(patterns: Iterable[_Name], side_suffixes: tuple[str, ...]) -> Origins:
    """Return the `Origins` of an output made from the paths, globs and URLs in `patterns`, and from their side files,
    whose names add one of `side_suffixes`. No server is contacted, and a missing input is no error here."""
    earlier, has_unknown_readers = NO_ORIGINS, False
    places: list[_Place] = []
    names: list[str] = []
    for pattern in map(to_location, patterns):
        if isinstance(pattern, RemotePath):
            has_unknown_readers = True
            places.append(_Place(str(pattern), *_split_at_glob(pattern.parts), side_suffixes))
        elif (replaced := _STAND_INS.get(os.path.abspath(pattern.parent))) is not None:
            earlier |= replaced
        else:
            matches = [text := os.path.expanduser(pattern)]
            if not os.path.exists(text):
                folder, rest = _split_at_glob(Path(text).parts)
                places.append(_Place(text, Path(os.path.realpath(Path(*folder))).parts, rest, side_suffixes))
                matches = [
                    match
                    for match in glob.iglob(text, recursive=True)
                    if not any(map(is_auxiliary, Path(match).parts[len(folder) :]))
                ]
            elif os.path.isdir(text):
                places.append(_Place(text, Path(os.path.realpath(text)).parts, (), side_suffixes))
            names += [name for match in matches for name in _contents(match)]
    files = [_File(name, real, side_suffixes) for name, real in _with_real_paths(dict.fromkeys(names))]
    sides = (side for file in files for suffix in side_suffixes if os.access(side := file.shown + suffix, os.F_OK))
    companions = filter(os.path.exists, [other for file in files for other in companion_names(file.shown)])
    files += [_File(name, real) for name, real in _with_real_paths([*sides, *companions])]
    return earlier | Origins(Access.of(file.real for file in files), has_unknown_readers, tuple(places), tuple(files))


def _contents(path: str) -> Iterator[str]:
    """Yield `path`, and then for a folder its shards, or only its metadata file if it is a store or a zarr array."""
    yield path
    with contextlib.suppress(OSError), os.scandir(path) as listing:
        entries = list(listing)
        if metadata := [entry.path for entry in entries if entry.name in _ZARR_METADATA]:
            yield from metadata
            return
        for entry in entries:
            if not is_auxiliary(entry.name):
                is_read = entry.is_dir() and is_partition(entry.name)
                yield from _contents(entry.path) if is_read else [entry.path]


def _with_real_paths(names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each name with its resolved path. Each folder is resolved once, since thousands of shards share one."""
    folders: dict[str, str] = {}
    for name in names:
        folder, last = os.path.split(name)
        if folder not in folders:
            folders[folder] = os.path.realpath(folder)
        real = os.path.normpath(os.path.join(folders[folder], last))
        yield name, os.path.realpath(real) if os.path.islink(real) else real


def _split_at_glob(parts: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    fixed = tuple(itertools.takewhile(lambda name: not glob.has_magic(name), parts))
    return fixed, parts[len(fixed) :]


def _below(folder: tuple[str, ...], path: Location) -> tuple[str, ...] | None:
    return path.parts[len(folder) :] if path.parts[: len(folder)] == folder else None


def _would_read(pattern: Sequence[str], names: Sequence[str]) -> bool:
    """Return whether reading the glob `pattern` would take the file at the path `names` as a shard: the glob matches
    the file or a folder above it, and no name is hidden or a side file's. Both arguments are split at slashes."""
    if any(map(is_auxiliary, names)):
        return False
    if not (pattern and names):
        return not pattern
    if pattern[0] == "**":
        return _would_read(pattern[1:], names) or _would_read(pattern, names[1:])
    return fnmatch.fnmatch(names[0], pattern[0]) and _would_read(pattern[1:], names[1:])


def _is_part_of(place: _Place, destination: Location, below: tuple[str, ...]) -> bool:
    """Return whether `destination` is a zarr chunk, a Delta or Spark log file or a remote shard of the input `place` (a
    folder, glob or URL). `Origins.files` lists none of those. `below` is its path under `place.folder`."""
    if DELTA_LOG_FOLDER in below or STREAM_LOG_FOLDER in below:
        return True
    if isinstance(destination, Path):
        folders = destination.parents[: len(below)]
        return not place.pattern and any(os.path.exists(folder / name) for folder in folders for name in _ZARR_METADATA)
    with contextlib.suppress(Inaccessible):
        return _would_read(place.pattern, below) and (not below or destination.exists())
    return True


def _as_side_file(table: str, suffix: str) -> str:
    return f"{table}, since {table}{suffix} is read with it as a side file"


def _is_store(folder: Location) -> bool:
    """Return whether a folder is a store. The manifest is looked for first, since listing a huge folder is slow."""
    with contextlib.suppress(Inaccessible, OSError):  # Writing may be all that is allowed.
        return (folder / MANIFEST_NAME).is_file() and is_store(folder)
    return False
