"""The data of a run: its training and validation sets, and its folds."""

from collections.abc import Sequence
from typing import NamedTuple

from oocgbm.errors import InputError
from oocgbm.selection import RowSelection
from oocgbm.training_data.queries import Queries
from oocgbm.training_data.targets import Targets
from oocgbm_storage import Store

RANKING_METRICS = ("ndcg", "map")


class Fold(NamedTuple):
    train: RowSelection
    held_out: RowSelection


class LabelledRows(NamedTuple):
    store: Store
    targets: Targets
    selections: Sequence[RowSelection]
    """For the training data, each fold's training rows; for a validation set, its rows."""
    queries: Queries | None = None
    """Only where the objective or a metric needs them."""


def missing_queries(name: str, need: str) -> InputError:
    return InputError(f"{need} needs queries, and {name} has none: give group_column=, a .query file or group=")
