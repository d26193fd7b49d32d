"""The rows of a training or validation set during a run, and what boosting keeps for each of them."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from oocgbm.runtime import progress
from oocgbm.scan.finished_trees import FinishedTrees, features_of
from oocgbm.scan.remaining import Remaining
from oocgbm.scan.routing import RouteStep
from oocgbm.streaming.bins import Bins
from oocgbm.streaming.gathered_bins import GatheredBins, GatheredSpan
from oocgbm.streaming.plan import TablePlan
from oocgbm.streaming.row_state import Memory, RowArray
from oocgbm.training_data.targets import ColumnReader, RangeValues, cut_rows
from oocgbm_kernels import host_memory
from oocgbm_kernels.records import Buffer
from oocgbm_storage import FeatureTable

_STATE_TYPES = {
    "scores": np.dtype(np.float64),
    "gradients": np.dtype((np.float32, 2)),
    "quantised gradients": np.dtype((np.float32, 2)),
    "nodes": np.dtype(np.int32),
    "labels": np.dtype(np.float64),
    "weights": np.dtype(np.float64),
    "positions": np.dtype(np.int32),
    "selected": np.dtype(np.uint8),
    "row numbers": np.dtype(np.int64),
}
# These arrays have lines for the models. Any other array with several lines has one for each tree.
_OF_MODELS = ("labels", "weights", "selected")


def state_bytes(**lines: int) -> dict[str, int]:
    """Return the bytes per row of each row-state array, given its number of lines, as in `scores=3`. 0 omits it."""
    counts = {name.replace("_", " "): count for name, count in lines.items()}
    return {name: count * _STATE_TYPES[name].itemsize for name, count in counts.items() if count}


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


class ScoredRows:
    """A table's rows with their bins and their *row state*: arrays such as "scores", with a line for each tree."""

    def __init__(self, plan: TablePlan, memory: Memory, features: FeatureTable, bins: Bins) -> None:
        self.plan, self.device, self.features, self.bins = plan, memory.device, features, bins
        self.spans = range(len(plan.spans))
        """The spans in use. A working set of rows may fill only its first spans."""
        self.lines = {name: size // _STATE_TYPES[name].itemsize for name, size in plan.shape.state_bytes.items()}
        self.state = {
            name: RowArray(name, count, _STATE_TYPES[name], plan, memory) for name, count in self.lines.items()
        }
        self.trees = range(self.lines["scores"])
        self.unweighted: set[int] = set()
        """The models that have no weights, though they have a line of "weights" because others do."""
        self._memory, self._staging = memory, np.empty(0, np.uint8)

    def keep_models(self, remaining: Remaining) -> None:
        """Forget the row state of all but the `remaining` models, which are then numbered from 0."""
        for name, array in self.state.items():
            if self.lines[name] > 1:
                lines = remaining.lines(self.lines[name]) if name in _OF_MODELS else remaining.trees
                array.keep(lines)
                self.lines[name] = len(lines)
        self.trees, self.unweighted = range(len(remaining.trees)), remaining.renumbered(self.unweighted)

    def fill(self, name: str, columns: Sequence[ColumnReader]) -> None:
        """Fill the row state's array `name`, such as "labels", reading line i from `columns[i]`."""
        for span, rows in enumerate(self.plan.spans):
            for line, column in zip(self.state[name].blank(span), columns, strict=True):
                for part in cut_rows(rows):
                    values = np.ascontiguousarray(column(part.start, part.stop), _STATE_TYPES[name])
                    self.device.upload(line[part.start - rows.start : part.stop - rows.start], values)
            self.state[name].save(span)

    def line(self, name: str, span: int, model: int) -> Buffer | None:
        """Return `model`'s line of the row-state array `name` in one span, or None if the run has no such array."""
        if name not in self.state or (name == "weights" and model in self.unweighted):
            return None
        line = model % self.lines[name]
        return self.state[name].load(span, range(line, line + 1))[0]

    def on_host(
        self, name: str, lines: range, spans: Sequence[int] | None = None
    ) -> Iterator[tuple[int, range, np.ndarray]]:
        """Download `lines` of the row state's array `name`, which must have 8 bytes a value, in row ranges.

        It yields (span, row range, values as [lines, rows]). Each download overwrites the values of the one before.
        """
        step, dtype = max(self._memory.transfer_bytes // (8 * len(lines)), 1), _STATE_TYPES[name]
        size = 8 * len(lines) * min(step, max(self.plan.span_rows))
        if len(self._staging) < size:
            self._staging = host_memory.allocate_pinned(self.device, size, is_staging=True)
        for span in self.spans if spans is None else spans:
            rows, values = self.plan.spans[span], self.state[name].load(span, lines)
            for part in cut_rows(rows, step):
                staged = (
                    self._staging[: 8 * len(lines) * len(part)].view(dtype.base).reshape(len(lines), -1, *dtype.shape)
                )
                for target, line in zip(staged, values, strict=True):
                    self.device.download(target, line[part.start - rows.start : part.stop - rows.start])
                self.device.synchronize()
                yield span, part, staged

    def scores_of(self, trees: range, own: range) -> RangeValues:
        """Yield (row range, scores as [trees, rows]) for the rows in `own`. `trees` picks the lines of scores."""
        spans = [span for span in self.spans if overlap(self.plan.spans[span], own)]
        for _, part, scores in self.on_host("scores", trees, spans):
            if rows := overlap(part, own):
                yield rows, scores[:, rows.start - part.start : rows.stop - part.start]

    def set_lines(self, name: str, lines: range, parts: RangeValues) -> None:
        """Write `parts`, each (row range, values), to `lines` of the row-state array `name`. Row order is fastest."""
        array, loaded = self.state[name], None
        for rows, values in parts:
            for span, span_rows in enumerate(self.plan.spans):
                if not (shared := overlap(span_rows, rows)):
                    continue
                if span != loaded:
                    if loaded is not None:
                        array.save(loaded, lines)
                    loaded, targets = span, array.edit(span, lines)
                for line, own in zip(targets, values, strict=True):
                    target = line[shared.start - span_rows.start : shared.stop - span_rows.start]
                    self.device.upload(target, np.ascontiguousarray(own[shared.start - rows.start :][: len(shared)]))
        if loaded is not None:
            array.save(loaded, lines)

    def add_trees(self, trees: Sequence[FinishedTrees]) -> None:
        """Add finished trees to the scores. Only the features that they use are read, and dense ones only once."""
        # Sparse features are unpacked to walk a tree. Those of a whole model could take far more room than the store.
        for some in [[one] for one in trees] if len(self.bins.places.sparse) else filter(None, [trees]):
            for _ in self.adding_trees(some, self.gather(features_of(some))):
                pass

    def verify(self) -> None:
        for array in self.state.values():
            array.verify()

    def gather(self, features: np.ndarray) -> GatheredBins:
        return GatheredBins(self.bins, features, self.features.bits, self._memory)

    def adding_trees(self, trees: Sequence[FinishedTrees], bins: GatheredBins) -> Iterator[tuple[int, GatheredSpan]]:
        """Add `trees` to the scores, span by span. After each, yield its index and its bins, loaded from `bins`."""
        layout = (self.features, bins.places, bins.groups)
        steps = [RouteStep(some.junctions, (1, len(some.values)), *layout) for some in trees]
        with contextlib.closing(bins.spans(self.plan.span_rows[: len(self.spans)])) as spans:
            for span, held in enumerate(spans):
                scores, sums = self.state["scores"].load(span), self.state["scores"].sums(span)
                for index, rows in enumerate(held.row_ranges):
                    page = held.page(index, held.groups)
                    for some, step in zip(trees, steps, strict=True):
                        progress.beat()
                        some.add_to(scores, sums, page, rows.start, step, self.device)
                self.state["scores"].save(span)
                yield span, held
