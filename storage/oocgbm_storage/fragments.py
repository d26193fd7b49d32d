"""Fragments: temporary files that hold parts of tiles, until all the other parts are there too."""

import threading
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from oocgbm_storage.bin_files import Tile
from oocgbm_storage.checksums import RunningChecksum
from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.journal import Journal, Record


class Patch(NamedTuple):
    """A part of one tile, as a run of a fragment's bytes.

    A dense tile's is the packed columns of some features in some rows. A sparse tile's is any of its entries, as
    ascending keys, and has only the first five fields.
    """

    array: int
    slab: int
    offset: int
    size: int
    checksum: int
    first_feature: int = 0  # counted from the tile's first
    features: int = 0
    first_row: int = 0  # counted from the block's first
    rows: int = 0


class Fragment:
    """A file in the journal with patches of the tiles of one block. Any number of threads may add to it.

    Its name is `label` and a random part, so two attempts at the same rows cannot clash. It has no file
    until it has a patch.
    """

    def __init__(self, journal: Journal, label: int | str = "own") -> None:
        self.name, self.size = journal.new_file(f"fragment-{label}"), 0
        self.folder: StoreFolder = journal.folder
        self._patches: dict[tuple[int, int], list[Patch]] = {}  # by array and slab
        self._adding = threading.Lock()

    def to_record(self) -> Record:
        patches = [patch for some in self._patches.values() for patch in some]
        table = np.array(patches, np.uint64).reshape(-1, len(Patch._fields))
        return {"name": self.name, "size": self.size, "patches": table}

    @classmethod
    def from_record(cls, journal: Journal, record: Record, tiles: Iterable[Tile] = ()) -> Self:
        """Return the fragment that `record` describes, knowing only the patches of these `tiles`."""
        fragment, table = cls(journal), record["patches"]
        fragment.name, fragment.size = record["name"], record["size"]
        for tile in tiles:
            chosen = table[(table[:, 0] == tile.array.number) & (table[:, 1] == tile.slab)]
            fragment._patches[tile.array.number, tile.slab] = list(map(Patch._make, chosen.tolist()))
        return fragment

    def add(self, tile: Tile, size: int, steps: Iterable[list[np.ndarray]], *place: int) -> None:
        """Append `size` bytes, given as lists of flat uint8 buffers, as a patch whose last fields are `place`."""
        running = RunningChecksum()
        with self._adding, self.folder.updating(self.name, self.size + size) as file:
            start = self.size
            for buffers in steps:
                for buffer in buffers:
                    running.update(buffer.data)
                self.size = file.write_all(self.size, buffers)
            patch = Patch(tile.array.number, tile.slab, start, size, running.intdigest(), *place)
            self._patches.setdefault(patch[:2], []).append(patch)

    def readers(self, tile: Tile) -> list["PatchReader"]:
        return [PatchReader(self, patch) for patch in self._patches.get((tile.array.number, tile.slab), ())]

    def is_present(self) -> bool:
        return self.size == 0 or self.folder.size(self.name) == self.size

    def sync(self) -> None:
        if self.size:
            self.folder.sync(self.name)

    def discard(self) -> None:
        if self.size:
            self.folder.discard(self.name)


class PatchReader:
    """Reads one patch from front to back, and checks it when the last byte has come."""

    def __init__(self, fragment: Fragment, patch: Patch) -> None:
        self.patch, self.bytes_left = patch, patch.size
        self._fragment, self._running = fragment, RunningChecksum()

    def read(self, most_bytes: int) -> np.ndarray:
        fragment, patch = self._fragment, self.patch
        content = np.empty(min(most_bytes, self.bytes_left), np.uint8)
        with fragment.folder.reading(fragment.name, fragment.size) as file:
            file.read_into(patch.offset + patch.size - self.bytes_left, [content])
        self._running.update(content.data)
        self.bytes_left -= len(content)
        if not self.bytes_left and self._running.intdigest() != patch.checksum:
            self.fail()
        return content

    def fail(self) -> None:
        self._fragment.discard()  # The next run will write it again.
        raise self._fragment.folder.damaged(self._fragment.name)
