"""The errors of reading and writing a store."""

import contextlib
from collections.abc import Iterator


class StoreError(Exception):
    """A store cannot be read or written. The message names the file."""


class Inaccessible(StoreError):
    """A remote file system failed or refused a request. That says nothing about the files on it."""


@contextlib.contextmanager
def suppress_faults() -> Iterator[None]:
    """Passes over a missing or damaged file, but not over a failure to find out."""
    try:
        yield
    except Inaccessible:
        raise
    except StoreError:
        pass
