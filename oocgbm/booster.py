"""A trained model, behind LightGBM's `Booster` interface."""

import collections
import contextlib
import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from oocgbm import progress
from oocgbm.errors import ParameterError
from oocgbm.ingest.sources.batches import is_dask
from oocgbm.locations import locate
from oocgbm.model import Model, dump
from oocgbm.model.pandas_categories import known_lists
from oocgbm.model.predictor import Predictor
from oocgbm.model.text_reader import parse_model, read_model
from oocgbm.model.text_writer import model_text, write_model
from oocgbm.params import Params, canonical_names
from oocgbm.watchdog import watching

_CLUSTER_PARAMETERS = ("num_workers", "scheduler")


class Booster:
    """Made by `train`, or loaded from LightGBM's model text in the file `model_file` or the string `model_str`.

    Where a method takes a number of iterations, `None` means up to `best_iteration` if early stopping set one, and
    0 or less means all.
    """

    def __init__(
        self,
        params: Mapping[str, Any] | None = None,
        *,
        model_file: str | os.PathLike[str] | None = None,
        model_str: str | None = None,
    ) -> None:
        parsed = Params.parse(params)
        if model_file is not None and model_str is None:
            model = read_model(locate(model_file, parsed))
        elif model_str is not None and model_file is None:
            model = parse_model(model_str)
        else:
            raise TypeError("Booster needs either model_file or model_str; oocgbm.train makes a new model")
        self._adopt(model, parsed)
        self.params: dict[str, Any] = {name: _typed(value) for name, value in model.parameters.items()}
        self.params.update(self._params.settings)
        self.best_iteration = -1

    @classmethod
    def _from_model(cls, model: Model, params: Params) -> Self:
        """Shares `model`, so that the trees which training appends show at once."""
        booster = cls.__new__(cls)
        booster._adopt(model, params)
        return booster

    def __getstate__(self) -> dict[str, Any]:
        """A pickled Booster is a model file too, so it has no credentials."""
        params = self._params.without_credentials()
        shown = {name: params.settings.get(name, value) for name, value in self.params.items()}
        shown.pop("storage_options", None)
        return vars(self) | {"_params": params, "params": shown}

    def _adopt(self, model: Model, params: Params) -> None:
        self._model = model
        self._params = params
        self._predictor: Predictor | None = None
        self.params = dict(params.settings)
        self._train_data_name: str | None = None
        self.best_iteration = 0
        self.best_score: dict[str, dict[str, float]] = collections.defaultdict(dict)
        self.report: dict[str, Any] = {}

    def predict(
        self,
        data: Any,
        start_iteration: int = 0,
        num_iteration: int | None = None,
        raw_score: bool = False,
        *,
        client: Any = None,
        **params: Any,
    ) -> Any:
        """Predictions for an array, frame, file, store or `Dataset`: [rows], or [rows, classes].

        `params` apply to this call alone; `host_memory`, `num_threads` and `header` are the usual ones. With a
        dask `client`, or `num_workers` or `scheduler` given here, that cluster's workers predict files and stores.

        The result is a NumPy array, or for a dask array or frame a lazy dask array.
        """
        for option in ("pred_leaf", "pred_contrib"):
            if params.pop(option, False):
                raise ParameterError(f"{option} is not implemented; load the saved model in LightGBM for it")
        params.pop("validate_features", None)  # named columns are always matched by name
        if "data_has_header" in params:
            params["header"] = params.pop("data_has_header")
        settings = canonical_names(params)
        for name in settings.keys() & {"rows", "valid_rows"}:
            raise ParameterError(f"{name} does not apply to predict; Dataset.subset chooses the rows to predict")
        start_iteration = settings.setdefault("start_iteration_predict", start_iteration)
        if num_iteration is None:
            num_iteration = self.best_iteration if int(start_iteration) <= 0 else -1
        settings = {"num_iteration_predict": num_iteration, "predict_raw_score": raw_score} | settings
        # The cluster that trained the model may be long gone.
        own = {name: value for name, value in self._params.settings.items() if name not in _CLUSTER_PARAMETERS}
        run = Params(settings=own).updated(settings)
        if not is_dask(data):
            return self._predict_now(data, run, client)
        from oocgbm.distributed.lazy_prediction import cut_like, predict_lazily

        if run.num_workers or run.scheduler:
            # This cluster is left when the call ends.
            return cut_like(self._predict_now(data, run, client), data)
        with progress.verbosity(run.verbosity):
            return predict_lazily(self._predictor_for(run), data, run, client)

    def _predict_now(self, data: Any, params: Params, client: Any) -> np.ndarray:
        # Growing one buffer, unlike joining the batches, never holds the result twice.
        collected = bytearray()
        # A table in memory cannot stall, and may be one row, for which a watchdog's thread would cost too much.
        with (
            progress.verbosity(params.verbosity) if hasattr(data, "shape") and not is_dask(data) else watching(params),
            contextlib.closing(self._predictor_for(params).batches(data, params, client=client)) as batches,
        ):
            for batch in batches:
                collected += batch.values.data
        predictions = np.frombuffer(collected, np.float64)
        classes = self._model.trees_per_round
        return predictions.reshape(-1, classes) if classes > 1 else predictions

    def _predictor_for(self, params: Params) -> Predictor:
        model = self._model.select_rounds(params.start_iteration_predict, params.num_iteration_predict)
        predictor = self._predictor
        if predictor is None or predictor.model.trees != model.trees:
            predictor = self._predictor = Predictor(model)
        return predictor

    def save_model(
        self,
        filename: str | os.PathLike[str],
        num_iteration: int | None = None,
        start_iteration: int = 0,
        importance_type: str = "split",
    ) -> Self:
        """Write LightGBM's model text. The file is replaced whole or not at all."""
        write_model(self._select(start_iteration, num_iteration), locate(filename, self._params), importance_type)
        return self

    def model_to_string(
        self, num_iteration: int | None = None, start_iteration: int = 0, importance_type: str = "split"
    ) -> str:
        """The text that `save_model` writes."""
        return model_text(self._select(start_iteration, num_iteration), importance_type)

    def dump_model(
        self,
        num_iteration: int | None = None,
        start_iteration: int = 0,
        importance_type: str = "split",
        object_hook: dump.Hook | None = None,
    ) -> dict[str, Any]:
        """The model as nested dictionaries, in the layout of LightGBM's JSON."""
        model = self._select(start_iteration, num_iteration)
        return dump.dump_model(model, max(start_iteration, 0), importance_type, object_hook)

    def trees_to_dataframe(self) -> Any:
        """A pandas frame with a row for each split and each leaf."""
        return dump.node_table(self._select(0, None))

    def get_split_value_histogram(
        self, feature: int | str, bins: int | str | None = None, xgboost_style: bool = False
    ) -> Any:
        """The counts and bin edges of a feature's thresholds, or with `xgboost_style` a table of the filled bins."""
        return dump.split_value_histogram(self._select(0, None), feature, bins, xgboost_style)

    def feature_importance(self, importance_type: str = "split", iteration: int | None = None) -> np.ndarray:
        """For each feature, how many splits use it ("split") or their total gain ("gain")."""
        return self._select(0, iteration).feature_importance(importance_type)

    def feature_name(self) -> list[str]:
        return list(self._model.feature_names)

    def category_codes(self) -> dict[str, dict[Any, int]]:
        """For each feature whose categories have names, the code of each: what LightGBM takes in its place."""
        return {
            self._model.feature_names[feature]: {name: code for code, name in enumerate(names)}
            for feature, names in known_lists(self._model).items()
        }

    def label_classes(self) -> list[str]:
        """The texts that were read as the labels 0 and 1. Empty if the labels were numbers."""
        return list(self._model.label_classes)

    def num_feature(self) -> int:
        return len(self._model.feature_names)

    def num_trees(self) -> int:
        return len(self._model.trees)

    def current_iteration(self) -> int:
        return self._model.rounds

    def num_model_per_iteration(self) -> int:
        return self._model.trees_per_round

    def reset_parameter(self, params: Mapping[str, Any]) -> Self:
        """Change parameters. From a callback, they apply to the rounds that follow."""
        self._params = self._params.updated(params)
        self.params.update(canonical_names(params))
        return self

    def _select(self, start_iteration: int, num_iteration: int | None) -> Model:
        return self._model.select_rounds(
            start_iteration, self.best_iteration if num_iteration is None else num_iteration
        )


def _typed(text: str) -> int | float | str:
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text
