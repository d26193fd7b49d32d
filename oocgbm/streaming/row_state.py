"""Per-row arrays, such as scores and gradients, that need not fit the device or even RAM."""

import errno
import io
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from oocgbm.runtime import progress
from oocgbm.runtime.faults import DamagedCache
from oocgbm.streaming.plan import COPIED_BINS, TablePlan, Tier
from oocgbm.streaming.repacking import PackBuffer
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels import Device, host_memory
from oocgbm_kernels.records import Buffer

_MOST_VIEWS = 1024


class Memory(NamedTuple):
    """The device, the scratch file and the spare buffers that a run's `RowArray`s share."""

    device: Device
    spill: "SpillFile"
    traffic: Traffic
    transfer_bytes: int
    """The most bytes of row state that are brought to the host at once."""
    spare: Buffer
    """A uint8 buffer on the device that anything may use while no tree is growing."""
    pack_buffer: PackBuffer
    load_bytes: int
    """The most bytes of chunks that are brought to the device at once."""


class _View(NamedTuple):
    """Some lines of a span on the device, as bytes, values and words, with their word sums and mismatch totals."""

    data: Buffer
    values: Buffer
    words: Buffer
    sums: Buffer
    drift: Buffer


class RowArray:
    """One array of row state: `lines` values of `dtype` for each row. Each span lives in the tier that the plan says.

    A span that is not resident on the device passes through a working buffer there, which has room for `most_lines`
    lines. `load` some of the span's lines, and `save` them if they were changed. `at` is the line of the working buffer
    at which they start, so that several runs of lines can be there together.

    For the self-check, each line of each span has a word sum on the device (see `oocgbm_kernels.protocol`). Values are
    added to it as they are written, and subtracted as they are replaced or spent, so a value that changes in between
    leaves a lasting difference. The contents of the working buffer are compared with their sums after their last use.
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
        self._description = "bins copied for look-ahead or a working set" if name == COPIED_BINS else f"rows' {name}"
        self._sums = self._device.zeros((len(self._rows), lines), np.int64)
        self._is_summed = [[False] * lines for _ in self._rows]
        self._drift = self._device.zeros(lines, np.int64)
        """For each line, the total by which its values have missed their word sums. Only `verify` waits to read it."""
        self._views: dict[tuple[int, range, int], _View] = {}
        self._in_working: list[tuple[int, range, int]] = []
        """The (span, lines, first line in the buffer) of each part of the array that is now in the working buffer."""

    def is_resident(self, span: int) -> bool:
        return self._tiers[span] == Tier.DEVICE

    def load(self, span: int, lines: range | None = None, at: int = 0) -> Buffer:
        """Brings some `lines` (by default all) of one span to the device, and returns them as a [lines, rows] array.

        A span that is not resident is copied into the working buffer, from that buffer's line `at` on. With `at` 0,
        what was loaded before is discarded. Only a kernel that also updates `self.sums(...)` may change the values.
        """
        lines = lines or self._lines
        if not self.is_resident(span):
            if at == 0:
                self._empty_working()
            target, offset = self._view(span, lines, at).data, self._offset(span, lines.start)
            if self._tiers[span] == Tier.HOST:
                self._device.upload(target, self._on_host[offset : offset + len(target)])
            else:
                self._spill.read(self._spill_offset + offset, target)
            self._traffic.bytes_to_device += 0 if self._device.is_host else len(target)
            self._in_working.append((span, lines, at))
        return self.loaded(span, lines, at)

    def edit(self, span: int, lines: range | None = None, at: int = 0) -> Buffer:
        """Like `load`, but any code may change the returned values. Then call `save`, which redoes the word sums."""
        values = self.load(span, lines, at)
        self._take_out_of_sums(span, lines or self._lines, at)
        return values

    def blank(self, span: int, lines: range | None = None) -> Buffer:
        """Like `edit`, but does not load the old values, so the caller must overwrite all of the returned array."""
        lines = lines or self._lines
        if self.is_resident(span):
            self._take_out_of_sums(span, lines, 0)
        else:
            self._empty_working()
            for run, _ in self._runs(span, lines, 0, are_summed=True):
                self._device.clear(self.spend(span, run))
            self._in_working.append((span, lines, 0))
        return self.loaded(span, lines)

    def loaded(self, span: int, lines: range | None = None, at: int = 0) -> Buffer:
        """Returns again, without copying, the array that `load`, `edit` or `blank` gave for the same arguments."""
        progress.beat()
        return self._view(span, lines or self._lines, at).values

    def save(self, span: int, lines: range | None = None, at: int = 0) -> None:
        """Writes a span's `lines` back to their tier, and computes any word sums they lack. `at` is as in `load`."""
        lines = lines or self._lines
        for run, view in self._runs(span, lines, at, are_summed=False):
            self._device.kernels.add_word_sums(view.words, 1, None, self.sums(span, run))
        if not self.is_resident(span):
            source, offset = self._view(span, lines, at).data, self._offset(span, lines.start)
            if self._tiers[span] == Tier.HOST:
                self._device.download(self._on_host[offset : offset + len(source)], source)
            else:
                self._spill.write(self._spill_offset + offset, source)

    def sums(self, span: int, lines: range | None = None) -> Buffer:
        """Returns the word sums of a span's `lines`, for a kernel to update as it writes those lines.

        The sums count as up to date from now on, so launch the kernel before any step that could stop the run.
        """
        return self._mark(span, lines or self._lines, is_summed=True)

    def spend(self, span: int, lines: range | None = None) -> Buffer:
        """Returns the word sums of a span's `lines`, for the last kernel that reads them to subtract down to 0."""
        return self._mark(span, lines or self._lines, is_summed=False)

    def keep(self, lines: Sequence[int]) -> None:
        """Moves `lines`, which ascend, to the front, and forgets the others. `verify` still sees their damage."""
        kept = range(len(lines))
        for span in (span for span, flags in enumerate(self._is_summed) if any(flags)):
            values = self.edit(span)
            for new, old in enumerate(lines):
                if new != old:
                    values[new] = values[old]
            self.save(span, kept)
        self._lines = kept

    def verify(self) -> None:
        """Raises `DamagedCache` if any value has ever been seen to differ from what was written."""
        for span in filter(self.is_resident, range(len(self._rows))):
            self._compare(span, self._lines, 0)
        for contents in self._in_working:
            self._compare(*contents)
        if self._device.get(self._drift).any() or self._device.get(self._sums)[~np.array(self._is_summed)].any():
            raise DamagedCache(f"the {self._description} have changed in memory")

    def _mark(self, span: int, lines: range, is_summed: bool) -> Buffer:
        self._is_summed[span][lines.start : lines.stop] = [is_summed] * len(lines)
        return self._view(span, lines, 0).sums

    def _compare(self, span: int, lines: range, at: int) -> None:
        for _, view in self._runs(span, lines, at, are_summed=True):
            self._device.kernels.add_word_sums(view.words, 1, view.sums, view.drift)

    def _empty_working(self) -> None:
        while self._in_working:
            self._compare(*self._in_working.pop())

    def _take_out_of_sums(self, span: int, lines: range, at: int) -> None:
        for run, view in self._runs(span, lines, at, are_summed=True):
            self._device.kernels.add_word_sums(view.words, -1, None, self.spend(span, run))

    def _runs(self, span: int, lines: range, at: int, are_summed: bool) -> list[tuple[range, _View]]:
        """Returns (range, view) for each run of `lines` with current word sums, or without if not `are_summed`."""
        runs, first = [], 0
        for is_summed, flags in itertools.groupby(self._is_summed[span][lines.start : lines.stop]):
            run = lines[first : first + len(list(flags))]
            if is_summed == are_summed:
                runs.append((run, self._view(span, run, at + first)))
            first += len(run)
        return runs

    def _offset(self, span: int, line: int) -> int:
        return self._offsets[span] + line * self._rows[span] * self._dtype.itemsize

    def _view(self, span: int, lines: range, at: int) -> _View:
        """Returns a `_View` of a span's `lines` (`at` as in `load`). It is cached, since making one idles a GPU."""
        if view := self._views.get((span, lines, at)):
            return view
        if len(self._views) >= _MOST_VIEWS:
            self._views.clear()
        line_bytes, chosen = self._rows[span] * self._dtype.itemsize, slice(lines.start, lines.stop)
        home, start = (
            (self._on_device, self._offset(span, lines.start))
            if self.is_resident(span)
            else (self._working, at * line_bytes)
        )
        data = home[start : start + len(lines) * line_bytes]
        values = data.view(self._dtype.base).reshape(len(lines), -1, *self._dtype.shape)
        words = data.view(np.uint8 if self._dtype.itemsize == 1 else np.uint32).reshape(len(lines), -1)
        view = self._views[span, lines, at] = _View(data, values, words, self._sums[span, chosen], self._drift[chosen])
        return view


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
        """Returns the file offset of `size` bytes of scratch space, valid until the next `borrow` or `reserve`."""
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
