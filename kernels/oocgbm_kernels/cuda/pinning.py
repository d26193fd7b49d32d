"""Pins as much RAM as the system allows. Under WSL2 that can be as little as 500 MB.

Copies from RAM that is not pinned still work, but they are slower and block the caller. So staging buffers, through
which everything from disk passes, come first: the other, *resident* arrays are unpinned to make room for them.
"""

import contextlib
import logging
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

# Once the limit is met, this much is left unpinned, since the driver and CuPy pin buffers of their own.
_SPARE_BYTES = 64 << 20

_log = logging.getLogger("oocgbm")


class Pins:
    """The host arrays that are pinned for one GPU. Each is unpinned when it is dropped."""

    def __init__(self, runtime: Any, using_gpu: Callable[[], AbstractContextManager[None]]) -> None:
        self._runtime, self._using_gpu = runtime, using_gpu
        self._resident: dict[int, tuple[int, Callable[[], Any]]] = {}
        """By address, each pinned array other than the staging buffers: its size, and the call that unpins it."""
        self._is_full = self._has_logged_limit = False

    def pin(self, array: np.ndarray, is_staging: bool) -> None:
        if self._is_full and not is_staging:
            return
        while not self._try_to_pin(array, is_staging):
            self._log_limit()
            can_try_again = is_staging and bool(self._resident)
            self._unpin_resident(_SPARE_BYTES + (array.nbytes if is_staging else 0))
            self._is_full = True
            if not can_try_again:
                return

    def _try_to_pin(self, array: np.ndarray, is_staging: bool) -> bool:
        address = array.ctypes.data
        try:
            self._runtime.hostRegister(address, array.nbytes, 0)
        except self._runtime.CUDARuntimeError:  # If the GPU is at fault, the next call says so too.
            return False
        unpin = weakref.finalize(array, self._unpin, address)
        unpin.atexit = False
        if not is_staging:
            self._resident[address] = (array.nbytes, unpin)
        return True

    def _unpin_resident(self, size: int) -> None:
        self._runtime.deviceSynchronize()  # Copies of these arrays may be under way.
        with contextlib.suppress(KeyError):  # No resident array is left.
            while size > 0:
                _, (pinned_bytes, unpin) = self._resident.popitem()
                unpin()
                size -= pinned_bytes

    def _unpin(self, address: int) -> None:
        self._resident.pop(address, None)
        self._is_full = False
        # Any thread may drop the last reference. A lost GPU has nothing left to unpin.
        with contextlib.suppress(RuntimeError), self._using_gpu():
            self._runtime.hostUnregister(address)

    def _log_limit(self) -> None:
        if not self._has_logged_limit:
            self._has_logged_limit = True
            _log.info("The system limits pinned RAM, so some copies to the GPU will be slower")
