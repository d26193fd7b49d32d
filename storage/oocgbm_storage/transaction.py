"""Changes a store all at once or not at all.

New arrays and files (*parts*) get new names beside the old ones. A reader sees no change until the manifest is
replaced, after every part is durable. A remote lock can be lost to another writer, so `commit` does not rely on it.
"""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from oocgbm_storage.access import restrict_like_parent
from oocgbm_storage.checksums import text_checksum
from oocgbm_storage.errors import StoreError
from oocgbm_storage.feature_file import encode_features, with_place_of_edges
from oocgbm_storage.features import FeatureTable
from oocgbm_storage.folders import open_folder
from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.journal import Journal, Record
from oocgbm_storage.manifest import (
    LOCK_NAME,
    MANIFEST_NAME,
    STAGING_NAME,
    ArrowEntry,
    Manifest,
    check_grid,
    holds_store,
    is_part_name,
    new_part_name,
    read_manifest,
)
from oocgbm_storage.remote.path import RemotePath
from oocgbm_storage.store import Store
from oocgbm_storage.syncer import Syncer

_JOURNAL = "journal"
_START, _PARTS = "start", "parts"


def check_destination(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Raise StoreError unless a store may be written at `path`. Nothing is changed."""
    folder = open_folder(path)
    folder.check_writable()
    if folder.exists() and folder.names() and not holds_store(folder):
        raise StoreError(f"{folder.path} holds other files and is not a store; choose a new or empty folder")
    if folder.exists(MANIFEST_NAME) and not overwrite:
        raise StoreError(f"{folder.path} already holds a store; pass overwrite=true to replace it")


class Transaction(contextlib.AbstractContextManager["Transaction"]):
    """A context manager for one change to a store. It holds the store's lock, and removes uncommitted files on exit.

    `digests` map the name of each input or setting to its hash. If they are given, an uncommitted transaction keeps
    its files and its `Journal` of finished steps, and the next transaction with equal digests resumes from them.

    Attributes:
        is_resumable: Whether leaving without `commit` keeps the work. The caller may set it to false.
        is_resumed: Whether this transaction continues the journal of an earlier one.
        inherited: The record that the earlier transaction gave to `record_parts`, if any.
        changed: The names of the digests that differ, if an earlier transaction's work was dropped.
    """

    def __init__(self, path: str | os.PathLike[str], overwrite: bool, digests: Mapping[str, str] | None = None) -> None:
        check_destination(path, overwrite)
        self.folder = open_folder(path)
        self.is_resumed = False
        self.inherited: Record | None = None
        self.changed: list[str] = []
        self.journal = Journal(self.folder, new_part_name(_JOURNAL))
        self._parts: list[str] = []
        self._replaced_parts: set[str] = set()
        self._published: bytes | None = None
        self._syncer = Syncer(self.folder.is_remote)
        self._made_folder = self.folder.create()
        if self.folder.path.name == STAGING_NAME and not self.folder.is_remote:
            restrict_like_parent(self.folder.path_to_read(""))  # Its files will be linked into the store around it.
        self._lock = self.folder.lock(LOCK_NAME)
        # Without a lock, the journal of a dead writer cannot be told from that of a live one.
        self.is_resumable = digests is not None and self._lock.exclusive
        try:
            check_destination(path, overwrite)  # Another writer may have finished in the meantime.
            self._found = self._manifest_text()
            start = {**(digests or {}), "the store in place": text_checksum([self._found or b""])}
            if self.is_resumable:
                self._find_journal(start)
            self._generation = self._clear_leftovers() + 1
            if self.is_resumable and not self.is_resumed:
                self.journal.save(_START, start)
        except BaseException:
            self._lock.release()
            raise

    def new_part(self, kind: str) -> str:
        name = new_part_name(kind)
        self._parts.append(name)
        return name

    def record_parts(self, record: Record, parts: Sequence[str]) -> None:
        """If the transaction is resumable, note in its journal that a rerun must keep the files and arrays in `parts`.
        The rerun gets `record`, the caller's description of them, as `Transaction.inherited`."""
        if self.is_resumable:
            self.journal.save(_PARTS, {"record": record, "names": parts})

    def write(self, name: str, buffers: Sequence[Any]) -> None:
        self.folder.write(name, buffers)
        self.sync_soon(name)

    def write_arrow(self, kind: str, rows: int, buffers: Sequence[Any]) -> ArrowEntry:
        name = self.new_part(kind)
        if kind == "features" and self.folder.is_remote:
            self.folder.write(name, buffers)
            self.folder.sync(name)  # Workers are about to read it.
        else:
            self.write(name, buffers)
        return ArrowEntry(name, rows, sum(map(len, buffers)), text_checksum(buffers))

    def write_features(self, table: FeatureTable) -> list[ArrowEntry]:
        entries = []
        for segment in table.segments():
            buffers = encode_features(segment)
            entries.append(with_place_of_edges(self.write_arrow("features", len(segment), buffers), buffers, segment))
        return entries

    def sync_soon(self, name: str) -> None:
        self._syncer.start(self.folder.sync, name)

    def link(self, name: str, source: StoreFolder, source_name: str, may_copy: bool = True) -> None:
        """Make `name` a hard link to the file `source_name` of `source`, or if that fails and `may_copy`, a copy. At a
        URL, the server copies the file."""
        if self.folder.is_remote:
            return self._syncer.start(self.folder.link, name, source, source_name)
        try:
            self.folder.link(name, source, source_name)
        except StoreError:
            if not may_copy:
                raise
            self.write(name, [source.read(source_name)])

    def adopt(self, manifest: Manifest, source: Store, may_copy: bool = True) -> Manifest:
        """Hard-link into this store each file and array of `manifest` that lies in the store `source`, and return the
        manifest with their new names. `may_copy` allows copies where links fail."""
        in_source = source.manifest.part_names()

        def linked(part: Any) -> Any:
            if part is None or part.path not in in_source:
                return part
            path = self.new_part(kind=part.path.partition("-")[0])
            for name, _ in part.file_sizes():
                self.link(path + name.removeprefix(part.path), source.folder, name, may_copy)
            return dataclasses.replace(part, path=path)

        segments = [
            dataclasses.replace(
                segment,
                bins=[list(map(linked, arrays)) for arrays in segment.bins],
                columns={name: linked(array) for name, array in segment.columns.items()},
                kept={name: list(map(linked, files)) for name, files in segment.kept.items()},
                skipped=linked(segment.skipped),
            )
            for segment in manifest.row_segments
        ]
        files = list(map(linked, manifest.feature_segments))
        renamed = dict(zip(manifest.feature_segments, files, strict=True))
        tables = [file and (renamed.get(file) or linked(file)) for file in manifest.strip_tables]
        return dataclasses.replace(manifest, feature_segments=files, row_segments=segments, strip_tables=tables)

    def commit(self, manifest: Manifest) -> Store:
        """Make the new files durable, put `manifest` in place, remove the files that it omits, and return the store."""
        check_grid(manifest)
        manifest = manifest.sealed(self._generation)
        text = manifest.encode()
        for part in self._parts:
            for name in self.folder.folders_under(part):
                self._syncer.start(self.folder.sync_folder, name)
        self._syncer.finish()
        draft = self.new_part("manifest")
        self.folder.write(draft, [text])
        self._check_uploaded(manifest)
        # List the parts before the swap: whoever wrote them saw the old manifest, so cannot commit once it is gone.
        candidates = self._part_names() if self._lock.exclusive else self._replaced_parts
        if not self._lock.is_held():
            raise StoreError(f"another writer has taken over {self.folder.path}, since this one seemed to have died")
        self._published = text
        if not self.folder.swap(MANIFEST_NAME, draft, self._found):
            self._published = None
            raise StoreError(f"another writer changed {self.folder.describe(MANIFEST_NAME)} in the meantime")
        self.is_resumable = False
        # Old parts go only now, when no crash can bring the old manifest back.
        for name in (candidates | {STAGING_NAME}) - manifest.part_names():
            self.folder.discard(name)
        return Store(self.folder, manifest)

    def __exit__(self, *exception: object) -> None:
        self._syncer.abandon()
        try:
            if not self.is_resumable:
                self._discard_work()
        finally:
            self._lock.release()
        if self._made_folder:
            self.folder.discard_if_empty()

    def _discard_work(self) -> None:
        with contextlib.suppress(StoreError):
            if not self._lock.is_held():
                return  # Another writer may have resumed the work.
            self.folder.discard(self.journal.name)
            # An error may have come just before or just after the manifest's replacement, so ask the disk which.
            # At a URL that proves nothing, because a request that got no answer can still arrive later.
            if self._published is None or (not self.folder.is_remote and self._manifest_text() == self._found):
                for name in self._parts:
                    self.folder.discard(name)

    def _check_uploaded(self, manifest: Manifest) -> None:
        """Raise unless the server has each new file of `manifest`. Two writers that resume one job may skip one."""
        if isinstance(root := self.folder.path, RemotePath):
            sizes = {str(file): file.stat().st_size for file in root.walk()}
            new_parts = [part for part in manifest.parts() if part.path not in self._replaced_parts]
            for name, size in (file for part in new_parts for file in part.file_sizes()):
                if sizes.get(self.folder.describe(name)) != size:
                    raise StoreError(f"{self.folder.describe(name)} was lost while the store was written; run it again")

    def _find_journal(self, start: Record) -> None:
        for name in self._part_names():
            journal = Journal(self.folder, name)
            earlier = journal.recover(_START) if name.startswith(_JOURNAL) else None
            if earlier == start:
                self.journal, self.is_resumed = journal, True
                if parts := journal.recover(_PARTS):
                    self.inherited, self._parts = parts["record"], list(filter(is_part_name, parts["names"]))
            elif earlier is not None:
                self.changed = [aspect for aspect, digest in start.items() if earlier.get(aspect) != digest]

    def _clear_leftovers(self) -> int:
        """Remove a killed writer's files from a local, locked store. Return the store's generation, or 0."""
        generation = 0
        if self._found is not None:
            try:
                current = read_manifest(self.folder)
            except StoreError:
                return 0  # Any part may be in use by a damaged or newer manifest, so keep them all.
            generation, self._replaced_parts = current.generation, current.part_names()
        # Without a reliable lock, the parts of a dead writer cannot be told from those of a live one.
        in_use = {*self._replaced_parts, *self._parts, self.journal.name}
        leftovers = self._part_names() - in_use if self._lock.exclusive and not self.folder.is_remote else set()
        if leftovers:
            self.folder.sync_folder("")  # They may belong to a manifest whose replacement is not yet durable.
        for name in leftovers:
            self.folder.discard(name)
        return generation

    def _part_names(self) -> set[str]:
        return set(filter(is_part_name, self.folder.names()))

    def _manifest_text(self) -> bytes | None:
        return self.folder.read(MANIFEST_NAME) if self.folder.exists(MANIFEST_NAME) else None
