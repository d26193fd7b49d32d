"""`oocgbm demo`: bins, trains and predicts on generated data, with a store several times the memory budget."""

import time
from collections.abc import Iterator

import numpy as np

from oocgbm.binning.build import build_store
from oocgbm.cli.arguments import Arguments
from oocgbm.datasets.dataset import Dataset
from oocgbm.doctor import rehearsal
from oocgbm.doctor.child import Facts, Probe
from oocgbm.doctor.random_store import random_features
from oocgbm.metrics.auc import area_under_curve
from oocgbm.metrics.row_sums import Workplace
from oocgbm.model import Model
from oocgbm.params import Params
from oocgbm.prediction.predictor import Predictor
from oocgbm.runtime.progress import log
from oocgbm.runtime.resources import format_bytes, host_budget, scratch_folder, thread_count
from oocgbm.training import train
from oocgbm_kernels.metric_records import ScoreBatch
from oocgbm_storage import Store
from oocgbm_storage.scratch_stores import scratch_lease

_FEATURES = 2_000
_BATCH_ROWS = 5_000
_TRAINING_BATCHES = 20
_ROUNDS = 10
_STORE_OVER_BUDGET = 4
_BINNING = {"max_bin": 15, "bin_construct_sample_cnt": 5_000}
_TRAINING = {"objective": "binary", "metric": "auc", "num_leaves": 8, "learning_rate": 0.5}


def run(arguments: Arguments) -> None:
    params, started = arguments.params, time.monotonic()
    log.info("Compiling the kernels, unless an earlier run has cached them")
    _rehearse(params)
    _report("Compiled or loaded the kernels", started)

    with scratch_lease(scratch_folder(params)) as lease:
        path = lease.path
        started = time.monotonic()
        build_store(lambda: map(_batch, range(_TRAINING_BATCHES)), path, params.updated(_BINNING))
        store = Store.open(path)
        shape = f"{store.rows:,} rows of {_FEATURES:,} features"
        _report(f"Binned {shape} into a store of {format_bytes(store.nbytes)}", started)

        budget = store.nbytes // _STORE_OVER_BUDGET
        params = params.updated({"gpu_memory": budget, "host_memory": budget, **_TRAINING, **params.settings})
        started = time.monotonic()
        booster = train(params, Dataset(path), _ROUNDS)
        report = booster.report
        limit = "host_memory" if report["device"] == "cpu" else "gpu_memory"
        size = getattr(params, limit)
        _report(
            f"Trained {report['rounds']} trees on {report['device']} with {limit}="
            f"{format_bytes(size) if size else 'auto'}, streaming {format_bytes(report['bytes_scanned'])} of bins",
            started,
        )

    started = time.monotonic()
    features, labels = _batch(seed=_TRAINING_BATCHES)
    auc = _auc(booster.predict(features, raw_score=True), labels, params)
    _report(f"Predicted {len(labels):,} new rows", started)
    print(f"Test AUC: {auc:.3f}")


def _rehearse(params: Params) -> None:
    """Take the three steps on a few rows, each in its own process, since a process compiles one function at a time.

    The steps themselves report whatever fails in the other two processes.
    """
    with (
        scratch_lease(scratch_folder(params)) as binned,
        Probe(f"{__name__}:rehearse_binning", [str(binned.path)]) as binning,
        Probe(f"{__name__}:rehearse_prediction", []) as prediction,
    ):
        rehearsal.rehearse_training(params.updated(_TRAINING))
        for probe in (binning, prediction):
            probe.finish("Compiling", None)


def rehearse_binning(path: str) -> Iterator[Facts]:
    yield {"step": "binning"}
    features, labels = _batch(seed=0)
    few = features[: rehearsal.ROWS, : rehearsal.FEATURES], labels[: rehearsal.ROWS]
    build_store(lambda: [few, few], path, _BINNING | {"bin_construct_sample_cnt": rehearsal.ROWS})


def rehearse_prediction() -> Iterator[Facts]:
    yield {"step": "prediction"}
    (features, labels), params = _batch(seed=0), Params()
    Predictor(Model.for_features(random_features(_FEATURES, 2), objective="regression")).whole(features, params, None)
    _auc(features[:, 0].astype(np.float64), labels, params)


def _auc(scores: np.ndarray, labels: np.ndarray, params: Params) -> float:
    batch = ScoreBatch(scores[None], labels)
    return area_under_curve(lambda: iter([batch]), Workplace.on_cpu(host_budget(params), thread_count(params)))


def _report(step: str, started: float) -> None:
    print(f"{step} ({time.monotonic() - started:.1f} s)", flush=True)


def _batch(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Generate a batch of features and labels. Four features, far apart, decide the label; the others are noise."""
    generator = np.random.default_rng(seed)
    features = generator.integers(0, 256, (_BATCH_ROWS, _FEATURES), np.uint8).astype(np.float32)
    a, b, c, d = features[:, :: _FEATURES // 4].T / 128 - 1
    logit = 3 * a + 2 * np.sin(3 * b) + 3 * (c > 0) * d
    return features, (logit > generator.logistic(size=_BATCH_ROWS)).astype(np.float64)
