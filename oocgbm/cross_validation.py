"""`cv`: trains all the folds side by side, so that they share each scan of the store."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oocgbm.booster import booster_of, lending, state_of
from oocgbm.boosting.training_protocol import Probe, Scores
from oocgbm.callback import Callback, EvalResult
from oocgbm.cv_booster import CVBooster
from oocgbm.dask_cluster.connection import with_a_worker_for_each_gpu
from oocgbm.datasets.access import open_dataset
from oocgbm.datasets.dataset import Dataset, Subset
from oocgbm.datasets.folds import make_folds
from oocgbm.datasets.subset import rows_of_run
from oocgbm.errors import ParameterError
from oocgbm.fold_preprocessing import FoldInput, Preprocessor, preprocess
from oocgbm.init_model import InputModel, with_input_model
from oocgbm.params import Params
from oocgbm.params.spellings import overridden, without
from oocgbm.params.table import MANY_MODELS
from oocgbm.prediction.out_of_fold import check_out_of_fold, write_out_of_fold
from oocgbm.runs.audience import Audience, Outcome, checked_callbacks
from oocgbm.runs.data_in_use import DataInUse
from oocgbm.runs.loop import run_rounds, write_run_report
from oocgbm.runs.opening import long_run, new_trial, open_separate_folds, open_session
from oocgbm.runs.session import Session
from oocgbm.runs.setup import prepare_params, shown_params
from oocgbm.runs.stepper import Stepper
from oocgbm.runs.trial import Evaluation, Trial
from oocgbm.runs.user_functions import UserMetrics, metrics_in, objective_in
from oocgbm.runtime import progress
from oocgbm.runtime.stopwatch import Stopwatch
from oocgbm.runtime.watchdog import watching
from oocgbm.training_data.sets import Fold


def cv(
    params: Mapping[str, Any] | Params,
    train_set: Dataset,
    num_boost_round: int = 100,
    folds: Any = None,
    nfold: int = 5,
    stratified: bool = True,
    shuffle: bool = True,
    metrics: str | Sequence[str] | None = None,
    feval: UserMetrics = None,
    init_model: InputModel | None = None,
    fpreproc: Preprocessor | None = None,
    seed: int = 0,
    callbacks: Sequence[Callback] | None = None,
    eval_train_metric: bool = False,
    return_cvbooster: bool = False,
    *,
    groups: ArrayLike | None = None,
    client: Any = None,
) -> dict[str, Any]:
    """Cross-validate, as `lightgbm.cv` does. Returns `{"valid auc-mean": [per round], "valid auc-stdv": ...}`.

    `folds` is (train, test) pairs of row numbers, or a scikit-learn splitter. Without it there are `nfold` folds,
    drawn with `seed`. `groups` has an id for each row, and keeps the rows that share one in the same fold.
    Early stopping watches the mean over the folds, and cuts the results at the best round.
    `params` overrides the arguments of the same names, but `metrics` overrides `params`.
    The parameters `fold_column` and `fold_group` take the folds or the groups from a kept column, and `oof` names a
    file for the out-of-fold predictions. With `client`, a dask client, its workers do the work.

    `fpreproc(training, test, params)` returns those three anew for each fold. The folds then share no scans.
    """
    if not isinstance(train_set, Dataset):
        raise TypeError(f"cv takes an oocgbm.Dataset, not {type(train_set).__name__}")
    if not (fpreproc is None or callable(fpreproc)):
        raise TypeError(f"fpreproc must be a function, not {type(fpreproc).__name__}")
    choice = FoldChoice(folds, nfold, stratified, shuffle, seed, groups)
    call = CvCall(params, train_set, num_boost_round, choice, metrics, feval, callbacks or (), eval_train_metric)
    if fpreproc:
        call.params.refuse(["oof"], "cv with fpreproc, whose folds have other data")
    params = with_a_worker_for_each_gpu(call.params, client)
    with with_input_model(params, init_model) as params, long_run(params, client, [train_set]) as clock:
        if fpreproc:
            opening = call.open_separately(fpreproc, params, clock)
        else:
            opening = open_session([call.specify(params, clock)], clock)
        with opening as session, call.attending(session) as audience:
            (outcome,) = run_rounds(session, [audience])
        write_run_report(outcome.report, params, session.trials[0].origins)
    return call.finish(outcome, return_cvbooster, client)


class FoldChoice(NamedTuple):
    """The arguments of `cv` that decide the folds."""

    folds: Any
    nfold: int
    stratified: bool
    shuffle: bool
    seed: int
    groups: ArrayLike | None


class CvCall:
    """The steps of `cv` for one set of parameters, which `cv_many` takes for each of its own."""

    def __init__(
        self,
        given: Mapping[str, Any] | Params,
        train_set: Dataset,
        rounds: int,
        choice: FoldChoice,
        metrics: str | Sequence[str] | None,
        feval: UserMetrics,
        callbacks: Sequence[Callback],
        evaluates_training: bool,
    ) -> None:
        """Check the arguments, as far as that is possible without the data."""
        self._train_set, self._choice, self._callbacks = train_set, choice, callbacks
        self._objective, self._functions = objective_in(given), metrics_in(feval)
        self._given = overridden(given.settings if isinstance(given, Params) else given, {"metric": metrics})
        self.params = params = prepare_params(self._given, train_set, rounds)
        params.refuse(MANY_MODELS, "cv, which tries one set of parameters (cv_many takes it)")
        params.refuse(("valid", "valid_rows"), "cv, which validates on its folds")
        if params.oof:
            check_out_of_fold(train_set, params)
        if params.early_stopping_round > 0 and not (params.metric or self._functions):
            raise ParameterError(f"early_stopping_round={params.early_stopping_round} needs a metric")
        nfold = None if choice.nfold == Params.nfold else choice.nfold
        arguments = {"nfold": nfold, "stratified": choice.stratified, "shuffle": choice.shuffle}
        self._fold_params = params.updated({name: own for name, own in arguments.items() if name not in params.given})
        self._names = ["train", "valid"] if evaluates_training or params.is_provide_training_metric else ["valid"]

    def specify(self, params: Params, clock: Stopwatch) -> Trial:
        """Open and check the data. `params` are the call's own, with those that the run has settled."""
        rows, pairs, evaluation = self._make_folds(params, clock)
        # A fold's Datasets hold only its own rows already.
        own = Params.parse(without(params.settings, "rows"))
        self._inputs = [FoldInput(own, *pair, self._given) for pair in pairs]
        return self._adopt(new_trial(params, [rows], evaluation, clock, [Fold(*split) for split in self._splits]))

    @contextlib.contextmanager
    def open_separately(self, fpreproc: Preprocessor, params: Params, clock: Stopwatch) -> Iterator[Session]:
        _, pairs, evaluation = self._make_folds(params, clock)
        with clock.timing("callbacks"), progress.task("Running fpreproc"):
            self._inputs = preprocess(fpreproc, pairs, self._shown, params)
        folds = [fold[:3] for fold in self._inputs]
        with open_separate_folds(params, self._train_set, folds, evaluation, clock) as session:
            self._adopt(session.trials[0])
            yield session

    @contextlib.contextmanager
    def attending(self, session: Session) -> Iterator[Audience]:
        with contextlib.ExitStack() as stack:
            for number, (booster, fold) in enumerate(zip(self._model.boosters, self._inputs, strict=True)):
                booster.params = shown_params(fold.given, fold.params, fold.training)[1]
                validation = {name: Probe(0, number, name == "valid") for name in self._names}
                stack.enter_context(lending(booster, DataInUse(session, self._trial, Probe(0, number), validation, {})))
            yield Audience(session, self._trial, self._model, self._callbacks, self._shown)

    def finish(self, outcome: Outcome, returns_boosters: bool, client: Any) -> dict[str, Any]:
        model, params = self._model, self._trial.params
        for booster, fold in zip(model.boosters, self._inputs, strict=True) if returns_boosters else ():
            state, sets = state_of(booster), {"train": fold.training, "valid": fold.test}
            state.params = fold.params.updated({name: state.params.settings.get(name) for name in state.reset_names})
            valid_sets = {sets[name]: name for name in self._names}
            booster._stepper = Stepper(state, fold.params, fold.training, valid_sets, self._objective, client)
        model.report, rounds = outcome.report, None
        if outcome.best_iteration:
            model.best_iteration, rounds = (
                outcome.best_iteration,
                outcome.best_iteration - self._trial.spec.input_rounds,
            )
            for booster in model.boosters:
                booster.best_iteration = outcome.best_iteration
        if params.oof and not (outcome.report["stopped_by"] or outcome.report.get("failure")):
            models = [state_of(booster).model.select_rounds(0, outcome.best_iteration) for booster in model.boosters]
            with watching(params):
                write_out_of_fold(self._train_set, models, [held_out for _, held_out in self._splits], params)
        history: dict[str, Any] = {}
        for result in (EvalResult(*result) for results in outcome.history[:rounds] for result in results):
            for name, value in result.statistics().items():
                history.setdefault(f"{result.dataset_name} {name}", []).append(value)
        return history | ({"cvbooster": model} if returns_boosters else {})

    @functools.cached_property
    def _model(self) -> CVBooster:
        model = CVBooster()
        model.boosters = list(map(booster_of, self._trial.models))
        return model

    def _adopt(self, trial: Trial) -> Trial:
        self._trial, self._callbacks = trial, checked_callbacks(trial, self._callbacks)
        return trial

    def _make_folds(
        self, params: Params, clock: Stopwatch
    ) -> tuple[Dataset, list[tuple[Dataset, Dataset]], Evaluation]:
        """Return the run's rows, each fold's training and test rows, and how those are evaluated."""
        train_set, choice, names = self._train_set, self._choice, self._names
        with clock.timing("binning"):
            rows, _ = rows_of_run(train_set, params)
            open_dataset(train_set, params)
        seed = operator.index(choice.seed)
        splits = make_folds(train_set, self._fold_params, folds=choice.folds, groups=choice.groups, seed=seed)

        def dataset_of(probe: Probe) -> Dataset:
            return Subset(train_set, lambda: splits[probe.model][probe.held_out])

        self._splits, self._shown = splits, shown_params(self._given, params, train_set)[0]
        probes = [Probe(0, fold, name == "valid") for name in names for fold in range(len(splits))]
        pairs = [(dataset_of(Probe(0, fold)), dataset_of(Probe(0, fold, True))) for fold in range(len(splits))]
        return rows, pairs, Evaluation(dataset_of, self._objective, self._functions, names, probes, _average_over_folds)


def _average_over_folds(names: Sequence[str], scores: Sequence[Scores]) -> list[EvalResult]:
    """Return each metric's mean and deviation over the folds. `scores` has all folds of `names[0]`, then the next's."""
    results, folds = [], len(scores) // len(names)
    for index, name in enumerate(names):
        for by_fold in zip(*scores[index * folds :][:folds], strict=True):
            (metric, *_), values, (maximize, *_) = zip(*by_fold, strict=True)
            with np.errstate(invalid="ignore", over="ignore"):
                results.append(EvalResult(name, metric, float(np.mean(values)), maximize, float(np.std(values))))
    return results
