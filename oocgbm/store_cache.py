"""`cache_dir`: keeps the stores of files that were binned on the way, for the next run.

An entry is a folder named by a hash of all that decides its store. Each run that uses it holds a lock of its own in it.
Runs join an entry, and entries are evicted, only under the lock of the whole cache.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from oocgbm.errors import ParameterError
from oocgbm.files import FolderInUse, folder_lock
from oocgbm.ingest.circumstances import InputFiles, describe_circumstances
from oocgbm.ingest.paths import find_files
from oocgbm.ingest.side_files import find_side_files
from oocgbm.params import Params
from oocgbm.progress import log, task
from oocgbm.scratch_stores import Lease, is_own_folder
from oocgbm_storage import Store, StoreError
from oocgbm_storage.files import Lock

_ENTRY = re.compile(r"oocgbm-[0-9a-f]{32}(\.evicted-[0-9a-f]+)?")
_LAST_USED = "last-used"
_POLL_SECONDS = 0.05


def cache_key(
    data: Any,
    params: Params,
    reference: Store | None,
    feature_names: Sequence[str] | None,
    arrays: Mapping[str, np.ndarray],
) -> str | None:
    """None unless there is a cache and `data` is files: nothing else can be known again without reading it."""
    paths = [data] if isinstance(data, str | os.PathLike) else data
    is_files = isinstance(paths, list | tuple) and all(isinstance(path, str | os.PathLike) for path in paths)
    if params.cache_dir is None or not is_files:
        return None
    found = find_files(paths)
    files = [path for path, _ in found]
    arguments = [
        [partition for _, partition in found],
        reference and reference.binning,
        feature_names,
        {name: [array.shape, xxhash.xxh3_128_hexdigest(array.tobytes())] for name, array in sorted(arrays.items())},
    ]
    circumstances = describe_circumstances(InputFiles([*files, *find_side_files(files)]), params, reference, arguments)
    return xxhash.xxh3_128_hexdigest(json.dumps(circumstances).encode())


def open_cached(key: str, params: Params, bin_into: Callable[[Path, bool], Store]) -> tuple[Store, Lease]:
    """`bin_into(path, overwrite)` makes the store if no run has. It finds there whatever an interrupted one left."""
    assert params.cache_dir is not None
    root = Path(params.cache_dir).absolute()
    entry = root / f"oocgbm-{key}"
    with _wait_for(root):
        try:
            entry.mkdir(exist_ok=True)
            (entry / _LAST_USED).touch()
            lock = Lock(str(entry / f"user-{secrets.token_hex(8)}.lock"))
        except OSError as error:
            raise ParameterError(f"cache_dir={params.cache_dir} cannot be written: {error.strerror}") from None

    def evict() -> None:
        # Without locks, no entry can be known to be idle. A run that holds the cache's lock will evict in its turn.
        if lock.exclusive and root.is_dir():
            with contextlib.suppress(FolderInUse, OSError), folder_lock(root, "a run that is tidying the cache"):
                _evict(root, params.cache_size)

    def leave() -> None:
        lock.release()
        evict()

    lease = Lease(entry, leave)
    try:
        with _wait_for(entry, "Another run is binning the same files into %s; waiting for it"):
            evict()
            try:
                store = Store.open(lease.path)
                log.info("Using the store in %s, which an earlier run binned", lease.path)
            except StoreError:
                store = bin_into(lease.path, (lease.path / "zarr.json").exists())
                evict()
    except BaseException:
        lease.end()
        raise
    return store, lease


@contextlib.contextmanager
def _wait_for(folder: Path, news: str = "") -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        while True:
            with contextlib.suppress(FolderInUse):
                stack.enter_context(folder_lock(folder, "a run with this cache_dir"))
                break
            if news:
                log.info(news, folder)
                news = ""
            with task("Waiting for the cache"):
                time.sleep(_POLL_SECONDS)
        yield


def _evict(root: Path, most_bytes: int | None) -> None:
    """Removes the longest unused of the idle entries until the rest fit."""
    folders = [path for path in root.iterdir() if _ENTRY.fullmatch(path.name) and is_own_folder(path)]
    for remains in (folder for folder in folders if folder.suffix):
        shutil.rmtree(remains, ignore_errors=True)
    sizes = {entry: _bytes_in(entry) for entry in folders if (entry / _LAST_USED).is_file()}
    total = sum(sizes.values())
    if most_bytes is None:
        most_bytes = (total + shutil.disk_usage(root).free) // 2
    for entry in sorted(sizes, key=lambda entry: (entry / _LAST_USED).stat().st_mtime_ns):
        if (total > most_bytes or not sizes[entry]) and _is_idle(entry):
            # Out of the way at once, so that a kill cannot leave half of a store under the entry's name.
            shutil.rmtree(entry.rename(entry.with_suffix(f".evicted-{secrets.token_hex(4)}")), ignore_errors=True)
            total -= sizes[entry]


def _is_idle(entry: Path) -> bool:
    try:
        for path in entry.glob("user-*.lock"):
            Lock(str(path)).release()
    except OSError:
        return False
    return True


def _bytes_in(entry: Path) -> int:
    total = 0
    for folder, _, names in os.walk(entry):
        for name in names:
            with contextlib.suppress(OSError):  # the run that is binning it moves files
                total += os.lstat(os.path.join(folder, name)).st_size
    return total
