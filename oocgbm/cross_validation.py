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
from oocgbm.init_model import InputModel, with_input_model
from oocgbm.params import Params
from oocgbm.params.spellings import overridden, without
from oocgbm.runs.data_in_use import DataInUse
from oocgbm.runs.loop import run_rounds
from oocgbm.runs.opening import long_run, open_session
from oocgbm.runs.session import Evaluation
from oocgbm.runs.setup import prepare_params, shown_params
from oocgbm.runs.stepper import Stepper
from oocgbm.runs.user_functions import UserMetrics, metrics_in, objective_in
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
    fpreproc: None = None,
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
    With `client`, a dask client, its workers do the work.
    """
    if not isinstance(train_set, Dataset):
        raise TypeError(f"cv takes an oocgbm.Dataset, not {type(train_set).__name__}")
    if fpreproc is not None:
        raise ParameterError(
            "cv(fpreproc=...) is not implemented, since the folds share each scan of the data: for data or parameters "
            "that differ by fold, call train on each Dataset.subset"
        )
    objective, functions = objective_in(params), metrics_in(feval)
    given = overridden(params.settings if isinstance(params, Params) else params, {"metric": metrics})
    params = prepare_params(given, train_set, num_boost_round)
    params.refuse(("valid", "valid_rows"), "cv, which validates on its folds")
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
        with open_session(params, [rows], evaluation, clock, [Fold(*split) for split in splits]) as session:
            model = CVBooster()
            model.boosters = list(map(booster_of, session.models))
            shown, shown_by_boosters = shown_params(given, params, train_set)
            with contextlib.ExitStack() as stack:
                for fold, booster in enumerate(model.boosters):
                    booster.params = dict(shown_by_boosters)
                    validation = {name: Probe(0, fold, name == "valid") for name in names}
                    stack.enter_context(lending(booster, DataInUse(session, Probe(0, fold), validation, {})))
                outcome = run_rounds(session, model, callbacks or (), shown)

    for fold, booster in enumerate(model.boosters if return_cvbooster else ()):
        # A fold's Datasets hold only its own rows already.
        state, sets = state_of(booster), {name: dataset_of(Probe(0, fold, name == "valid")) for name in names}
        state.params = Params.parse(without(state.params.settings, "rows"))
        training = sets.get("train") or dataset_of(Probe(0, fold))
        valid_sets = {data: name for name, data in sets.items()}
        booster._stepper = Stepper(state, params, training, valid_sets, objective, client)
    model.report, rounds = outcome.report, None
    if outcome.best_iteration:
        model.best_iteration, rounds = outcome.best_iteration, outcome.best_iteration - session.spec.input_rounds
        for booster in model.boosters:
            booster.best_iteration = outcome.best_iteration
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
