"""Records in a store which files its rows came from, so that no file's rows are added twice."""

import contextlib
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import xxhash

from oocgbm.errors import InputError
from oocgbm.files.shard_names import is_partition
from oocgbm.readers.source import reading_file
from oocgbm.runtime.progress import log
from oocgbm_storage import Store
from oocgbm_storage.locations import Location, files_in, full_name
from oocgbm_storage.remote.path import RemotePath

# A file is recognised by a few windows of its bytes. Reading all of a terabyte would cost as much as binning it.
_WINDOWS, _WINDOW_BYTES = 4, 64 << 10
_REQUESTS_AT_ONCE = 16


class KnownFile(NamedTuple):
    """What identifies one input file. All fields but the size are hashes, so a store reveals no folder names."""

    path: str  # with links followed
    name: str  # with its key=value folders, which are part of its rows
    inode: str
    size: int
    content: str

    def identities(self) -> set[tuple[str, int, str]]:
        """Returns (path, size, content), and the same for name and inode. Two files are the same if any one matches."""
        return {(mark, self.size, self.content) for mark in (self.path, self.name, self.inode)}


def describe_origin(paths: Sequence[Location], *, has_reference: bool) -> dict[str, Any]:
    """Returns `Store.origin` for a new store: what identifies its input files, and whether its bins were given."""
    return {"files": [file._asdict() for file in _identify_all(paths)], "has_reference": has_reference}


def first_mentions(paths: Sequence[Location]) -> list[bool]:
    """Returns whether each path is the first in the list that leads to its file, and warns of the repeats."""
    seen: dict[tuple[object, ...], int] = {}
    chosen = [
        seen.setdefault((_inode(path), *_partition_keys(path)), index) == index for index, path in enumerate(paths)
    ]
    if repeated := [path for path, is_first in zip(paths, chosen, strict=True) if not is_first]:
        log.warning("%s is given more than once, and is read once", _show_some(repeated))
    return chosen


def files_new_to(store: Store, paths: Sequence[Location]) -> list[bool]:
    """Returns whether each file is new to the store. Refuses a file that seems to be a stored one, grown or edited."""
    recorded = [KnownFile(*map(entry.get, KnownFile._fields)) for entry in store.origin.get("files", ())]
    known, latest = {mark for file in recorded for mark in file.identities()}, {file.path: file for file in recorded}
    files = _identify_all(paths)
    chosen = [known.isdisjoint(file.identities()) for file in files]
    # Input that has known files is a whole table, given again. Otherwise a file may hold new rows under an old name.
    is_whole_table = not all(chosen)
    for path, file in itertools.compress(zip(paths, files, strict=True), chosen):
        if (earlier := latest.get(file.path)) is None or not earlier.size:
            continue
        if earlier.size < file.size and _content_hash(path, earlier.size) == earlier.content:
            raise repeated_rows_error(path, "grown", store)
        if is_whole_table:
            raise repeated_rows_error(path, "changed", store)
    return chosen


def repeated_rows_error(path: Location, change: str, store: Store) -> InputError:
    return InputError(
        f"{path} has {change} since it went into {store.path}, so its old rows would be there twice; append a file of "
        "the new rows alone, or bin all the data again with overwrite=true"
    )


def warn_of_repeat(paths: Sequence[Location], store: Store) -> None:
    log.warning(
        "%s was appended to %s before, or binned with it, and is left out; to add it once more, append a copy under "
        "another name",
        _show_some(paths),
        store.path,
    )


def _show_some(paths: Sequence[Location]) -> str:
    return f"{paths[0]} (like {len(paths) - 1:,} more)" if len(paths) > 1 else str(paths[0])


def _identify_all(paths: Sequence[Location]) -> list[KnownFile]:
    if not any(isinstance(path, RemotePath) for path in paths):
        return list(map(_identify, paths))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(_identify, paths))


def _identify(path: Location) -> KnownFile:
    real = full_name(path, follow_links=True)
    with reading_file(path):
        if path.is_dir():
            # A zarr array counts by the sizes of its files, and by the content of a few.
            files = list(files_in(path))
            sizes = [file.stat().st_size for file in files]
            step = max(1, len(files) // _WINDOWS)
            size, content = sum(sizes), _hash([*map(_content_hash, files[::step], sizes[::step]), sizes])
        else:
            size = path.stat().st_size
            content = _content_hash(path, size)
    keys = _partition_keys(path)
    return KnownFile(_hash([str(real), keys]), _hash([real.name, keys]), _hash([_inode(path), keys]), size, content)


def _content_hash(path: Location, size: int) -> str:
    """Hashes a file's first `size` bytes: all of them if they are few, or else four evenly spaced samples of them."""
    digest, is_small = xxhash.xxh3_64(), size <= _WINDOWS * _WINDOW_BYTES
    starts = [0] if is_small else [(size - _WINDOW_BYTES) * window // (_WINDOWS - 1) for window in range(_WINDOWS)]
    with reading_file(path), contextlib.suppress(IsADirectoryError), path.open("rb") as file:
        for start in starts:
            file.seek(start)
            digest.update(file.read(size if is_small else _WINDOW_BYTES))
    return digest.hexdigest()


def _inode(path: Location) -> object:
    """Returns what all links to a file share: its inode, or its real path where the file system has no inodes."""
    if not isinstance(path, RemotePath):
        with reading_file(path):
            status = path.stat()
        if status.st_ino:
            return status.st_dev, status.st_ino
    return str(full_name(path, follow_links=True))


def _partition_keys(path: Location) -> list[str]:
    return [name for name in full_name(path).parts[:-1] if is_partition(name)]


def _hash(facts: Any) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(facts).encode())
