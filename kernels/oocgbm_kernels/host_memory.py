"""Large buffers in RAM, aligned for direct reads and for pinning."""

import contextlib
import mmap
import sys

import numpy as np

from oocgbm_kernels.protocol import Device


def allocate(size: int) -> np.ndarray:
    """Returns `size` bytes of page-aligned RAM as uint8. It goes back to the OS as soon as the array is dropped."""
    if sys.platform != "linux" or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.frombuffer(mmap.mmap(-1, max(size, 1)), np.uint8)
    pages = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Huge pages make filling and pinning several times faster.
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def allocate_pinned(device: Device, size: int, *, is_staging: bool = False) -> np.ndarray:
    buffer = allocate(size)
    device.pin(buffer, is_staging)
    return buffer
