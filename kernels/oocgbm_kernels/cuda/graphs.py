"""Queues a list of launches again and again. One that recurs becomes a CUDA graph, which takes one call to queue."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from oocgbm_kernels.protocol import call_each

# Making a graph takes about as long as queueing its launches this many times.
_USES_BEFORE_CAPTURE = 2
# The driver keeps graphs in GPU memory, outside the budget.
_MOST_GRAPHS = 32


class Replay:
    """Calling this queues `launches` on the current stream. `captured` has the replays that hold a graph."""

    def __init__(self, launches: Sequence[Callable[[], None]], captured: "weakref.WeakSet[Replay]") -> None:
        self._launches, self._captured = launches, captured
        self._uses = 0
        self._graph: Any = None

    def __call__(self) -> None:
        if self._graph is None and self._uses >= _USES_BEFORE_CAPTURE and len(self._captured) < _MOST_GRAPHS:
            self._graph = _capture(self._launches)
            self._captured.add(self)
        self._uses += 1
        if self._graph is None:
            call_each(self._launches)
        else:
            self._graph.launch()


def _capture(launches: Sequence[Callable[[], None]]) -> Any:
    import cupy

    # A blocking stream would make it an error for other threads to use the default stream meanwhile.
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            call_each(launches)
        finally:
            graph = stream.end_capture()
    return graph
