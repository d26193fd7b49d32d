"""Times each kernel call of a run on the GPU, with CUDA events."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from oocgbm.params import Params
from oocgbm.runtime.devices import choose_device


class KernelTimer:
    """Stands in for a device's kernels. A call may make several launches, so its time bounds each of theirs."""

    def __init__(self, kernels: Any) -> None:
        self._kernels = kernels
        self._events: defaultdict[str, list[tuple[Any, Any]]] = defaultdict(list)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._kernels, name)
        return self._timed(name, member) if callable(member) and not name.startswith("new_") else member

    def prepare(self, calls: Sequence[Callable[[], None]]) -> Callable[[], None]:
        def make_calls() -> None:
            for call in calls:
                call()

        return make_calls

    def _timed(self, name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        import cupy

        def call(*arguments: Any) -> Any:
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            start.record()
            result = kernel(*arguments)
            end.record()
            self._events[name].append((start, end))
            return result

        return call

    def take_seconds(self) -> dict[str, list[float]]:
        """The time of each call since the last `take_seconds`, by kernel."""
        import cupy

        cupy.cuda.Device().synchronize()
        events, self._events = self._events, defaultdict(list)
        return {name: [cupy.cuda.get_elapsed_time(*pair) / 1000 for pair in pairs] for name, pairs in events.items()}


@contextlib.contextmanager
def timed_kernels() -> Iterator[KernelTimer]:
    device = choose_device(Params.parse({"device_type": "cuda"}))
    kernels = device.kernels
    device.kernels = timer = KernelTimer(kernels)
    try:
        yield timer
    finally:
        device.kernels = kernels
