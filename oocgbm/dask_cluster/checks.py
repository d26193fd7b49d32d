"""Checks that the workers have the client's version of oocgbm, and see the same files under the same paths."""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import xxhash

from oocgbm.dask_cluster.connection import ClusterError
from oocgbm.errors import InputError, ParameterError
from oocgbm.runtime.progress import beat, task
from oocgbm.version import __version__
from oocgbm_storage import StoreError
from oocgbm_storage.locations import Location, files_in, full_name, to_location
from oocgbm_storage.remote.path import RemotePath


def check_installed(client: Any) -> None:
    """Check the version of oocgbm on every worker, and on the scheduler, which needs it to unpickle the tasks."""
    for address, found in client.run(version_probe()).items():
        check_version(f"the worker {address}", found)
    check_version(f"the scheduler {client.scheduler.address}", client.run_on_scheduler(version_probe()))


def version_probe() -> Callable[[], str]:
    """Return a function that reports a process's oocgbm version. Being nested, it unpickles even without oocgbm."""

    def describe() -> str:
        try:
            from oocgbm.version import __version__ as version
        except ImportError as error:
            return f"no oocgbm ({error})"
        return f"oocgbm {version}"

    return describe


def check_version(place: str, found: str) -> None:
    """Raise `ClusterError` unless `found`, the version text from the worker or scheduler named `place`, is ours."""
    if found != f"oocgbm {__version__}":
        raise ClusterError(f"{place} has {found}, but this is oocgbm {__version__}; install that version there")


def check_shared(client: Any, paths: Sequence[str | os.PathLike[str]]) -> None:
    """Check that each of `paths`, local or remote, exists for every worker."""
    for path in map(full_name, map(to_location, paths)):
        if isinstance(path, RemotePath):
            for address, problem in client.run(_in_thread, _why_unseen, path.afresh()).items():
                if problem:
                    raise ClusterError(
                        f"the worker {address} does not see {path}: {problem}; workers get storage_options, "
                        "but not this process's environment or files of credentials"
                    )
            continue
        for address, exists in client.run(os.path.exists, path).items():
            if not exists:
                raise ParameterError(
                    f"the worker {address} does not see {path}; the input and the store (for a temporary store, "
                    "scratch_dir) must be on a file system that all workers share, under the same paths"
                )


def _why_unseen(path: RemotePath) -> str:
    try:
        return "" if path.exists() else "it is not there"
    except StoreError as error:
        return str(error)


def check_same_files(client: Any, paths: Sequence[Location]) -> None:
    """Check that every worker has the client's files, and not an old copy on its own machine's disk.

    Contents are compared only where a file has the client's size but another modification time, as a copy does.
    """
    local = [full_name(path) for path in paths if isinstance(path, Path)]
    files = [str(file) for path in local for file in (files_in(path) if path.is_dir() else [path])]
    if not files:
        return
    with task("Comparing the workers' input"):
        ours, doubts = _stamps(files), dict[str, list[str]]()
        for address, theirs in client.run(_in_thread, _stamps, files).items():
            for file in files:
                if theirs[file][0] != ours[file][0]:
                    raise _differs(address, file)
                if theirs[file] != ours[file]:
                    doubts.setdefault(file, []).append(address)
        for file, addresses in doubts.items():
            beat()
            our_digest = _digest(file)
            for address, digest in client.run(_in_thread, _digest, file, workers=addresses).items():
                if digest != our_digest:
                    raise _differs(address, file)


async def _in_thread(function: Any, argument: Any) -> Any:
    """Call `function` in a thread, so that the worker goes on answering while it reads or retries."""
    return await asyncio.to_thread(function, argument)


def _stamps(files: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Return each file's size (-1 if unreadable) and modification time, in whole seconds to suit any file system."""
    stamps = dict.fromkeys(files, (-1, 0))
    for file in files:
        # NFS gives fresh figures only for a file that has just been opened.
        with contextlib.suppress(OSError), open(file, "rb") as opened:
            status = os.fstat(opened.fileno())
            stamps[file] = status.st_size, int(status.st_mtime)
    return stamps


def _digest(file: str) -> bytes:
    with open(file, "rb") as opened:
        return hashlib.file_digest(opened, xxhash.xxh3_128).digest()


def _differs(address: str, file: str) -> InputError:
    return InputError(
        f"the worker {address} has another file or none at {file}; put the input on a file system that all workers "
        "share, or copy it to each again"
    )
