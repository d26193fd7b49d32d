"""Training that the caller drives a round at a time, behind `Booster.update`.

A session lasts from call to call. When the data or the trees change otherwise, it is built again from the model.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Self

from oocgbm.boosting.session import Evaluation, Session
from oocgbm.boosting.setup import prepare_params
from oocgbm.boosting.stopwatch import Stopwatch
from oocgbm.boosting.training_protocol import Probe
from oocgbm.boosting.user_functions import UserFunction, UserFunctions, UserMetrics, metrics_in, objective_in
from oocgbm.callback import EvalResult
from oocgbm.clusters.connection import connected, wants_cluster, with_a_worker_for_each_gpu
from oocgbm.datasets.dataset import Dataset
from oocgbm.input_model import with_input_model
from oocgbm.model import Tree
from oocgbm.params import Params
from oocgbm.runs import long_run, open_session

_OF_WHOLE_RUNS = ("checkpoint_dir", "time_limit", "input_model", "valid_rows")


class Stepper:
    """Each method takes the Booster that it serves, so that dropping the Booster frees the device."""

    def __init__(
        self, train_set: Dataset, valid_sets: Mapping[Dataset, str], objective: UserFunction | None, client: Any
    ) -> None:
        self._train_set, self._valid_sets = _checked(train_set), dict(valid_sets)
        self._objective, self._client = objective, client
        self._cluster: Any = None
        self._session: Session | None = None
        self._trees: list[Tree] = []
        """The Booster's, as the session knows them."""
        self._stack = contextlib.ExitStack()
        weakref.finalize(self, self._stack.close)

    @classmethod
    def for_new(cls, booster: Any, given: Mapping[str, Any], train_set: Dataset) -> Self:
        """Gives the Booster its model, without trees."""
        stepper = cls(train_set, {}, objective_in(given), None)
        booster._params = params = prepare_params(given, train_set, Params.num_iterations)
        params.refuse(_OF_WHOLE_RUNS, "Booster(train_set=), unlike train")
        with stepper._entered(booster, []) as session:
            booster._adopt(dataclasses.replace(session.boosters[0]._model, trees=[]), params)
        return stepper

    def close(self) -> None:
        self._session = self._cluster = None
        self._stack.close()

    def add_valid(self, data: Dataset, name: str) -> None:
        if _checked(data) not in self._valid_sets:
            self.close()
        self._valid_sets[data] = name

    def update(self, booster: Any, train_set: Dataset | None, objective: UserFunction | None) -> bool:
        if train_set is not None and train_set is not self._train_set:
            self._train_set = _checked(train_set)
            self.close()
        if objective is not None and booster._params.objective != "custom":
            booster.reset_parameter({"objective": "custom", "metric": booster._params.metric or "none"})
            booster._model, booster._predictor = dataclasses.replace(booster._model, objective=""), None
            self.close()
        with self._entered(booster, booster._model.trees) as session:
            session.start()
            session.boosters[0]._params = session.params.updated(_without(booster._params, _OF_WHOLE_RUNS))
            session.boost(objective or self._objective)
            session.secure_if_due()
            booster._model.trees.extend(session.boosters[0]._model.trees[len(self._trees) :])
            self._trees, booster.report = list(booster._model.trees), session.report()
        if is_finished := not session.can_go_on:
            self.close()  # other parameters or gradients may yet find a split
        return is_finished

    def evaluate(self, booster: Any, named: Mapping[Dataset, str], feval: UserMetrics) -> list[EvalResult]:
        for data, name in named.items():
            if data is not self._train_set and data not in self._valid_sets:
                self.add_valid(data, name)
        datasets = [self._train_set, *self._valid_sets]
        with self._entered(booster, booster._model.trees) as session:
            session.start()
            scores = session.evaluate([Probe(datasets.index(data)) for data in named], metrics_in(feval))
        return [EvalResult(name, *score) for name, own in zip(named.values(), scores, strict=True) for score in own]

    def evaluate_training(self, booster: Any, feval: UserMetrics) -> list[EvalResult]:
        return self.evaluate(booster, {self._train_set: booster._train_data_name or "training"}, feval)

    def evaluate_validation(self, booster: Any, feval: UserMetrics) -> list[EvalResult]:
        return self.evaluate(booster, dict(self._valid_sets), feval)

    @contextlib.contextmanager
    def _entered(self, booster: Any, trees: list[Tree]) -> Iterator[Session]:
        if trees != self._trees:
            self.close()
        params = with_a_worker_for_each_gpu(Params.parse(_without(booster._params, _OF_WHOLE_RUNS)), self._client)
        try:
            if self._session is None and wants_cluster(params, self._client):
                self._cluster = self._stack.enter_context(connected(params, self._client))
            with long_run(Params.parse(_without(params, ("num_workers", "scheduler"))), self._cluster) as clock:
                if self._session is None:
                    self._session, self._trees = self._open(booster, trees, params, clock), list(trees)
                with self._session.trainer.activate():
                    yield self._session
        except BaseException:
            self.close()
            raise

    def _open(self, booster: Any, trees: list[Tree], params: Params, clock: Stopwatch) -> Session:
        whole = booster._from_model(booster._model, params) if trees else None  # whatever its best iteration
        params = self._stack.enter_context(with_input_model(params, whole))
        rows = self._train_set._restricted(params.rows, params) if params.rows else self._train_set
        datasets = [rows, *self._valid_sets]
        functions = UserFunctions(lambda probe: datasets[probe.validation])
        evaluation = Evaluation([], [], lambda scores: [], functions, booster._from_model)
        session = self._stack.enter_context(open_session(params, datasets, evaluation, clock))
        self._stack.callback(_stop, session)
        return session


def _without(params: Params, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in params.settings.items() if name not in names}


def _stop(session: Session) -> None:
    with session.trainer.activate():
        session.trainer.stop()


def _checked(data: Dataset) -> Dataset:
    if not isinstance(data, Dataset):
        raise TypeError(f"Booster takes oocgbm.Dataset objects, not {type(data).__name__}")
    return data
