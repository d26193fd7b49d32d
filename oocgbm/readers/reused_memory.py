"""Hands out the same memory for one large batch after another."""

import weakref

import numpy as np


class ReusedMemory:
    """Buffers that come back once no array refers to them. One thread at a time may take one.

    Fresh pages cost more than filling them does, and the system supplies them to few threads at once.
    """

    def __init__(self) -> None:
        self._buffers: list[tuple[np.ndarray, weakref.ref[np.ndarray]]] = []

    def take(self, size: int) -> np.ndarray:
        """Return `size` bytes of any content, as uint8."""
        free = next((place for place, (_, user) in enumerate(self._buffers) if user() is None), None)
        buffer = np.empty(0, np.uint8) if free is None else self._buffers.pop(free)[0]
        if len(buffer) < size:
            buffer = np.empty(size, np.uint8)
        # Every view of `taken` keeps it alive, since its base is no array that they could refer to instead.
        taken = np.frombuffer(buffer.data, np.uint8, size)
        self._buffers.append((buffer, weakref.ref(taken)))
        return taken
