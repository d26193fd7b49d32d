"""Per-row arrays, such as scores and gradients, that need not fit the device or even RAM."""

from typing import NamedTuple

import numpy as np

from oocgbm import progress
from oocgbm.streaming import host_memory
from oocgbm.streaming.plan import TablePlan, Tier
from oocgbm.streaming.spill import SpillFile
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels import Device
from oocgbm_kernels.records import Buffer


class Memory(NamedTuple):
    """Where a run's row state can live."""

    device: Device
    spill: SpillFile
    traffic: Traffic
    piece_bytes: int
    """The most row state that is brought to the host at once."""
    spare: Buffer
    """uint8, on the device, for any use while no tree grows."""


class RowArray:
    """`lines` values of `dtype` for each row, kept span by span in the tiers that the plan gives them.

    A span that is not resident passes through one working buffer, of `most_lines`: `load` some of its lines, and
    `save` them if they were changed. They lie from the buffer's line `at` on.
    """

    def __init__(
        self, name: str, lines: int, dtype: np.dtype, plan: TablePlan, memory: Memory, most_lines: int | None = None
    ) -> None:
        self._device, self._spill, self._traffic = memory.device, memory.spill, memory.traffic
        self._lines, self._dtype, self._rows = range(lines), dtype, plan.span_rows
        self._tiers = [Tier(tier) for tier in plan.array_tiers[name]]
        self._offsets, ends = [], dict.fromkeys(Tier, 0)
        for tier, rows in zip(self._tiers, self._rows, strict=True):
            self._offsets.append(ends[tier])
            ends[tier] += lines * rows * dtype.itemsize
        self._on_device = self._device.empty(ends[Tier.DEVICE], np.uint8)
        self._spill_offset = self._spill.reserve(ends[Tier.DISK])
        if ends[Tier.HOST]:
            self._on_host = host_memory.allocate_pinned(self._device, ends[Tier.HOST])
        if ends[Tier.HOST] or ends[Tier.DISK]:
            self._working = self._device.empty((most_lines or lines) * max(self._rows) * dtype.itemsize, np.uint8)

    def is_resident(self, span: int) -> bool:
        return self._tiers[span] == Tier.DEVICE

    def blank(self, span: int, lines: range | None = None, at: int = 0) -> Buffer:
        """The span's [lines, rows] on the device, to be overwritten."""
        progress.beat()
        lines = lines or self._lines
        return self._bytes(span, lines, at).view(self._dtype.base).reshape(len(lines), -1, *self._dtype.shape)

    def load(self, span: int, lines: range | None = None, at: int = 0) -> Buffer:
        lines = lines or self._lines
        if not self.is_resident(span):
            target, offset = self._bytes(span, lines, at), self._offset(span, lines.start)
            if self._tiers[span] == Tier.HOST:
                self._device.upload(target, self._on_host[offset : offset + len(target)])
            else:
                self._spill.read(self._spill_offset + offset, target)
            self._traffic.bytes_to_device += 0 if self._device.is_host else len(target)
        return self.blank(span, lines, at)

    def save(self, span: int, lines: range | None = None, at: int = 0) -> None:
        lines = lines or self._lines
        if not self.is_resident(span):
            source, offset = self._bytes(span, lines, at), self._offset(span, lines.start)
            if self._tiers[span] == Tier.HOST:
                self._device.download(self._on_host[offset : offset + len(source)], source)
            else:
                self._spill.write(self._spill_offset + offset, source)

    def _offset(self, span: int, line: int) -> int:
        return self._offsets[span] + line * self._rows[span] * self._dtype.itemsize

    def _bytes(self, span: int, lines: range, at: int) -> Buffer:
        line_bytes = self._rows[span] * self._dtype.itemsize
        home, start = (
            (self._on_device, self._offset(span, lines.start))
            if self.is_resident(span)
            else (self._working, at * line_bytes)
        )
        return home[start : start + len(lines) * line_bytes]
