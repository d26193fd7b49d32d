"""The methods of `Booster` that train and evaluate it a round at a time."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from oocgbm.errors import InputError
from oocgbm.model import Model

if TYPE_CHECKING:
    from oocgbm.callback import EvalResult
    from oocgbm.datasets.dataset import Dataset
    from oocgbm.runs.stepper import Stepper
    from oocgbm.runs.user_functions import UserFunction, UserMetrics


class RoundMethods:
    """They need a Booster that was made with `train_set`, or by `train` with `keep_training_booster=True`."""

    _model: Model
    _stepper: "Stepper | None" = None
    _check_rounds: Callable[[], None] | None = None
    """While a run calls its user's code: has the self-check pass the rounds so far, or raises."""

    def update(self, train_set: "Dataset | None" = None, fobj: "UserFunction | None" = None) -> bool:
        """Add a round, from now on of `train_set` if that is given. Returns True if it found no split.

        `fobj` is a custom objective, as for `train`. From then on the model has no objective of its own.
        """
        return self._training().update(self, train_set, fobj)

    def rollback_one_iter(self) -> Self:
        """Drop the last round. The next `update` or `eval` takes a scan to compute the scores again."""
        self._settle()
        del self._model.trees[-self._model.trees_per_round :]
        return self

    def add_valid(self, data: "Dataset", name: str) -> Self:
        self._training().add_valid(data, name)
        return self

    def eval(self, data: "Dataset", name: str, feval: "UserMetrics" = None) -> "list[EvalResult]":
        """(name, metric, value, whether higher is better) for each metric. New data becomes a validation set."""
        return self._training().evaluate(self, {data: name}, feval)

    def eval_train(self, feval: "UserMetrics" = None) -> "list[EvalResult]":
        return self._training().evaluate_training(self, feval)

    def eval_valid(self, feval: "UserMetrics" = None) -> "list[EvalResult]":
        return self._training().evaluate_validation(self, feval)

    def free_dataset(self) -> Self:
        """Let go of the data, the device and any cluster. The model stays."""
        if self._stepper is not None:
            self._stepper.close(self)
            self._stepper = None
        return self

    def _settle(self, is_saved: bool = False) -> None:
        """Has the self-check pass the latest rounds, before the model is used or changed.

        A callback may use the model in every round, and is called again after a fault, so only its saving counts.
        """
        if self._stepper is not None:
            self._stepper.settle(self)
        elif is_saved and self._check_rounds is not None:
            self._check_rounds()

    def _training(self) -> Any:
        if self._stepper is None:
            raise InputError(
                "this Booster has no training data: make it with train_set=, or by train with "
                "keep_training_booster=True. A callback finds the metrics in env.evaluation_result_list"
            )
        return self._stepper
