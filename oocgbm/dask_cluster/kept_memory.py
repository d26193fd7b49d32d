"""What a worker keeps in memory between runs. Each item goes when its time is up, or when other work needs the room."""

import asyncio
import threading
import weakref
from typing import Any

_lock = threading.Lock()
_kept: weakref.WeakKeyDictionary[Any, dict[threading.Timer, Any]] = weakref.WeakKeyDictionary()


def keep(dask_worker: Any, item: Any, seconds: float) -> None:
    """Hold a reference to `item` for `seconds`, unless `take_kept` takes it first."""
    with _lock:
        items = _kept.setdefault(dask_worker, {})
        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), lambda: _expire(items, timer))
        timer.daemon, items[timer] = True, item
        timer.start()


def _expire(items: dict[threading.Timer, Any], timer: threading.Timer) -> None:
    with _lock:
        items.pop(timer, None)


def take_kept(dask_worker: Any) -> list[Any]:
    """Return all that the worker keeps, which it then keeps no longer."""
    with _lock:
        items = _kept.pop(dask_worker, {})
        for timer in items:
            timer.cancel()
        return [items.pop(timer) for timer in list(items)]


async def free_kept(dask_worker: Any) -> None:
    """Drop all that the worker keeps. Freeing much memory is slow, so it is done in a thread."""
    await asyncio.to_thread(lambda: take_kept(dask_worker).clear())
