"""Outputs that appear whole or not at all and keep to their `Origins`, and folders that one run holds at a time."""

import contextlib
import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from oocgbm.errors import InputError
from oocgbm.files.origins import LOCK_NAME, NO_ORIGINS, Origins
from oocgbm.files.partial_files import partial_file
from oocgbm.params import Params
from oocgbm.runtime.resources import scratch_folder, why_unwritable
from oocgbm_storage import Store, check_destination
from oocgbm_storage.access import EVERYONE, OWNER, PRIVATE, Access, Readers
from oocgbm_storage.errors import Inaccessible
from oocgbm_storage.files import replace_file, sync_folder
from oocgbm_storage.holders import Holder
from oocgbm_storage.locations import Location, to_location
from oocgbm_storage.locks import Lock
from oocgbm_storage.remote import writing
from oocgbm_storage.remote.credentials import StorageOptions, Url
from oocgbm_storage.remote.lock import RemoteLock, Taken, check_locks
from oocgbm_storage.remote.path import RemotePath
from oocgbm_storage.scratch_stores import scratch_lease
from oocgbm_storage.store_access import restricted_store

# A file of its own, because Windows lets nobody read a locked one.
_HOLDER_NAME = f"{LOCK_NAME}-holder"


class FolderInUse(InputError):
    """Another run holds the folder."""


def check_writable(path: str | os.PathLike[str], origins: Origins = NO_ORIGINS) -> None:
    """Raise now, before the long work, if `origins` refuse the output, or it lacks a folder or permission."""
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
    if destination.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise InputError(f"cannot write {path}: it names a folder")
    if not destination.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {destination.parent}")
    try:
        tempfile.TemporaryFile(dir=destination.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


@contextlib.contextmanager
def atomic_output(path: str | os.PathLike[str], origins: Origins = NO_ORIGINS) -> Iterator[Path]:
    """Give a temporary file that replaces `path` if the block ends well, and is removed if it does not."""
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
    """As `atomic_output`. A model may have taken days, so if `path` is refused, it is kept in the scratch folder."""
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
    """The new file is no more open than its inputs, nor than the file that it replaces."""
    destination = Path(os.path.realpath(path))
    readers = access.joined(Access.of([str(destination)])).readers_at(destination)
    with _naming(path), partial_file(destination, readers) as temporary:
        yield temporary
        with temporary.open("r+b") as written:
            os.fsync(written.fileno())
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
    """One of oocgbm's own files, into a folder that this run holds."""
    check_locks(_as_url(path))
    if isinstance(path, RemotePath):
        return writing.write_bytes(path, content)
    with _replacing(path, origins.access) as temporary:
        temporary.write_bytes(content)


@contextlib.contextmanager
def store_output(path: Location, origins: Origins, params: Params) -> Iterator[None]:
    """Surrounds whatever writes a store at `path`, or appends to the one that is there."""
    origins.check(path)
    # A folder that the writer is going to refuse must not be touched.
    if isinstance(path, Path) and params.append:
        Store.open(path)
    elif isinstance(path, Path):
        check_destination(path, params.overwrite)
    with restricted_store(path, origins.access):
        yield


def rename(path: Location, name: str) -> None:
    if isinstance(path, RemotePath):
        writing.copy(path.with_name(name), path)
        writing.remove(path)
    else:
        path.replace(path.with_name(name))


def _unless_plain(path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """The location of a URL. A Path would lose the slash at the end of any other text."""
    return to_location(path) if "://" in os.fspath(path) else path


@contextlib.contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """A failed write names no file, and the temporary name would mean nothing to the user."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and (error.filename is None or str(error.filename).endswith(".partial")):
            raise OSError(error.errno, os.strerror(error.errno), os.fspath(path)) from error
        raise


def _is_stream(path: str | os.PathLike[str]) -> bool:
    """Pipes and devices are written in place: a rename would replace them with a file."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _as_url(path: Location) -> RemotePath:
    """Leases work on URLs, and fsspec has one for a local file."""
    if isinstance(path, RemotePath):
        return path
    return RemotePath(Url("local", "", path.absolute().as_posix(), ""), StorageOptions({}), None)


def _read_holder(note: Path) -> Holder | None:
    with contextlib.suppress(OSError):
        return Holder.decode(note.read_bytes().partition(b"\n")[0])  # A lease has more lines.
    return None


@contextlib.contextmanager
def folder_lock(path: str | os.PathLike[str], holder: str, readers: Readers = EVERYONE) -> Iterator[None]:
    """Hold a folder, made if need be, against other processes and threads. A process that dies frees it.

    `holder` is what others are told of this one, such as "a training run". Raises `FolderInUse` without waiting.
    The lock's files are in the folder while it is held. `readers` are those of a folder that has to be made.
    """
    with contextlib.ExitStack() as stack:
        try:
            if isinstance(path, RemotePath):
                stack.callback(RemoteLock(path / LOCK_NAME, holder).release)
            else:
                stack.enter_context(_local_lock(path, holder, readers))
        except Taken as other_holder:
            raise FolderInUse(f"{path} is in use by {other_holder}") from None
        yield


@contextlib.contextmanager
def _local_lock(path: str | os.PathLike[str], holder: str, readers: Readers) -> Iterator[None]:
    folder = Path(path).absolute()
    note = folder / _HOLDER_NAME
    with contextlib.ExitStack() as stack:
        try:
            readers.create_folder(folder)
            lock = Lock(str(folder / LOCK_NAME))
            stack.callback(lock.release)
            if lock.exclusive:
                stack.callback(note.unlink, missing_ok=True)
                note.unlink(missing_ok=True)
                with open(EVERYONE.create_file(note), "wb") as file:
                    file.write(Holder.this_process(holder).encode())
            elif (other := _read_holder(note)) and other.runs_here():
                raise BlockingIOError
            else:
                # The file system has no locks, so the note is a lease, as at a URL. Other machines see it renewed.
                stack.callback(RemoteLock(_as_url(note), holder).release)
        except BlockingIOError:
            raise Taken(_read_holder(note) or "another process") from None
        except OSError as error:
            raise InputError(f"cannot write in {path}: {why_unwritable(error)}") from None
        except Inaccessible as error:
            raise InputError(str(error)) from None
        yield
