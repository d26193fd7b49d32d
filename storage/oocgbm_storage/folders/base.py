"""What a store needs from the place that it is in. tests/remote/test_folders.py holds every kind to it."""

import abc
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from oocgbm_storage.errors import StoreError
from oocgbm_storage.files import OpenFile
from oocgbm_storage.locations import Location
from oocgbm_storage.retries import Damaged, Unreadable, may_pass


class Readable(Protocol):
    def read_into(self, offset: int, buffers: Sequence[np.ndarray]) -> None: ...


class Hold(Protocol):
    exclusive: bool

    def is_held(self) -> bool: ...

    def release(self) -> None: ...


class StoreFolder(Protocol):
    """Files go by their names within the store, such as "a/c/0". Every failure is a StoreError that names the file.

    What is written is certain to be seen only through this object, until `sync`, `publish` or `swap` has returned.
    It pickles small.
    """

    is_remote: bool

    @property
    def path(self) -> Location: ...

    def describe(self, name: str) -> str: ...

    def damaged(self, name: str, how: str) -> StoreError: ...

    def explain(self, action: str, name: str) -> AbstractContextManager[None]:
        """Turns an OSError into a StoreError."""

    def exists(self, name: str = "") -> bool: ...

    def is_folder(self) -> bool: ...

    def size(self, name: str) -> int | None: ...

    def names(self) -> list[str]: ...

    def read(self, name: str, most_bytes: int = -1) -> bytes: ...

    def reading(self, name: str, size: int, *, direct: bool = False) -> AbstractContextManager[Readable]: ...

    def path_to_read(self, name: str) -> Location: ...

    def path_to_write(self, name: str) -> Path:
        """For a writer that opens the file itself."""

    def check_writable(self) -> None: ...

    def free_bytes(self) -> int | None: ...

    def lock(self, name: str) -> Hold: ...

    def create(self) -> bool: ...

    def write(self, name: str, pieces: Iterable[Any]) -> None: ...

    def updating(self, name: str, size: int) -> AbstractContextManager[OpenFile]: ...

    def link(self, name: str, source: "StoreFolder", source_name: str) -> None: ...

    def sync(self, name: str) -> None: ...

    def sync_folder(self, name: str) -> None: ...

    def folders_under(self, name: str) -> Iterator[str]:
        """Those that need `sync_folder`."""

    def publish(self, name: str, draft: str) -> None: ...

    def swap(self, name: str, draft: str, expected: bytes | None) -> bool:
        """Publishes the draft if the file holds `expected`, or for None is absent, and says whether it did."""

    def discard(self, name: str) -> None: ...

    def discard_if_empty(self) -> None: ...


class BaseFolder(abc.ABC):
    """The errors of every kind of `StoreFolder`."""

    path: Any

    @abc.abstractmethod
    def locate(self, name: str) -> str: ...

    def describe(self, name: str) -> str:
        return str(self.path / name)

    def damaged(self, name: str, how: str) -> StoreError:
        error = Damaged(f"{self.describe(name)} is damaged: {how}")
        error.location = self.locate(name)
        return error

    def wrong_size(self, name: str, found: int, size: int) -> StoreError:
        return self.damaged(name, f"it has {found:,} bytes instead of {size:,}")

    @contextlib.contextmanager
    def explain(self, action: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if action == "read" and isinstance(error, FileNotFoundError):
                raise StoreError(f"{self.describe(name)} is missing") from error
            kind = Unreadable if action in ("read", "list") and may_pass(error) else StoreError
            raise kind(f"cannot {action} {self.describe(name)}: {error.strerror or error}") from error
