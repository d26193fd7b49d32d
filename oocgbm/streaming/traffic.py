"""Counts the bytes that a run moves."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from oocgbm_kernels import Device

PURPOSES = {
    "cache": "filling the cache",
    "looks": "looks at every feature",
    "shortlists": "shortlists",
    "working_set": "fetching the working set",
}
"""What the reads of a run are spent on, by the name in the report, with the words for the log."""


@dataclass
class Traffic:
    """A run's counts of scans and of bytes moved. The fields' names are keys of the run's report."""

    passes: int = 0
    """The scans of the training store that built histograms."""
    bytes_scanned: int = 0
    """The bytes of bins that had to be fetched, because they were not in the memory that the kernels use."""
    bytes_from_disk: int = 0
    """The bytes of bins and row state that were read from files."""
    bytes_to_device: int = 0
    """The bytes of bins and row state that were copied to the GPU."""
    bytes_for_cache: int = 0
    """The parts of `bytes_from_disk` for each of `PURPOSES` start here."""
    bytes_for_looks: int = 0
    bytes_for_shortlists: int = 0
    bytes_for_working_set: int = 0

    @contextlib.contextmanager
    def spending(self, purpose: str) -> Iterator[None]:
        before, name = self.bytes_from_disk, f"bytes_for_{purpose}"
        try:
            yield
        finally:
            setattr(self, name, getattr(self, name) + self.bytes_from_disk - before)

    def count_fetch(self, size: int, device: Device) -> None:
        """Counts `size` bytes of bins as fetched, and also as copied to the GPU if `device` is one."""
        self.bytes_scanned += size
        self.bytes_to_device += 0 if device.is_host else size
