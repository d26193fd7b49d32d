"""Predicts on a cluster's workers, each of which reads its share of the store's blocks or of the input's pieces."""

import functools
import itertools
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from oocgbm.binning.budget import Budget
from oocgbm.binning.resuming import InputFiles
from oocgbm.binning.workers import Workers
from oocgbm.columns.model_input import ModelReader, ReadTally, ValueBatch
from oocgbm.params import Params
from oocgbm.prediction.kinds import USUAL_VALUES_IN_BATCH
from oocgbm.prediction.parcels import stream_scores
from oocgbm.prediction.store_scores import StoreScorer
from oocgbm.prediction.value_scores import OpenTable, ValueScorer
from oocgbm.readers.pieces import Spreader, join_small_pieces
from oocgbm.readers.source import Piece
from oocgbm.runtime.calls import Advance, Call
from oocgbm.runtime.progress import task
from oocgbm.selection import RowBitmap, RowSelection

_TASKS_PER_SLOT = 4
# Pieces are smaller than for binning, since with a large model even a few bytes take long to predict.
_LEAST_PIECE_BYTES, _MOST_PIECE_BYTES = 1 << 20, 64 << 20
_LEAST_PIECE_BYTES_PER_COLUMN = 640


def score_store(scorer: StoreScorer, rows: RowSelection, workers: Workers) -> Generator[ValueBatch]:
    """Yield the raw predictions of a store's `rows` in order. Each task predicts a few blocks."""
    workers.check_shared([scorer.store.path])
    runner, memory, threads = workers.for_tasks_of(scorer.useful_bytes)
    scorer.plan(memory, threads)
    starts = scorer.store.block_starts
    live = np.flatnonzero(rows.live_blocks(starts)).tolist()
    most_blocks = USUAL_VALUES_IN_BATCH // (scorer.block_rows * max(scorer.kind.lines, 1))
    blocks_per_task = max(1, min(most_blocks, len(live) // (_TASKS_PER_SLOT * runner.slots)))

    def calls() -> Iterator[Call]:
        for _, run in itertools.groupby(live, lambda block: block // blocks_per_task):
            blocks = list(run)
            start, stop = int(starts[blocks[0]]), int(starts[blocks[-1] + 1])
            # A selection may be a rule that only this process can apply.
            mask = rows.mask(start, stop)
            yield Call(predict_blocks, (np.packbits(mask, bitorder="little"), start, stop), int(mask.sum()))

    with task("Predicting", rows.count) as bar:
        yield from stream_scores(runner, scorer, calls(), bar, memory)


def score_table(table: OpenTable, params: Params, workers: Workers) -> Generator[ValueBatch]:
    source = table.source
    assert source.pieces is not None
    workers.check_input(source.paths)
    share = InputFiles(source.paths).size // (_TASKS_PER_SLOT * workers.slots)
    least = max(_LEAST_PIECE_BYTES, source.schema.width * (1 if source.is_sparse else _LEAST_PIECE_BYTES_PER_COLUMN))
    piece_bytes = max(min(share, _MOST_PIECE_BYTES), least)
    pieces = join_small_pieces(source.pieces(piece_bytes, Spreader(workers.for_light_tasks)), piece_bytes)
    runner, budget = workers.for_tasks(functools.partial(Budget.plan, source, params), len(pieces) or 1, True)
    reader, scorer = table.reader_and_scorer(budget.reading)
    tally = reader.new_tally()
    by_rows = all(piece.rows is not None for piece in pieces)
    calls = [
        Call(predict_piece, (piece, by_rows), (piece.rows or 0) if by_rows else 1, piece.needs) for piece in pieces
    ]
    with task("Predicting", sum(call.weight for call in calls), "rows" if by_rows else "pieces") as bar:
        yield from stream_scores(runner, (reader, scorer), calls, bar, budget.working, tally.add)
    reader.sum_up(tally)


def predict_blocks(
    scorer: StoreScorer, advance: Advance, bits: np.ndarray, start: int, stop: int
) -> Generator[ValueBatch]:
    for batch in scorer.scores(RowBitmap(bits, start, stop)):
        advance(batch.values.shape[1])
        yield batch


def predict_piece(
    tools: tuple[ModelReader, ValueScorer], advance: Advance, piece: Piece, by_rows: bool, computed: Any = None
) -> Generator[ValueBatch, None, ReadTally]:
    reader, scorer = tools
    tally = reader.new_tally(is_quiet=True)
    for batch in scorer.scores(reader.read(piece.parts(computed), tally)):
        advance(batch.values.shape[1] if by_rows else 0)
        yield batch
    return tally
