"""Describes a run to the planner: which rows of which stores it reads, and its models' sizes. No labels are needed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np

from oocgbm.params import Params
from oocgbm.runtime.team import Share
from oocgbm.selection import RowSelection
from oocgbm.streaming.plan import TableShape
from oocgbm.streaming.reader import stored_size
from oocgbm.trees.node_rules import Constraints
from oocgbm.trees.settings import TreeSettings
from oocgbm_storage import Store


class Table(NamedTuple):
    """The part of a store that a run, or one of its workers, reads."""

    store: Store
    selections: Sequence[RowSelection]
    """The rows that the run uses. Blocks that hold none of them are never read."""
    rows: range | None = None
    """This worker's rows, in whole blocks, or None for all. If the range is empty, the plan still has one block."""
    groups: range | None = None
    """The groups of features that this worker owns, or None for all."""
    is_cached: bool = True

    def used_blocks(self) -> np.ndarray:
        return np.logical_or.reduce([selection.live_blocks(self.store.block_starts) for selection in self.selections])

    def shape(self, state_bytes: dict[str, int]) -> TableShape:
        store, live = self.store, self.used_blocks()
        if self.rows is not None:
            own = live & (store.block_starts[:-1] >= self.rows.start) & (store.block_starts[:-1] < self.rows.stop)
            live = own if own.any() else np.arange(len(live)) == live.argmax()
        groups = self.groups or range(len(store.features.group_widths))
        widths = store.features.group_widths[groups.start : groups.stop]
        shape = TableShape(store.block_starts, live, widths, store.tile_groups, state_bytes, grows_trees=False)
        stored = stored_size(store, live, groups)
        return replace(shape, first_group=groups.start, is_cached=self.is_cached, stored_bytes=stored)


@dataclass(frozen=True)
class ModeChoice:
    """The parameters that choose a run's mode and how workers share the store. Each field has its parameter's name."""

    look_ahead: bool | None
    working_set_features: float | Literal["auto"] | None
    working_set_rows: float | Literal["auto"] | None
    tree_learner: str

    @classmethod
    def from_params(cls, params: Params) -> Self:
        return params.narrowed(cls)

    @property
    def has_working_set(self) -> bool:
        return bool(self.working_set_features or self.working_set_rows)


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
    models: Sequence[ModelShape]
    label_lines: int
    """The number of labels that a row has: 1, or one for each model."""
    is_weighted: bool
    constraints: Constraints
    choice: ModeChoice
    rounds: int

    @classmethod
    def from_params(cls, params: Params, tables: Sequence[Table], is_weighted: bool = False) -> Self:
        """Return the workload of a run that trains one model on the first table."""
        store, (rows,) = tables[0][:2]
        model = ModelShape(rows.count, params.num_class, TreeSettings.from_params(params, store.rows))
        constraints, choice = Constraints.from_params(params, store.features), ModeChoice.from_params(params)
        return cls(tables, [model], 1, is_weighted, constraints, choice, params.num_iterations)

    @property
    def store(self) -> Store:
        return self.tables[0].store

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
        if share.groups is None:
            return replace(self, tables=own)
        scored = [own[0]._replace(is_cached=False)] if has_earlier_trees else []
        return replace(self, tables=[self.tables[0]._replace(groups=share.groups), *own[1:], *scored])
