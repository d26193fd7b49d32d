"""Changes a store all at once or not at all.

New parts get new names beside the old ones. The only step that changes what a reader sees is the replacement of the
manifest, after every part is durable.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from oocgbm_storage.checksums import text_checksum
from oocgbm_storage.errors import StoreError
from oocgbm_storage.files import Folder
from oocgbm_storage.manifest import (
    LOCK_NAME,
    MANIFEST_NAME,
    ArrowEntry,
    Manifest,
    check_grid,
    holds_store,
    is_part_name,
    new_part_name,
    read_manifest,
)

# Syncs that wait together share one flush of the disk.
_SYNC_THREADS = 16
_MOST_PENDING_SYNCS = 256


def check_destination(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Raises StoreError unless a store may be written at `path`. Changes nothing."""
    folder = Folder(path)
    folder.check_writable()
    if folder.exists() and folder.names() and not holds_store(folder):
        raise StoreError(f"{folder.path} holds other files and is not a store; choose a new or empty folder")
    if folder.exists(MANIFEST_NAME) and not overwrite:
        raise StoreError(f"{folder.path} already holds a store; pass overwrite=true to replace it")


class Transaction:
    """Holds the store's lock until `close`, which also removes every part that the manifest in place does not list."""

    def __init__(self, path: str | os.PathLike[str], overwrite: bool) -> None:
        check_destination(path, overwrite)
        self.folder = Folder(path)
        self.closed = False
        self._parts: list[str] = []
        self._replaced_parts: set[str] = set()
        self._published: bytes | None = None
        self._syncer = ThreadPoolExecutor(_SYNC_THREADS, thread_name_prefix="oocgbm-sync")
        self._sync_slots = threading.Semaphore(_MOST_PENDING_SYNCS)
        self._sync_errors: list[BaseException] = []
        self._made_folder = self.folder.create()
        self._lock = self.folder.lock(LOCK_NAME)
        try:
            check_destination(path, overwrite)  # Another writer may have finished in the meantime.
            self._found = self._manifest_text()
            self._generation = self._clear_leftovers() + 1
        except BaseException:
            self._lock.release()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def new_part(self, kind: str, suffix: str = "") -> str:
        name = new_part_name(kind, suffix)
        self._parts.append(name)
        return name

    def write(self, name: str, pieces: Sequence[Any]) -> None:
        self.folder.write(name, pieces)
        self.sync_soon(name)

    def write_arrow(self, kind: str, rows: int, pieces: Sequence[Any]) -> ArrowEntry:
        name = self.new_part(kind, ".arrow")
        self.write(name, pieces)
        return ArrowEntry(name, rows, sum(map(len, pieces)), text_checksum(pieces))

    def sync_soon(self, name: str) -> None:
        """Syncs a finished file in the background, so that the disk works while the next one is made."""
        self._in_background(self.folder.sync, name)

    def commit(self, manifest: Manifest) -> Manifest:
        """Puts the manifest in place, with the next generation and its fingerprint."""
        check_grid(manifest)
        manifest = manifest.sealed(self._generation)
        text = manifest.encode()
        for part in self._parts:
            for name in self.folder.folders_under(part):
                self._in_background(self.folder.sync_folder, name)
        self._syncer.shutdown()
        self._raise_sync_error()
        draft = self.new_part("manifest", ".json")
        self.folder.write(draft, [text])
        self.folder.sync(draft)
        self.folder.sync_folder("")
        self.folder.sync_folder("..")
        if self._manifest_text() != self._found:
            raise StoreError(f"another writer changed {self.folder.describe(MANIFEST_NAME)} in the meantime")
        self._published = text
        self.folder.replace(MANIFEST_NAME, draft)
        self.folder.sync_folder("")
        # Only now can no crash bring the old manifest back.
        candidates = self._part_names() if self._lock.exclusive else self._replaced_parts
        for name in candidates - manifest.part_names():
            self.folder.discard(name)
        return manifest

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._syncer.shutdown(cancel_futures=True)
        try:
            # An error or an interrupt may come on either side of the replacement, so ask the disk which it was.
            with contextlib.suppress(StoreError):
                if self._published is None or self._manifest_text() == self._found:
                    for name in self._parts:
                        self.folder.discard(name)
        finally:
            self._lock.release()
        if self._made_folder:
            self.folder.discard_if_empty()

    def _clear_leftovers(self) -> int:
        """Frees the space that a killed writer took. Returns the generation of the store in place, or 0."""
        generation = 0
        if self._found is not None:
            try:
                current = read_manifest(self.folder)
            except StoreError:
                return 0  # A damaged or newer manifest: any part may be in use, until it is replaced.
            generation, self._replaced_parts = current.generation, current.part_names()
        # Without a lock, the parts of a dead writer cannot be told from those of a live one.
        leftovers = self._part_names() - self._replaced_parts if self._lock.exclusive else set()
        if leftovers:
            self.folder.sync_folder("")  # They may be of a manifest whose replacement is not yet durable.
        for name in leftovers:
            self.folder.discard(name)
        return generation

    def _part_names(self) -> set[str]:
        return set(filter(is_part_name, self.folder.names()))

    def _manifest_text(self) -> bytes | None:
        return self.folder.read(MANIFEST_NAME) if self.folder.exists(MANIFEST_NAME) else None

    def _in_background(self, sync: Callable[[str], None], name: str) -> None:
        self._raise_sync_error()
        self._sync_slots.acquire()
        self._syncer.submit(self._run_sync, sync, name).add_done_callback(self._free_slot)

    def _run_sync(self, sync: Callable[[str], None], name: str) -> None:
        try:
            sync(name)
        except BaseException as error:
            self._sync_errors.append(error)

    def _free_slot(self, _: Future[None]) -> None:
        self._sync_slots.release()

    def _raise_sync_error(self) -> None:
        if self._sync_errors:
            raise self._sync_errors[0]
