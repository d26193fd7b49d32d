"""Makes finished files durable in the background, so that the disk works while the next one is made."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

# Syncs that wait together share one flush of the disk.
_THREADS = 16
_MOST_PENDING = 256
# Files that wait for their upload take room in scratch_dir.
_MOST_PENDING_UPLOADS = 32


class Syncer:
    """Runs fsyncs or uploads in background threads. A failure is raised by the next `start`, or by `finish`."""

    def __init__(self, uploads: bool) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="oocgbm-sync")
        self._slots = threading.Semaphore(_MOST_PENDING_UPLOADS if uploads else _MOST_PENDING)
        self._errors: list[BaseException] = []

    def start(self, write: Callable[..., None], *arguments: Any) -> None:
        self._raise_error()
        self._slots.acquire()
        self._pool.submit(write, *arguments).add_done_callback(self._on_done)

    def finish(self) -> None:
        self._pool.shutdown()
        self._raise_error()

    def abandon(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _on_done(self, future: Future[None]) -> None:
        if not future.cancelled() and (error := future.exception()) is not None:
            self._errors.append(error)
        self._slots.release()

    def _raise_error(self) -> None:
        if self._errors:
            raise self._errors[0]
