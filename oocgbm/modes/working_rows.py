"""Draws the working set of rows: a minimal-variance sample of each model's rows, all kept in one table.

A row's chance of being drawn grows with the size of its gradients, and a drawn row is weighted by 1 / chance. The
chance has a floor, so that no weight gets too large. The draw is a hash of the seed, the round and the row's number.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from oocgbm.scan.remaining import Remaining
from oocgbm.scan.training_rows import TrainingRows
from oocgbm.selection import RowSelection
from oocgbm.streaming.bins import Pages
from oocgbm.streaming.copied_bins import BitRanges, CopiedBins, RowCopy, copy_row_values
from oocgbm.streaming.copied_entries import CopiedRows
from oocgbm.streaming.gathered_bins import GatheredSpan
from oocgbm.training_data.targets import Targets
from oocgbm.trees.fixed_point import choose_scales
from oocgbm_kernels.cpu.partition import hash_row
from oocgbm_kernels.cpu.threads import compiled, run_ranges
from oocgbm_kernels.records import Buffer

_UNIFORM_SHARE = 0.1
_ARRAYS = ("row numbers", "weights", "selected", "scores", "labels")


def sample_capacity(sizes: Sequence[int], rows: int) -> int:
    """Return how many rows to allocate for samples whose expected sizes are `sizes`, out of a table of `rows`.

    Each sample gets a margin of six standard deviations. Drawn rows that still do not fit are left out.
    """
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
    """Return the rows drawn from [start, stop) and their chances, floor + slope * |gradient|, with both from `rule`."""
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
    """Rows that are in the sample of at least one model."""

    row_numbers: np.ndarray
    weights: np.ndarray
    """The rows' weights in training, as [models, rows], with 0 where a row is not in that model's sample."""
    selected: np.ndarray


class _Placed(NamedTuple):
    """Drawn rows whose row state is in the working set's table already, but whose bins are still to be copied."""

    target_span: int
    copy: RowCopy
    rows: np.ndarray
    """A host copy of `copy.rows`: the drawn rows' indices within the span that they come from."""


class _SampleFiller:
    """Fills the working set's table with drawn rows, span by span. Rows beyond its room are dropped; gaps weigh 0."""

    def __init__(self, source: TrainingRows, sample: TrainingRows) -> None:
        self._source, self._sample, self._device = source, sample, sample.device
        self._span, self._filled = -1, 0
        self._arrays: dict[str, Buffer] = {}
        self._placed: list[_Placed] = []
        self.all_rows: list[CopiedRows] = []
        """Where every drawn row has gone. It is recorded only if there are sparse features to copy."""
        self._next_span()

    def add(self, source_span: int, parts: Iterable[_Drawn]) -> None:
        fields = [np.concatenate(field, axis=-1) for field in zip(*parts, strict=True)]
        while fields and len(fields[0]) and self._arrays:
            room = self._sample.plan.span_rows[self._span] - self._filled
            self._place(source_span, _Drawn(*(field[..., :room] for field in fields)))
            fields = [field[..., room:] for field in fields]
            if self._filled == self._sample.plan.span_rows[self._span]:
                self._next_span()

    def finish(self) -> None:
        self._sample.spans = range(max(self._span + (self._filled > 0), 1))
        if self._arrays:
            self._next_span()

    def copy_full_spans(self, copied: CopiedBins, source: Pages, ranges: BitRanges) -> None:
        """Copy the bins of the sample's newly filled spans from `source` to `copied`. `ranges` says which bits."""
        full = [placed for placed in self._placed if placed.target_span < self._span]
        self._placed = self._placed[len(full) :]
        for span, own in itertools.groupby(full, lambda placed: placed.target_span):
            copied.copy(source, ranges, {span: [placed.copy for placed in own]})

    def copy_from(self, held: GatheredSpan, copied: CopiedBins, ranges: BitRanges) -> None:
        """Copy the newly added rows' bins from `held`, their loaded span, to `copied`. `ranges` says which bits."""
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

    def _place(self, source_span: int, drawn: _Drawn) -> None:
        device, (numbers, weights, selected) = self._device, drawn
        for name, lines in (("row numbers", [numbers]), ("weights", weights), ("selected", selected)):
            for target, values in zip(self._arrays[name], lines, strict=True):
                device.upload(target[self._filled : self._filled + len(numbers)], np.ascontiguousarray(values))
        rows = (numbers - self._source.plan.spans[source_span].start).astype(np.int32)
        copy = RowCopy(source_span, device.put(rows), self._filled)
        for name in ("scores", "labels"):
            copy_row_values(device, self._source.state[name].load(source_span), self._arrays[name], copy)
        self._placed.append(_Placed(self._span, copy, rows))
        if len(self._source.bins.places.sparse):
            self.all_rows.append(CopiedRows(source_span, rows, self._span, self._filled))
        self._filled += len(numbers)


class WorkingRows:
    """Draws the working set of rows from the `source` table, and keeps it in the smaller `sample` table."""

    def __init__(
        self,
        source: TrainingRows,
        sample: TrainingRows,
        targets: Sequence[Targets],
        selections: Sequence[RowSelection],
        sizes: Sequence[int],
        threads: int,
    ) -> None:
        """Model i draws about `sizes[i]` rows of `selections[i]`. `targets` has an entry for each, or one for all."""
        self._source, self._sample, self._targets, self._threads = source, sample, targets, threads
        self._selections, self._sizes = selections, sizes
        self.state: dict[str, Any] = {}
        """JSON for a checkpoint, never changed in place: the last draw's round, key, and chances (see `_rules`)."""

    def keep_models(self, remaining: Remaining) -> None:
        """Forget the other models. Rows that only they drew stay in the table until the next draw, with no weight."""
        self._targets = remaining.of(self._targets) if len(self._targets) > 1 else self._targets
        self._selections, self._sizes = remaining.of(self._selections), remaining.of(self._sizes)
        if self.state:
            self.state = self.state | {"rules": remaining.of(self.state["rules"])}

    def draw(self, round_index: int, key: int, copied: CopiedBins, source: Pages, ranges: BitRanges) -> None:
        """Draw rows by their gradients and the random `key`. Copy their `ranges` from `source` to `copied`."""
        self.state = {"round": round_index, "key": key, "rules": self._rules()}
        filler = _SampleFiller(self._source, self._sample)
        for span in self._source.spans:
            filler.add(span, self._draw_span(span))
            filler.copy_full_spans(copied, source, ranges)
        filler.finish()
        filler.copy_full_spans(copied, source, ranges)
        copied.entries.fill(self._source.bins, copied.places, filler.all_rows)

    def draw_again(
        self, state: dict[str, Any], spans: Iterable[tuple[int, GatheredSpan]], copied: CopiedBins, ranges: BitRanges
    ) -> None:
        """Repeat the `draw` saved in `state`. `spans` yields each span and its bins, once it has that draw's scores."""
        source, self.state = self._source, state
        filler = _SampleFiller(source, self._sample)
        for span, held in spans:
            source.compute_gradients(span, source.state["scores"].load(span))
            source.state["gradients"].save(span)
            filler.add(span, self._draw_span(span))
            filler.copy_from(held, copied, ranges)
        filler.finish()
        copied.entries.fill(source.bins, copied.places, filler.all_rows)

    def _rules(self) -> list[tuple[float, float]]:
        """Return (floor, slope) for each model: a row's chance of being drawn is floor + slope * |gradient|."""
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

    def _draw_span(self, span: int) -> Iterator[_Drawn]:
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
            yield _Drawn(rows.start + chosen, weights, selected)
