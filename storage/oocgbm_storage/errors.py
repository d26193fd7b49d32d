"""The errors of reading and writing a store."""

import contextlib
from collections.abc import Iterator


class StoreError(Exception):
    """A store cannot be read or written. The message names the file."""


class Inaccessible(StoreError):
    """A remote file system failed or refused a request, so it is unknown whether its files are intact."""


class Unreadable(StoreError):
    """The system failed to read a file, for a reason that may be temporary. `retried` tries again."""


class Damaged(StoreError):
    """The bytes read from the file at `location` are not those that were written. `retried` reads them again."""

    location: str


@contextlib.contextmanager
def suppress_damage() -> Iterator[None]:
    """Ignore the error of a missing or damaged file, but not that of a remote file system that cannot be asked."""
    try:
        yield
    except Inaccessible:
        raise
    except StoreError:
        pass
