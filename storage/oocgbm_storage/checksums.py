"""The store's checksum, which is 64-bit XXH3 with seed 0, and reads that check it."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from oocgbm_storage.folders.base import Readable, StoreFolder
from oocgbm_storage.native_chunks import compiled_hasher
from oocgbm_storage.retries import retried

# The size of one read, when a file's bytes need not all be kept.
READ_STEP_BYTES = 4 << 20

# Hashing fewer bytes takes less time than passing the GIL to another thread.
_LEAST_PARALLEL_BYTES = 64 << 10
# Fewer bytes than this are not worth loading compiled code for.
_LEAST_COMPILED_BYTES = 4 << 20

RunningChecksum = xxhash.xxh3_64


def checksum(data: Any) -> int:
    # Some releases of xxhash hold the GIL in xxh3_64_intdigest; none does in the class.
    return RunningChecksum(data).intdigest()


def run_checksums(data: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the checksums, as uint64, of consecutive runs of these `sizes` in the flat uint8 array `data`."""
    view, ends = data.data, itertools.pairwise([0, *np.cumsum(sizes).tolist()])
    digest = checksum if len(data) >= _LEAST_PARALLEL_BYTES * len(sizes) else xxhash.xxh3_64_intdigest
    return np.array([digest(view[start:stop]) for start, stop in ends], np.uint64)


def line_checksums(lines: np.ndarray) -> np.ndarray:
    """Return the checksum, as uint64, of each line of the uint8 matrix `lines`."""
    if lines.size >= _LEAST_COMPILED_BYTES and lines.strides[1] == 1 and (hasher := compiled_hasher()):
        hasher(lines.ctypes.data, lines.strides[0], lines.shape[1], checksums := np.empty(len(lines), np.uint64))
        return checksums
    return np.array([checksum(np.ascontiguousarray(line)) for line in lines], np.uint64)


def text_checksum(buffers: Iterable[Any]) -> str:
    """Return the checksum of the concatenated buffers in hexadecimal, as the manifest holds it."""
    running = RunningChecksum()
    for buffer in buffers:
        running.update(buffer)
    return running.hexdigest()


def file_checksum(folder: StoreFolder, name: str, size: int) -> str:
    """Return the hexadecimal checksum of a file that must be `size` bytes long, reading it in bounded memory."""
    with folder.reading(name, size) as file:
        return text_checksum(read_in_steps(file, 0, size))


@retried
def read_checked(folder: StoreFolder, name: str, size: int, expected: str) -> np.ndarray:
    with folder.reading(name, size) as file:
        content = np.empty(size, np.uint8)
        file.read_into(0, [content])
    if text_checksum([content]) != expected:
        raise folder.damaged(name)
    return content


def read_in_steps(file: Readable, start: int, stop: int, step_bytes: int = READ_STEP_BYTES) -> Iterator[np.ndarray]:
    """Yield the bytes [start, stop) of a file, `step_bytes` at a time. Every yield reuses the same buffer."""
    buffer = np.empty(min(step_bytes, stop - start), np.uint8)
    for offset in range(start, stop, step_bytes):
        step = buffer[: stop - offset]
        file.read_into(offset, [step])
        yield step
