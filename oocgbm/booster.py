"""A trained model, behind LightGBM's `Booster` interface."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from oocgbm.booster_base import BoosterBase
from oocgbm.datasets.arguments import column_names
from oocgbm.datasets.dataset import Dataset
from oocgbm.errors import InputError, ParameterError
from oocgbm.files.locations import locate
from oocgbm.files.origins import NO_ORIGINS, origins_of_files
from oocgbm.files.output import model_output
from oocgbm.model import Model, dump
from oocgbm.model.pandas_categories import known_lists, pandas_categorical
from oocgbm.model.text_reader import parse_model, read_model, typed_parameters
from oocgbm.model.text_writer import model_text, write_model
from oocgbm.params import Params, canonical_names
from oocgbm.params.inherited import inherited_settings
from oocgbm.params.spellings import as_shown, completed_by
from oocgbm.prediction.predictor import Predictor
from oocgbm.readers.objects.batched import is_dask
from oocgbm.readers.objects.tables import is_instance
from oocgbm.runs.model_state import ModelState
from oocgbm.runtime import progress
from oocgbm.runtime.user_text import quote
from oocgbm.runtime.watchdog import watching
from oocgbm.to_lightgbm import lightgbm_booster
from oocgbm_storage.names import default_name

if TYPE_CHECKING:
    from oocgbm.runs.data_in_use import DataInUse


class Booster(BoosterBase):
    """A model that `train` made, or that is loaded from LightGBM's model text in `model_file` or `model_str`.

    With `train_set` it has no trees yet, and `update` adds them.
    Where a method takes a number of iterations, `None` means up to `best_iteration` if early stopping set one, and
    0 or less means all. An `importance_type` of `None` follows the parameter `saved_feature_importance_type`.
    """

    def __init__(
        self,
        params: Mapping[str, Any] | None = None,
        train_set: Dataset | None = None,
        model_file: str | os.PathLike[str] | None = None,
        model_str: str | None = None,
    ) -> None:
        parsed = Params.parse(params)
        if sum(source is not None for source in (train_set, model_file, model_str)) != 1:
            raise TypeError("Booster needs just one of train_set, model_file or model_str")
        if train_set is not None:
            from oocgbm.runs.stepper import Stepper

            self._stepper = Stepper.for_new_model(params or {}, train_set)
            self._adopt(self._stepper.state)
            self.params = completed_by(as_shown(params or {}), as_shown(train_set.get_params()))
            return
        path = None if model_file is None else locate(model_file, parsed)
        model = parse_model(model_str or "") if path is None else read_model(path)
        self._adopt(ModelState(model, parsed, origins_of_files(path).replaceable()))
        self.params = typed_parameters(model.parameters) | dict(parsed.settings)

    def predict(
        self,
        data: Any,
        start_iteration: int = 0,
        num_iteration: int | None = None,
        raw_score: bool = False,
        pred_leaf: bool = False,
        pred_contrib: bool = False,
        data_has_header: bool | None = None,
        validate_features: bool = False,
        *,
        client: Any = None,
        **params: Any,
    ) -> Any:
        """Return predictions for an array, frame, file, store or `Dataset`: [rows], or [rows, classes].

        `pred_leaf` gives each tree's leaf instead, as int32 [rows, trees]. `pred_contrib` gives each feature's SHAP
        value and then the expected score, for each class in turn: [rows, classes * (features + 1)].

        `params`, such as `host_memory` and `num_threads`, apply to this call alone. With a dask `client`, or
        `num_workers` or `scheduler` given here, that cluster's workers predict files and stores. A header is detected
        unless `data_has_header` is given. Named columns are matched by name. With `validate_features`, a pandas frame
        must also have just the model's features, in their order.

        The result is a NumPy array; a lazy dask array for a dask array or frame; and for the contributions of a
        sparse matrix a sparse matrix, or a list of them by class.
        """
        if is_instance(data, "pandas", "Series"):  # As in LightGBM, this is one row, such as `frame.iloc[0]`.
            data = data.to_frame().T.infer_objects()
        if validate_features and is_instance(data, "pandas", "DataFrame"):
            _check_features(self._model, column_names(data))
        if data_has_header is not None:
            params["header"] = data_has_header
        settings = canonical_names(params)
        if "valid_rows" in settings:
            raise ParameterError("valid_rows does not apply to predict; rows chooses the rows to predict")
        if "rows" in settings and is_dask(data):
            raise ParameterError("rows does not apply to a dask array or frame; select its rows with dask")
        start_iteration = settings.setdefault("start_iteration_predict", start_iteration)
        if num_iteration is None:
            num_iteration = self.best_iteration if int(start_iteration) <= 0 else -1
        kinds = {"predict_raw_score": raw_score, "predict_leaf_index": pred_leaf, "predict_contrib": pred_contrib}
        settings = {"num_iteration_predict": num_iteration} | kinds | settings
        run = Params(settings=inherited_settings(self._state.params)).updated(settings)
        if not is_dask(data):
            return self._predict_now(data, run, client)
        from oocgbm.prediction.lazy import cut_like, predict_lazily

        if run.num_workers or run.scheduler:
            # The call holds this cluster only until it returns, so the result cannot be lazy.
            return cut_like(self._predict_now(data, run, client), data)
        with progress.verbosity(run.verbosity):
            return predict_lazily(self._predictor_for(run), data, run, client)

    def _predict_now(self, data: Any, params: Params, client: Any) -> Any:
        # A table in memory gets no watchdog: it cannot stall, and for a single row the thread would cost too much.
        with progress.verbosity(params.verbosity) if hasattr(data, "shape") and not is_dask(data) else watching(params):
            return self._predictor_for(params).whole(data, params, client)

    def _predictor_for(self, params: Params) -> Predictor:
        self._verify_rounds()
        model = self._model.select_rounds(params.start_iteration_predict, params.num_iteration_predict)
        latest = self._predictor
        if latest is None or latest[0] is not self._model or latest[1].model.trees != model.trees:
            latest = self._predictor = self._model, Predictor(model)
        return latest[1]

    def save_model(
        self,
        filename: str | os.PathLike[str],
        num_iteration: int | None = None,
        start_iteration: int = 0,
        importance_type: str | None = None,
    ) -> Self:
        """Write LightGBM's model text. The file is replaced whole or not at all."""
        self._verify_rounds(is_saving=True)
        model, importance_type = self._select(start_iteration, num_iteration), self._importance(importance_type)
        with model_output(locate(filename, self._state.params), self._state.origins, self._state.params) as path:
            write_model(model, path, importance_type)
        return self

    def model_to_string(
        self, num_iteration: int | None = None, start_iteration: int = 0, importance_type: str | None = None
    ) -> str:
        """Return the text that `save_model` writes."""
        self._verify_rounds(is_saving=True)
        return model_text(self._select(start_iteration, num_iteration), self._importance(importance_type))

    def model_from_string(self, model_str: str) -> Self:
        """Replace the model with the one in this text, and release any training data."""
        model = parse_model(model_str)
        self.free_dataset()
        self._state.model, self._state.origins, self.best_iteration = model, NO_ORIGINS, -1
        return self

    def to_lightgbm(self) -> Any:
        """Return a copy of the model as a `lightgbm.Booster`, for tools that check the type, such as SHAP."""
        self._verify_rounds(is_saving=True)
        booster = lightgbm_booster(self._model)
        booster.best_iteration = self.best_iteration
        booster.best_score = {name: dict(metrics) for name, metrics in self.best_score.items()}
        return booster

    def dump_model(
        self,
        num_iteration: int | None = None,
        start_iteration: int = 0,
        importance_type: str | None = None,
        object_hook: dump.Hook | None = None,
    ) -> dict[str, Any]:
        """Return the model as nested dictionaries, in the layout of LightGBM's JSON."""
        model = self._select(start_iteration, num_iteration)
        return dump.dump_model(model, max(start_iteration, 0), self._importance(importance_type), object_hook)

    def trees_to_dataframe(self) -> Any:
        """Return a pandas frame with a row for each split and each leaf."""
        return dump.node_table(self._select(0, None))

    def get_split_value_histogram(
        self, feature: int | str, bins: int | str | None = None, xgboost_style: bool = False
    ) -> Any:
        """Return a histogram (counts, edges) of a feature's thresholds; with `xgboost_style`, (edge, count) rows."""
        return dump.split_value_histogram(self._select(0, None), feature, bins, xgboost_style)

    def feature_importance(self, importance_type: str = "split", iteration: int | None = None) -> np.ndarray:
        """Return, for each feature, how many splits use it ("split") or their total gain ("gain")."""
        return self._select(0, iteration).feature_importance(importance_type)

    def feature_name(self) -> list[str]:
        return list(self._model.feature_names)

    def category_codes(self) -> dict[str, dict[Any, int]]:
        """Return `{feature: {category name: code}}`. To predict in LightGBM, replace the names by these codes."""
        return {
            self._model.feature_names[feature]: {name: code for code, name in enumerate(names)}
            for feature, names in known_lists(self._model).items()
        }

    @property
    def pandas_categorical(self) -> list[list[Any]] | None:
        """The values of each `category` column of the training frame, in the order of their codes."""
        return pandas_categorical(self._model)

    @pandas_categorical.setter
    def pandas_categorical(self, lists: list[list[Any]] | None) -> None:
        if len(lists or ()) != len({*self._model.categories, *self._model.pandas_features}):
            self._model.pandas_features = []
        self._model.pandas_categorical = json.dumps(lists, default=lambda value: value.tolist())
        self._predictor = None

    def label_classes(self) -> list[str]:
        """Return the label that each class 0, 1, ... stands for, or an empty list if the labels were not renumbered."""
        return list(self._model.label_classes)

    def num_feature(self) -> int:
        return len(self._model.feature_names)

    def num_trees(self) -> int:
        return len(self._model.trees)

    def current_iteration(self) -> int:
        return self._model.rounds

    def num_model_per_iteration(self) -> int:
        return self._model.trees_per_round

    def lower_bound(self) -> float:
        """Return the sum of every tree's least leaf value."""
        return sum((float(tree.leaf_value.min()) for tree in self._model.trees), 0.0)

    def upper_bound(self) -> float:
        """Return the sum of every tree's greatest leaf value."""
        return sum((float(tree.leaf_value.max()) for tree in self._model.trees), 0.0)

    def get_leaf_output(self, tree_id: int, leaf_id: int) -> float:
        self._verify_rounds()
        return self._model.leaf_output(tree_id, leaf_id)

    def set_leaf_output(self, tree_id: int, leaf_id: int, value: float) -> Self:
        self._verify_rounds()
        self._model.set_leaf_output(tree_id, leaf_id, value)
        return self

    def shuffle_models(self, start_iteration: int = 0, end_iteration: int = -1) -> Self:
        """Shuffle the rounds from `start_iteration` up to `end_iteration`, or to the end if that is 0 or less."""
        self._verify_rounds()
        self._model.shuffle_rounds(start_iteration, end_iteration)
        return self

    def set_train_data_name(self, name: str) -> Self:
        self._train_data_name = name
        return self

    def free_network(self) -> Self:
        """Do nothing; this exists for LightGBM's scripts. `free_dataset` releases a cluster."""
        return self

    def set_network(self, *args: Any, **options: Any) -> NoReturn:
        raise ParameterError("set_network is not implemented; give train a dask client, or num_workers or scheduler")

    def refit(
        self,
        data: Any,
        label: ArrayLike | None = None,
        decay_rate: float = 0.9,
        reference: Dataset | None = None,
        weight: ArrayLike | None = None,
        group: ArrayLike | None = None,
        init_score: ArrayLike | None = None,
        feature_name: Any = "auto",
        categorical_feature: Any = "auto",
        dataset_params: Mapping[str, Any] | None = None,
        free_raw_data: bool = True,
        validate_features: bool = False,
        *,
        client: Any = None,
        **params: Any,
    ) -> "Booster":
        """Return a new Booster with the same splits, whose leaf values are fitted to `data`.

        Each leaf keeps the share `decay_rate` of its value. `data` is a `Dataset`, or it and the other arguments make
        one. Its bins follow the model's thresholds, so `reference` has no effect. `params`, such as `lambda_l2` or
        `host_memory`, replace the model's own.
        """
        from oocgbm.runs.refitting import refitted_state
        from oocgbm.runs.stepper import Stepper

        if validate_features and is_instance(data, "pandas", "DataFrame"):
            _check_features(self._model, column_names(data))
        columns = (label, None, weight, group, init_score, feature_name, categorical_feature)
        if not isinstance(data, Dataset):
            data = Dataset(data, *columns, dataset_params, free_raw_data)
        elif any(column is not None and not isinstance(column, str) for column in columns):
            raise TypeError("refit takes labels, weights and names from the Dataset that it is given: set them there")
        given = canonical_names(dataset_params or {}) | {"refit_decay_rate": decay_rate} | canonical_names(params)
        booster = booster_of(state := refitted_state(state_of(self), data, given, client))
        booster._stepper = Stepper(state, state.params, data, {}, None, client)
        return booster

    def reset_parameter(self, params: Mapping[str, Any]) -> Self:
        """Change parameters. From a callback, they apply to the rounds that follow."""
        self._state.update_params(params)
        return self

    def _importance(self, importance_type: str | None) -> str:
        if importance_type is None:
            return "gain" if self._state.params.saved_feature_importance_type else "split"
        return importance_type

    def _select(self, start_iteration: int, num_iteration: int | None) -> Model:
        self._verify_rounds()
        return self._model.select_rounds(
            start_iteration, self.best_iteration if num_iteration is None else num_iteration
        )


def _check_features(model: Model, columns: list[str]) -> None:
    """Raise unless a frame's `columns` are the model's features in order, by their names or the training data's."""
    if columns == model.column_names:
        return
    if len(columns) != len(model.feature_names):
        raise InputError(
            f"validate_features: the model has {len(model.feature_names):,} features, "
            f"but the frame has {len(columns):,} columns"
        )
    for position, name, column in zip(itertools.count(), model.feature_names, columns):
        # A frame with the labels 0, 1, 2, ... gives its features the default names.
        if name != column and (name, column) != (default_name(position), str(position)):
            raise InputError(
                f"validate_features: the model has {quote(name)} at position {position}, "
                f"but the frame has {quote(column)}"
            )


@contextlib.contextmanager
def lending(booster: Booster, data: "DataInUse") -> Iterator[None]:
    """Let `booster` show and evaluate a run's `data` within the block."""
    booster._data_in_use = data
    try:
        yield
    finally:
        del booster._data_in_use


def booster_of(state: ModelState) -> Booster:
    """Return a Booster that shares `state`, so that the trees which a session adds show at once."""
    booster = Booster.__new__(Booster)
    booster._adopt(state)
    return booster


def state_of(booster: Booster) -> ModelState:
    """Return a Booster's private `ModelState` (model, parameters and source files), after any pending self-check."""
    booster._verify_rounds()
    return booster._state
