"""Training that the caller drives a round at a time, behind `Booster.update`.

A session lasts from call to call. When the data or the trees change otherwise, it is built again from the model.
"""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar

import numpy as np
import xxhash

from oocgbm.boosting.training_protocol import Probe, Scores
from oocgbm.callback import EvalResult
from oocgbm.dask_cluster.connection import connected, wants_cluster, with_a_worker_for_each_gpu
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.subset import rows_of_run
from oocgbm.model import Model
from oocgbm.params import Params
from oocgbm.runs.input_model import with_input_model
from oocgbm.runs.opening import long_run, open_session
from oocgbm.runs.recovery import Recovery
from oocgbm.runs.session import Evaluation, Session, check_reset
from oocgbm.runs.setup import prepare_params
from oocgbm.runs.user_functions import UserFunction, UserFunctions, UserMetrics, metrics_in, objective_in
from oocgbm.runtime.stopwatch import Stopwatch
from oocgbm_kernels import DeviceError

Result = TypeVar("Result")

_OF_WHOLE_RUNS = ("checkpoint_dir", "time_limit", "input_model", "valid_rows")
# Each fobj is kept until its round has been checked, and a new one may hold an array of gradients.
_MOST_OBJECTIVES_KEPT = 8


class _Step:
    """One call of `update`, which can be repeated if a fault takes its round back."""

    def __init__(self, params: Params, objective: UserFunction | None, previous: "_Step | None") -> None:
        """`previous` made the round before, if that has not been checked yet."""
        self._params, self._objective = params, objective
        self.objectives_kept: int = previous.objectives_kept + (objective != previous._objective) if previous else 1
        self._answers: dict[bytes, bytes] = {}
        """A digest of the objective's answer, by that of the scores."""

    def take(self, session: Session) -> None:
        session.boosters[0]._params = self._params
        # Only the first round after a check is sure to get the same scores again, so only its answer is compared.
        session.boost(self._objective if session.has_unverified_rounds or not self._objective else self._ask_objective)

    def _ask_objective(self, scores: np.ndarray, data: Dataset) -> Any:
        assert self._objective is not None
        question, answer = _digest([scores]), self._objective(scores, data)
        with contextlib.suppress(TypeError, ValueError):  # The session says what is wrong with such an answer.
            digest = _digest(answer)
            if self._answers.setdefault(question, digest) != digest:
                raise DeviceError("after a fault, the rounds cannot be grown again: fobj gives other gradients now")
        return answer


def _digest(arrays: Any) -> bytes:
    return b"".join(xxhash.xxh3_64_digest(np.ascontiguousarray(array).data) for array in arrays)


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
        self._recovery: Recovery | None = None
        self._known: list[Any] = []
        """What the session was built from, and the Booster's trees as it knows them."""
        self._steps: dict[int, _Step] = {}
        """The calls that made the Booster's unverified rounds, by the session's round from 1."""
        self._healed: list[str] = []
        self._lock, self._is_busy = threading.RLock(), False
        """Another thread may predict or save, and its check must not meet a round that is half done."""
        self._stack = contextlib.ExitStack()
        weakref.finalize(self, self._stack.close)

    @classmethod
    def for_new(cls, booster: Any, given: Mapping[str, Any], train_set: Dataset) -> Self:
        """Gives the Booster its model, without trees."""
        params = prepare_params(given, _checked(train_set), Params.num_iterations)
        params.refuse(_OF_WHOLE_RUNS, "Booster(train_set=), unlike train")
        booster._adopt(Model([], "", 1, 1, 0, [], [], {}), params)
        stepper = cls(params, train_set, {}, objective_in(given), None)
        stepper._open(booster)
        return stepper

    def close(self, booster: Any) -> None:
        with self._lock:
            self.settle(booster)
            self._drop_session()

    def settle(self, booster: Any) -> None:
        """Has the self-check pass the latest rounds. While a round or an evaluation is under way, it does nothing."""
        if self._steps and not self._is_busy:
            with self._lock:
                if self._steps and self._session:
                    self._healing(booster, self._session, self._session.secure)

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
            with self._lock:
                return self._boost(booster, objective or self._objective)
        except BaseException:
            self._original, self._train_set, booster._params, booster._model = before
            raise

    def evaluate(self, booster: Any, named: Mapping[Dataset, str], feval: UserMetrics) -> list[EvalResult]:
        for data, name in named.items():
            if data is not self._train_set and data not in self._valid_sets:
                self.add_valid(data, name)
        datasets = [self._train_set, *self._valid_sets]

        def evaluate() -> list[Scores]:
            session.start()
            return session.evaluate([Probe(datasets.index(data)) for data in named], metrics_in(feval))

        with self._lock:
            session = self._current(booster)
            scores = self._healing(booster, session, evaluate)
        return [EvalResult(name, *score) for name, own in zip(named.values(), scores, strict=True) for score in own]

    def evaluate_training(self, booster: Any, feval: UserMetrics) -> list[EvalResult]:
        return self.evaluate(booster, {self._train_set: booster._train_data_name or "training"}, feval)

    def evaluate_validation(self, booster: Any, feval: UserMetrics) -> list[EvalResult]:
        return self.evaluate(booster, dict(self._valid_sets), feval)

    def _boost(self, booster: Any, objective: UserFunction | None) -> bool:
        session = self._current(booster)
        params = session.params.updated(_without(booster._params, _OF_WHOLE_RUNS))

        def boost() -> None:
            session.start()
            session.secure_if_due()
            previous = self._steps.get(session.position.rounds) if session.has_unverified_rounds else None
            (step := _Step(params, objective, previous)).take(session)
            self._steps[session.position.rounds] = step
            session.is_check_due |= step.objectives_kept >= _MOST_OBJECTIVES_KEPT

        self._healing(booster, session, boost)
        if not session.can_go_on:
            self.close(booster)  # other parameters or gradients may yet find a split
        return all(tree.num_leaves == 1 for tree in session.records[-1].trees)

    def _state(self, booster: Any) -> list[Any]:
        return [self._original, self._train_set, *self._valid_sets, *booster._model.trees]

    def _current(self, booster: Any) -> Session:
        """A session that has the Booster's data and trees as they are now."""
        check_reset(self._original, booster._params)
        if self._session and (self._session.has_stale_data or self._known != self._state(booster)):
            self.close(booster)
        return self._session or self._open(booster)

    def _healing(self, booster: Any, session: Session, action: Callable[[], Result]) -> Result:
        """Runs `action` through any fault, as `train` would, and then gives the Booster the session's trees."""

        def attempt() -> Result:
            if not session.trainer.is_started:
                self._catch_up(session)
            return action()

        assert self._recovery is not None
        trees, is_current = booster._model.trees, self._known == self._state(booster)
        was_started, was_busy = session.trainer.is_started, self._is_busy
        try:
            self._is_busy = True
            with self._long_run(session.params):
                result = self._recovery.run(attempt)
        except BaseException as error:
            sound = session.setup.input_rounds + session.verified.rounds
            is_lasting = isinstance(error, DeviceError) or (isinstance(error, Exception) and not was_started)
            if booster._model.rounds <= sound:
                self._drop_session()
            elif is_lasting:
                self._drop_session()
                del trees[sound * booster._model.trees_per_round :]
                error.add_note(f"The Booster is back at its {sound} rounds that are known to be sound, and can go on")
            else:  # Ctrl-C can leave a kernel's sums half made. The next call grows the unchecked rounds again.
                session.drop_unverified()
                _stop(session)
            raise
        finally:
            self._is_busy = was_busy
        self._steps = {number: step for number, step in self._steps.items() if number > session.verified.rounds}
        trees[:] = session.boosters[0]._model.trees
        booster.report = session.report() | {"healed": list(self._healed)}
        self._known = self._state(booster) if is_current else []
        return result

    def _catch_up(self, session: Session) -> None:
        """Grows the rounds again that a fault has taken from the session."""
        session.rewind()
        for index in range(session.position.rounds):
            session.repeat(index)
        while step := self._steps.get(session.position.rounds + 1):
            session.start()
            step.take(session)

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
                # The rows that `train` held out stay out.
                rows, _ = rows_of_run(self._train_set, params.updated({"valid_rows": booster._params.valid_rows}))
                datasets = [rows, *self._valid_sets]
                functions = UserFunctions(lambda probe: datasets[probe.validation])
                evaluation = Evaluation([], [], lambda scores: [], functions, booster._from_model)
                self._session = session = stack.enter_context(open_session(params, datasets, evaluation, clock))
            stack.callback(_stop, session)
            self._stack.enter_context(stack.pop_all())
        self._recovery = Recovery(session, keeps_rounds=True)
        self._recovery.healed = self._healed
        model = session.boosters[0]._model
        booster._model, booster._predictor = dataclasses.replace(model, trees=list(model.trees)), None
        booster._origins = session.boosters[0]._origins
        self._known = self._state(booster)
        return session

    def _drop_session(self) -> None:
        self._session = self._cluster = self._recovery = None
        self._steps = {}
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
