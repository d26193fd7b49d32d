"""What a run trains."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oocgbm.boosting.strategies import Learner
from oocgbm.model import Model, Tree
from oocgbm.model.column_record import ColumnRecord
from oocgbm.objectives.baseline import Baseline
from oocgbm.objectives.objective import Objective
from oocgbm.params import Params
from oocgbm.params.kinds import NO_LABEL
from oocgbm.params.recorded import COLUMN_NAMES, recorded_binning, recorded_lists
from oocgbm.planning.design import Table, WorkingSizes
from oocgbm.selection import RowSelection
from oocgbm.training_data.sets import LabelledRows
from oocgbm.training_data.targets import Renumbering
from oocgbm.trees.sampling import draws_at_random, usable_features
from oocgbm_storage import Store


@dataclasses.dataclass(frozen=True)
class Setup:
    params: Params
    sets: Sequence[LabelledRows]
    """The training data, and then the validation sets."""
    held_out: Sequence[RowSelection]
    """Of each fold; empty without cross-validation."""
    ignored: np.ndarray
    """The features that `ignore_column` leaves out."""
    label_index: int
    label_classes: Sequence[str]
    input_trees: list[Tree]
    baselines: Sequence[Baseline]
    """For each fold. The averages are zeros where the scores start from something else."""
    renumberings: Sequence[Renumbering | None] = ()
    """For each set, what made its labels from the Dataset's, if they differ."""

    @property
    def store(self) -> Store:
        return self.sets[0].store

    @property
    def objective(self) -> Objective:
        return Objective.from_params(self.params)

    @property
    def input_rounds(self) -> int:
        return len(self.input_trees) // self.params.num_class

    def tables(self) -> list[Table]:
        training = Table(self.store, [*self.sets[0].selections, *self.held_out])
        return [training, *(Table(rows.store, rows.selections) for rows in self.sets[1:])]

    def usable_features(self) -> np.ndarray:
        return np.setdiff1d(usable_features(self.params, self.store), self.ignored, assume_unique=True)

    def new_learners(self) -> list[Learner]:
        from_average, is_forest = self.params.boost_from_average, self.params.boosting == "rf"
        kind = (not self.input_trees, is_forest, draws_at_random(self.params) and len(self.usable_features()) > 0)
        return [
            Learner(scores, scores if from_average else [0.0] * len(scores), *kind) for scores, *_ in self.baselines
        ]

    def model_parameters(self, decided: Mapping[str, Any]) -> dict[str, str]:
        return self.params.updated(recorded_binning(self.store) | dict(decided)).for_model()

    def new_model(self, fold: int, sizes: WorkingSizes) -> Model:
        """Without trees."""
        decided = {"working_set_features": sizes.features, "working_set_rows": sizes.rows and sizes.rows[fold]}
        settings: dict[str, Any] = {name: size for name, size in decided.items() if size}
        if lists := recorded_lists(self.store):
            # The frame may have overruled the parameter, by which a reader tells whose the lists are.
            settings["categorical_feature"] = np.flatnonzero(self.store.features.categorical).tolist()
        has_kept_label = self.params.label_column not in ("", NO_LABEL, self.store.binning.get("label_column"))
        model = Model.for_features(
            self.store.features,
            objective=self.objective.text,
            num_class=self.params.num_class,
            parameters=self.model_parameters(settings),
            label_index=self.label_index,
            label_classes=self.label_classes,
            text_options=self.store.binning.get("text"),
            column_record=ColumnRecord.of_run(self.store, self.label_index if has_kept_label else None),
            frame_lists=lists,
            column_names=self.store.binning.get(COLUMN_NAMES, ()),
            # The trees of input_model may still need the categories of a feature that new trees leave out.
            ignored=np.setdiff1d(
                self.ignored, [feature for tree in self.input_trees for feature in tree.split_feature]
            ),
        )
        directions = self.params.monotone_constraints
        model.monotone_constraints = " ".join(map(str, directions)) if any(directions) else ""
        model.average_output = self.params.boosting == "rf"
        return model
