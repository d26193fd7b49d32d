"""Training that the caller drives a round at a time, behind `Booster.update`.

A session lasts from call to call. When the data or the trees change otherwise, it is built again from the model.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

from oocgbm.boosting.session import Evaluation, Session, check_reset
from oocgbm.boosting.setup import prepare_params
from oocgbm.boosting.stopwatch import Stopwatch
from oocgbm.boosting.training_protocol import Probe
from oocgbm.boosting.user_functions import UserFunction, UserFunctions, UserMetrics, metrics_in, objective_in
from oocgbm.callback import EvalResult
from oocgbm.clusters.connection import connected, wants_cluster, with_a_worker_for_each_gpu
from oocgbm.datasets.dataset import Dataset
from oocgbm.input_model import with_input_model
from oocgbm.model import Model
from oocgbm.params import Params
from oocgbm.runs import long_run, open_session
from oocgbm.streaming.integrity import Mismatch

_OF_WHOLE_RUNS = ("checkpoint_dir", "time_limit", "input_model", "valid_rows")


class Stepper:
    """Each method takes the Booster that it serves, so that dropping the Booster frees the device."""

    def __init__(
        self,
        params: Params,
        train_set: Dataset,
        valid_sets: Mapping[Dataset, str],
        objective: UserFunction | None,
        client: Any,
    ) -> None:
        self._original, self._train_set, self._valid_sets = params, train_set, dict(valid_sets)
        self._objective, self._client = objective, client
        self._cluster: Any = None
        self._session: Session | None = None
        self._known: list[Any] = []
        """What the session was built from, and the Booster's trees as it knows them."""
        self._stack = contextlib.ExitStack()
        weakref.finalize(self, self._stack.close)

    @classmethod
    def for_new(cls, booster: Any, given: Mapping[str, Any], train_set: Dataset) -> Self:
        """Gives the Booster its model, without trees."""
        params = prepare_params(given, _checked(train_set), Params.num_iterations)
        params.refuse(_OF_WHOLE_RUNS, "Booster(train_set=), unlike train")
        booster._adopt(Model([], "", 1, 1, 0, [], [], {}), params)
        stepper = cls(params, train_set, {}, objective_in(given), None)
        with stepper._entered(booster):
            return stepper

    def close(self, booster: Any) -> None:
        """Checks first that the latest rounds were grown on sound bins."""
        if self._session:
            with self._within(booster, self._session):
                self._session.secure()
        self._drop_session()

    def add_valid(self, data: Dataset, name: str) -> None:
        self._valid_sets[_checked(data)] = name

    def update(self, booster: Any, train_set: Dataset | None, objective: UserFunction | None) -> bool:
        """If it fails, the Booster keeps its data and its objective."""
        check_reset(self._original, booster._params)
        before = self._original, self._train_set, booster._params, booster._model
        try:
            self._train_set = self._train_set if train_set is None else _checked(train_set)
            if objective is not None and self._original.objective != "custom":
                custom = {"objective": "custom", "metric": self._original.metric or "none"}
                self._original, booster._params = self._original.updated(custom), booster._params.updated(custom)
            return self._boost(booster, objective or self._objective)
        except Mismatch:
            raise
        except BaseException:
            self._original, self._train_set, booster._params, booster._model = before
            raise

    def evaluate(self, booster: Any, named: Mapping[Dataset, str], feval: UserMetrics) -> list[EvalResult]:
        for data, name in named.items():
            if data is not self._train_set and data not in self._valid_sets:
                self.add_valid(data, name)
        datasets = [self._train_set, *self._valid_sets]
        with self._entered(booster) as session:
            session.start()
            scores = session.evaluate([Probe(datasets.index(data)) for data in named], metrics_in(feval))
        return [EvalResult(name, *score) for name, own in zip(named.values(), scores, strict=True) for score in own]

    def evaluate_training(self, booster: Any, feval: UserMetrics) -> list[EvalResult]:
        return self.evaluate(booster, {self._train_set: booster._train_data_name or "training"}, feval)

    def evaluate_validation(self, booster: Any, feval: UserMetrics) -> list[EvalResult]:
        return self.evaluate(booster, dict(self._valid_sets), feval)

    def _boost(self, booster: Any, objective: UserFunction | None) -> bool:
        with self._entered(booster) as session:
            session.start()
            session.secure_if_due()
            (own,) = session.boosters
            own._params = session.params.updated(_without(booster._params, _OF_WHOLE_RUNS))
            session.boost(objective)
            booster._model.trees[:], booster.report = own._model.trees, session.report()
            self._known = self._state(booster)
        if not session.can_go_on:
            self.close(booster)  # other parameters or gradients may yet find a split
        return all(tree.num_leaves == 1 for tree in session.records[-1].trees)

    def _state(self, booster: Any) -> list[Any]:
        return [self._original, self._train_set, *self._valid_sets, *booster._model.trees]

    @contextlib.contextmanager
    def _entered(self, booster: Any) -> Iterator[Session]:
        check_reset(self._original, booster._params)
        if self._session and (self._session.has_stale_data or self._known != self._state(booster)):
            self.close(booster)
        session = self._session or self._open(booster)
        with self._within(booster, session):
            yield session

    @contextlib.contextmanager
    def _within(self, booster: Any, session: Session) -> Iterator[None]:
        try:
            with self._long_run(session.params), session.trainer.activate():
                yield
        except BaseException as error:
            self._drop_session()
            if isinstance(error, Mismatch):
                sound = session.setup.input_rounds + session.verified.rounds
                del booster._model.trees[sound * booster._model.trees_per_round :]
                error.add_note(f"The Booster is back at its {sound} rounds that are known to be sound, and can go on")
            raise

    def _long_run(self, params: Params) -> AbstractContextManager[Stopwatch]:
        return long_run(Params.parse(_without(params, ("num_workers", "scheduler"))), self._cluster)

    def _open(self, booster: Any) -> Session:
        """The Booster takes the session's model, whose features and categories are those of the data."""
        params = with_a_worker_for_each_gpu(Params.parse(_without(booster._params, _OF_WHOLE_RUNS)), self._client)
        # Unlike the Booster itself, this has no best iteration to be cut at.
        whole = booster._from_model(booster._model, params) if booster._model.trees else None
        with contextlib.ExitStack() as stack:
            self._cluster = (
                stack.enter_context(connected(params, self._client)) if wants_cluster(params, self._client) else None
            )
            params = stack.enter_context(with_input_model(params, whole))
            with self._long_run(params) as clock:
                rows = self._train_set._restricted(params.rows, params) if params.rows else self._train_set
                datasets = [rows, *self._valid_sets]
                functions = UserFunctions(lambda probe: datasets[probe.validation])
                evaluation = Evaluation([], [], lambda scores: [], functions, booster._from_model)
                self._session = session = stack.enter_context(open_session(params, datasets, evaluation, clock))
            stack.callback(_stop, session)
            self._stack.enter_context(stack.pop_all())
        model = session.boosters[0]._model
        booster._model, booster._predictor = dataclasses.replace(model, trees=list(model.trees)), None
        self._known = self._state(booster)
        return session

    def _drop_session(self) -> None:
        self._session = self._cluster = None
        self._stack.close()


def _without(params: Params, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in params.settings.items() if name not in names}


def _stop(session: Session) -> None:
    with session.trainer.activate():
        session.trainer.stop()


def _checked(data: Dataset) -> Dataset:
    if not isinstance(data, Dataset):
        raise TypeError(f"Booster takes oocgbm.Dataset objects, not {type(data).__name__}")
    return data
