"""Checksums of bins in memory. The histograms' sums cannot show a flipped bin, since that only moves a row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from oocgbm_kernels import Device
from oocgbm_kernels.cpu.threads import run_ranges
from oocgbm_kernels.records import LEAST_CHECKSUM_BYTES, Buffer


class Extents(NamedTuple):
    buffer: Buffer
    """Flat uint8, in RAM or on the device."""
    starts: np.ndarray
    sizes: np.ndarray


def checksums_of(device: Device, buffers: Sequence[Extents], threads: int) -> list[np.ndarray]:
    """For each buffer, the uint64 XXH3 of each of its extents. Each is computed where it lies."""
    found = [np.empty(len(extents.starts), np.uint64) for extents in buffers]
    in_ram = []
    for checksums, (buffer, starts, sizes) in zip(found, buffers, strict=True):
        on_gpu = (sizes >= LEAST_CHECKSUM_BYTES) & (not isinstance(buffer, np.ndarray))
        if on_gpu.any():
            checksums[on_gpu] = device.kernels.checksum_strips(buffer, starts[on_gpu], sizes[on_gpu])
        for index in np.flatnonzero(~on_gpu).tolist():
            piece = buffer[starts[index] : starts[index] + sizes[index]]
            in_ram.append((checksums, index, piece if isinstance(piece, np.ndarray) else device.get(piece)))

    def hash_pieces(start: int, stop: int) -> None:
        for checksums, index, piece in in_ram[start:stop]:
            checksums[index] = xxhash.xxh3_64(piece.data).intdigest()

    if in_ram:
        run_ranges(threads, len(in_ram), sum(len(piece) for *_, piece in in_ram) // len(in_ram) // 16, hash_pieces)
    return found
