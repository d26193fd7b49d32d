"""Writes outputs so that they appear whole or not at all, harm no input, and have no more readers than the inputs.

A local output waits in a hidden *partial file* until it is whole. That file's name says which process writes it, so the
next run can remove what a killed one left. A lock would not do: on Windows and SMB it would keep out the writer too.
"""

import contextlib
import json
import math
import os
import re
import secrets
import socket
import stat
import tempfile
import time
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from oocgbm.errors import InputError
from oocgbm.files.folder_lock import check_still_held
from oocgbm.files.origins import NO_ORIGINS, Origins
from oocgbm.params import Params
from oocgbm.runtime.resources import scratch_folder
from oocgbm_storage import Store, check_destination
from oocgbm_storage.access import OWNER, PRIVATE, Access, Readers, is_owned_by_user
from oocgbm_storage.errors import Inaccessible
from oocgbm_storage.files import replace_file, sync_file, sync_folder
from oocgbm_storage.folders.local import restricted_store
from oocgbm_storage.locations import Location, to_location
from oocgbm_storage.remote import writing
from oocgbm_storage.remote.path import RemotePath
from oocgbm_storage.scratch_stores import scratch_lease

_PARTIAL_NAME = re.compile(
    r"\.(?P<output>.+?)\.oocgbm-(?P<machine>[0-9a-f]{8})-(?P<pid>[0-9]{1,9})-[0-9a-f]{8}\.partial", re.S
)
# The process of another machine cannot be seen, so its file is abandoned once it has not been written for this long.
_IDLE_SECONDS = 24 * 3600


def check_writable(path: str | os.PathLike[str], origins: Origins = NO_ORIGINS) -> None:
    """Raise if the output `path` cannot be written, or would harm an input in `origins`. Call it before long work."""
    origins.check(path := _unless_plain(path))
    if isinstance(path, RemotePath):
        writing.check_writable(path)
        with contextlib.suppress(Inaccessible):  # Writing may be all that is allowed.
            if path.is_dir():
                raise InputError(f"cannot write {path}: it names a folder")
    elif not _is_stream(path):
        _check_folder(path)


def _check_folder(path: str | os.PathLike[str]) -> None:
    destination = Path(os.path.realpath(path))
    try:
        if destination.is_dir() or os.fspath(path).endswith(("/", os.sep)):
            raise InputError(f"cannot write {path}: it names a folder")
        if not destination.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {destination.parent}")
        tempfile.TemporaryFile(dir=destination.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


@contextlib.contextmanager
def atomic_output(path: str | os.PathLike[str], origins: Origins = NO_ORIGINS) -> Iterator[Path]:
    """Yield a temporary file that replaces `path` if the `with` body succeeds, and is removed if it raises.

    The output may not overwrite the inputs in `origins`, nor have more readers. A pipe or device is written in place.
    """
    if isinstance(path := _unless_plain(path), RemotePath):
        origins.check_harmless(path)
        with _uploaded(path) as temporary:
            yield temporary
    elif _is_stream(path):
        with _naming(path):
            yield Path(path)
    else:
        origins.check_harmless(path)
        _check_folder(path)
        with _replacing(path, origins.access) as temporary:
            yield temporary


@contextlib.contextmanager
def model_output(path: Location, origins: Origins, params: Params) -> Iterator[Path]:
    """Yield a temporary file for a model, which then replaces `path`. If `path` is unwritable or would harm an input in
    `origins`, keep the model in the scratch folder, and raise an InputError that says where."""
    with contextlib.ExitStack() as stack:
        try:
            temporary = stack.enter_context(atomic_output(path, origins))
        except InputError as refusal:
            with _replacing(kept := _place_to_keep(path, scratch_folder(params)), PRIVATE) as temporary:
                yield temporary
            raise InputError(f"{refusal}; the model is kept in {kept}") from None
        yield temporary


def _place_to_keep(path: Location, scratch: Path) -> Path:
    return scratch / f"oocgbm-{secrets.token_hex(4)}-{path.name[-60:]}"


@contextlib.contextmanager
def _replacing(path: str | os.PathLike[str], access: Access) -> Iterator[Path]:
    """Yield a temporary file that then replaces the local `path`. Its readers must satisfy `access` (the inputs'
    permissions) and be able to read the old file. If the rename is refused, keep it under another name and raise."""
    destination = Path(os.path.realpath(path))
    readers = access.joined(Access.of([str(destination)])).readers_at(destination)
    with _naming(path), _partial_file(destination, readers) as temporary:
        yield temporary
        sync_file(os.fspath(temporary))
        # There may be no old file, and file systems without permissions refuse this.
        with contextlib.suppress(OSError):
            readers.restrict(temporary, stat.S_IMODE(destination.stat().st_mode))
        try:
            replace_file(temporary, destination)
        except PermissionError as error:
            kept = destination.with_name(f"{destination.stem[:40]}.{secrets.token_hex(4)}{destination.suffix}")
            temporary.rename(kept)
            reason = f"it cannot be replaced, perhaps because another program has it open; the new file is {kept}"
            raise PermissionError(error.errno, reason, os.fspath(path)) from error
        sync_folder(destination.parent)


@contextlib.contextmanager
def _uploaded(path: RemotePath) -> Iterator[Path]:
    with scratch_lease(path.scratch_folder()) as lease:
        yield lease.path
        try:
            writing.upload(path, lease.path)
        except Inaccessible as error:
            OWNER.restrict(lease.path, 0o600)  # The scratch folder may be open to all.
            kept = lease.path.replace(_place_to_keep(path, path.scratch_folder()))
            raise Inaccessible(f"{error}; the new file is {kept}") from None
    writing.remove_drafts(path)


def write_whole(path: Location, content: bytes, origins: Origins = NO_ORIGINS) -> None:
    """Write one of oocgbm's own files, such as a checkpoint, atomically into a folder that this run has locked. Only
    users who may read the inputs in `origins` can read a local one."""
    check_still_held(path)
    if isinstance(path, RemotePath):
        return writing.write_bytes(path, content)
    with _replacing(path, origins.access) as temporary:
        temporary.write_bytes(content)


@contextlib.contextmanager
def store_output(path: Location, origins: Origins, params: Params) -> Iterator[None]:
    """Wrap code that writes or appends to the store at `path`. Raise if that would harm an input in `origins`, and
    close the store's folder to users who may not read those inputs."""
    origins.check(path)
    # A folder that the writer is going to refuse must not be touched.
    if isinstance(path, Path) and params.append:
        Store.open(path)
    elif isinstance(path, Path):
        check_destination(path, params.overwrite)
    with restricted_store(path, origins.access):
        yield


def write_report(report: Mapping[str, Any], path: Location, origins: Origins) -> None:
    """Write a run's report as JSON. A metric that is NaN or infinite is written as null, since JSON has neither."""
    with atomic_output(path, origins) as temporary:
        temporary.write_text(json.dumps(_with_nulls(report), indent=1) + "\n", encoding="utf-8")


def _with_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_nulls, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def rename(path: Location, name: str) -> None:
    if isinstance(path, RemotePath):
        writing.copy(path.with_name(name), path)
        writing.remove(path)
    else:
        path.replace(path.with_name(name))


def _unless_plain(path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Turn a URL into a location, but leave a plain path as it is, since Path would drop a trailing slash."""
    return to_location(path) if "://" in os.fspath(path) else path


@contextlib.contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Make `path` the file name of an OSError from the `with` body that names no file, or only a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and (error.filename is None or str(error.filename).endswith(".partial")):
            raise OSError(error.errno, os.strerror(error.errno), os.fspath(path)) from error
        raise


def _is_stream(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a pipe or a device. Those are written in place, since a rename would replace them."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


@contextlib.contextmanager
def _partial_file(destination: Path, readers: Readers) -> Iterator[Path]:
    """Yield a new, empty, hidden file beside `destination` that only `readers` may read. It is removed on exit, unless
    renamed. Such files that dead processes left in the folder are removed first."""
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
    """Remove the half-written files in `folder` whose final names match `outputs`. The caller must lock the folder."""
    for path, name in _partial_files(folder):
        if outputs.fullmatch(name["output"]):
            path.unlink(missing_ok=True)


def _partial_files(folder: Path) -> list[tuple[Path, re.Match[str]]]:
    with contextlib.suppress(OSError):
        return [(folder / name, match) for name in os.listdir(folder) if (match := _PARTIAL_NAME.fullmatch(name))]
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
    """Return an id of this host and pid namespace. Processes with the same id can look up each other's pids."""
    identity = socket.gethostname().encode()
    with contextlib.suppress(OSError):
        identity += os.readlink(b"/proc/self/ns/pid")
    return f"{zlib.crc32(identity):08x}"
