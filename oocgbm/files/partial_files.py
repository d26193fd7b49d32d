"""The hidden file in which an output waits until it is whole. What a killed run left is removed by the next one.

The file's name says which process writes it. A lock would not do: on Windows and SMB it would keep out the writer too.
"""

import contextlib
import os
import re
import secrets
import socket
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from oocgbm_storage.access import Readers, is_owned_by_user

_NAME = re.compile(r"\.(?P<output>.+?)\.oocgbm-(?P<machine>[0-9a-f]{8})-(?P<pid>[0-9]{1,9})-[0-9a-f]{8}\.partial", re.S)
# The process of another machine cannot be seen, so its file is abandoned once it has not been written for this long.
_IDLE_SECONDS = 24 * 3600


@contextlib.contextmanager
def partial_file(destination: Path, readers: Readers) -> Iterator[Path]:
    """Yield a new, empty file beside `destination`. It is removed when the block ends, unless it has been renamed."""
    for other, name in _partial_files(destination.parent):
        with contextlib.suppress(OSError):
            if _is_abandoned(other, name):
                other.unlink()
    writer = f"oocgbm-{_machine()}-{os.getpid()}"
    path = destination.with_name(f".{destination.name[:40]}.{writer}-{secrets.token_hex(4)}.partial")
    try:
        os.close(readers.create_file(path))
        yield path
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def remove_partial_files(folder: Path, outputs: re.Pattern[str]) -> None:
    """Remove the partial files of the outputs whose names match. The caller must hold the folder's lock."""
    for path, name in _partial_files(folder):
        if outputs.fullmatch(name["output"]):
            path.unlink(missing_ok=True)


def _partial_files(folder: Path) -> list[tuple[Path, re.Match[str]]]:
    with contextlib.suppress(OSError):
        return [(folder / name, match) for name in os.listdir(folder) if (match := _NAME.fullmatch(name))]
    return []


def _is_abandoned(path: Path, name: re.Match[str]) -> bool:
    if not is_owned_by_user(status := path.lstat()):
        return False
    if name["machine"] != _machine():
        return time.time() - status.st_mtime > _IDLE_SECONDS
    try:
        return bool(psutil.Process(int(name["pid"])).status() == psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def _machine() -> str:
    """Return an id shared by processes that can see each other, which containers with one host name may not."""
    identity = socket.gethostname().encode()
    with contextlib.suppress(OSError):
        identity += os.readlink(b"/proc/self/ns/pid")
    return f"{zlib.crc32(identity):08x}"
