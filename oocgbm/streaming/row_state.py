"""Per-row arrays, such as scores and gradients, that need not fit the device or even RAM."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from oocgbm.streaming import host_memory
from oocgbm.streaming.plan import TablePlan, Tier
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels import Device
from oocgbm_kernels.records import Buffer

ALL_LINES = slice(None)


class SpillFile:
    """A table's row state that fits neither tier of memory. The file has no name, so no kill leaves it behind."""

    def __init__(self, device: Device, plan: TablePlan, folder: Path, traffic: Traffic) -> None:
        self._device, self._folder, self._traffic = device, folder, traffic
        self._file: IO[bytes] | None = None
        self._size = 0
        self._staging_bytes = max(plan.span_rows) * max(plan.shape.state_bytes.values())

    def close(self) -> None:
        if self._file:
            self._file.close()

    def reserve(self, size: int) -> int:
        """The offset of `size` new bytes."""
        if size and self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._folder, prefix="oocgbm-")  # noqa: SIM115
            if not self._device.is_host:
                self._staging = host_memory.allocate_pinned(self._device, self._staging_bytes)
        self._size += size
        return self._size - size

    def read(self, offset: int, target: Buffer) -> None:
        in_ram = target if isinstance(target, np.ndarray) else self._staging[: target.nbytes]
        with self._at(offset) as file:
            if file.readinto(in_ram.data) != target.nbytes:  # type: ignore[attr-defined]
                raise OSError(0, "the file is shorter than what was written to it")
        self._traffic.bytes_from_disk += target.nbytes
        if in_ram is not target:
            self._device.upload(target, in_ram)
            self._device.synchronize()

    def write(self, offset: int, source: Buffer) -> None:
        in_ram = source if isinstance(source, np.ndarray) else self._staging[: source.nbytes]
        if in_ram is not source:
            self._device.download(in_ram, source)
            self._device.synchronize()
        with self._at(offset) as file:
            file.write(in_ram.data)
            file.flush()

    @contextmanager
    def _at(self, offset: int) -> Iterator[IO[bytes]]:
        assert self._file is not None
        try:
            self._file.seek(offset)
            yield self._file
        except OSError as error:
            place = f"the row state in scratch_dir={self._folder} ({self._size:,} bytes)"
            raise OSError(error.errno, f"{error.strerror}: {place}") from None


class RowArray:
    """`lines` values of `dtype` for each row, kept span by span in the tiers that the plan gives them.

    A span that is not resident passes through one working buffer: `load` it, and `save` it if it was changed.
    """

    def __init__(
        self,
        name: str,
        lines: int,
        dtype: np.dtype,
        device: Device,
        plan: TablePlan,
        spill: SpillFile,
        traffic: Traffic,
    ) -> None:
        self._device, self._spill, self._traffic = device, spill, traffic
        self._lines, self._dtype, self._rows = lines, dtype, plan.span_rows
        self._tiers = [Tier(tier) for tier in plan.state_tiers[name]]
        self._offsets, ends = [], dict.fromkeys(Tier, 0)
        for tier, rows in zip(self._tiers, self._rows, strict=True):
            self._offsets.append(ends[tier])
            ends[tier] += lines * rows * dtype.itemsize
        self._on_device = device.empty(ends[Tier.DEVICE], np.uint8)
        self._spill_offset = spill.reserve(ends[Tier.DISK])
        if ends[Tier.HOST]:
            self._on_host = host_memory.allocate_pinned(device, ends[Tier.HOST])
        if ends[Tier.HOST] or ends[Tier.DISK]:
            self._working = device.empty(lines * max(self._rows) * dtype.itemsize, np.uint8)
        self._views = [self._view(span) for span in range(len(self._rows))]

    def blank(self, span: int, lines: slice = ALL_LINES) -> Buffer:
        """The span's [lines, rows] on the device, to be overwritten."""
        return self._views[span][lines]

    def load(self, span: int, lines: slice = ALL_LINES) -> Buffer:
        buffer, tier = self.blank(span, lines), self._tiers[span]
        if tier == Tier.HOST:
            self._device.upload(buffer, self._on_host[self._offset(span, lines) :][: buffer.nbytes])
        elif tier == Tier.DISK:
            self._spill.read(self._spill_offset + self._offset(span, lines), buffer)
        if tier != Tier.DEVICE and not self._device.is_host:
            self._traffic.bytes_to_device += buffer.nbytes
        return buffer

    def save(self, span: int, lines: slice = ALL_LINES) -> None:
        if self._tiers[span] == Tier.HOST:
            buffer = self.blank(span, lines)
            self._device.download(self._on_host[self._offset(span, lines) :][: buffer.nbytes], buffer)
        elif self._tiers[span] == Tier.DISK:
            self._spill.write(self._spill_offset + self._offset(span, lines), self.blank(span, lines))

    def _offset(self, span: int, lines: slice) -> int:
        return self._offsets[span] + (lines.start or 0) * self._rows[span] * self._dtype.itemsize

    def _view(self, span: int) -> Buffer:
        home = self._on_device[self._offsets[span] :] if self._tiers[span] == Tier.DEVICE else self._working
        flat = home[: self._lines * self._rows[span] * self._dtype.itemsize].view(self._dtype.base)
        return flat.reshape(self._lines, self._rows[span], *self._dtype.shape)
