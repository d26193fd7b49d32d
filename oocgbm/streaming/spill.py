"""The file for row state that fits neither tier of memory."""

import errno
import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import numpy as np

from oocgbm.streaming import host_memory
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels import Device
from oocgbm_kernels.records import Buffer


class SpillFile:
    """The scratch file for row state that fits neither the device nor RAM.

    It has no name, so a killed process cannot leave it behind. It reads and writes flat uint8 buffers on the device.
    """

    def __init__(self, device: Device, folder: Path, staging_bytes: int, traffic: Traffic) -> None:
        self._device, self._folder, self._staging_bytes, self._traffic = device, folder, staging_bytes, traffic
        self._file: io.BufferedRandom | None = None
        self._size = 0

    def close(self) -> None:
        if self._file:
            self._file.raw.close()  # Every write was flushed, or has failed already.

    def reserve(self, size: int) -> int:
        """Sets `size` bytes of the file aside for good, and returns their offset."""
        self._size = self.borrow(size) + size
        return self._size - size

    def borrow(self, size: int) -> int:
        """Returns the offset of `size` bytes that the caller may use until the next `borrow` or `reserve`."""
        if size and self._file is None:
            self._file = cast(io.BufferedRandom, tempfile.TemporaryFile(dir=self._folder, prefix="oocgbm-"))  # noqa: SIM115
            if not self._device.is_host:
                self._staging = host_memory.allocate_pinned(self._device, self._staging_bytes, is_staging=True)
        return self._size

    def read(self, offset: int, target: Buffer) -> None:
        with self._at(offset) as file:
            for on_device, in_ram in self._transfers(target):
                if file.readinto(in_ram.data) != len(in_ram):
                    raise OSError(errno.EIO, "the file is shorter than what was written to it")
                if in_ram is not on_device:
                    self._device.upload(on_device, in_ram)
                    self._device.synchronize()
        self._traffic.bytes_from_disk += len(target)

    def write(self, offset: int, source: Buffer) -> None:
        with self._at(offset) as file:
            for on_device, in_ram in self._transfers(source):
                if in_ram is not on_device:
                    self._device.download(in_ram, on_device)
                    self._device.synchronize()
                file.write(in_ram.data)
            file.flush()

    def _transfers(self, buffer: Buffer) -> Iterator[tuple[Buffer, np.ndarray]]:
        if self._device.is_host:
            yield buffer, buffer
            return
        for start in range(0, len(buffer), self._staging_bytes):
            part = buffer[start : start + self._staging_bytes]
            yield part, self._staging[: len(part)]

    @contextmanager
    def _at(self, offset: int) -> Iterator[io.BufferedRandom]:
        assert self._file is not None
        try:
            self._file.seek(offset)
            yield self._file
        except OSError as error:
            place = f"the row state in scratch_dir={self._folder} ({self._size:,} bytes)"
            raise OSError(error.errno, f"{error.strerror}: {place}") from None
