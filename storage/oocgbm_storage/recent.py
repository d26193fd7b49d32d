"""`Recent`, which keeps what a store has lately read or worked out about its blocks, within a bound."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

_MOST_BYTES = 64 << 20

_Item = TypeVar("_Item", bound=np.ndarray | tuple[Any, ...])


class Recent:
    """The arrays, or tuples of arrays, that were used last. It is thread-safe."""

    def __init__(self) -> None:
        self._items = collections.OrderedDict[Hashable, Any]()
        self._nbytes, self._lock = 0, threading.Lock()

    def get(self, key: Hashable, make: Callable[..., _Item], *arguments: Any) -> _Item:
        """Return the item for `key`, which `make(*arguments)` makes if it is absent."""
        with self._lock:
            if (item := self._items.get(key)) is not None:
                self._items.move_to_end(key)
                return item
        made = make(*arguments)
        with self._lock:
            if (item := self._items.setdefault(key, made)) is made:
                self._nbytes += _bytes_of(made)
            while self._nbytes > _MOST_BYTES and len(self._items) > 1:
                self._nbytes -= _bytes_of(self._items.popitem(last=False)[1])
        return item


def _bytes_of(item: np.ndarray | tuple[Any, ...]) -> int:
    # Python's own objects take about a kilobyte for each item.
    return 1024 + (item.nbytes if isinstance(item, np.ndarray) else sum(array.nbytes for array in item))
