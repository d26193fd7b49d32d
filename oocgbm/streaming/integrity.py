"""Checksums of bins in memory. A histogram's totals cannot reveal a damaged bin, which only moves a row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from oocgbm_kernels import Device
from oocgbm_kernels.cpu.threads import run_ranges
from oocgbm_kernels.records import LEAST_CHECKSUM_BYTES, Buffer


class Extents(NamedTuple):
    """Byte ranges of one flat uint8 buffer, which may be in RAM or on the device."""

    buffer: Buffer
    starts: np.ndarray
    sizes: np.ndarray


def checksums_of(device: Device, buffers: Sequence[Extents], threads: int) -> list[np.ndarray]:
    """Returns the uint64 XXH3 of each byte range of each buffer. Ranges on a GPU are hashed there, unless tiny."""
    found = [np.empty(len(extents.starts), np.uint64) for extents in buffers]
    in_ram = []
    for checksums, (buffer, starts, sizes) in zip(found, buffers, strict=True):
        on_gpu = (sizes >= LEAST_CHECKSUM_BYTES) & (not isinstance(buffer, np.ndarray))
        if on_gpu.any():
            checksums[on_gpu] = device.kernels.checksum_strips(buffer, starts[on_gpu], sizes[on_gpu])
        for index in np.flatnonzero(~on_gpu).tolist():
            content = buffer[starts[index] : starts[index] + sizes[index]]
            in_ram.append((checksums, index, content if isinstance(content, np.ndarray) else device.get(content)))

    def hash_in_ram(start: int, stop: int) -> None:
        for checksums, index, content in in_ram[start:stop]:
            checksums[index] = xxhash.xxh3_64(content.data).intdigest()

    if in_ram:
        run_ranges(threads, len(in_ram), sum(len(content) for *_, content in in_ram) // len(in_ram) // 16, hash_in_ram)
    return found
