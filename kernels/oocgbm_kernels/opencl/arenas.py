"""Shares out a few large OpenCL buffers, the *arenas*, so that one launch can be given all the device's memory."""

import bisect
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from oocgbm_kernels.protocol import DeviceMemoryError

MOST_ARENAS = 20
"""With a kernel's other buffers this stays below 31, which is as many as Apple's GPUs take."""

OFFSET_BITS = 40
"""A location is an arena's number, and then this many bits of an offset into it."""

_ALIGNMENT = 256
_LEAST_ARENA_BYTES = 1 << 20
# A new arena has this many times the size of all the others, up to the second figure's share of the budget.
_GROWTH, _ARENAS_IN_BUDGET = 3, 8


class Arena:
    """One OpenCL buffer, and the sorted (start, stop) of its free ranges."""

    def __init__(self, number: int, memory: Any, size: int) -> None:
        self.number, self.memory, self.size = number, memory, size
        self.gaps = [(0, size)]

    def take(self, size: int) -> int | None:
        """Returns the start of `size` bytes that were free, or None if no gap is large enough."""
        for index, (start, stop) in enumerate(self.gaps):
            if stop - start >= size:
                self.gaps[index : index + 1] = [(start + size, stop)] if stop - start > size else []
                return start
        return None

    def give_back(self, start: int, stop: int) -> None:
        first = end = bisect.bisect(self.gaps, (start, stop))
        if first and self.gaps[first - 1][1] == start:
            start = self.gaps[(first := first - 1)][0]
        if end < len(self.gaps) and self.gaps[end][0] == stop:
            stop, end = self.gaps[end][1], end + 1
        self.gaps[first:end] = [(start, stop)]


class Allocation:
    """A range of an arena, which is free again once this is dropped."""

    __slots__ = ("_arenas", "arena", "start", "stop")

    def __init__(self, arenas: "Arenas", arena: Arena, start: int, stop: int) -> None:
        self._arenas, self.arena, self.start, self.stop = arenas, arena, start, stop

    def __del__(self) -> None:
        self._arenas.note_dropped(self.arena, self.start, self.stop)


class Arenas:
    """A device's memory. All work is in one queue, so a range can be used again as soon as it is dropped.

    `create` returns an OpenCL buffer of a size up to `largest`, or None if the driver has no room for it.
    """

    def __init__(self, create: Callable[[int], Any], capacity: int, largest: int, place: str) -> None:
        self._create, self._largest, self._place = create, min(largest, 1 << OFFSET_BITS), place
        self.capacity = self.budget = capacity
        """Arenas get no spare room beyond the budget."""
        self.by_number: list[Arena | None] = [None] * MOST_ARENAS
        self._used_bytes = 0
        self._dropped = deque[tuple[Arena, int, int]]()
        self._lock = threading.Lock()

    @property
    def held_bytes(self) -> int:
        return sum(arena.size for arena in self.by_number if arena)

    def allocate(self, size: int) -> Allocation:
        size = max(size + -size % _ALIGNMENT, _ALIGNMENT)
        with self._lock:
            self._collect()
            for arena in sorted(filter(None, self.by_number), key=lambda arena: arena.size):
                if (start := arena.take(size)) is not None:
                    break
            else:
                arena, start = self._add_arena(size), 0
                arena.take(size)
            self._used_bytes += size
            return Allocation(self, arena, start, start + size)

    def note_dropped(self, arena: Arena, start: int, stop: int) -> None:
        """Frees a range. The garbage collector may call this at any time, even within `allocate`, so it never waits."""
        self._dropped.append((arena, start, stop))
        if stop - start >= _LEAST_ARENA_BYTES and self._lock.acquire(blocking=False):
            try:
                self._release_empty_arenas()
            finally:
                self._lock.release()

    def trim(self) -> int:
        """Gives the empty arenas back to the driver. Returns the bytes that are in use in the others."""
        with self._lock:
            self._release_empty_arenas()
            return self._used_bytes

    def _collect(self) -> None:
        while self._dropped:
            arena, start, stop = self._dropped.popleft()
            arena.give_back(start, stop)
            self._used_bytes -= stop - start

    def _release_empty_arenas(self) -> None:
        self._collect()
        for arena in filter(None, self.by_number):
            if arena.gaps == [(0, arena.size)]:
                self.by_number[arena.number] = arena.memory = None

    def _add_arena(self, needed: int) -> Arena:
        if needed > self._largest:
            limit = f"a buffer of {needed:,} bytes, and its largest has {self._largest:,}"
            raise DeviceMemoryError(f"{self._place} has run out of memory: the run needs {limit}")
        self._release_empty_arenas()
        held = self.held_bytes
        spare = self.budget - held
        wanted = min(_GROWTH * held, self.budget // _ARENAS_IN_BUDGET) if spare > 0 else 2 * -spare
        # Large buffers tend to come in runs of one size, so an arena holds a whole number of them.
        size = -(-max(wanted, _LEAST_ARENA_BYTES) // needed) * needed
        size = max(min(size, spare if spare > 0 else size, self._largest, self.capacity - held), needed)
        if None in self.by_number and held + size <= self.capacity:
            while (memory := self._create(size)) is None and size > needed:
                size = max(size // 2, needed)
            if memory is not None:
                number = self.by_number.index(None)
                arena = self.by_number[number] = Arena(number, memory, size)
                return arena
        raise DeviceMemoryError(f"{self._place} has run out of memory")
