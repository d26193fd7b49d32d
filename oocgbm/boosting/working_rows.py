"""Draws the working set of rows: a minimal-variance sample of each fold's rows, all kept in one table.

A row's chance follows the size of its gradients, with a uniform share so that no weight gets too large, and it
weighs the inverse of its chance. The draw is a hash of the seed, the round and the row's number.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from oocgbm.boosting.fixed_point import choose_scales
from oocgbm.boosting.rows import TrainingRows
from oocgbm.boosting.targets import Targets
from oocgbm.selection import RowSelection
from oocgbm.streaming.bins import GROUP_BITS
from oocgbm.streaming.copied_bins import BitRanges, CopiedBins, RowPiece, moves_of
from oocgbm_kernels.cpu.partition import hash_row
from oocgbm_kernels.cpu.threads import compiled, run_ranges

_UNIFORM_SHARE = 0.1


def sample_capacity(sizes: Sequence[int], rows: int) -> int:
    """Six standard deviations above the expected size: a sample beyond that loses its last rows."""
    return min(rows, sum(size + 6 * math.isqrt(size) + 16 for size in sizes))


@compiled
def _sum_sizes(gradients: np.ndarray, scale: float, start: int, stop: int) -> int:
    total = 0
    for row in range(start, stop):
        total += int(abs(gradients[row, 0]) * scale)
    return total


@compiled
def _draw(
    gradients: np.ndarray, rule: tuple[float, float], key: np.uint64, first_row: int, start: int, stop: int
) -> tuple[np.ndarray, np.ndarray]:
    """The drawn rows among [start, stop), and their chances."""
    least_chance, chance_per_size = rule
    rows, chances = [], []
    for row in range(start, stop):
        size = 0.0
        for line in range(len(gradients)):
            size += abs(gradients[line, row, 0])
        chance = min(least_chance + chance_per_size * size, 1.0)
        if (hash_row(key, first_row + row) >> np.uint64(11)) * 2.0**-53 < chance:
            rows.append(row)
            chances.append(chance)
    return np.array(rows), np.array(chances)


class _Drawn(NamedTuple):
    span: int
    row_numbers: np.ndarray
    weights: np.ndarray
    """[folds, rows]; 0 where a row is not in that fold's sample."""
    selected: np.ndarray

    def part(self, rows: slice) -> "_Drawn":
        return _Drawn(self.span, self.row_numbers[rows], self.weights[:, rows], self.selected[:, rows])


class WorkingRows:
    def __init__(
        self,
        source: TrainingRows,
        sample: TrainingRows,
        targets: Targets,
        selections: Sequence[RowSelection],
        sizes: Sequence[int],
        threads: int,
    ) -> None:
        self._source, self._sample, self._targets, self._threads = source, sample, targets, threads
        self._selections, self._sizes = selections, sizes
        self._classes = source.objective.classes

    def redraw(self, key: int, copied: CopiedBins, ranges: BitRanges) -> None:
        """Draws on the source's current gradients, and copies these bits of the drawn rows."""
        drawn, rest = self._draws(key), None
        for span, room in enumerate(self._sample.plan.span_rows):
            pieces = []
            while room and (piece := rest or next(drawn, None)):
                pieces.append(piece.part(slice(room)))
                rest = piece.part(slice(room, None)) if len(piece.row_numbers) > room else None
                room -= len(pieces[-1].row_numbers)
            self._fill(span, pieces, copied, ranges)
        self._sample.advance()

    def _rules(self) -> list[tuple[float, float]]:
        """For each fold, a row's least chance and what a unit of gradient adds to it."""
        scales = [tree.gradient.leaf for tree in choose_scales(self._source.exponent_counts)]
        totals = [0] * len(scales)
        for _, rows, gradients in self._source.on_host("gradients", self._source.trees):
            for tree, (line, scale) in enumerate(zip(gradients, scales, strict=True)):
                totals[tree] += sum(run_ranges(self._threads, len(rows), 1, partial(_sum_sizes, line, scale)))
        rules = []
        for fold, (selection, size) in enumerate(zip(self._selections, self._sizes, strict=True)):
            total = sum(totals[tree] / scales[tree] for tree in range(fold * self._classes, (fold + 1) * self._classes))
            share = size / selection.count
            is_uniform = total == 0 or share >= 1
            rules.append((share, 0.0) if is_uniform else (_UNIFORM_SHARE * share, (1 - _UNIFORM_SHARE) * size / total))
        return rules

    def _draws(self, key: int) -> Iterator[_Drawn]:
        rules = self._rules()
        for span, rows, gradients in self._source.on_host("gradients", self._source.trees):
            by_fold = []
            for fold, (rule, selection) in enumerate(zip(rules, self._selections, strict=True)):
                own = gradients[fold * self._classes : (fold + 1) * self._classes]
                parts = run_ranges(self._threads, len(rows), 1, partial(_draw, own, rule, np.uint64(key), rows.start))
                drawn, chances = map(np.concatenate, zip(*parts, strict=True))
                is_selected = selection.mask(rows.start, rows.stop)[drawn]
                by_fold.append((drawn[is_selected], chances[is_selected]))
            chosen = reduce(np.union1d, (drawn for drawn, _ in by_fold))
            if len(chosen) == 0:
                continue
            weights = np.zeros((len(rules), len(chosen)))
            for line, (drawn, chances) in zip(weights, by_fold, strict=True):
                line[np.searchsorted(chosen, drawn) if len(rules) > 1 else ...] = 1 / chances
            selected = weights > 0
            if self._targets.weights:
                weights *= self._targets.weights(rows.start, rows.stop)[chosen]
            yield _Drawn(span, rows.start + chosen, weights, selected)

    def _fill(self, span: int, pieces: list[_Drawn], copied: CopiedBins, ranges: BitRanges) -> None:
        device, state = self._sample.device, self._sample.state
        arrays = {name: state[name].blank(span) for name in ("row numbers", "weights", "selected", "scores", "labels")}
        for array in arrays.values():
            device.clear(array)
        row_pieces, filled = [], 0
        for source_span in dict.fromkeys(piece.span for piece in pieces):
            _, *fields = zip(*(piece for piece in pieces if piece.span == source_span), strict=True)
            numbers, weights, selected = (np.concatenate(field, axis=-1) for field in fields)
            for name, lines in (("row numbers", [numbers]), ("weights", weights), ("selected", selected)):
                for target, values in zip(arrays[name], lines, strict=True):
                    device.upload(target[filled : filled + len(numbers)], np.ascontiguousarray(values))
            rows = device.put((numbers - self._source.plan.spans[source_span].start).astype(np.int32))
            row_pieces.append(RowPiece(source_span, rows, filled))
            for name in ("scores", "labels"):
                self._copy_lines(name, row_pieces[-1], arrays[name])
            filled += len(numbers)
        for name in arrays:
            state[name].save(span)
        copied.copy(self._source.bins, ranges, {span: row_pieces})

    def _copy_lines(self, name: str, piece: RowPiece, target: np.ndarray) -> None:
        """A line of float64 is copied as a strip of two words."""
        device, source = self._sample.device, self._source.state[name].load(piece.span)
        words = (GROUP_BITS * np.arange(len(target))[:, None] + [0, 32]).reshape(-1)
        widths = np.full(len(target), 8)
        moves = moves_of(device, BitRanges(words, words, np.full(len(words), 32)), widths, widths)
        sources, targets = (device.put(np.array([device.address(line) for line in side])) for side in (source, target))
        device.kernels.copy_bits(sources, piece.rows, moves, targets, piece.first_target_row)
