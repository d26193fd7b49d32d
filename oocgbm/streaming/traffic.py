"""Counts the bytes that a run moves."""

from dataclasses import dataclass

from oocgbm_kernels import Device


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

    def count_fetch(self, size: int, device: Device) -> None:
        """Counts `size` bytes of bins as fetched, and also as copied to the GPU if `device` is one."""
        self.bytes_scanned += size
        self.bytes_to_device += 0 if device.is_host else size
