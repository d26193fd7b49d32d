"""XGBoost on the same batches and the same card."""

import statistics
import time
from typing import Any

import numpy as np

from benchmarks.harness import array_library, peak_memory
from benchmarks.workloads import Workload

_SHAPES = {
    "depth 6": {"max_depth": 6},
    "63 leaves": {"max_depth": 0, "max_leaves": 63, "grow_policy": "lossguide"},
    "depth 12": {"max_depth": 12},
}
# LightGBM's defaults: no L2 term, and 20 rows a leaf, whose hessians are about 0.25 each.
_PARAMS = {"objective": "binary:logistic", "eta": 0.1, "lambda": 0, "min_child_weight": 5}


def timed_xgboost(
    matrix: Any, shape: str, max_bin: int, rounds: int, device: str = "cuda", validation: tuple[Any, str] | None = None
) -> tuple[Any, float]:
    """Returns the model, and the median seconds of the rounds after the first. `validation` is (matrix, metric)."""
    import xgboost

    times: list[float] = []

    class Clock(xgboost.callback.TrainingCallback):
        def after_iteration(self, *_: Any) -> bool:
            if device == "cuda":
                array_library(device).cuda.Device().synchronize()
            times.append(time.perf_counter())
            return False

    params, evals = _PARAMS | _SHAPES[shape] | {"max_bin": max_bin, "device": device}, []
    if validation:
        params, evals = params | {"eval_metric": validation[1]}, [(validation[0], "validation")]
    model = xgboost.train(params, matrix, rounds, evals=evals, verbose_eval=False, callbacks=[Clock()])
    return model, statistics.median(np.diff(times).tolist())


def run_xgboost(workload: Workload, rounds: int) -> dict[str, Any]:
    """The seconds to build its matrix, and for each shape of tree its median seconds, test AUC and peak memory."""
    import cupy
    import xgboost
    from sklearn.metrics import roc_auc_score

    class Batches(xgboost.DataIter):
        def __init__(self) -> None:
            super().__init__(cache_prefix="cache" if workload.gpu_memory else None, on_host=True)
            self.reset()

        def reset(self) -> None:
            self._batches = workload.batches(cupy)

        def next(self, input_data: Any) -> bool:
            for X, y in self._batches:
                input_data(data=X, label=y)
                return True
            return False

    xgboost.set_config(use_cuda_async_pool=True)
    next(workload.batches(cupy))
    started = time.perf_counter()
    if workload.gpu_memory:
        matrix = xgboost.ExtMemQuantileDMatrix(Batches(), max_bin=workload.max_bin, cache_host_ratio=1.0)
    else:
        matrix = xgboost.QuantileDMatrix(Batches(), max_bin=workload.max_bin)
    results: dict[str, Any] = {"build_seconds": time.perf_counter() - started}
    for shape in ("depth 6", "63 leaves"):
        cupy.get_default_memory_pool().free_all_blocks()
        with peak_memory(on_gpu=True) as peaks:
            model, seconds = timed_xgboost(matrix, shape, workload.max_bin, rounds)
        pairs = [(y.get(), model.inplace_predict(X).get()) for X, y in workload.test_set().batches(cupy)]
        auc = roc_auc_score(*map(np.concatenate, zip(*pairs, strict=True)))
        results[shape] = {"seconds": seconds, "auc": float(auc), **peaks}
    return results
