"""Moves drawn rows, with their state and their bins, into the table of a working set of rows."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from oocgbm.scan.row_tables import TrainingRows
from oocgbm.streaming.copied_bins import BitRanges, CopiedBins, RowCopy, copy_row_values
from oocgbm.streaming.gathered_bins import GatheredSpan
from oocgbm_kernels.records import Buffer

_ARRAYS = ("row numbers", "weights", "selected", "scores", "labels")


class Drawn(NamedTuple):
    row_numbers: np.ndarray
    weights: np.ndarray
    """[models, rows]; 0 where a row is not in that model's sample."""
    selected: np.ndarray


class _Placed(NamedTuple):
    """Rows whose state is in the sample, and whose bins are not yet."""

    target_span: int
    copy: RowCopy
    rows: np.ndarray
    """The copy's, on the host."""


class SampleFiller:
    """Fills the sample's spans in turn. Rows beyond the last are lost, and the room that is left weighs nothing."""

    def __init__(self, source: TrainingRows, sample: TrainingRows) -> None:
        self._source, self._sample, self._device = source, sample, sample.device
        self._span, self._filled = -1, 0
        self._arrays: dict[str, Buffer] = {}
        self._placed: list[_Placed] = []
        self._next_span()

    def add(self, source_span: int, parts: Iterable[Drawn]) -> None:
        fields = [np.concatenate(field, axis=-1) for field in zip(*parts, strict=True)]
        while fields and len(fields[0]) and self._arrays:
            room = self._sample.plan.span_rows[self._span] - self._filled
            self._place(source_span, Drawn(*(field[..., :room] for field in fields)))
            fields = [field[..., room:] for field in fields]
            if self._filled == self._sample.plan.span_rows[self._span]:
                self._next_span()

    def finish(self) -> None:
        self._sample.spans = range(max(self._span + (self._filled > 0), 1))
        if self._arrays:
            self._next_span()

    def copy_full_spans(self, copied: CopiedBins, ranges: BitRanges) -> None:
        """Reads the bins from the source's own."""
        full = [placed for placed in self._placed if placed.target_span < self._span]
        self._placed = self._placed[len(full) :]
        for span, own in itertools.groupby(full, lambda placed: placed.target_span):
            copied.copy(self._source.bins, ranges, {span: [placed.copy for placed in own]})

    def copy_from(self, held: GatheredSpan, copied: CopiedBins, ranges: BitRanges) -> None:
        """Takes the bins from the source span that was added last."""
        for span, copy, rows in self._placed:
            parts = []
            for index, part in enumerate(held.row_ranges):
                start, stop = np.searchsorted(rows, (part.start, part.stop)).tolist()
                if start < stop:
                    within = self._device.put(rows[start:stop] - np.int32(part.start))
                    parts.append(RowCopy(index, within, copy.first_target_row + start))
            copied.copy(held, ranges, {span: parts})
        self._placed = []

    def _next_span(self) -> None:
        state = self._sample.state
        for name in self._arrays:
            state[name].save(self._span)
        self._span, self._filled = self._span + 1, 0
        has_room = self._span < len(self._sample.plan.spans)
        self._arrays = {name: state[name].blank(self._span) for name in _ARRAYS if has_room}
        for array in self._arrays.values():
            self._device.clear(array)

    def _place(self, source_span: int, drawn: Drawn) -> None:
        device, (numbers, weights, selected) = self._device, drawn
        for name, lines in (("row numbers", [numbers]), ("weights", weights), ("selected", selected)):
            for target, values in zip(self._arrays[name], lines, strict=True):
                device.upload(target[self._filled : self._filled + len(numbers)], np.ascontiguousarray(values))
        rows = (numbers - self._source.plan.spans[source_span].start).astype(np.int32)
        copy = RowCopy(source_span, device.put(rows), self._filled)
        for name in ("scores", "labels"):
            copy_row_values(device, self._source.state[name].load(source_span), self._arrays[name], copy)
        self._placed.append(_Placed(self._span, copy, rows))
        self._filled += len(numbers)
