"""The one checksum of the format: 64-bit XXH3 with seed 0."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from oocgbm_storage.errors import StoreError
from oocgbm_storage.folders.base import Readable, StoreFolder
from oocgbm_storage.retries import retried

# What is read at a time when the bytes need not all be kept.
PIECE_BYTES = 4 << 20

RunningChecksum = xxhash.xxh3_64


def checksum(data: Any) -> int:
    # Some releases of xxhash hold the GIL in xxh3_64_intdigest; none does in the class.
    return RunningChecksum(data).intdigest()


def text_checksum(pieces: Iterable[Any]) -> str:
    """The checksum of the buffers in turn, as the manifest writes it."""
    running = RunningChecksum()
    for piece in pieces:
        running.update(piece)
    return running.hexdigest()


def mismatch(folder: StoreFolder, name: str) -> StoreError:
    return folder.damaged(name, "its checksum does not match")


def check_file(folder: StoreFolder, name: str, pieces: Iterable[Any], expected: str) -> None:
    if text_checksum(pieces) != expected:
        raise mismatch(folder, name)


@retried
def read_checked(folder: StoreFolder, name: str, size: int, expected: str) -> np.ndarray:
    with folder.reading(name, size) as file:
        content = np.empty(size, np.uint8)
        file.read_into(0, [content])
    check_file(folder, name, [content], expected)
    return content


def read_pieces(file: Readable, start: int, stop: int, piece_bytes: int = PIECE_BYTES) -> Iterator[np.ndarray]:
    """A range of a file in bounded memory. Each piece is valid until the next."""
    buffer = np.empty(min(piece_bytes, stop - start), np.uint8)
    for offset in range(start, stop, piece_bytes):
        piece = buffer[: stop - offset]
        file.read_into(offset, [piece])
        yield piece
