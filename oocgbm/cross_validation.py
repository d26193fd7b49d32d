"""`cv`: trains all the folds side by side, so that they share each scan of the store."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from oocgbm import progress
from oocgbm.boosting.loop import run_rounds
from oocgbm.boosting.session import Fold, Session, open_session, prepare_params
from oocgbm.callbacks import Callback, CVResult
from oocgbm.cv_booster import CVBooster
from oocgbm.dataset import Dataset
from oocgbm.errors import ParameterError
from oocgbm.folds import make_folds
from oocgbm.params import Params
from oocgbm.streaming.devices import check_device


def cv(
    params: Mapping[str, Any] | Params,
    train_set: Dataset,
    num_boost_round: int = 100,
    folds: Any = None,
    nfold: int = 5,
    stratified: bool = True,
    shuffle: bool = True,
    metrics: str | Sequence[str] | None = None,
    feval: None = None,
    init_model: None = None,
    fpreproc: None = None,
    seed: int = 0,
    callbacks: Sequence[Callback] | None = None,
    eval_train_metric: bool = False,
    return_cvbooster: bool = False,
    *,
    groups: ArrayLike | None = None,
) -> dict[str, Any]:
    """Cross-validate, as `lightgbm.cv` does. Returns `{"valid auc-mean": [per round], "valid auc-stdv": ...}`.

    `folds` is (train, test) pairs of row numbers, or a scikit-learn splitter. Without it there are `nfold` folds,
    drawn with `seed`. `groups` has an id for each row, and keeps the rows that share one in the same fold.
    Early stopping watches the mean over the folds, and cuts the results at the best round.
    `params` overrides the arguments of the same names, but `metrics` overrides `params`.
    """
    if not isinstance(train_set, Dataset):
        raise TypeError(f"cv takes an oocgbm.Dataset, not {type(train_set).__name__}")
    for name, value in (("feval", feval), ("init_model", init_model), ("fpreproc", fpreproc)):
        if value is not None:
            raise ParameterError(f"cv({name}=...) is not implemented")
    params = prepare_params(Params.parse(params).updated({"metric": metrics}), train_set, num_boost_round)
    params.refuse(("valid", "valid_rows"), "cv, which validates on its folds")
    if params.early_stopping_round > 0 and not params.metric:
        raise ParameterError(f"early_stopping_round={params.early_stopping_round} needs a metric")
    arguments = {"nfold": None if nfold == Params.nfold else nfold, "stratified": stratified, "shuffle": shuffle}
    fold_params = params.updated({name: value for name, value in arguments.items() if name not in params.given})

    check_device(params)
    with progress.verbosity(params.verbosity):
        train_set._open(params)
        splits = make_folds(train_set, fold_params, folds=folds, groups=groups, seed=operator.index(seed))
    rows = train_set._restricted(params.rows, params) if params.rows else train_set
    with open_session(params, rows, folds=[Fold(*split) for split in splits]) as session:
        model = CVBooster()
        model.boosters = list(session.boosters)
        evaluation = _Evaluation(session, eval_train_metric or params.is_provide_training_metric)
        outcome = run_rounds(session, model, evaluation, callbacks or ())

    model.report, rounds = outcome.report, None
    if outcome.best_iteration:
        model.best_iteration = rounds = outcome.best_iteration
        for booster in model.boosters:
            booster.best_iteration = rounds
    history = {name: values[:rounds] for name, values in evaluation.history.items()}
    return history | ({"cvbooster": model} if return_cvbooster else {})


class _Evaluation:
    """Called after each round, it gives each metric's mean and standard deviation over the folds, and keeps them."""

    def __init__(self, session: Session, with_training: bool) -> None:
        self._session = session
        self._held_out_by_name = {"train": False, "valid": True} if with_training else {"valid": True}
        self.history: dict[str, list[float]] = {}

    def __call__(self) -> list[CVResult]:
        results = [result for pair in self._held_out_by_name.items() for result in self._over_folds(*pair)]
        for result in results:
            for name, value in result.statistics().items():
                self.history.setdefault(f"{result.dataset_name} {name}", []).append(value)
        return results

    def _over_folds(self, name: str, held_out: bool) -> Iterator[CVResult]:
        by_fold = [self._session.evaluate_fold(fold, held_out) for fold in range(len(self._session.boosters))]
        for by_metric in zip(*by_fold, strict=True):
            (metric, *_), values, (maximize, *_) = zip(*by_metric, strict=True)
            with np.errstate(invalid="ignore", over="ignore"):
                mean, deviation = float(np.mean(values)), float(np.std(values))
            yield CVResult(name, metric, mean, maximize, deviation)
