"""Shares out a few large OpenCL buffers, the *arenas*, so that one launch can be given all the device's memory."""

import bisect
import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from oocgbm_kernels.opencl.discovery import FoundDevice, import_pyopencl
from oocgbm_kernels.protocol import DeviceMemoryError

MOST_ARENAS = 20
"""With a kernel's other buffers this stays below 31, which is as many as Apple's GPUs take."""

OFFSET_BITS = 40
"""A location is an arena's number, and then this many bits of an offset into it."""

OUT_OF_MEMORY = (-4, -6)
"""The statuses CL_MEM_OBJECT_ALLOCATION_FAILURE and CL_OUT_OF_HOST_MEMORY."""

# CL_OUT_OF_RESOURCES may mean a kernel's fault, except while allocating.
_OUT_OF_RESOURCES = -5

_ALIGNMENT = 256
_LEAST_ARENA_BYTES = 1 << 20
# What is planned is divided among all the arenas but these. The smaller they are, the less is lost at their ends.
_SPARE_ARENAS = 4
# Beyond the plan, a new arena has this many times the excess so far, and at least the second figure's part of the plan.
_GROWTH, _LEAST_PART_OF_PLAN = 3, 64
# The first arenas are small, so only this many are sure to reach the size of the device's largest buffer.
_FULL_ARENAS = 12


class Arena:
    """One OpenCL buffer, the queue that uses it, and the sorted (start, stop) of its free ranges."""

    def __init__(self, number: int, memory: Any, queue: Any, size: int) -> None:
        self.number, self.memory, self.queue, self.size = number, memory, queue, size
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
    """A device's memory. All work is in the one `queue`, so a range can be used again as soon as it is dropped."""

    def __init__(self, queue: Any, found: FoundDevice) -> None:
        self._queue, self._found, self.largest = queue, found, min(found.handle.max_mem_alloc_size, 1 << OFFSET_BITS)
        self.capacity = min(found.handle.global_mem_size, _FULL_ARENAS * self.largest)
        self._runs: list[tuple[int, int]] = []
        """The planned bytes and the budget of each run that is under way."""
        self.by_number: list[Arena | None] = [None] * MOST_ARENAS
        self._used_bytes = 0
        self._dropped = deque[tuple[Arena, int, int]]()
        self._lock = threading.Lock()

    @property
    def held_bytes(self) -> int:
        return sum(arena.size for arena in self.by_number if arena)

    @property
    def limit(self) -> int:
        """The most that the arenas may hold: the sum of the runs' budgets, or without a run all that the device has."""
        return min(sum(budget for _, budget in self._runs) or self.capacity, self.capacity)

    @contextlib.contextmanager
    def keeping_to(self, planned: int, budget: int) -> Iterator[None]:
        """Returns the context of a run, which expects to need `planned` bytes, and is refused more than `budget`."""
        self._runs.append((planned, budget))
        try:
            yield
        finally:
            self._runs.remove((planned, budget))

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
        if needed > self.largest:
            limit = f"a buffer of {needed:,} bytes, and its largest has {self.largest:,}"
            raise DeviceMemoryError(f"{self._found} has run out of memory: the run needs {limit}")
        self._release_empty_arenas()
        room = min(self.limit - self.held_bytes, self.largest)
        if None in self.by_number and needed <= room:
            # Large buffers tend to come in runs of one size, so an arena holds a whole number of them.
            size = min(max(round(self._wanted_bytes(needed) / needed), 1), room // needed) * needed
            while (memory := self._create(size)) is None and size > needed:
                size = max(size // 2, needed)
            if memory is not None:
                number = self.by_number.index(None)
                arena = self.by_number[number] = Arena(number, memory, self._queue, size)
                return arena
        raise DeviceMemoryError(f"{self._found} has run out of memory")

    def _wanted_bytes(self, needed: int) -> int:
        """Returns a good size for the next arena. Arenas are few, so they are as large as the limit makes safe."""
        planned, unused = sum(planned for planned, _ in self._runs), self.by_number.count(None)
        if unused == 1:
            return self.largest
        to_come, least = planned - self.held_bytes, planned // _LEAST_PART_OF_PLAN or _LEAST_ARENA_BYTES
        if to_come <= 0:
            return max(min(_GROWTH * -to_come, self.limit // _FULL_ARENAS), least)
        if needed <= least // 2 and all(arena.size > 2 * least for arena in filter(None, self.by_number)):
            return least  # The small buffers get an arena of their own, so that they spoil no room for large ones.
        harmless = min(to_come, (self.limit - planned) // _SPARE_ARENAS)
        return max(to_come // max(unused - _SPARE_ARENAS, 1), harmless, least)

    def _create(self, size: int) -> Any:
        """Returns an OpenCL buffer, or None if there is no room. A first write makes a lazy driver find the room."""
        cl = import_pyopencl()
        flags = cl.mem_flags.READ_WRITE | (cl.mem_flags.ALLOC_HOST_PTR if self._found.is_integrated else 0)
        try:
            memory = cl.Buffer(self._queue.context, flags, size)
            cl.enqueue_copy(self._queue, memory, bytes(1))
        except cl.Error as error:
            if error.code in (*OUT_OF_MEMORY, _OUT_OF_RESOURCES):
                return None
            raise
        return memory
