"""Checks that workers find the client's input under its paths. Another machine's own disk may hold an old copy."""

import asyncio
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from oocgbm.errors import InputError
from oocgbm.runtime.progress import beat, task
from oocgbm_storage.locations import Location, files_in, full_name

Stamp = tuple[int, int]
"""A file's size, and the second of its last change, which is as much as all file systems keep."""


def check_same_files(client: Any, paths: Sequence[Location]) -> None:
    """A file is read only where its size is the client's and its time is not, as with a copy."""
    local = [full_name(path) for path in paths if isinstance(path, Path)]
    files = [str(file) for path in local for file in (files_in(path) if path.is_dir() else [path])]
    if not files:
        return
    with task("Comparing the workers' input"):
        own, doubts = _stamps(files), dict[str, list[str]]()
        for address, theirs in client.run(_in_thread, _stamps, files).items():
            for file in files:
                if theirs[file] != own[file]:
                    if theirs[file][0] != own[file][0]:
                        raise _differs(address, file)
                    doubts.setdefault(file, []).append(address)
        for file, addresses in doubts.items():
            beat()
            own_digest = _digest(file)
            for address, digest in client.run(_in_thread, _digest, file, workers=addresses).items():
                if digest != own_digest:
                    raise _differs(address, file)


async def _in_thread(function: Any, argument: Any) -> Any:
    """A worker must go on answering while it reads."""
    return await asyncio.to_thread(function, argument)


def _stamps(files: Sequence[str]) -> dict[str, Stamp]:
    return {file: _stamp(file) for file in files}


def _stamp(file: str) -> Stamp:
    try:
        with open(file, "rb") as opened:  # NFS gives fresh figures only for a file that has just been opened.
            status = os.fstat(opened.fileno())
    except OSError:
        return -1, 0
    return status.st_size, int(status.st_mtime)


def _digest(file: str) -> bytes:
    with open(file, "rb") as opened:
        return hashlib.file_digest(opened, xxhash.xxh3_128).digest()


def _differs(address: str, file: str) -> InputError:
    return InputError(
        f"the worker {address} has another file or none at {file}; put the input on a file system that all workers "
        "share, or copy it to each again"
    )
