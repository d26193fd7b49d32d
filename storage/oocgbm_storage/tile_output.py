"""Gives the files of new tiles their names, and makes them durable."""

import contextlib
from collections.abc import Callable

import numpy as np

from oocgbm_storage.bin_files import BinFiles, Tile, WrittenTile
from oocgbm_storage.files import OpenFile
from oocgbm_storage.syncer import Syncer


class TileOutput:
    """Where one writer's tiles go. It calls `on_tile` for each that is finished. Any number of threads may use it.

    With `drafts`, a tile is written under a temporary name, and renamed once it is durable. A second attempt at the
    same tiles then replaces whole files with equal ones, even while the first attempt still runs.
    """

    def __init__(self, files: BinFiles, on_tile: Callable[[WrittenTile], None], drafts: bool) -> None:
        self.files, self.syncer = files, Syncer(files.journal.folder.is_remote)
        self._on_tile, self._folder = on_tile, files.journal.folder
        self._draft = files.journal.new_file("draft") if drafts else None

    def open(self, tile: Tile, size: int) -> contextlib.AbstractContextManager[OpenFile]:
        return self._folder.updating(self._name_of(tile), size)

    def publish(self, tile: Tile, checksums: np.ndarray, counts: np.ndarray | None = None) -> None:
        """Start to make a finished tile durable, and report it with these fields of a `WrittenTile`."""
        if counts is not None and not counts.any():
            pass  # A tile without entries has no file.
        elif self._draft is None:
            self.syncer.start(self._folder.sync, tile.name)
        else:
            self.syncer.start(self._folder.publish, tile.name, self._name_of(tile))
        self._on_tile(WrittenTile(tile.array.number, tile.block, tile.slab, checksums, counts))

    def _name_of(self, tile: Tile) -> str:
        return tile.name if self._draft is None else f"{self._draft}-{tile.array.number}-{tile.block}-{tile.slab}"
