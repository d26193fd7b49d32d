"""Takes batches of rows to a device, applies trees to them there, and brings the raw predictions back.

A GPU does this in the order of the calls, which do not wait for it. The host alternates between two pinned buffers
for each direction, so it prepares one batch and finishes another while the GPU works.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from oocgbm.params import Params
from oocgbm.prediction.sparse_tables import SparseTable
from oocgbm.runtime.devices import open_cpu
from oocgbm.runtime.resources import host_budget, thread_count
from oocgbm_kernels import Device, host_memory
from oocgbm_kernels.cpu.threads import run_ranges
from oocgbm_kernels.forest_records import ForestTables, RowEntries, ShapTables
from oocgbm_kernels.protocol import Marker
from oocgbm_kernels.records import Buffer

Note = TypeVar("Note")

# A smaller buffer would come from the device's pool, which keeps it after it has been outgrown.
_LEAST_LASTING_BYTES = 257 << 10
LASTING_OVERHEAD = 5 * _LEAST_LASTING_BYTES
"""The GPU memory that a `GpuWalker` may take beyond what it is asked for."""

_CELLS_PER_STEP = 4


class LacksRoom(Exception):
    """A `GpuWalker` has less `room` than the `needed` bytes."""

    def __init__(self, needed: int) -> None:
        self.needed = needed


class Fetch(NamedTuple):
    """Raw predictions on the host. From a GPU, they may be read once the marker `arrived` is reached."""

    raw: np.ndarray
    arrived: Marker | None = None


def as_they_arrive(fetches: Iterable[tuple[Fetch, Note]]) -> Iterator[tuple[np.ndarray, Note]]:
    """Yield each batch's raw predictions and its note. A GPU is given its next batch first.

    The array of a batch from a GPU is overwritten once the next one is taken.
    """
    waiting = deque[tuple[Fetch, Note]]()

    def arrive() -> tuple[np.ndarray, Note]:
        (raw, arrived), note = waiting.popleft()
        if arrived:
            arrived.synchronize()
        return raw, note

    for fetch in fetches:
        waiting.append(fetch)
        del fetch
        while len(waiting) > 1 or (waiting and waiting[0][0].arrived is None):
            yield arrive()
    if waiting:
        yield arrive()


class Walker:
    """Applies trees on the CPU, where nothing has to be moved. Threads may share it."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.device: Device = open_cpu(threads)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        """Return the buffer for a batch's raw predictions."""
        return np.zeros(shape, dtype)

    def matrix(self, shape: tuple[int, int], dtype: DTypeLike) -> Buffer:
        """Return the buffer for unpacked rows."""
        return np.empty(shape, dtype)

    def staging(self, size: int) -> np.ndarray:
        """Return bytes on the host to fill and `send`."""
        return np.empty(size, np.uint8)

    def send(self, staged: np.ndarray) -> Buffer:
        """Return the bytes `staged` on the device. They last until the next are sent."""
        return staged

    def bring(self, table: Any, columns: np.ndarray | None = None) -> Buffer:
        """Return a matrix on the device. A GPU takes only its ascending `columns`, if they are given."""
        return table

    def fetch(self, raw: Buffer) -> Fetch:
        return Fetch(raw)

    def walk(self, forest: ForestTables, table: Any, trees: range, raw: Buffer, has_stopped: Buffer = None) -> None:
        """Do `ForestKernels.walk`, for a matrix on the device or a `SparseTable`."""
        if isinstance(table, SparseTable) and self.device.is_host:
            table.walk(forest, trees, raw, has_stopped, self.threads)
        else:
            self.device.forest_kernels.walk(self._load(forest, None), self.as_matrix(table), trees, raw, has_stopped)

    def explain(self, forest: ForestTables, shap: ShapTables, table: Any, trees: range, lines: Buffer) -> None:
        """Do `ForestKernels.explain`. A sparse table is made dense, since absent entries have SHAP values too."""
        loaded, scratch = self._load(forest, shap), self._scratch(lines.shape[1])
        self.device.forest_kernels.explain(loaded, self.as_matrix(table), trees, lines, scratch)

    def _load(self, forest: ForestTables, shap: ShapTables | None) -> Any:
        return self.device.forest_kernels.load(forest, shap)

    def _scratch(self, rows: int) -> Buffer | None:
        return None

    def as_matrix(self, table: Any) -> Buffer:
        """Return a `SparseTable` as a matrix on the device. Any other table is one already."""
        if not isinstance(table, SparseTable):
            return table
        (rows, width), count, dtype = table.shape, table.checked_entries(), table.values.dtype
        parts = [(rows + 1, np.dtype(np.int64)), (width, dtype), (count, dtype), (count, np.dtype(np.int32))]
        ends = np.cumsum([0, *(length * kind.itemsize for length, kind in parts)]).tolist()

        def cut(buffer: Buffer) -> list[Buffer]:
            return [buffer[ends[index] : ends[index + 1]].view(kind) for index, (_, kind) in enumerate(parts)]

        starts, fill, values, columns = cut(staged := self.staging(ends[-1]))
        fill[:] = table.layout.fill
        table.copy_entries(RowEntries(starts, columns, values), self.threads)
        (starts, fill, values, columns), matrix = cut(self.send(staged)), self.matrix((width, rows), dtype)
        self.device.forest_kernels.spread_entries(RowEntries(starts, columns, values), fill, matrix)
        return matrix.T


class _Pinned:
    """A buffer in RAM that copies to or from a GPU pass through."""

    def __init__(self, device: Device) -> None:
        self._device, self._buffer, self._is_pinned = device, np.empty(0, np.uint8), False
        self.copied: Marker | None = None

    def take(self, size: int) -> np.ndarray:
        if self.copied:
            self.copied.synchronize()
        if len(self._buffer) < size:
            self._buffer, self._is_pinned = host_memory.allocate(size), False
        return self._buffer[:size]

    def pin(self) -> None:
        """Pin the buffer. That is quickest once threads have filled it, since they share the page faults."""
        if len(self._buffer) and not self._is_pinned:
            self._device.pin(self._buffer, is_staging=True)
            self._is_pinned = True


class GpuWalker(Walker):
    """Applies trees on a GPU. Its buffers last from batch to batch, since freeing one waits for the GPU.

    What is sent, unpacked and predicted must fit `room` bytes together. SHAP values take up to `scratch_rows` rows at a
    time, in `row_scratch` bytes each.
    """

    def __init__(self, device: Device, params: Params, room: int, scratch_rows: int, row_scratch: int) -> None:
        self.device, self.threads, self.room, self.host_bytes = device, thread_count(params), room, host_budget(params)
        self._scratch_rows, self._row_scratch = scratch_rows, row_scratch
        self._lasting: dict[str, Buffer] = {}
        self._outgoing, self._incoming = (deque([_Pinned(device), _Pinned(device)]) for _ in range(2))
        self._loaded: tuple[ForestTables, Any] | None = None

    def close(self) -> None:
        """Wait for the GPU, and free the buffers."""
        self.device.synchronize()
        self._loaded = None
        for buffers in (self._lasting, self._outgoing, self._incoming):
            buffers.clear()

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        self.device.clear(raw := self._buffer("raw", shape, dtype))
        return raw

    def matrix(self, shape: tuple[int, int], dtype: DTypeLike) -> Buffer:
        return self._buffer("matrix", shape, dtype)

    def staging(self, size: int) -> np.ndarray:
        self._outgoing.rotate()
        return self._outgoing[0].take(size)

    def send(self, staged: np.ndarray) -> Buffer:
        sent = self._buffer("sent", staged.shape, np.uint8)
        self._outgoing[0].pin()
        self.device.upload(sent, staged)
        self._outgoing[0].copied = self.device.mark()
        return sent

    def bring(self, table: Any, columns: np.ndarray | None = None) -> Buffer:
        if not isinstance(table, np.ndarray):
            return table
        width = table.shape[1] if columns is None else len(columns)
        is_by_rows = table.strides[1] <= table.strides[0]
        shape = (len(table), width) if is_by_rows else (width, len(table))
        staged = self.staging(math.prod(shape) * table.itemsize)
        target = staged.view(table.dtype).reshape(shape)

        def copy(start: int, stop: int) -> None:
            if columns is None or width == table.shape[1]:
                target[start:stop] = (table if is_by_rows else table.T)[start:stop]
            elif is_by_rows:
                table[start:stop].take(columns, axis=1, out=target[start:stop], mode="clip")
            else:
                for line in range(start, stop):
                    target[line] = table[:, columns[line]]

        run_ranges(self.threads, shape[0], shape[1] // _CELLS_PER_STEP + 1, copy)
        sent = self.send(staged).view(table.dtype).reshape(shape)
        return sent if is_by_rows else sent.T

    def fetch(self, raw: Buffer) -> Fetch:
        is_by_lines = raw.flags.c_contiguous
        source = raw if is_by_lines else raw.T
        self._incoming.rotate()
        target = self._incoming[0].take(raw.nbytes).view(raw.dtype).reshape(source.shape)
        self._incoming[0].pin()
        self.device.download(target, source)
        self._incoming[0].copied = self.device.mark()
        return Fetch(target if is_by_lines else target.T, self._incoming[0].copied)

    def _load(self, forest: ForestTables, shap: ShapTables | None) -> Any:
        if self._loaded is None or self._loaded[0] is not forest:
            self._loaded = None
            self._loaded = forest, super()._load(forest, shap)
        return self._loaded[1]

    def _scratch(self, rows: int) -> Buffer:
        return self._buffer("scratch", (min(rows, self._scratch_rows) * self._row_scratch,), np.uint8)

    def _buffer(self, purpose: str, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if purpose in self._lasting and len(self._lasting[purpose]) < size:
            del self._lasting[purpose]
        if purpose not in self._lasting:
            self._lasting[purpose] = self.device.empty(max(size, _LEAST_LASTING_BYTES), np.uint8)
        return self._lasting[purpose][:size].view(dtype).reshape(shape)
