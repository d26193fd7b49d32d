"""Moves drawn rows, with their state and their bins, into the table of a working set of rows."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from oocgbm.scan.row_tables import TrainingRows
from oocgbm.streaming.bins import GROUP_BITS
from oocgbm.streaming.copied_bins import BitRanges, CopiedBins, RowPiece, moves_of
from oocgbm.streaming.gathered_bins import HeldSpan
from oocgbm_kernels.records import Buffer

_ARRAYS = ("row numbers", "weights", "selected", "scores", "labels")


class Drawn(NamedTuple):
    row_numbers: np.ndarray
    weights: np.ndarray
    """[folds, rows]; 0 where a row is not in that fold's sample."""
    selected: np.ndarray


class _Placed(NamedTuple):
    """Rows whose state is in the sample, and whose bins are not yet."""

    target_span: int
    piece: RowPiece
    rows: np.ndarray
    """The piece's, on the host."""


class SampleFiller:
    """Fills the sample's spans in turn. Rows beyond the last are lost, and the room that is left weighs nothing."""

    def __init__(self, source: TrainingRows, sample: TrainingRows) -> None:
        self._source, self._sample, self._device = source, sample, sample.device
        self._span, self._filled = -1, 0
        self._arrays: dict[str, Buffer] = {}
        self._placed: list[_Placed] = []
        self._next_span()

    def add(self, source_span: int, pieces: Iterable[Drawn]) -> None:
        fields = [np.concatenate(field, axis=-1) for field in zip(*pieces, strict=True)]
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
            copied.copy(self._source.bins, ranges, {span: [placed.piece for placed in own]})

    def copy_from(self, held: HeldSpan, copied: CopiedBins, ranges: BitRanges) -> None:
        """Takes the bins from the source span that was added last."""
        for span, piece, rows in self._placed:
            pieces = []
            for index, stretch in enumerate(held.stretches):
                start, stop = np.searchsorted(rows, (stretch.start, stretch.stop)).tolist()
                if start < stop:
                    within = self._device.put(rows[start:stop] - np.int32(stretch.start))
                    pieces.append(RowPiece(index, within, piece.first_target_row + start))
            copied.copy(held, ranges, {span: pieces})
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
        piece = RowPiece(source_span, device.put(rows), self._filled)
        for name in ("scores", "labels"):
            self._copy_lines(name, piece)
        self._placed.append(_Placed(self._span, piece, rows))
        self._filled += len(numbers)

    def _copy_lines(self, name: str, piece: RowPiece) -> None:
        """A line of float64 is copied as a strip of two words."""
        device, source, target = self._device, self._source.state[name].load(piece.span), self._arrays[name]
        words = (GROUP_BITS * np.arange(len(target))[:, None] + [0, 32]).reshape(-1)
        widths = np.full(len(target), 8)
        moves = moves_of(device, BitRanges(words, words, np.full(len(words), 32)), widths, widths)
        sources, targets = (device.put(np.array([device.address(line) for line in side])) for side in (source, target))
        device.kernels.copy_bits(sources, piece.rows, moves, targets, piece.first_target_row)
