"""Training that the caller drives a round at a time, behind `Booster.update`.

One session lasts from call to call. If the user changes the data or edits the trees, a new one is built.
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
from oocgbm.datasets.access import check_bins
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.subset import rows_of_run
from oocgbm.model import Model
from oocgbm.model.text_writer import model_text
from oocgbm.params import Params
from oocgbm.params.table import MANY_MODELS
from oocgbm.runs.model_state import ModelState
from oocgbm.runs.opening import continuing, long_run, new_trial, open_session
from oocgbm.runs.recovery import Recovery
from oocgbm.runs.session import Session
from oocgbm.runs.setup import prepare_params
from oocgbm.runs.trial import Evaluation, check_reset, name_scores
from oocgbm.runs.user_functions import UserFunction, UserMetrics, metrics_in, objective_in
from oocgbm.runtime.stopwatch import Stopwatch
from oocgbm_kernels import DeviceError

Result = TypeVar("Result")

_TRAIN_ONLY = ("checkpoint_dir", "time_limit", "input_model", "valid_rows")
# Each fobj is kept until its round's self-check, and may hold an array of gradients. This many force a check.
_MOST_OBJECTIVES_KEPT = 8


class _Step:
    """One call of `update`, kept so that it can be repeated if a fault discards its round."""

    def __init__(self, params: Params, objective: UserFunction | None, previous: "_Step | None") -> None:
        """`previous` is the `_Step` of the round before, or None if that round has passed the self-check."""
        self._params, self.objective = params, objective
        self.objectives_kept: int = previous.objectives_kept + (objective != previous.objective) if previous else 1
        self._answers: dict[bytes, bytes] = {}
        """The hash of the custom objective's gradients, by hash of its scores, to check that a redone round agrees."""

    def run(self, session: Session) -> None:
        session.trials[0].set_params(self._params)
        # Only the first round after a check is sure to get the same scores again, so only its answer is compared.
        session.boost(self.objective if session.has_unverified_rounds or not self.objective else self._ask_objective)

    def _ask_objective(self, scores: np.ndarray, data: Dataset) -> Any:
        assert self.objective is not None
        question, answer = _digest([scores]), self.objective(scores, data)
        with contextlib.suppress(TypeError, ValueError):  # The session says what is wrong with such an answer.
            digest = _digest(answer)
            if self._answers.setdefault(question, digest) != digest:
                raise DeviceError("after a fault, the rounds cannot be grown again: fobj gives other gradients now")
        return answer


def _digest(arrays: Any) -> bytes:
    return b"".join(xxhash.xxh3_64_digest(np.ascontiguousarray(array).data) for array in arrays)


class Stepper:
    """Trains a model a round at a time, for `Booster.update`. Dropping it frees the device and leaves the cluster."""

    def __init__(
        self,
        state: ModelState,
        params: Params,
        train_set: Dataset,
        valid_sets: Mapping[Dataset, str],
        objective: UserFunction | None,
        client: Any,
    ) -> None:
        """`params` are the parameters that training began with; `state.params` may have been reset since."""
        self.state, self.train_set, self.valid_sets = state, train_set, dict(valid_sets)
        self._original, self._objective, self._client = params, objective, client
        self._cluster: Any = None
        self._session: Session | None = None
        self._recovery: Recovery | None = None
        self._known_basis: list[Any] = []
        """The result of `_basis` when the session was last in step. If it differs now, the user changed something."""
        self._steps: dict[int, _Step] = {}
        """The `update` calls whose rounds await the self-check, by round number in the session, from 1."""
        self._healed: list[str] = []
        self._lock, self._is_busy = threading.RLock(), False
        """These keep a self-check, which another thread may start by predicting or saving, out of a running round."""
        self._stack = contextlib.ExitStack()
        weakref.finalize(self, self._stack.close)

    @classmethod
    def for_new_model(cls, given: Mapping[str, Any], train_set: Dataset) -> Self:
        """Return a stepper with the parameters `given`, whose model has the features of `train_set` and no trees."""
        params = prepare_params(given, require_dataset(train_set), Params.num_iterations)
        params.refuse((*_TRAIN_ONLY, *MANY_MODELS), "Booster(train_set=), unlike train")
        state = ModelState(Model(), params)
        stepper = cls(state, params, train_set, {}, objective_in(given), None)
        stepper._open()
        return stepper

    def close(self) -> None:
        with self._lock:
            self.verify()
            self._drop_session()

    def verify(self) -> None:
        """Run the self-check on the latest rounds. While a round or an evaluation is under way, this does nothing."""
        if self._steps and not self._is_busy:
            with self._lock:
                if self._steps and self._session:
                    self._run_with_recovery(self._session, self._session.verify_and_save)

    def add_valid(self, data: Dataset, name: str) -> None:
        check_bins(require_dataset(data), self._original, self.train_set)
        self.valid_sets[data] = name

    def update(self, train_set: Dataset | None, objective: UserFunction | None) -> bool:
        """Add a round, and return whether it found no split. After a failure, the data and objective are as before."""
        state = self.state
        check_reset(self._original, state.params)
        before = self._original, self.train_set, state.params, state.model, state.origins
        try:
            self.train_set = self.train_set if train_set is None else require_dataset(train_set)
            if objective is not None and self._original.objective != "custom":
                custom = {"objective": "custom", "metric": self._original.metric or "none"}
                self._original, state.params = self._original.updated(custom), state.params.updated(custom)
            with self._lock:
                return self._boost(objective or self._objective)
        except BaseException:
            self._original, self.train_set, state.params, state.model, state.origins = before
            raise

    def evaluate(self, named: Mapping[Dataset, str], feval: UserMetrics) -> list[EvalResult]:
        """Compute the metrics and `feval` on `named`, {Dataset: its name}. A new Dataset becomes a validation set."""
        for data, name in named.items():
            if data is not self.train_set and data not in self.valid_sets:
                self.add_valid(data, name)
        datasets = [self.train_set, *self.valid_sets]

        def evaluate() -> list[Scores]:
            session.start()
            probes = [Probe(datasets.index(data)) for data in named]
            return session.evaluate(session.trials[0], probes, metrics_in(feval))

        with self._lock:
            session = self._current_session()
            scores = self._run_with_recovery(session, evaluate)
        return [EvalResult(*result) for result in name_scores(list(named.values()), scores)]

    def _boost(self, objective: UserFunction | None) -> bool:
        session = self._current_session()
        params = session.params.updated(_without(self.state.params, _TRAIN_ONLY))

        def boost() -> None:
            session.start()
            session.verify_and_save_if_due()
            previous = self._steps.get(session.position.rounds) if session.has_unverified_rounds else None
            (step := _Step(params, objective, previous)).run(session)
            self._steps[session.position.rounds] = step
            session.is_check_due |= step.objectives_kept >= _MOST_OBJECTIVES_KEPT

        self._run_with_recovery(session, boost)
        if not session.trials[0].can_go_on:
            self.close()  # A new session may yet find a split, with other parameters or gradients.
        return all(tree.num_leaves == 1 for tree in filter(None, session.records[-1].trees))

    def _basis(self) -> list[Any]:
        """Return the current parameters, Datasets and trees. When this list changes, a new session has to be opened."""
        return [self._original, self.train_set, *self.valid_sets, *self.state.model.trees]

    def _current_session(self) -> Session:
        """Return the open session, or a new one if there is none or the user has changed the data or the trees."""
        check_reset(self._original, self.state.params)
        if self._session and (self._session.has_stale_data or self._known_basis != self._basis()):
            self.close()
        return self._session or self._open()

    def _run_with_recovery(self, session: Session, action: Callable[[], Result]) -> Result:
        """Run `action`, recovering from faults as `train` does, and then copy the session's trees into the model."""

        def attempt() -> Result:
            if not session.trainer.is_started:
                self._catch_up(session)
            return action()

        assert self._recovery is not None
        model, is_current = self.state.model, self._known_basis == self._basis()
        was_started, was_busy = session.trainer.is_started, self._is_busy
        try:
            self._is_busy = True
            with self._long_run(session.params):
                result = self._recovery.run(attempt)
        except BaseException as error:
            sound = session.spec.input_rounds + session.verified.rounds
            is_lasting = isinstance(error, DeviceError) or (isinstance(error, Exception) and not was_started)
            if model.rounds <= sound:
                self._drop_session()
            elif is_lasting:
                session.drop_unverified()
                _replay(session)
                model.trees[:] = session.trials[0].models[0].model.trees
                self._drop_session()
                error.add_note(f"The Booster is back at its {sound} rounds that are known to be sound, and can go on")
            else:  # Ctrl-C can leave a kernel's sums half made. The next call grows the unchecked rounds again.
                session.drop_unverified()
                _stop(session)
            raise
        finally:
            self._is_busy = was_busy
        self._steps = {number: step for number, step in self._steps.items() if number > session.verified.rounds}
        model.trees[:] = session.trials[0].models[0].model.trees
        self.state.report = session.report(session.trials[0]) | {"healed": list(self._healed)}
        self._known_basis = self._basis() if is_current else []
        return result

    def _catch_up(self, session: Session) -> None:
        """Rebuild the session's models from its recorded rounds, and regrow the rounds that a fault discarded."""
        _replay(session)
        while step := self._steps.get(session.position.rounds + 1):
            session.start()
            step.run(session)

    def _long_run(self, params: Params) -> AbstractContextManager[Stopwatch]:
        return long_run(Params.parse(_without(params, ("num_workers", "scheduler"))), self._cluster)

    def _open(self) -> Session:
        """Open a session, and set `state.model` to the session's model, whose features are those of the data."""
        state = self.state
        params = with_a_worker_for_each_gpu(Params.parse(_without(state.params, _TRAIN_ONLY)), self._client)
        with contextlib.ExitStack() as stack:
            self._cluster = (
                stack.enter_context(connected(params, self._client)) if wants_cluster(params, self._client) else None
            )
            if state.model.trees:
                params = stack.enter_context(continuing(params, model_text(state.model), state.origins))
            with self._long_run(params) as clock:
                # The rows that `train` held out stay out.
                rows, _ = rows_of_run(self.train_set, params.updated({"valid_rows": state.params.valid_rows}))
                datasets = [rows, *self.valid_sets]
                trial = new_trial(params, datasets, Evaluation.of_datasets(datasets), clock)
                self._session = session = stack.enter_context(open_session([trial], clock))
            stack.callback(_stop, session)
            self._stack.enter_context(stack.pop_all())
        self._recovery = Recovery(session, keeps_rounds=True)
        self._recovery.healed = self._healed
        model = trial.models[0].model
        state.model, state.origins = dataclasses.replace(model, trees=list(model.trees)), trial.origins
        self._known_basis = self._basis()
        return session

    def _drop_session(self) -> None:
        self._session = self._cluster = self._recovery = None
        self._steps = {}
        self._stack.close()


def _without(params: Params, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in params.settings.items() if name not in names}


def _replay(session: Session) -> None:
    (trial,) = session.trials
    trial.rewind()
    for index in range(session.position.rounds):
        session.replay_round(trial, index)


def _stop(session: Session) -> None:
    with session.trainer.activate():
        session.trainer.stop()


def require_dataset(data: Dataset) -> Dataset:
    if not isinstance(data, Dataset):
        raise TypeError(f"Booster takes oocgbm.Dataset objects, not {type(data).__name__}")
    return data
