"""Counts the bytes that a run moves."""

from dataclasses import dataclass


@dataclass
class Traffic:
    passes: int = 0
    """Sweeps over the training bins that built histograms."""
    bytes_scanned: int = 0
    """Bins fetched because they were not where they are computed on."""
    bytes_from_disk: int = 0
    """Bins and row state read from files."""
    bytes_to_device: int = 0
    """Bins and row state copied to the GPU."""
