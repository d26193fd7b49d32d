"""The Datasets of a run in progress, which a callback reaches through `env.model`."""

from collections.abc import Mapping, Sequence

from oocgbm.boosting.training_protocol import Probe
from oocgbm.callback import EvalResult
from oocgbm.datasets.dataset import Dataset
from oocgbm.errors import InputError
from oocgbm.runs.session import Session
from oocgbm.runs.trial import Trial, name_scores
from oocgbm.runs.user_functions import UserMetrics, metrics_in


class DataInUse:
    """One model's Datasets while `train` or `cv` runs. It evaluates them as a `Stepper` does, on the run's scores."""

    def __init__(
        self,
        session: Session,
        trial: Trial,
        training: Probe,
        validation: Mapping[str, Probe],
        given: Mapping[Dataset, Probe],
    ) -> None:
        """`given` has the Datasets that the caller gave the run, which may use only a subset of each."""
        self._session, self._training, self._validation, self._given = session, training, validation, given
        self._trial, self._dataset_of = trial, trial.evaluation.dataset_of

    @property
    def train_set(self) -> Dataset:
        return self._dataset_of(self._training)

    @property
    def valid_sets(self) -> dict[Dataset, str]:
        return {self._dataset_of(probe): name for name, probe in self._validation.items()}

    def evaluate(self, named: Mapping[Dataset, str], feval: UserMetrics) -> list[EvalResult]:
        """Compute the metrics and `feval` on `named`, {Dataset: its name}, after the latest round."""
        session, probes = self._session, self._probes_of(list(named))
        with session.trainer.activate():
            session.start()  # A resumed run may call back before it has trained.
            scores = session.evaluate(self._trial, probes, metrics_in(feval))
        return [EvalResult(*result) for result in name_scores(list(named.values()), scores)]

    def _probes_of(self, datasets: Sequence[Dataset]) -> list[Probe]:
        own = (self._training, *self._validation.values())
        probes = {**self._given, **{self._dataset_of(probe): probe for probe in own}}
        if not all(data in probes for data in datasets):
            raise InputError("a callback can evaluate only the run's own Datasets: give this one in valid_sets")
        return [probes[data] for data in datasets]
