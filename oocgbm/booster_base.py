"""The half of `Booster` that holds its state: the parameters, the training data, and what a copy or a pickle keeps."""

import collections
import copy
from typing import TYPE_CHECKING, Any, Self

from oocgbm.callback import EvalResult
from oocgbm.datasets.dataset import Dataset
from oocgbm.errors import InputError, MissingAttributeError
from oocgbm.model import Model
from oocgbm.model.text_reader import parse_model
from oocgbm.model.text_writer import model_text
from oocgbm.params import Params
from oocgbm.params.parsing import without_credentials
from oocgbm.params.spellings import without
from oocgbm.prediction.predictor import Predictor
from oocgbm.runs.model_state import ModelState

if TYPE_CHECKING:
    from oocgbm.runs.data_in_use import DataInUse
    from oocgbm.runs.stepper import Stepper
    from oocgbm.runs.user_functions import UserFunction, UserMetrics


class BoosterBase:
    """A model with its parameters, and while it can be trained or evaluated, its Datasets."""

    _stepper: "Stepper | None" = None
    _data_in_use: "DataInUse | None" = None  # set while `train` or `cv` runs

    def _adopt(self, state: ModelState) -> None:
        self._state = state
        self._predictor: tuple[Model, Predictor] | None = None
        """The model at the last `predict`, and the `Predictor` built for that call's rounds, kept for the next call."""
        self._train_data_name: str | None = None
        self.best_iteration = -1
        self.best_score: dict[str, dict[str, float]] = collections.defaultdict(dict)

    @property
    def _model(self) -> Model:
        return self._state.model

    @property
    def params(self) -> dict[str, Any]:
        """The parameters as they were given; for a loaded model, also those that its text records."""
        return self._state.shown_params

    @params.setter
    def params(self, params: dict[str, Any]) -> None:
        self._state.shown_params = params

    @property
    def report(self) -> dict[str, Any]:
        """The training run's report: the device, the seconds of each round, the bytes moved and the metrics."""
        return self._state.report

    @report.setter
    def report(self, report: dict[str, Any]) -> None:
        self._state.report = report

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the model as text, so that later releases can open it, and leave out the credentials."""
        self._verify_rounds(is_saving=True)
        # Whoever can reach a scheduler can run code on it.
        settings, shown = (
            without(without_credentials(each), "scheduler") for each in (self._state.params.settings, self.params)
        )
        return self._plain_attributes() | {"_model": model_text(self._model), "_params": settings, "params": shown}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._adopt(ModelState(parse_model(saved["_model"]), Params.parse(saved["_params"])))
        for name in saved.keys() - {"_model", "_params"}:
            setattr(self, name, saved[name])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the model without its training data. Unlike a pickle, the copy keeps the credentials."""
        self._verify_rounds(is_saving=True)
        booster, state = type(self).__new__(type(self)), self._state
        booster._adopt(ModelState(copy.deepcopy(state.model, memo), state.params, state.origins))
        for name, value in (copy.deepcopy(self._plain_attributes(), memo) | {"params": dict(self.params)}).items():
            setattr(booster, name, value)
        return booster

    def __copy__(self) -> Self:
        """Make a deep copy: as in LightGBM, even a shallow copy is independent of the original."""
        return copy.deepcopy(self)

    def _plain_attributes(self) -> dict[str, Any]:
        """Return the attributes that are copied or pickled unchanged, including any that the user has set."""
        left_out = ("_state", "_predictor", "_stepper", "_data_in_use")
        return {name: value for name, value in vars(self).items() if name not in left_out} | {"report": self.report}

    @property
    def train_set(self) -> Dataset:
        return self._require_data().train_set

    @property
    def valid_sets(self) -> list[Dataset]:
        return list(self._require_data().valid_sets)

    @property
    def name_valid_sets(self) -> list[str]:
        return list(self._require_data().valid_sets.values())

    def update(self, train_set: Dataset | None = None, fobj: "UserFunction | None" = None) -> bool:
        """Add a round. Returns True if it found no split. A `train_set` replaces the training data from now on.

        `fobj` is a custom objective, as for `train`. From then on the model has no objective of its own.
        """
        found_no_split = self._require_stepper().update(train_set, fobj)
        if fobj is not None:
            self.params = without(self.params, "objective") | {"objective": "none"}
        return found_no_split

    def rollback_one_iter(self) -> Self:
        """Drop the last round. The next `update` or `eval` takes a scan to compute the scores again."""
        self._verify_rounds()
        del self._model.trees[-self._model.trees_per_round :]
        return self

    def add_valid(self, data: Dataset, name: str) -> Self:
        self._require_stepper().add_valid(data, name)
        return self

    def eval(self, data: Dataset, name: str, feval: "UserMetrics" = None) -> list[EvalResult]:
        """Return (`name`, metric, value, is higher better) for each metric. New `data` becomes a validation set."""
        return self._require_data().evaluate({data: name}, feval)

    def eval_train(self, feval: "UserMetrics" = None) -> list[EvalResult]:
        return self.eval(self.train_set, self._train_data_name or "training", feval)

    def eval_valid(self, feval: "UserMetrics" = None) -> list[EvalResult]:
        return self._require_data().evaluate(dict(self._require_data().valid_sets), feval)

    def free_dataset(self) -> Self:
        """Release the data, the device and any cluster. The model stays."""
        if self._stepper is not None:
            self._stepper.close()
            self._stepper = None
        return self

    def _verify_rounds(self, is_saving: bool = False) -> None:
        """Run the self-check on the latest rounds, before the model is used or changed.

        In a callback it runs only if `is_saving`: callbacks may use the model every round, and are rerun after a fault.
        """
        if self._stepper is not None:
            self._stepper.verify()
        elif is_saving and self._state.check_rounds is not None:
            self._state.check_rounds()

    def _require_data(self) -> "Stepper | DataInUse":
        return self._data_in_use or self._require_stepper()

    def _require_stepper(self) -> "Stepper":
        if self._data_in_use is not None:
            raise InputError("a callback cannot add rounds or validation sets; a loop over Booster.update can")
        if self._stepper is None:
            raise MissingAttributeError(
                "this Booster has no training data: make it with train_set=, or by train with "
                "keep_training_booster=True"
            )
        return self._stepper
