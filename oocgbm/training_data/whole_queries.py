"""Regroups rows that arrive in pieces, and on several workers, into batches of whole queries."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.runtime.team import Team
from oocgbm.selection import RowSelection
from oocgbm.training_data.queries import Queries
from oocgbm.training_data.targets import Pieces, Targets, cut_into_pieces


class Members(NamedTuple):
    """float64 values of selected rows."""

    scores: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    """Empty if the rows have none."""


class Stretch(NamedTuple):
    rows: range
    selected: np.ndarray


class QueryBatch(NamedTuple):
    members: Members
    starts: np.ndarray
    """int64 [queries + 1], among the members. No query is empty."""
    stretches: Sequence[Stretch]
    """Where this worker's members lie in the store."""
    first_own: int = 0
    """How many members are those of earlier workers. If any, the batch is one query, and one of them counts it."""


class _CutQuery(NamedTuple):
    """What this worker has seen of a query that does not lie within one piece."""

    first_row: int
    parts: list[Members]
    stretches: list[Stretch]

    def batch(self, before: Sequence[Members] = (), after: Sequence[Members] = ()) -> QueryBatch:
        members = Members(*map(np.concatenate, zip(*before, *self.parts, *after, strict=True)))
        first_own = sum(len(part.scores) for part in before)
        return QueryBatch(members, np.array([0, len(members.scores)]), self.stretches, first_own)


def whole_queries(
    targets: Targets, queries: Queries, selection: RowSelection, pieces: Pieces, team: Team
) -> Iterator[QueryBatch]:
    """Each row of `pieces` is in the stretches of one batch, which is valid until the next.

    The members of `team` have the rows in the order of their ranks, and must all read this to its end.
    """
    cut: list[_CutQuery] = []
    # A worker's first cut query may have begun on another, so it waits for the exchange.
    waiting = 1 if team.rank else 0
    for batch, cut_query in _cut_at_queries(targets, queries, selection, pieces):
        if len(cut) > waiting and len(batch.starts) > 1 and cut[-1].first_row != cut_query:
            yield cut.pop().batch()
        if cut_query is None or len(batch.starts) == 1:
            yield batch
            continue
        if not cut or cut[-1].first_row != cut_query:
            cut.append(_CutQuery(cut_query, [], []))
        cut[-1].parts.append(Members(*map(np.copy, batch.members)))
        cut[-1].stretches.extend(batch.stretches)

    borders = team.gather({query.first_row: query.parts for query in cut})
    for query in cut:
        sides = borders[: team.rank], borders[team.rank + 1 :]
        yield query.batch(*([part for border in side for part in border.get(query.first_row, ())] for side in sides))


def _cut_at_queries(
    targets: Targets, queries: Queries, selection: RowSelection, pieces: Pieces
) -> Iterator[tuple[QueryBatch, int | None]]:
    """Batches of whole queries with None, and of a part of one query with that query's first row."""
    for piece, scores in pieces:
        for rows in cut_into_pieces(piece):
            selected = selection.mask(rows.start, rows.stop)
            if not selected.any():
                yield QueryBatch(Members(*np.empty((3, 0))), np.zeros(1, np.int64), [Stretch(rows, selected)]), None
                continue
            own, bounds = scores[0, rows.start - piece.start : rows.stop - piece.start], queries.bounds(rows)
            places = starts = bounds.clip(rows.start, rows.stop) - rows.start
            if not selected.all():
                own, starts = own[selected], np.flatnonzero(selected).searchsorted(places)
            labels, weights = targets.read(rows, selected)
            columns = (own, labels, np.empty(0) if weights is None else weights)
            # Of one layout, so that the kernels are compiled once.
            members = Members(*(np.require(column, np.float64, ["C", "W"]) for column in columns))
            for first, stop, is_cut in _runs(bounds, rows):
                within, low, high = slice(places[first], places[stop]), starts[first], starts[stop]
                ends = starts[first : stop + 1] - low
                batch = QueryBatch(
                    Members(*(column[low:high] for column in members)),
                    ends[np.diff(ends, prepend=-1) > 0],
                    [Stretch(rows[within], selected[within])],
                )
                yield batch, int(bounds[first]) if is_cut else None


def _runs(bounds: np.ndarray, rows: range) -> list[tuple[int, int, bool]]:
    """The query that began before `rows`, those within, and the one that goes on: first, stop and whether it is cut."""
    count = len(bounds) - 1
    first = int(bounds[0] < rows.start)
    stop = max(count - int(bounds[-1] > rows.stop), first)
    return [run for run in ((0, first, True), (first, stop, False), (stop, count, True)) if run[0] < run[1]]
