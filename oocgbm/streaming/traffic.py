"""Counts the bytes that a run moves."""

from dataclasses import dataclass

from oocgbm_kernels import Device


@dataclass
class Traffic:
    passes: int = 0
    """Sweeps over the training store that built histograms."""
    bytes_scanned: int = 0
    """Bins fetched because they were not where they are computed on."""
    bytes_from_disk: int = 0
    """Bins and row state read from files."""
    bytes_to_device: int = 0
    """Bins and row state copied to the GPU."""

    def count_fetch(self, size: int, device: Device) -> None:
        """Counts bins that were brought to `device`."""
        self.bytes_scanned += size
        self.bytes_to_device += 0 if device.is_host else size
