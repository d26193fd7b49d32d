"""What a run trains: a list of models that share one store, and so share each scan of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oocgbm.boosting.dropout import Dropout
from oocgbm.boosting.strategies import Strategy
from oocgbm.metrics.evaluate import SORTING_METRICS
from oocgbm.metrics.settings import MetricSettings
from oocgbm.model import Tree
from oocgbm.objectives.baseline import Baseline
from oocgbm.objectives.objective import Objective
from oocgbm.planning.workload import ModeChoice, ModelShape, Table, Workload, features_at_hand
from oocgbm.selection import RowSelection
from oocgbm.training_data.sets import TrainingData
from oocgbm.training_data.targets import Targets
from oocgbm.trees.constraints import Constraints
from oocgbm.trees.settings import TreeSettings


@dataclass(frozen=True)
class ModelSpec:
    """Describes one model to train: its objective, settings and rows. `train` has one, and `cv` one for each fold."""

    objective: Objective
    metrics: MetricSettings
    settings: TreeSettings
    """The settings that the run starts with, and that its memory is planned for."""
    strategy: type[Strategy]
    targets: Targets
    rows: RowSelection
    """The rows of the store that the model trains on."""
    held_out: RowSelection | None
    baseline: Baseline
    initial_scores: list[float]
    """For each class, the score that the first tree starts from."""
    trees: range
    """The indices of this model's trees, one for each class, in the list of all models' trees of a round."""


@dataclass(frozen=True)
class RunSpec:
    """The validated description of a run's data and models, made before any memory is planned. Workers get a copy."""

    data: TrainingData
    models: Sequence[ModelSpec]
    usable_features: np.ndarray
    constraints: Constraints
    choice: ModeChoice
    rounds: int
    dropout: Dropout
    input_trees: Sequence[Tree] = ()
    """The trees of `input_model`, which every model continues."""
    refitted_trees: Sequence[Tree] = ()
    """Under `task=refit`, the trees of `input_model`. Each round gives the next of them new leaf values."""
    refit_decay_rate: float = 1.0

    @property
    def input_rounds(self) -> int:
        return len(self.input_trees) // len(self.models[0].trees)

    @property
    def drops_trees(self) -> bool:
        return self.models[0].strategy.drops_trees

    @property
    def targets(self) -> list[Targets]:
        """Each model's training labels and weights. If all the models share theirs, the list has just one entry."""
        targets = [model.targets for model in self.models]
        return targets[:1] if all(own is targets[0] for own in targets) else targets

    def workload(self) -> Workload:
        tables = [Table(self.data.store, self.data.selections(0))] + [
            Table.to_validate(rows.store, rows.rows, bool(rows.targets.weights)) for rows in self.data.sets[1:]
        ]
        shapes = [ModelShape(model.rows.count, len(model.trees), model.settings) for model in self.models]
        is_weighted = any(targets.weights for targets in self.targets)
        labels = len(self.targets), is_weighted
        features = self.data.store.features
        used = np.delete(np.arange(len(features)), np.asarray(self.data.ignored_features, np.int64))
        at_hand = features_at_hand(
            features, self.usable_features, self.usable_features if self.refitted_trees else used
        )
        sorts_scores = any(metric in SORTING_METRICS for model in self.models for metric in model.metrics.names)
        run = (*labels, self.constraints, self.choice, self.rounds, sorts_scores)
        ranks, has_positions = sum(own.targets.ranks for own in self.data.sets), self.targets[0].positions is not None
        return Workload(tables, at_hand, shapes, *run, ranks=ranks, has_positions=has_positions)

    def new_strategies(self) -> list[Strategy]:
        """Return a new `Strategy` for each model, in its state before the run's first round."""
        strategies = []
        for model in self.models:
            draws = model.settings.sampling.is_random or self.choice.has_working_set
            is_empty, is_random = not self.input_trees, draws and len(self.usable_features) > 0
            constants = list(model.baseline.averages), model.initial_scores
            strategies.append(model.strategy(*constants, is_empty, is_random, self.dropout))
        return strategies
