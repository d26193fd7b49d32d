"""Output files that appear whole or not at all."""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from oocgbm.errors import InputError


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise now, before the long work, if `atomic_output(path)` would fail for want of a folder or permission."""
    if _is_stream(path):
        return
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
def atomic_output(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a temporary file that replaces `path` if the block ends well, and is removed if it does not."""
    if _is_stream(path):
        yield Path(path)
        return
    check_writable(path)
    destination = Path(os.path.realpath(path))
    temporary = destination.with_name(f".{destination.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        temporary.touch(exist_ok=False)
        yield temporary
        with temporary.open("r+b") as written:
            os.fsync(written.fileno())
        if destination.exists():
            shutil.copymode(destination, temporary)
        temporary.replace(destination)
    except OSError as error:
        # A failed write names no file, and the temporary name would mean nothing to the user.
        if error.errno is not None and error.filename in (None, temporary, str(temporary)):
            raise OSError(error.errno, os.strerror(error.errno), os.fspath(path)) from error
        raise
    finally:
        temporary.unlink(missing_ok=True)


def _is_stream(path: str | os.PathLike[str]) -> bool:
    """Pipes and devices are written in place: a rename would replace them with a file."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
