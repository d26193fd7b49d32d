"""The commands on real data, paged, against LightGBM's quality. `pytest -rP` shows the figures."""

import json
import warnings
from pathlib import Path

import lightgbm
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score, root_mean_squared_error

import oocgbm
from command_line import call, succeeded
from training_samples import QUIET, least_budgets

# These were fixed before any result was seen. Choosing them by the results would void the comparison.
FOLDS, FOLD_SEED, OUR_SEED, LIGHTGBM_SEEDS = 3, 0, 0, range(1, 11)
TRAINING = QUIET | {"feature_fraction": 0.8, "num_leaves": 8, "learning_rate": 0.2, "num_iterations": 25}
OBJECTIVES = {"binary_classification": "binary", "arcene": "binary", "mice_snp": "regression"}
QUALITY = {"binary": ("AUC", roc_auc_score, 1), "regression": ("RMSE", root_mean_squared_error, -1)}
# LightGBM 4.7's score with each seed on the wide tables, where training them all takes a minute and a half.
RECORD = Path(__file__).with_name("lightgbm_scores.json")

CROSS_VALIDATION = QUIET | {"device_type": "cpu", "num_threads": 1, "num_leaves": 8, "learning_rate": 0.2}
TILES = {"chunk_rows": 1280, "chunk_features": 1024}


def load(folder):
    if folder.name == "binary_classification":
        table = np.vstack([np.loadtxt(folder / f"binary.{part}") for part in ("train", "test")])
        return table[:, 1:], table[:, 0]
    with np.load(folder / f"{folder.name}.npz") as arrays:
        return arrays["X"], arrays["y"].astype(np.float64)


def csv_lines(X, y):
    """Return the header of a CSV file, and an array of its lines."""
    values, places = np.unique(X, return_inverse=True)
    cells = np.array(list(map(repr, values.tolist())), object)[places.reshape(X.shape)]
    lines = [",".join([repr(label), *row]) for label, row in zip(y.tolist(), cells.tolist(), strict=True)]
    return ",".join(["y", *(f"x{feature}" for feature in range(X.shape[1]))]), np.array(lines, object)


def words(params):
    return [f"{name}={value}" for name, value in params.items()]


def is_accepted(params, data):
    def stop(env):
        raise oocgbm.EarlyStopException(0, [])

    stop.before_iteration = True
    try:
        oocgbm.train(params, data, callbacks=[stop])
    except oocgbm.ParameterError:
        return False
    return True


def paging_budget(params, store):
    """Return a budget that gives the device three quarters of the store's size beyond the least that it needs."""
    name, data = "gpu_memory" if params["device_type"] == "cuda" else "host_memory", oocgbm.Dataset(store)
    least = least_budgets(params, data)[name]
    # A refusal names whole megabytes, which is more than some of these stores hold.
    for step in (10**6 >> halvings for halvings in range(1, 8)):
        if is_accepted(params | {name: least - step}, data):
            least -= step
    return {name: least + json.loads(succeeded(call("info", store, "--json")).stdout)["bytes"] * 3 // 4}


def our_predictions(folder, params):
    store, model, report, output = (folder / name for name in ("store", "model.txt", "report.json", "predictions.txt"))
    succeeded(call("bin", folder / "train.csv", "-o", store, "label=y", *words(TILES)))
    budget = paging_budget(params, store)
    succeeded(call("train", store, "-o", model, *words(params | budget | {"report": report})))
    succeeded(call("predict", model, folder / "test.csv", "-o", output))

    report = json.loads(report.read_text())
    reads, seconds = report["bytes_scanned"] / report["store_bytes"], sum(report["round_seconds"])
    print(
        f"{folder.name}: {reads:.0f} reads of {report['store_bytes']:,} bytes in {seconds:.1f} s with", *words(budget)
    )
    assert (report["device"], report["rounds"]) == (params["device_type"], params["num_iterations"])
    assert reads > 5
    assert report["peak_gpu_bytes"] <= budget.get("gpu_memory", 0)
    return np.loadtxt(output)


def mean_score(objective, y, tests, folds):
    measure = QUALITY[objective][1]
    return np.mean([measure(y[is_test], predictions) for is_test, predictions in zip(tests, folds, strict=True)])


def lightgbm_scores(X, y, tests, params, recorded):
    """Return LightGBM's score for each seed. The record is used if training with the first seed agrees with it."""
    params = params | {"num_threads": 1, "force_col_wise": True}
    folds = [(lightgbm.Dataset(X[~is_test].astype(float), y[~is_test]), X[is_test].astype(float)) for is_test in tests]

    def score(seed):
        seeded = params | {"feature_fraction_seed": seed}
        predictions = (lightgbm.train(seeded, data).predict(unseen, num_threads=1) for data, unseen in folds)
        return float(mean_score(params["objective"], y, tests, predictions))

    first = score(LIGHTGBM_SEEDS[0])
    if len(recorded) == len(LIGHTGBM_SEEDS) and first == pytest.approx(recorded[0], rel=1e-12):
        return recorded
    scores = [first, *map(score, LIGHTGBM_SEEDS[1:])]
    if recorded:
        warnings.warn(f"{RECORD.name} does not match this LightGBM, whose scores are {scores}", stacklevel=1)
    return scores


@pytest.mark.parametrize("name", OBJECTIVES)
def test_paged_training_is_as_good_as_lightgbm(name, device_type, public_data, tmp_path):
    X, y = load(public_data / name)
    fold_of_row = np.random.default_rng(FOLD_SEED).permutation(len(y)) % FOLDS
    tests = [fold_of_row == fold for fold in range(FOLDS)]
    params = TRAINING | {"objective": OBJECTIVES[name]}
    header, lines = csv_lines(X, y)

    ours = []
    for fold, is_test in enumerate(tests):
        folder = tmp_path / f"fold-{fold}"
        folder.mkdir()
        for part, rows in (("train", ~is_test), ("test", is_test)):
            (folder / f"{part}.csv").write_text("\n".join([header, *lines[rows], ""]))
        our_params = params | {"device_type": device_type, "feature_fraction_seed": OUR_SEED}
        ours.append(our_predictions(folder, our_params))

    metric, _, sign = QUALITY[OBJECTIVES[name]]
    our_score = mean_score(OBJECTIVES[name], y, tests, ours)
    their_scores = lightgbm_scores(X, y, tests, params, json.loads(RECORD.read_text()).get(name, []))
    mean, deviation = np.mean(their_scores), np.std(their_scores, ddof=1)
    figures = f"{name} on {device_type}: {metric} {our_score:.5f}; LightGBM's {mean:.5f} +- {deviation:.5f}"
    print(figures)
    assert sign * (our_score - mean) >= -2 * deviation, figures


@pytest.mark.parametrize("name", ["arcene", "mice_snp"])
def test_a_working_set_of_a_tenth_of_the_features_loses_less_than_the_folds_differ(name, public_data):
    data = oocgbm.Dataset(*load(public_data / name))
    params = CROSS_VALIDATION | {"objective": OBJECTIVES[name]}
    exact, working = (oocgbm.cv(params | mode, data, 30) for mode in ({}, {"working_set_features": 0.1}))
    (loss, deviation), (working_loss, _) = ([values[-1] for values in result.values()] for result in (exact, working))
    figures = f"{name}: {next(iter(exact))} {working_loss:.4f}; exact {loss:.4f} +- {deviation:.4f}"
    print(figures)
    assert working_loss <= loss + deviation, figures


def test_a_thin_sample_of_a_small_table_does_cost_accuracy(public_data):
    data = oocgbm.Dataset(*load(public_data / "binary_classification"))
    params = CROSS_VALIDATION | {"objective": "binary", "metric": "auc"}
    aucs = [oocgbm.cv(params | {"working_set_rows": share}, data, 30)["valid auc-mean"][-1] for share in (0, 0.5, 0.05)]
    print("binary_classification: AUC {:.4f} on all rows, {:.4f} on half, {:.4f} on a twentieth".format(*aucs))
    assert aucs[2] < aucs[0] - 0.02
    assert aucs[2] < aucs[1]
