"""Draws the working set of rows: a minimal-variance sample of each model's rows, all kept in one table.

A row's chance follows the size of its gradients, with a uniform share so that no weight gets too large, and it
weighs the inverse of its chance. The draw is a hash of the seed, the round and the row's number.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from oocgbm.modes.sample_table import Drawn, SampleFiller
from oocgbm.scan.row_tables import TrainingRows
from oocgbm.selection import RowSelection
from oocgbm.streaming.copied_bins import BitRanges, CopiedBins
from oocgbm.streaming.gathered_bins import GatheredSpan
from oocgbm.training_data.targets import Targets
from oocgbm.trees.fixed_point import choose_scales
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


class WorkingRows:
    def __init__(
        self,
        source: TrainingRows,
        sample: TrainingRows,
        targets: Sequence[Targets],
        selections: Sequence[RowSelection],
        sizes: Sequence[int],
        threads: int,
    ) -> None:
        """`selections` and `sizes` have an entry for each model. `targets` has one for each, or one for all."""
        self._source, self._sample, self._targets, self._threads = source, sample, targets, threads
        self._selections, self._sizes = selections, sizes
        self.state: dict[str, Any] = {}
        """What decides the sample beside the scores, as plain JSON. It is replaced, never changed."""

    def draw(self, round_index: int, key: int, copied: CopiedBins, ranges: BitRanges) -> None:
        """Draws on the source's current gradients, and copies these bits of the drawn rows."""
        self.state = {"round": round_index, "key": key, "rules": self._rules()}
        filler = SampleFiller(self._source, self._sample)
        for span in self._source.spans:
            filler.add(span, self._draw_span(span))
            filler.copy_full_spans(copied, ranges)
        filler.finish()
        filler.copy_full_spans(copied, ranges)

    def draw_again(
        self, state: dict[str, Any], spans: Iterable[tuple[int, GatheredSpan]], copied: CopiedBins, ranges: BitRanges
    ) -> None:
        """Repeats an earlier draw. `spans` gives each with the scores that it had then, and with its bins."""
        source, self.state = self._source, state
        filler = SampleFiller(source, self._sample)
        for span, held in spans:
            source.compute_gradients(span, source.state["scores"].load(span))
            source.state["gradients"].save(span)
            filler.add(span, self._draw_span(span))
            filler.copy_from(held, copied, ranges)
        filler.finish()

    def _rules(self) -> list[tuple[float, float]]:
        """For each model, a row's least chance and what a unit of gradient adds to it."""
        scales = [tree.gradient.leaf for tree in choose_scales(self._source.exponent_counts)]
        totals = [0] * len(scales)
        for _, rows, gradients in self._source.on_host("gradients", self._source.trees):
            for tree, (line, scale) in enumerate(zip(gradients, scales, strict=True)):
                totals[tree] += sum(run_ranges(self._threads, len(rows), 1, partial(_sum_sizes, line, scale)))
        totals = self._source.share.with_other_rows.add(np.array(totals)).tolist()
        rules = []
        for model, (selection, size) in enumerate(zip(self._selections, self._sizes, strict=True)):
            total = sum(totals[tree] / scales[tree] for tree in self._source.trees_of(model))
            share = size / selection.count
            is_uniform = total == 0 or share >= 1
            rules.append((share, 0.0) if is_uniform else (_UNIFORM_SHARE * share, (1 - _UNIFORM_SHARE) * size / total))
        return rules

    def _draw_span(self, span: int) -> Iterator[Drawn]:
        key, rules = self.state["key"], [(float(least), float(slope)) for least, slope in self.state["rules"]]
        for _, rows, gradients in self._source.on_host("gradients", self._source.trees, [span]):
            by_model = []
            for model, (rule, selection) in enumerate(zip(rules, self._selections, strict=True)):
                trees = self._source.trees_of(model)
                own = gradients[trees.start : trees.stop]
                parts = run_ranges(self._threads, len(rows), 1, partial(_draw, own, rule, np.uint64(key), rows.start))
                drawn, chances = map(np.concatenate, zip(*parts, strict=True))
                is_selected = selection.mask(rows.start, rows.stop)[drawn]
                by_model.append((drawn[is_selected], chances[is_selected]))
            chosen = reduce(np.union1d, (drawn for drawn, _ in by_model))
            if len(chosen) == 0:
                continue
            weights = np.zeros((len(rules), len(chosen)))
            for line, (drawn, chances) in zip(weights, by_model, strict=True):
                line[np.searchsorted(chosen, drawn) if len(rules) > 1 else ...] = 1 / chances
            selected = weights > 0
            for line, targets in zip(np.split(weights, len(self._targets)), self._targets, strict=True):
                if targets.weights:
                    line *= targets.weights(rows.start, rows.stop)[chosen]
            yield Drawn(rows.start + chosen, weights, selected)
