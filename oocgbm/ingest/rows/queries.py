"""Turns the query ids of consecutive rows into query sizes."""

import numpy as np
import pyarrow as pa

from oocgbm.progress import log
from oocgbm.user_text import quote

_MOST_REMEMBERED_IDS = 100_000


class QueryCounter:
    """As in LightGBM, each change of id starts a query, also where the id has been seen before."""

    def __init__(self) -> None:
        self._starts = [np.empty(0, np.int64)]
        self._rows = 0
        self._last: str | None = None
        self._seen: set[str] | None = set()

    def add(self, ids: pa.Array) -> None:
        import pyarrow.compute as pc

        changes = np.flatnonzero(pc.not_equal(ids[1:], ids[:-1]).to_numpy(zero_copy_only=False)) + 1
        # As text, since shards of different formats give their ids in different types.
        starts = changes if str(ids[0]) == self._last else np.r_[0, changes]
        self._starts.append(starts + self._rows)
        if self._seen is not None:
            self._warn_of_returns(ids, starts, self._seen)
        self._last, self._rows = str(ids[-1]), self._rows + len(ids)

    def sizes(self) -> np.ndarray:
        return np.diff(np.concatenate([*self._starts, [self._rows]]))

    def _warn_of_returns(self, ids: pa.Array, starts: np.ndarray, seen: set[str]) -> None:
        starts = starts[: _MOST_REMEMBERED_IDS - len(seen)]
        for row, text in zip(starts.tolist(), map(str, ids.take(starts).to_pylist()), strict=True):
            if text in seen:
                log.warning(
                    "the query id %s comes back in row %s (counting from 0), and starts a new query there; "
                    "sort the rows by query if they belong together",
                    quote(text),
                    f"{self._rows + row:,}",
                )
                self._seen = None
                return
            seen.add(text)
