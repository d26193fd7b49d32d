"""`cv`: trains all the folds side by side, so that they share each scan of the store."""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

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
from oocgbm.prediction.out_of_fold import check_out_of_fold, write_out_of_fold
from oocgbm.runs.data_in_use import DataInUse
from oocgbm.runs.loop import run_rounds
from oocgbm.runs.opening import long_run, open_separate_folds, open_session
from oocgbm.runs.session import Evaluation, Session
from oocgbm.runs.setup import prepare_params, shown_params
from oocgbm.runs.stepper import Stepper
from oocgbm.runs.user_functions import UserMetrics, metrics_in, objective_in
from oocgbm.runtime import progress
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
    objective, functions = objective_in(params), metrics_in(feval)
    given = overridden(params.settings if isinstance(params, Params) else params, {"metric": metrics})
    params = prepare_params(given, train_set, num_boost_round)
    params.refuse(("valid", "valid_rows"), "cv, which validates on its folds")
    if fpreproc:
        params.refuse(["oof"], "cv with fpreproc, whose folds have other data")
    if params.oof:
        check_out_of_fold(train_set, params)
    if params.early_stopping_round > 0 and not (params.metric or functions):
        raise ParameterError(f"early_stopping_round={params.early_stopping_round} needs a metric")
    arguments = {"nfold": None if nfold == Params.nfold else nfold, "stratified": stratified, "shuffle": shuffle}
    fold_params = params.updated({name: value for name, value in arguments.items() if name not in params.given})

    params = with_a_worker_for_each_gpu(params, client)
    with with_input_model(params, init_model) as params, long_run(params, client, [train_set]) as clock:
        with clock.timing("binning"):
            rows, _ = rows_of_run(train_set, params)
            open_dataset(train_set, params)
        splits = make_folds(train_set, fold_params, folds=folds, groups=groups, seed=operator.index(seed))

        def dataset_of(probe: Probe) -> Dataset:
            return Subset(train_set, lambda: splits[probe.model][probe.held_out])

        names = ["train", "valid"] if eval_train_metric or params.is_provide_training_metric else ["valid"]
        probes = [Probe(0, fold, name == "valid") for name in names for fold in range(len(splits))]
        evaluation = Evaluation(dataset_of, objective, functions, names, probes, _average_over_folds)
        shown, _ = shown_params(given, params, train_set)
        pairs = [(dataset_of(Probe(0, fold)), dataset_of(Probe(0, fold, True))) for fold in range(len(splits))]
        opening: contextlib.AbstractContextManager[Session]
        if fpreproc is None:
            # A fold's Datasets hold only its own rows already.
            inputs = [FoldInput(Params.parse(without(params.settings, "rows")), *pair, given) for pair in pairs]
            opening = open_session(params, [rows], evaluation, clock, [Fold(*split) for split in splits])
        else:
            with clock.timing("callbacks"), progress.task("Running fpreproc"):
                inputs = preprocess(fpreproc, pairs, shown, params)
            opening = open_separate_folds(params, train_set, [fold[:3] for fold in inputs], evaluation, clock)
        with opening as session, contextlib.ExitStack() as stack:
            model = CVBooster()
            model.boosters = list(map(booster_of, session.models))
            for number, (booster, fold) in enumerate(zip(model.boosters, inputs, strict=True)):
                booster.params = shown_params(fold.given, fold.params, fold.training)[1]
                validation = {name: Probe(0, number, name == "valid") for name in names}
                stack.enter_context(lending(booster, DataInUse(session, Probe(0, number), validation, {})))
            outcome = run_rounds(session, model, callbacks or (), shown)

    for booster, fold in zip(model.boosters, inputs, strict=True) if return_cvbooster else ():
        state, sets = state_of(booster), {"train": fold.training, "valid": fold.test}
        state.params = fold.params.updated({name: state.params.settings.get(name) for name in state.reset_names})
        valid_sets = {sets[name]: name for name in names}
        booster._stepper = Stepper(state, fold.params, fold.training, valid_sets, objective, client)
    model.report, rounds = outcome.report, None
    if outcome.best_iteration:
        model.best_iteration, rounds = outcome.best_iteration, outcome.best_iteration - session.spec.input_rounds
        for booster in model.boosters:
            booster.best_iteration = outcome.best_iteration
    if params.oof and not outcome.report["stopped_by"]:
        models = [state_of(booster).model.select_rounds(0, outcome.best_iteration) for booster in model.boosters]
        with watching(params):
            write_out_of_fold(train_set, models, [held_out for _, held_out in splits], params)
    history: dict[str, Any] = {}
    for result in (EvalResult(*result) for results in outcome.history[:rounds] for result in results):
        for name, value in result.statistics().items():
            history.setdefault(f"{result.dataset_name} {name}", []).append(value)
    return history | ({"cvbooster": model} if return_cvbooster else {})


def _average_over_folds(names: Sequence[str], scores: Sequence[Scores]) -> list[EvalResult]:
    """Return each metric's mean and deviation over the folds. `scores` has all folds of `names[0]`, then the next's."""
    results, folds = [], len(scores) // len(names)
    for index, name in enumerate(names):
        for by_fold in zip(*scores[index * folds :][:folds], strict=True):
            (metric, *_), values, (maximize, *_) = zip(*by_fold, strict=True)
            with np.errstate(invalid="ignore", over="ignore"):
                results.append(EvalResult(name, metric, float(np.mean(values)), maximize, float(np.std(values))))
    return results
