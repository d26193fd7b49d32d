"""Decides whether a GPU predicts, and how much of its memory it may use."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.model.forest import Forest
from oocgbm.params import Params
from oocgbm.prediction.kinds import PredictionKind
from oocgbm.prediction.walker import LASTING_OVERHEAD, GpuWalker, LacksRoom
from oocgbm.runtime.devices import choose_device, demands_cuda, has_opened_a_gpu
from oocgbm.runtime.progress import log
from oocgbm.runtime.resources import format_bytes, thread_count
from oocgbm.streaming.tile_cache import TileCache
from oocgbm_kernels import Device
from oocgbm_kernels.forest_records import MOST_SHAP_STEPS, SHAP_SCRATCH_BYTES, bytes_to_load

_STEPS_PER_SECOND = 5e8  # on one thread of a CPU
# A GPU must save more than it takes to start CUDA, or once that is done, to set up its buffers.
_SECONDS_TO_START, _SECONDS_TO_SET_UP = 2.0, 0.03
# With fewer rows at a time, most of a GPU would idle.
_LEAST_ROWS_AT_ONCE = 2048
_SHARE_OF_FREE_MEMORY = 0.8
_SCRATCH_SHARE, _MOST_SCRATCH_BYTES = 1 / 2, 2 << 30
_ENOUGH_BYTES = 256 << 20
# Small tables come from the device's pool, which rounds their sizes up, and keeps those of an earlier forest.
_POOL_BYTES = 512 << 10


class GpuChoice:
    """Opens a GPU for one call, once `device_type` or the amount of work asks for it. `stack` closes it again."""

    def __init__(self, params: Params, kind: PredictionKind, forest: Forest, stack: contextlib.ExitStack) -> None:
        self._params, self._kind, self._forest, self._stack = params, kind, forest, stack
        self._rows = 0
        self._is_settled = params.device_type in ("cpu", "opencl") or not len(forest.splits)
        self.walker: GpuWalker | None = None

    def consider(self, rows: int, plan: Callable[[GpuWalker], int], gpu_id: int | None = None) -> GpuWalker | None:
        """Count `rows` more rows to predict, and return the GPU's walker if it is to take them.

        `plan` returns how many rows the walker can take at a time, or raises `LacksRoom`.
        `gpu_id` names the GPU that already holds the rows, if one does.
        """
        self._rows += rows
        is_forced = not self._is_settled and demands_cuda(self._params)
        if self._is_settled or not (is_forced or gpu_id is not None or self._is_worthwhile(rows)):
            return self.walker
        self._is_settled = True
        try:
            self.walker = self._open(plan, gpu_id, 1 if is_forced else min(rows, _LEAST_ROWS_AT_ONCE))
        except (ParameterError, RuntimeError, OSError, ImportError) as reason:  # A broken CUDA fails in many ways.
            if is_forced:
                raise
            log.debug("Predicting on the CPU, because %s", reason)
        return self.walker

    @functools.cached_property
    def _used_features(self) -> int:
        return len(np.unique(self._forest.splits["column"]))

    def _is_worthwhile(self, rows: int) -> bool:
        if rows < _LEAST_ROWS_AT_ONCE:
            return False
        seconds = _SECONDS_TO_SET_UP if has_opened_a_gpu() else _SECONDS_TO_START
        least_steps = seconds * _STEPS_PER_SECOND * thread_count(self._params) / self._rows
        spare_steps = self._kind.steps_per_row(self._forest) - least_steps
        # Copying a cell for the GPU costs about half a step. Counting the features would slow a small call.
        return spare_steps > 0 and spare_steps > self._used_features / 2

    def _open(self, plan: Callable[[GpuWalker], int], gpu_id: int | None, least_rows: int) -> GpuWalker | None:
        params, forest, shap = self._params, self._forest, self._kind.shap
        # An OpenCL device would only pass the rows back to the CPU.
        chosen = {"device_type": "cuda"} | ({} if gpu_id is None else {"gpu_device_id": gpu_id})
        device = choose_device(params.updated(chosen))
        splits = np.diff(forest.first_splits)
        if shap is not None and (splits * shap.point_counts).max() > MOST_SHAP_STEPS:
            log.info("A tree of %s leaves is too large for a GPU to explain, so the CPU does", f"{splits.max() + 1:,}")
            return None
        row_scratch = 0 if shap is None else (int(splits.max()) + 1) * SHAP_SCRATCH_BYTES
        with device.activate():
            fixed = bytes_to_load(forest, shap) + LASTING_OVERHEAD + _POOL_BYTES
            room = self._budget(device) - fixed
            scratch_rows = max(min(int(room * _SCRATCH_SHARE), _MOST_SCRATCH_BYTES) // max(row_scratch, 1), 1)
            walker = GpuWalker(device, params, room - scratch_rows * row_scratch, scratch_rows, row_scratch)
            try:
                if min(plan(walker), scratch_rows) < least_rows:
                    return None
            except LacksRoom as lack:
                needed = fixed + (max(lack.needed, row_scratch) / (1 - _SCRATCH_SHARE) if row_scratch else lack.needed)
                raise ParameterError(_too_small(params.gpu_memory, room + fixed, needed)) from None
            device.forest_kernels.check()
        self._stack.enter_context(device.activate())
        self._stack.callback(walker.close)
        (log.info if gpu_id is None else log.debug)("Predicting on %s", device.name)
        return walker

    def _budget(self, device: Device) -> int:
        """Return the GPU memory for this call. Bins that training has left there count against `gpu_memory`."""

        def spare() -> int:
            free, given = int(device.free_bytes() * _SHARE_OF_FREE_MEMORY), self._params.gpu_memory
            return free if given is None else min(free, given - TileCache.bytes_on(device))

        if self._params.device_type != "auto" and spare() < _ENOUGH_BYTES:
            TileCache.empty_idle()
        return spare()


def _too_small(given: int | None, budget: int, needed: float) -> str:
    least = format_bytes(needed * 1.01)
    if given == budget:
        return f"gpu_memory={format_bytes(budget)} is too small to predict; give it at least {least}"
    return f"the GPU has {format_bytes(max(budget, 0))} to spare, but predicting needs {least}; give device_type=cpu"
