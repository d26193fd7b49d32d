"""Turns the query ids of consecutive rows into query sizes."""

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.runtime.user_text import quote


class QueryCounter:
    """Each change of id starts a query. An id that has been seen before is refused, unless ids `may_repeat`."""

    def __init__(self, origin: str, may_repeat: bool) -> None:
        self._origin, self._may_repeat = origin, may_repeat
        self._starts = [np.empty(0, np.int64)]
        self._ids: list[pa.Array] = []  # of the queries
        self._rows = self._queries = self._checked_queries = 0
        self._last: str | None = None

    def add(self, ids: pa.Array) -> None:
        import pyarrow.compute as pc

        changes = np.flatnonzero(pc.not_equal(ids[1:], ids[:-1]).to_numpy(zero_copy_only=False)) + 1
        # As text, since shards of different formats give their ids in different types.
        starts = changes if str(ids[0]) == self._last else np.r_[0, changes]
        self._starts.append(starts + self._rows)
        self._last, self._rows, self._queries = str(ids[-1]), self._rows + len(ids), self._queries + len(starts)
        if not self._may_repeat:
            self._ids.append(ids.take(starts).cast(pa.large_string()))
        # In unsorted data nearly every row starts a query, so it must be found out long before the end.
        if self._queries > 4 * self._checked_queries:
            self._refuse_repeats()

    def sizes(self) -> np.ndarray:
        self._refuse_repeats()
        return np.diff(np.concatenate([*self._starts, [self._rows]]))

    def _refuse_repeats(self) -> None:
        import pyarrow.compute as pc

        self._checked_queries = self._queries
        if not self._ids:
            return
        self._ids = [ids := pa.concat_arrays(self._ids)]
        order = np.asarray(pc.sort_indices(ids))  # a sort needs far less memory than a hash table
        ascending = ids.take(order)
        if len(repeats := order[1:][np.asarray(pc.equal(ascending[1:], ascending[:-1]))]):
            query = int(repeats.min())
            row = np.concatenate(self._starts)[query]
            raise InputError(
                f"{self._origin}: the query id {quote(ids[query].as_py())} comes back in row {row:,} (counting from "
                "0), after other ids; sort the rows by query, or give repeated_query_ids=new if it is another query"
            )
