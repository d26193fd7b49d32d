"""Regroups scored rows into batches of whole ranking queries, even where a query crosses row ranges or workers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.runtime.team import Team
from oocgbm.selection import RowSelection
from oocgbm.training_data.queries import Queries
from oocgbm.training_data.targets import RangeValues, Targets, cut_rows


class QueryRows(NamedTuple):
    """The float64 scores, labels and weights of some queries' selected rows."""

    scores: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    """The weights, or an empty array if the rows have none."""


class MaskedRange(NamedTuple):
    """A range of the store's rows, and a mask of those that are in use, such as a fold's training rows."""

    rows: range
    selected: np.ndarray


class QueryBatch(NamedTuple):
    """A batch of whole ranking queries. `members` holds the scores, labels and weights of their selected rows."""

    members: QueryRows
    starts: np.ndarray
    """The index in `members` of each query's first row, and then the total number of rows. No query is empty."""
    first_rows: np.ndarray
    """The row of the store at which each query begins, whether or not that row is selected."""
    row_ranges: Sequence[MaskedRange]
    """The row ranges of the store that this worker's part of `members` came from."""
    first_own: int = 0
    """How many first rows are earlier workers' part of a shared query. If any, metrics skip it, to count it once."""

    def spread(self, gradients: np.ndarray) -> RangeValues:
        """Yield the members' float32 [rows, 2] `gradients` by row range, as [1, rows, 2]. Other rows get 0."""
        gradients = gradients[self.first_own :]
        for rows, selected in self.row_ranges:
            count = int(np.count_nonzero(selected))
            values, gradients = gradients[:count], gradients[count:]
            if count < len(rows):
                spread = np.zeros(len(rows), np.uint64)
                spread[selected] = values.view(np.uint64)[:, 0]
                values = spread.view(np.float32)
            yield rows, values.reshape(1, -1, 2)


class _CutQuery(NamedTuple):
    """This worker's parts of a query that crosses the edge of a row range, and so has to be put together."""

    first_row: int
    parts: list[QueryRows]
    row_ranges: list[MaskedRange]

    def batch(self, before: Sequence[QueryRows] = (), after: Sequence[QueryRows] = ()) -> QueryBatch:
        members = QueryRows(*map(np.concatenate, zip(*before, *self.parts, *after, strict=True)))
        first_own = sum(len(part.scores) for part in before)
        return QueryBatch(
            members, np.array([0, len(members.scores)]), np.array([self.first_row]), self.row_ranges, first_own
        )


def whole_queries(
    targets: Targets, queries: Queries, selection: RowSelection, parts: RangeValues, team: Team
) -> Iterator[QueryBatch]:
    """Regroup `parts`, row ranges with their scores, into batches of whole queries. Each is valid until the next.

    Workers must own rows in rank order. Shared queries are exchanged at the end, so all must read every batch.
    """
    cut: list[_CutQuery] = []
    # A worker's first cut query may have begun on another, so it waits for the exchange.
    waiting = 1 if team.rank else 0
    for batch, cut_query in _cut_at_queries(targets, queries, selection, parts):
        if len(cut) > waiting and len(batch.starts) > 1 and cut[-1].first_row != cut_query:
            yield cut.pop().batch()
        if cut_query is None or len(batch.starts) == 1:
            yield batch
            continue
        if not cut or cut[-1].first_row != cut_query:
            cut.append(_CutQuery(cut_query, [], []))
        cut[-1].parts.append(QueryRows(*map(np.copy, batch.members)))
        cut[-1].row_ranges.extend(batch.row_ranges)

    borders = team.gather({query.first_row: query.parts for query in cut})
    for query in cut:
        sides = borders[: team.rank], borders[team.rank + 1 :]
        yield query.batch(*([part for border in side for part in border.get(query.first_row, ())] for side in sides))


def _cut_at_queries(
    targets: Targets, queries: Queries, selection: RowSelection, parts: RangeValues
) -> Iterator[tuple[QueryBatch, int | None]]:
    """Cut the scored row ranges at query ends. Yield (whole queries, None), or (part of one query, its first row)."""
    for part, scores in parts:
        for rows in cut_rows(part):
            selected = selection.mask(rows.start, rows.stop)
            if not selected.any():
                nothing = QueryRows(*np.empty((3, 0))), np.zeros(1, np.int64), np.empty(0, np.int64)
                yield QueryBatch(*nothing, [MaskedRange(rows, selected)]), None
                continue
            own, bounds = scores[0, rows.start - part.start : rows.stop - part.start], queries.bounds(rows)
            places = starts = bounds.clip(rows.start, rows.stop) - rows.start
            if not selected.all():
                own, starts = own[selected], np.flatnonzero(selected).searchsorted(places)
            labels, weights = targets.read(rows, selected)
            columns = (own, labels, np.empty(0) if weights is None else weights)
            # All arrays get one layout, so that the kernels are compiled once.
            members = QueryRows(*(np.require(column, np.float64, ["C", "W"]) for column in columns))
            for first, stop, is_cut in _runs(bounds, rows):
                within, low, high = slice(places[first], places[stop]), starts[first], starts[stop]
                ends = starts[first : stop + 1] - low
                batch = QueryBatch(
                    QueryRows(*(column[low:high] for column in members)),
                    ends[np.diff(ends, prepend=-1) > 0],
                    bounds[first:stop][np.diff(ends) > 0],
                    [MaskedRange(rows[within], selected[within])],
                )
                yield batch, int(bounds[first]) if is_cut else None


def _runs(bounds: np.ndarray, rows: range) -> list[tuple[int, int, bool]]:
    """Return (first, stop, is cut) for the queries at `bounds` that begin before, lie within, and outlast `rows`."""
    count = len(bounds) - 1
    first = int(bounds[0] < rows.start)
    stop = max(count - int(bounds[-1] > rows.stop), first)
    return [run for run in ((0, first, True), (first, stop, False), (stop, count, True)) if run[0] < run[1]]
