"""`StoreFolder`: the file operations that a store needs, whether it is on a disk or at a URL."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from oocgbm_storage.errors import Damaged, StoreError, Unreadable
from oocgbm_storage.files import OpenFile
from oocgbm_storage.locations import Location
from oocgbm_storage.locks import Lock
from oocgbm_storage.remote.lock import RemoteLock
from oocgbm_storage.retries import is_transient


class Readable(Protocol):
    """An open file, local or remote, that can be read at any position."""

    def read_into(self, offset: int, buffers: Sequence[np.ndarray]) -> None: ...

    def read_ranges(self, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> int:
        """Read ascending ranges back to back into `out`. Return the bytes read, which may include gaps between them."""

    def copy_into(self, file: IO[bytes], ranges: Iterable[tuple[int, int]]) -> None:
        """Copy these (start, stop) ranges to the same offsets in a local file."""


class StoreFolder(Protocol):
    """The folder of one store. Its files are named relative to it, as in "a/c/0", and "" names the folder itself.

    Every failure is a StoreError that names the file. Other processes may not see a written file until `sync`,
    `publish` or `swap` has returned. A folder is cheap to pickle. The default methods suit an object store.
    """

    path: Location
    is_remote: bool

    def exists(self, name: str = "") -> bool: ...

    def is_folder(self) -> bool: ...

    def size(self, name: str) -> int | None: ...

    def names(self) -> list[str]: ...

    def read(self, name: str, most_bytes: int = -1) -> bytes: ...

    def reading(self, name: str, size: int, *, direct: bool = False) -> AbstractContextManager[Readable]:
        """Open a file that must be `size` bytes long. `direct` bypasses the page cache where that is possible."""

    def path_to_read(self, name: str) -> Location: ...

    def path_to_write(self, name: str) -> Path:
        """Return a local path at which the caller can write the file `name`. `sync` then flushes or uploads it."""

    def check_writable(self) -> None: ...

    def lock(self, name: str) -> Lock | RemoteLock: ...

    def write(self, name: str, buffers: Iterable[Any]) -> None:
        """Write `buffers`, one after another, as the new file `name`. The file is not durable before `sync`."""

    def updating(self, name: str, size: int) -> AbstractContextManager[OpenFile]:
        """Open a file for writes at any position. A new file starts as `size` zeros."""

    def link(self, name: str, source: "StoreFolder", source_name: str) -> None: ...

    def sync(self, name: str) -> None: ...

    def publish(self, name: str, draft: str) -> None:
        """Make the already written file `draft` durable, and then rename it to `name`."""

    def swap(self, name: str, draft: str, expected: bytes | None) -> bool:
        """Rename the file `draft` to `name`, durably, but only if `name` still holds the bytes `expected` (or, for
        None, is absent). Return whether it did."""

    def discard(self, name: str) -> None:
        """Remove the file or folder `name`, ignoring failures, since the store's next writer removes leftovers."""

    def create(self) -> bool:
        """Make the folder, and return whether it is new. An object store has no empty folders to make."""
        return False

    def discard_if_empty(self) -> None:
        return

    def sync_folder(self, name: str) -> None:
        return

    def folders_under(self, name: str) -> Iterable[str]:
        """Return the folders at or below `name`, so that each can be fsynced. An object store has none."""
        return ()

    def free_bytes(self) -> int | None:
        return None

    def describe(self, name: str) -> str:
        return str(self.path / name)

    def locate(self, name: str) -> str:
        return self.describe(name)

    def damaged(self, name: str, how: str = "its checksum does not match") -> StoreError:
        error = Damaged(f"{self.describe(name)} is damaged: {how}")
        error.location = self.locate(name)
        return error

    def wrong_size(self, name: str, found: int, size: int) -> StoreError:
        return self.damaged(name, f"it has {found:,} bytes instead of {size:,}")

    @contextlib.contextmanager
    def explain(self, action: str, name: str) -> Iterator[None]:
        """Turn an OSError from the `with` body into a StoreError such as "cannot `action` `name`: the reason"."""
        try:
            yield
        except OSError as error:
            if action == "read" and isinstance(error, FileNotFoundError):
                raise StoreError(f"{self.describe(name)} is missing") from error
            kind = Unreadable if action in ("read", "list") and is_transient(error) else StoreError
            raise kind(f"cannot {action} {self.describe(name)}: {error.strerror or error}") from error
