"""The `survival` suite: Cox models of public cohorts beside XGBoost's, and the cost of a round on many rows."""

import functools
from typing import Any

import numpy as np

import oocgbm
from benchmarks.harness import Bench, measured_run

_MOST_DIFFERENCE = 0.005
_ROUNDS, _FOLDS, _REPEATS = 100, 5, 4
# Both libraries know these names, and grow a tree by the same rules under them.
_SHARED = {"max_depth": 3, "learning_rate": 0.05, "min_child_weight": 5, "reg_lambda": 1, "max_bin": 255}


def _cohort(name: str, bench: Bench) -> None:
    """Cross-validates both libraries on a cohort that scikit-survival ships, and scores both with its concordance."""
    import pandas as pd
    import xgboost
    from sklearn.model_selection import RepeatedStratifiedKFold
    from sksurv import datasets
    from sksurv.metrics import concordance_index_censored

    table, outcomes = getattr(datasets, f"load_{name}")()
    # flchain's chapter is the cause of death.
    features = pd.get_dummies(table.drop(columns="chapter", errors="ignore")).to_numpy(float)
    events, times = (outcomes[field] for field in outcomes.dtype.names)
    # XGBoost takes a censored time of 0 for an event.
    labels = np.where(events, times + 1, -times - 1)
    params = _SHARED | {"objective": "cox", "min_data_in_leaf": 0, "device_type": bench.device, "verbosity": -1}
    by_fold, folds = [], RepeatedStratifiedKFold(n_splits=_FOLDS, n_repeats=_REPEATS, random_state=0)
    for train, test in folds.split(features, events):
        data, history = oocgbm.Dataset(features[train], labels[train]), dict[str, Any]()
        validation, record = [data.create_valid(features[test], labels[test])], [oocgbm.record_evaluation(history)]
        ours = oocgbm.train(params | {"metric": "concordance"}, data, _ROUNDS, validation, callbacks=record)
        matrix = xgboost.DMatrix(features[train], labels[train])
        theirs = xgboost.train(_SHARED | {"objective": "survival:cox", "nthread": 1}, matrix, _ROUNDS)
        scores = ours.predict(features[test]), theirs.predict(xgboost.DMatrix(features[test]), output_margin=True)
        by_fold.append([concordance_index_censored(events[test], times[test], own, 0)[0] for own in scores])
        is_same = abs(history["valid_0"]["concordance"][-1] - by_fold[-1][0]) < 1e-12
        bench.check(is_same, f"{name}: the metric concordance is scikit-survival's")
    own, peer = np.mean(by_fold, axis=0).tolist()
    bench.show(name, rows=len(times), events=int(events.sum()), concordance=own, xgboost=peer)
    bench.target(f"{name}, difference from XGBoost's concordance", abs(own - peer), most=_MOST_DIFFERENCE)


def _rounds(bench: Bench) -> None:
    """Times a round of cox beside one of regression, with times in days and with all times distinct."""
    rows, random = int(10_000_000 * bench.scale), np.random.default_rng(0)
    features = random.standard_normal((rows, 32), np.float32)
    deaths = random.exponential(30_000 * np.exp(-features[:, 0]))
    data, cut = oocgbm.Dataset(features, deaths), rows * 9 // 10
    for title, times, params in [
        ("regression", deaths, {"objective": "regression"}),
        ("cox, days", np.ceil(deaths), {"objective": "cox"}),
        ("cox, days, concordance", np.ceil(deaths), {"objective": "cox", "metric": "concordance"}),
        ("cox, distinct times", deaths, {"objective": "cox"}),
    ]:
        data.set_label(np.where(times <= 3650, times, -3650))
        params = params | {"device_type": bench.device}
        run = measured_run(data.subset(range(cut)), params, 6, [data.subset(range(cut, rows))])
        bench.show(f"{rows:,} x 32, {title}", seconds_a_round=run.median_seconds)


_JOBS = {**{name: functools.partial(_cohort, name) for name in ("flchain", "gbsg2", "whas500")}, "rounds": _rounds}


def against_xgboost(bench: Bench, names: list[str]) -> None:
    bench.run_jobs(_JOBS, names or _JOBS)
