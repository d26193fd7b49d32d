"""A model together with its parameters: the one object that a `Booster` and the run that trains it share."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from oocgbm.boosting.model_spec import RunSpec
from oocgbm.files.origins import NO_ORIGINS, Origins
from oocgbm.model import Model
from oocgbm.model.column_record import ColumnRecord
from oocgbm.params import Params, canonical_names
from oocgbm.params.kinds import NO_LABEL
from oocgbm.params.recorded import COLUMN_NAMES, recorded_binning, recorded_lists
from oocgbm.planning.design import WorkingSizes


class ModelState:
    """A model and its parameters. A session adds the trees and reads the parameters, and a Booster exposes both."""

    def __init__(self, model: Model, params: Params, origins: Origins = NO_ORIGINS) -> None:
        """`origins` are the files that the model was made from, which decide where and for whom it is saved."""
        self.model, self.origins = model, origins
        self.set_params(params)
        self.report: dict[str, Any] = {}
        self.check_rounds: Callable[[], None] | None = None
        """While a run calls the user's code, this runs the self-check on the rounds so far, and raises if it fails."""

    def set_params(self, params: Params) -> None:
        self.params = params
        self.shown_params: dict[str, Any] = dict(params.settings)
        """The dictionary that users see as `Booster.params`."""

    def update_params(self, changes: Mapping[str, Any]) -> None:
        self.params = self.params.updated(changes)
        self.shown_params.update(canonical_names(changes))


def empty_model(params: Params, spec: RunSpec, index: int, sizes: WorkingSizes) -> Model:
    """Return one of a run's models, without any trees yet."""
    data, store, model_spec = spec.data, spec.data.store, spec.models[index]
    decided = {"working_set_features": sizes.features, "working_set_rows": sizes.rows and sizes.rows[index]}
    settings: dict[str, Any] = {name: size for name, size in decided.items() if size}
    if lists := recorded_lists(store):
        # Readers match the lists to features by this parameter, and the frame may have overruled the given value.
        settings["categorical_feature"] = np.flatnonzero(store.features.categorical).tolist()
    has_kept_label = params.label_column not in ("", NO_LABEL, store.binning.get("label_column"))
    # The trees of input_model may still need the categories of a feature that new trees leave out.
    used_by_input_model = [feature for tree in spec.input_trees for feature in tree.split_feature]
    model = Model.for_features(
        store.features,
        objective=model_spec.objective.text,
        num_class=model_spec.objective.classes,
        parameters=params.updated(recorded_binning(store) | settings).for_model(),
        label_index=data.label_index,
        label_classes=data.label_classes,
        text_options=store.binning.get("text"),
        column_record=ColumnRecord.of_run(store, data.label_index if has_kept_label else None),
        frame_lists=lists,
        column_names=store.binning.get(COLUMN_NAMES, ()),
        ignored=np.setdiff1d(data.ignored_features, used_by_input_model),
    )
    model.monotone_constraints = " ".join(map(str, params.monotone_constraints)) if spec.constraints.is_monotone else ""
    model.average_output = model_spec.strategy.averages_trees
    return model
