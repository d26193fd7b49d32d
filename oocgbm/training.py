"""`train`, which trains one model and evaluates it on validation sets."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from oocgbm.booster import Booster, booster_of, lending
from oocgbm.boosting.training_protocol import Probe
from oocgbm.callback import Callback
from oocgbm.dask_cluster.connection import with_a_worker_for_each_gpu
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.subset import rows_of_run
from oocgbm.errors import ParameterError
from oocgbm.init_model import InputModel, with_input_model
from oocgbm.params import Params
from oocgbm.params.table import MANY_MODELS
from oocgbm.runs.audience import Audience, Outcome, checked_callbacks
from oocgbm.runs.data_in_use import DataInUse
from oocgbm.runs.loop import run_rounds, write_run_report
from oocgbm.runs.opening import long_run, new_trial, open_session
from oocgbm.runs.session import Session
from oocgbm.runs.setup import prepare_params, shown_params
from oocgbm.runs.stepper import Stepper
from oocgbm.runs.trial import Evaluation, Trial
from oocgbm.runs.user_functions import UserMetrics, metrics_in, objective_in
from oocgbm.runtime.stopwatch import Stopwatch


def train(
    params: Mapping[str, Any] | Params,
    train_set: Dataset,
    num_boost_round: int = 100,
    valid_sets: Sequence[Dataset] | Dataset | None = None,
    valid_names: Sequence[str] | str | None = None,
    feval: UserMetrics = None,
    init_model: InputModel | None = None,
    keep_training_booster: bool = False,
    callbacks: Sequence[Callback] | None = None,
    *,
    client: Any = None,
) -> Booster:
    """Train a model, as `lightgbm.train` does. `num_iterations` in `params` overrides `num_boost_round`.

    `params["objective"]` may be a function of the raw scores and the Dataset that returns gradients and hessians.
    `feval` is a function of the predictions and the Dataset that returns (name, value, is_higher_better), or a list.

    The result is `init_model`, a Booster or a file, plus `num_boost_round` rounds. With `checkpoint_dir`, the same
    call resumes a run that was stopped or killed. With `client`, a dask client, its workers do the work.
    With `keep_training_booster`, the Booster keeps the data for `update` and `eval`, and the rounds after the best.

    The booster's `report` says how the run went: its device, time per round, bytes moved and metrics.
    """
    named_sets = name_sets(train_set, valid_sets, valid_names)
    call = TrainCall(params, train_set, num_boost_round, named_sets, feval, callbacks or ())
    params = with_a_worker_for_each_gpu(call.params, client)
    given = [train_set, *named_sets.values()]
    with with_input_model(params, init_model) as params, long_run(params, client, given) as clock:
        trial = call.specify(params, clock)
        with open_session([trial], clock) as session, call.attending(session) as audience:
            (outcome,) = run_rounds(session, [audience])
        write_run_report(outcome.report, params, trial.origins)
    return call.finish(outcome, keep_training_booster, client)


class TrainCall:
    """The steps of `train` for one model, which `train_many` takes for each of its own."""

    def __init__(
        self,
        given: Mapping[str, Any] | Params,
        train_set: Dataset,
        rounds: int,
        named_sets: Mapping[str, Dataset],
        feval: UserMetrics,
        callbacks: Sequence[Callback],
    ) -> None:
        """Check the arguments, as far as that is possible without the data."""
        self._given, self._train_set, self._named, self._callbacks = given, train_set, dict(named_sets), callbacks
        self._objective, self._metrics = objective_in(given), metrics_in(feval)
        self.params = params = prepare_params(given, train_set, rounds)
        params.refuse(MANY_MODELS, "train, which returns one model (train_many takes it)")
        if params.early_stopping_round > 0 and not (
            (named_sets or params.valid_rows) and (params.metric or self._metrics)
        ):
            raise ParameterError(
                f"early_stopping_round={params.early_stopping_round} needs a validation set and a metric"
            )
        if params.is_provide_training_metric and train_set not in named_sets.values():
            self._named = {"training": train_set} | self._named
        params.refuse(("fold_file", "group_file"), "train")

    def specify(self, params: Params, clock: Stopwatch) -> Trial:
        """Open and check the data. `params` are the call's own, with those that the run has settled."""
        train_set, named = self._train_set, self._named
        rows, validation_rows = rows_of_run(train_set, params)
        if validation_rows is not None:
            named["valid_rows"] = validation_rows
        self._others = others = list(dict.fromkeys(data for data in named.values() if data is not train_set))
        probes = [Probe(0 if data is train_set else 1 + others.index(data)) for data in named.values()]
        datasets, functions = [rows, *others], (self._objective, self._metrics)
        evaluation = Evaluation(lambda probe: datasets[probe.validation], *functions, list(named), probes)
        self._trial = new_trial(params, datasets, evaluation, clock)
        self._callbacks = checked_callbacks(self._trial, self._callbacks)
        return self._trial

    @contextlib.contextmanager
    def attending(self, session: Session) -> Iterator[Audience]:
        trial, train_set = self._trial, self._train_set
        booster = self._booster
        if training_names := [name for name, data in self._named.items() if data is train_set]:
            booster.set_train_data_name(training_names[0])
        shown, booster.params = shown_params(self._given, trial.params, train_set)
        probes = zip(self._named, trial.evaluation.probes, strict=True)
        held_out = {name: probe for name, probe in probes if probe.validation}
        originals = {data: Probe(number) for number, data in enumerate([train_set, *self._others])}
        booster.best_iteration = 0
        with lending(booster, DataInUse(session, trial, Probe(), held_out, originals)):
            yield Audience(session, trial, booster, self._callbacks, shown)

    def finish(self, outcome: Outcome, keeps_training: bool = False, client: Any = None) -> Booster:
        booster, (state,), train_set = self._booster, self._trial.models, self._train_set
        booster.best_iteration, results, _, booster.report = outcome
        for name, metric, value, *_ in results:
            booster.best_score[name][metric] = value
        if keeps_training:
            validation = {data: name for name, data in self._named.items() if data is not train_set}
            booster._stepper = Stepper(state, self._trial.params, train_set, validation, self._objective, client)
        elif booster.best_iteration > 0:
            del state.model.trees[booster.best_iteration * state.model.trees_per_round :]
        return booster

    @functools.cached_property
    def _booster(self) -> Booster:
        return booster_of(self._trial.models[0])


def name_sets(
    train_set: Dataset, valid_sets: Sequence[Dataset] | Dataset | None, valid_names: Sequence[str] | str | None
) -> dict[str, Dataset]:
    """Return `valid_sets` by name, `train_set` first if it is one. Unnamed ones get "training" or "valid_N"."""
    sets = [valid_sets] if isinstance(valid_sets, Dataset) else list(valid_sets or ())
    for data in (train_set, *sets):
        if not isinstance(data, Dataset):
            raise TypeError(f"train takes oocgbm.Dataset objects, not {type(data).__name__}")
    names = [valid_names] if isinstance(valid_names, str) else list(valid_names or ())
    names += ["training" if sets[index] is train_set else f"valid_{index}" for index in range(len(names), len(sets))]
    named = dict(sorted(zip(names, sets, strict=False), key=lambda pair: pair[1] is not train_set))
    if len(named) < len(sets):
        raise ParameterError(f"valid_names must differ from each other: {names}")
    return named
