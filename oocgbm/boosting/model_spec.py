"""What a run trains: a list of models that share one store, and so share each scan of it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from oocgbm.boosting.dropout import Dropout
from oocgbm.boosting.strategies import Strategy
from oocgbm.metrics.evaluate import SORTING_METRICS
from oocgbm.metrics.settings import MetricSettings
from oocgbm.model import Tree
from oocgbm.objectives.baseline import Baseline
from oocgbm.objectives.objective import Objective
from oocgbm.planning.workload import ModeChoice, ModelShape, Table, Workload, features_at_hand
from oocgbm.scan.remaining import tree_ranges
from oocgbm.selection import RowSelection
from oocgbm.training_data.sets import LabelledRows, TrainingData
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
    dropout: Dropout
    usable_features: np.ndarray
    sets: Sequence[LabelledRows]
    """The training data and the validation sets, with this model's labels, weights and rows."""
    rows: RowSelection
    """The rows of the store that the model trains on."""
    held_out: RowSelection | None
    baseline: Baseline
    initial_scores: list[float]
    """For each class, the score that the first tree starts from."""
    trees: range
    """The indices of this model's trees, one for each class, in the list of all models' trees of a round."""

    @property
    def targets(self) -> Targets:
        return self.sets[0].targets


@dataclass(frozen=True)
class RunSpec:
    """The validated description of a run's data and models, made before any memory is planned. Workers get a copy."""

    data: TrainingData
    """The stores and queries of all the models, with the labels and rows of the first."""
    models: Sequence[ModelSpec]
    constraints: Constraints
    choice: ModeChoice
    rounds: int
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
    def usable_features(self) -> np.ndarray:
        """The features that any of the models may split on."""
        distinct = {id(model.usable_features): model.usable_features for model in self.models}
        return functools.reduce(np.union1d, distinct.values())

    def with_models(self, models: Sequence[ModelSpec]) -> Self:
        """Return the run with `models` in place of its own. Their trees are numbered anew."""
        pairs = zip(models, tree_ranges(len(model.trees) for model in models), strict=True)
        return replace(self, models=[replace(model, trees=trees) for model, trees in pairs])

    def sharing_features(self, known: list[np.ndarray]) -> Self:
        """Return the run with an equal array of `known` as its models' usable features. A new one is added there."""
        own = self.usable_features
        if (usable := next((other for other in known if np.array_equal(other, own)), None)) is None:
            known.append(usable := own)
        return replace(self, models=[replace(model, usable_features=usable) for model in self.models])

    def targets(self, number: int = 0) -> list[Targets]:
        """Return each model's labels and weights in data set `number`, or just one entry if they all share theirs."""
        targets = [model.sets[number].targets for model in self.models]
        return targets[:1] if all(own is targets[0] for own in targets) else targets

    def selections(self, number: int = 0) -> list[RowSelection]:
        """Return the rows that go with `targets(number)`. For set 0 they are each model's, and then any held out."""
        if number:
            return [model.sets[number].rows for model in self.models[: len(self.targets(number))]]
        held_out = [model.held_out for model in self.models if model.held_out is not None]
        return [*(model.rows for model in self.models), *held_out]

    def workload(self) -> Workload:
        numbers = range(len(self.data.sets))
        is_weighted = [any(targets.weights for targets in self.targets(number)) for number in numbers]
        tables = [Table(self.data.store, self.selections())] + [
            Table(self.data.sets[number].store, self.selections(number), is_validated=True, is_weighted=weighted)
            for number, weighted in zip(numbers[1:], is_weighted[1:], strict=True)
        ]
        shapes = [ModelShape(model.rows.count, len(model.trees), model.settings) for model in self.models]
        features = self.data.store.features
        used = np.delete(np.arange(len(features)), np.asarray(self.data.ignored_features, np.int64))
        at_hand = features_at_hand(
            features, self.usable_features, self.usable_features if self.refitted_trees else used
        )
        sorts_scores = any(metric in SORTING_METRICS for model in self.models for metric in model.metrics.names)
        run = (len(self.targets()), is_weighted[0], self.constraints, self.choice, self.rounds, sorts_scores)
        ranks = max(sum(own.targets.ranks for own in model.sets) for model in self.models)
        has_positions = self.models[0].targets.positions is not None
        return Workload(tables, at_hand, shapes, *run, ranks=ranks, has_positions=has_positions)

    def new_strategies(self) -> list[Strategy]:
        """Return a new `Strategy` for each model, in its state before the run's first round."""
        strategies = []
        for model in self.models:
            draws = model.settings.sampling.is_random or self.choice.has_working_set
            is_empty, is_random = not self.input_trees, draws and len(model.usable_features) > 0
            constants = list(model.baseline.averages), model.initial_scores
            strategies.append(model.strategy(*constants, is_empty, is_random, model.dropout))
        return strategies
