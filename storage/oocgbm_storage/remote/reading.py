"""Reads a remote file in several ranges at a time, each large enough to be worth a request's latency."""

import bisect
import errno
import functools
import io
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from oocgbm_storage.files import join_ranges, skip_bytes
from oocgbm_storage.remote.connection import run_concurrently

REQUEST_BYTES = 4 << 20

_LEAST_WINDOW_BYTES, _MOST_WINDOW_BYTES = 64 << 10, 2 * REQUEST_BYTES
# Reading through a gap of this size is quicker than another request.
_MOST_BRIDGED_BYTES = 256 << 10
# A request's headers take as many bytes as a gap of this size.
_HEADER_BYTES = 1 << 10
# Other gaps between the ranges of one read may add this share to its bytes.
_MOST_BRIDGED_SHARE = 1 / 8


class WrongSize(OSError):
    """A remote file turned out to be longer or shorter than expected."""

    def __init__(self) -> None:
        super().__init__(errno.EINVAL, "it changed while it was being read; files must stay as they are")


class RangeReader:
    """Reads byte ranges of a remote file in parallel. It raises WrongSize if the file is not `size` bytes long."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range, self.size = read_range, size
        self.has_read = False

    def read_into(self, offset: int, buffers: Sequence[np.ndarray]) -> None:
        """Fill the flat uint8 buffers, in turn, with the bytes from `offset` on."""

        def fill(start: int, stop: int) -> None:
            unplaced = np.frombuffer(self._read(start, stop), np.uint8)
            for buffer in skip_bytes(buffers, start - offset):
                buffer[: len(unplaced)] = unplaced[: len(buffer)]
                if not len(unplaced := unplaced[len(buffer) :]):
                    break

        _in_requests([(offset, offset + sum(map(len, buffers)))], fill)

    def read_ranges(self, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> int:
        """Read ascending ranges back to back into `out`. Return the bytes read, with the gaps that saved a request."""
        offsets, sizes = join_ranges(offsets, sizes)
        starts, stops, places = offsets.tolist(), (offsets + sizes).tolist(), (np.cumsum(sizes) - sizes).tolist()

        def fill(start: int, stop: int) -> None:
            content = np.frombuffer(self._read(start, stop), np.uint8)
            for index in range(bisect.bisect_right(stops, start), bisect.bisect_left(starts, stop)):
                low, high = max(starts[index], start), min(stops[index], stop)
                out[places[index] + low - starts[index] :][: high - low] = content[low - start : high - start]

        requests = _bridged(offsets, offsets + sizes) if starts else []
        _in_requests(requests, fill)
        return sum(stop - start for start, stop in requests)

    def copy_into(self, file: IO[bytes], ranges: Iterable[tuple[int, int]]) -> None:
        """Download these byte ranges to the same offsets in a local file."""
        one_at_a_time = threading.Lock()

        def copy(start: int, stop: int) -> None:
            content = self._read(start, stop)
            with one_at_a_time:
                file.seek(start)
                file.write(content)

        _in_requests(ranges, copy)

    def _read(self, start: int, stop: int) -> bytes:
        # Asking for one byte past the end reveals a longer file, without a request for its size.
        content = self._read_range(start, stop + (stop == self.size))
        if len(content) != stop - start:
            raise WrongSize
        self.has_read = True
        return content


def _bridged(starts: np.ndarray, stops: np.ndarray) -> list[tuple[int, int]]:
    """Join ascending ranges across their smallest gaps, for as long as those add little to the bytes that are read."""
    gaps = starts[1:] - stops[:-1]
    order, is_cut = np.argsort(gaps, kind="stable"), gaps > _HEADER_BYTES
    is_affordable = np.cumsum(gaps[order]) <= _MOST_BRIDGED_SHARE * (stops - starts).sum()
    is_cut[order[is_affordable & (gaps[order] <= _MOST_BRIDGED_BYTES)]] = False
    return list(zip(starts[np.r_[True, is_cut]].tolist(), stops[np.r_[is_cut, True]].tolist(), strict=True))


def _in_requests(ranges: Iterable[tuple[int, int]], take: Callable[[int, int], None]) -> None:
    run_concurrently(
        functools.partial(take, first, min(first + REQUEST_BYTES, stop))
        for start, stop in ranges
        for first in range(start, stop, REQUEST_BYTES)
    )


class RemoteFile(io.BufferedIOBase):
    """A remote binary file for one thread at a time. The longer it is read in order, the further it reads ahead."""

    def __init__(self, reader: RangeReader, scratch: Callable[[], Path]) -> None:
        self._reader, self._scratch = reader, scratch
        self._position = self._window_start = 0
        self._window = np.empty(0, np.uint8)
        self._spool: IO[bytes] | None = None
        self._spooled: list[tuple[int, int]] = []

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._reader.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._reader.size - self._position, 0)
        content = np.empty(left if size is None or size < 0 else min(size, left), np.uint8)
        self.readinto(content)
        return content.tobytes()

    read1 = read

    def peek(self, size: int = 0) -> bytes:
        """Return the next bytes without consuming them. `readline` uses this to avoid reading byte by byte."""
        content = self.read(max(size, 1024))
        self._position -= len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        wanted = np.frombuffer(buffer, np.uint8)[: max(self._reader.size - self._position, 0)]
        if len(wanted) and not self._read_spooled(wanted):
            self._read_through_window(wanted)
        self._position += len(wanted)
        return len(wanted)

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Download (start, stop) byte `ranges` to a temporary file, which serves reads until the next `prefetch`."""
        self._drop_spool()
        merged: list[tuple[int, int]] = []
        for start, stop in sorted((max(start, 0), min(stop, self._reader.size)) for start, stop in ranges):
            if merged and start <= merged[-1][1] + _MOST_BRIDGED_BYTES:
                start, stop = merged[-1][0], max(merged.pop()[1], stop)
            merged.append((start, stop))
        self._spool = tempfile.TemporaryFile(prefix="oocgbm-input-", dir=self._scratch())  # noqa: SIM115
        self._reader.copy_into(self._spool, merged)
        self._spooled = merged

    def close(self) -> None:
        self._drop_spool()
        self._window = np.empty(0, np.uint8)
        super().close()

    def _drop_spool(self) -> None:
        if self._spool is not None:
            self._spool.close()
        self._spool, self._spooled = None, []

    def _read_spooled(self, wanted: np.ndarray) -> bool:
        index = bisect.bisect_right(self._spooled, self._position, key=lambda span: span[0]) - 1
        if self._spool is None or index < 0 or self._position + len(wanted) > self._spooled[index][1]:
            return False
        self._spool.seek(self._position)
        wanted[:] = np.frombuffer(self._spool.read(len(wanted)), np.uint8)
        return True

    def _read_through_window(self, wanted: np.ndarray) -> None:
        offset = self._position - self._window_start
        is_in_order = 0 <= offset <= len(self._window)
        buffered = self._window[offset:][: len(wanted)] if is_in_order else self._window[:0]
        wanted[: len(buffered)] = buffered
        if len(rest := wanted[len(buffered) :]):
            start = self._position + len(buffered)
            ahead = min(max(2 * len(self._window) * is_in_order, _LEAST_WINDOW_BYTES), _MOST_WINDOW_BYTES)
            window = np.empty(min(ahead, self._reader.size - start - len(rest)), np.uint8)
            self._reader.read_into(start, [rest, window])
            self._window, self._window_start = window, start + len(rest)
