"""The errors of reading and writing a store."""

import contextlib
from collections.abc import Iterator


class StoreError(Exception):
    """A store cannot be read or written. The message names the file."""


class Inaccessible(StoreError):
    """A remote file system failed or refused a request, so it is unknown whether its files are intact."""


class Unreadable(StoreError):
    """The system failed to read a file, for a reason that may be temporary. Functions marked `@retried` try again."""


class Damaged(StoreError):
    """The bytes read from the file at `location` are not those written. Functions marked `@retried` read them again."""

    location: str


@contextlib.contextmanager
def suppress_damage() -> Iterator[None]:
    """Swallow a StoreError from the `with` body, such as for a missing or damaged file, unless it is `Inaccessible`."""
    try:
        yield
    except Inaccessible:
        raise
    except StoreError:
        pass
