"""Gives the rows that a store skipped their places among its predictions."""

import contextlib
from collections.abc import Generator

import numpy as np
import pyarrow as pa

from oocgbm.columns.model_input import ValueBatch
from oocgbm.prediction.questions import Question, values_in_batch
from oocgbm.selection import RowSelection


def with_skipped_rows(
    batches: Generator[ValueBatch, None, None], staying: RowSelection, question: Question, memory: int | None
) -> Generator[ValueBatch, None, None]:
    """`batches` answer for all the rows `staying`, in order. Each row between them gets a void answer and no id."""
    step = max(values_in_batch(memory) // max(question.lines, 1), 1)
    answered = input_row = 0
    with contextlib.closing(batches):
        for raw, ids, _ in batches:
            taken, answered = 0, answered + raw.shape[1]
            end = staying.row_at(answered) if answered < staying.count else staying.stop
            for start in range(input_row, end, step):
                stays = staying.mask(start, min(start + step, end))
                places = taken + np.cumsum(stays) - 1
                spread = question.blank(len(stays))
                spread[:, stays] = raw[:, places[stays]]
                question.void(spread, ~stays)
                yield ValueBatch(spread, ids and ids.take(pa.array(places, mask=~stays)))
                taken += int(np.count_nonzero(stays))
            input_row = end
