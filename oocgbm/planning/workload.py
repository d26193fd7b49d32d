"""Describes a run to the planner: which rows of which stores it reads, and its models' sizes. No labels are needed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm.runtime.team import Share
from oocgbm.selection import RowSelection
from oocgbm.streaming.chunks import chunks_by_block
from oocgbm.streaming.places import Places
from oocgbm.streaming.plan import TableShape
from oocgbm.trees.constraints import Constraints
from oocgbm.trees.settings import TreeSettings
from oocgbm_storage import FeatureTable, Store

# A few unusable features are kept with the rest, so that runs which leave out different ones can share a cache.
_MOST_UNUSED_SHARE = 1 / 32


class Table(NamedTuple):
    """The part of a store that a run, or one of its workers, reads."""

    store: Store
    selections: Sequence[RowSelection]
    """The rows that the run uses, for each model or for all. Blocks that hold none of them are never read."""
    rows: range | None = None
    """This worker's rows, in whole blocks, or None for all. If the range is empty, the plan still has one block."""
    features: range | None = None
    """The range of features that this worker owns, or None for all."""
    is_cached: bool = True
    is_validated: bool = False
    """Whether this is a validation set, whose labels and any weights are kept beside its scores."""
    is_weighted: bool = False

    @classmethod
    def to_validate(cls, store: Store, rows: RowSelection, is_weighted: bool) -> Self:
        return cls(store, [rows], is_validated=True, is_weighted=is_weighted)

    def used_blocks(self) -> np.ndarray:
        return np.logical_or.reduce([selection.live_blocks(self.store.block_starts) for selection in self.selections])

    def has_rows_besides(self, counts: Sequence[int]) -> bool:
        """Return whether the used blocks have more rows than one of `counts`, so that rows must be selected."""
        return bool(min(counts) < np.diff(self.store.block_starts)[self.used_blocks()].sum())

    def shape(self, usable: np.ndarray, state_bytes: dict[str, int]) -> TableShape:
        """Return the table's sizes in a run whose trees may split on the `usable` features."""
        store, live = self.store, self.used_blocks()
        if self.rows is not None:
            own = live & (store.block_starts[:-1] >= self.rows.start) & (store.block_starts[:-1] < self.rows.stop)
            live = own if own.any() else np.arange(len(live)) == live.argmax()
        features, blocks = scanned_features(store.features, usable), np.flatnonzero(live).tolist()
        if self.features is not None:
            features = features[(features >= self.features.start) & (features < self.features.stop)]
        places = Places.of(store.features, features)
        (dense_bytes, dense), (entry_bytes, sparse) = (
            _count(store, blocks, own) for own in (places.features, places.sparse)
        )
        largest = max(int(store.chunk_sizes(block).max()) for block in blocks)
        sizes = (dense_bytes, entry_bytes, dense + sparse, largest)
        return TableShape(store.block_starts, live, places, state_bytes, False, *sizes, is_cached=self.is_cached)


def features_at_hand(features: FeatureTable, usable: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Return the `usable` features, and the dense ones of those `used` that only `feature_pre_filter` leaves out.

    Runs that differ in `min_data_in_leaf` then pack the same pages, and so can share a cache.
    """
    is_kept = np.zeros(len(features), bool)
    is_kept[used] = ~features.is_sparse[used] & (features.num_bins[used] > 1)
    is_kept[usable] = True
    return np.flatnonzero(is_kept)


def scanned_features(features: FeatureTable, usable: np.ndarray) -> np.ndarray:
    """Return the features that a run lays out in pages and histograms: the `usable` ones, and at least one."""
    is_scanned, is_dense = np.zeros(len(features), bool), ~features.is_sparse
    is_scanned[usable if len(usable) else 0] = True
    if features.bits[is_dense & ~is_scanned].sum() <= _MOST_UNUSED_SHARE * features.bits[is_dense].sum():
        is_scanned |= is_dense
    return np.flatnonzero(is_scanned)


def _count(store: Store, blocks: list[int], features: np.ndarray) -> tuple[int, int]:
    """Return the bytes and the number of the chunks that hold `features` in `blocks`."""
    counts = [(own.nbytes, len(own.ids)) for own in chunks_by_block(store, blocks if len(features) else [], features)]
    return sum(size for size, _ in counts), sum(count for _, count in counts)


@dataclass(frozen=True)
class ModeChoice:
    """The parameters that choose a run's mode and how workers share the store. Each field has its parameter's name."""

    look_ahead: bool | None
    working_set_features: float | Literal["auto"] | None
    working_set_rows: float | Literal["auto"] | None
    tree_learner: str
    working_set_keep: str
    """The numbers of features, as `numbered_constraints` gives them."""

    @classmethod
    def from_params(cls, params: Params) -> Self:
        return params.narrowed(cls)

    @property
    def has_working_set(self) -> bool:
        return bool(self.working_set_features or self.working_set_rows)

    def check_for_workers(self) -> None:
        # Refreshing a working set of rows needs all of a row's features on one worker.
        if self.working_set_rows and self.tree_learner == "feature":
            raise ParameterError("working_set_rows needs workers that own rows: leave tree_learner=feature out")


class ModelShape(NamedTuple):
    """The size of one model, for the planner: its number of training rows, its trees a round, and their settings."""

    rows: int
    trees: int
    settings: TreeSettings


@dataclass(frozen=True)
class Workload:
    """Everything that decides a run's memory and time: the tables that it reads, its models and its mode."""

    tables: Sequence[Table]
    """The training data, and then the validation sets."""
    usable_features: np.ndarray
    """The features that the run may need; see `features_at_hand`."""
    models: Sequence[ModelShape]
    label_lines: int
    """The number of labels that a row has: 1, or one for each model."""
    is_weighted: bool
    constraints: Constraints
    choice: ModeChoice
    rounds: int
    sorts_scores: bool = False
    """Whether a metric, such as AUC, sorts the scores."""
    may_narrow: bool = True
    """Whether trees may scan only the features that `feature_fraction` draws for them."""
    ranks: int = 0
    """In survival, the distinct times of the events of all the tables."""
    has_positions: bool = False
    """Whether the training rows keep their positions, for lambdarank."""

    @classmethod
    def from_params(
        cls,
        params: Params,
        tables: Sequence[Table],
        usable: np.ndarray,
        is_weighted: bool = False,
        sorts_scores: bool = False,
    ) -> Self:
        """Return the workload of a run that trains one model on the first table."""
        store, (rows,) = tables[0][:2]
        model = ModelShape(rows.count, params.num_class, TreeSettings.from_params(params, store.rows))
        constraints, choice = Constraints.from_params(params, store.features), ModeChoice.from_params(params)
        job = (constraints, choice, params.num_iterations, sorts_scores)
        has_positions = params.objective == "lambdarank" and "position" in store.columns
        return cls(tables, usable, [model], 1, is_weighted, *job, has_positions=has_positions)

    @property
    def store(self) -> Store:
        return self.tables[0].store

    @property
    def kept_features(self) -> np.ndarray:
        """The features that are always in a working set: those of `working_set_keep`, and of forced splits."""
        listed = np.array(self.choice.working_set_keep.split(",") if self.choice.working_set_keep else [], np.int64)
        return np.union1d(listed, self.constraints.forced_features)

    @property
    def held_out(self) -> Sequence[RowSelection]:
        """Under `cv`, the rows on which each model is evaluated; see `TrainingData.selections`."""
        return self.tables[0].selections[len(self.models) :]

    @property
    def trees(self) -> int:
        """The number of trees in a round, over all models."""
        return sum(model.trees for model in self.models)

    @property
    def settings(self) -> TreeSettings:
        """The settings of the model with the largest trees, for which every buffer is sized."""
        return max((model.settings for model in self.models), key=lambda settings: settings.leaves)

    def of_share(self, share: Share, has_earlier_trees: bool = False) -> Self:
        """Return one worker's part of the workload.

        A worker that owns only some features cannot score rows with finished trees. So if the run `has_earlier_trees`
        to add to the scores, it gets one more table: its share of the training rows, with all the features.
        """
        if share.rows is None:
            return self
        own = [table._replace(rows=rows) for table, rows in zip(self.tables, share.rows, strict=True)]
        if share.features is None:
            return replace(self, tables=own)
        scored = [own[0]._replace(is_cached=False)] if has_earlier_trees else []
        return replace(self, tables=[self.tables[0]._replace(features=share.features), *own[1:], *scored])
