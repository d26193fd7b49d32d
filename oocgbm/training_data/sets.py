"""The data of a run: its training and validation sets, and its folds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from oocgbm.errors import InputError
from oocgbm.selection import RowSelection
from oocgbm.training_data.queries import Queries
from oocgbm.training_data.targets import Renumbering, Targets
from oocgbm_storage import Store

RANKING_METRICS = ("ndcg", "map")


class Fold(NamedTuple):
    """The rows that one model of a cross-validation trains on, and those that it is evaluated on."""

    train: RowSelection
    held_out: RowSelection


class LabelledRows(NamedTuple):
    """The training set or one validation set: its store, its rows there, and their labels, weights and queries."""

    store: Store
    targets: Targets
    rows: RowSelection
    queries: Queries | None = None
    """The ranking queries, if the objective or a metric needs them."""
    renumbering: Renumbering | None = None
    """The map from the Dataset's labels to the class numbers in `targets`, or None if they are the same."""


@dataclass(frozen=True)
class TrainingData:
    """Everything that training reads of the user's Datasets. Later changes to a Dataset do not show here."""

    sets: Sequence[LabelledRows]
    """The training data, and then the validation sets."""
    folds: Sequence[Fold] = ()
    ignored_features: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """The features that `ignore_column` leaves out, though the store has their bins."""
    label_index: int = 0
    label_classes: Sequence[str] = ()

    @property
    def store(self) -> Store:
        return self.sets[0].store

    def selections(self, number: int) -> list[RowSelection]:
        """Return `[sets[number].rows]`; for set 0 under `cv`, each fold's training rows, then the held-out ones."""
        if number or not self.folds:
            return [self.sets[number].rows]
        return [*(fold.train for fold in self.folds), *(fold.held_out for fold in self.folds)]


def missing_queries(name: str, need: str) -> InputError:
    return InputError(f"{need} needs queries, and {name} has none: give group_column=, a .query file or group=")
