"""Repeats a read after a transient fault, such as a network file system's time-out or a bit flipped in transit."""

import contextlib
import errno
import functools
import logging
import os
import sys
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from oocgbm_storage.errors import Damaged, StoreError, Unreadable

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_TRANSIENT_ERRORS = (
    "EIO ESTALE EAGAIN EBUSY EBADMSG EREMOTEIO "
    "ETIMEDOUT ECONNRESET ECONNABORTED ENOTCONN ENETDOWN ENETUNREACH EHOSTDOWN EHOSTUNREACH"
)
# A share is busy, has met a network error, has gone away or has timed out. Python reports these as EINVAL.
_TRANSIENT_ON_WINDOWS = (54, 59, 64, 121)
_PAUSES = (0.1, 0.5, 1.0, 2.0, 4.0, 8.0)
# Wrong bytes are read again at once, since waiting would not mend them.
_REREADS = 2
WRONG_THEN_RIGHT = "%s was read wrong, and then right: suspect the disk, its link or the RAM"

_log = logging.getLogger("oocgbm")


def is_transient(error: OSError) -> bool:
    # Numbers are compared, since on Windows several have other names, such as WSAESTALE.
    is_listed = any(error.errno == getattr(errno, name, -1) for name in _TRANSIENT_ERRORS.split())
    return is_listed or getattr(error, "winerror", None) in _TRANSIENT_ON_WINDOWS


def retried(read: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make `read` start over when it raises `Unreadable` or `Damaged`. Nested uses do not multiply the attempts."""

    @functools.wraps(read)
    def retrying(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        failures, damage = 0, list[str]()
        while True:
            try:
                result = read(*arguments, **options)
            except Unreadable as error:
                if failures == len(_PAUSES):
                    raise StoreError(f"{error} (tried {failures + 1} times)") from error.__cause__
                if not failures:
                    _log.warning("%s; trying again for up to %.0f s", error, sum(_PAUSES))
                time.sleep(_PAUSES[failures])
                failures += 1
            except Damaged as error:
                if len(damage) == _REREADS:
                    raise StoreError(*error.args) from error.__cause__
                damage.append(error.location)
                _drop_from_page_cache(error.location)
            else:
                if damage:
                    _log.warning(WRONG_THEN_RIGHT, damage[0])
                return result

    return retrying


def _drop_from_page_cache(location: str) -> None:
    """Evict a file from the page cache, from which the next read would otherwise get the same wrong bytes."""
    if sys.platform == "linux" and hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError), open(location, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
