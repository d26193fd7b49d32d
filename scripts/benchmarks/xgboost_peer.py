"""XGBoost on the same batches and the same card."""

import statistics
import time
from typing import Any

from benchmarks.harness import peak_memory
from benchmarks.workloads import Workload

_SHAPES = {
    "depth 6": {"max_depth": 6},
    "63 leaves": {"max_depth": 0, "max_leaves": 63, "grow_policy": "lossguide"},
}
# LightGBM's defaults: no L2 term, and 20 rows a leaf, whose hessians are about 0.25 each.
_PARAMS = {"objective": "binary:logistic", "device": "cuda", "eta": 0.1, "lambda": 0, "min_child_weight": 5}


def run_xgboost(workload: Workload, rounds: int) -> dict[str, Any]:
    """The seconds to build its matrix, and for each shape of tree its median seconds, test AUC and peak memory."""
    import cupy
    import numpy as np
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

    class Clock(xgboost.callback.TrainingCallback):
        def __init__(self) -> None:
            self.times: list[float] = []

        def after_iteration(self, *_: Any) -> bool:
            cupy.cuda.Device().synchronize()
            self.times.append(time.perf_counter())
            return False

    xgboost.set_config(use_cuda_async_pool=True)
    next(workload.batches(cupy))
    started = time.perf_counter()
    if workload.gpu_memory:
        matrix = xgboost.ExtMemQuantileDMatrix(Batches(), max_bin=workload.max_bin, cache_host_ratio=1.0)
    else:
        matrix = xgboost.QuantileDMatrix(Batches(), max_bin=workload.max_bin)
    results: dict[str, Any] = {"build_seconds": time.perf_counter() - started}
    for shape, limits in _SHAPES.items():
        cupy.get_default_memory_pool().free_all_blocks()
        clock = Clock()
        with peak_memory(on_gpu=True) as peaks:
            model = xgboost.train(_PARAMS | limits | {"max_bin": workload.max_bin}, matrix, rounds, callbacks=[clock])
        pairs = [(y.get(), model.inplace_predict(X).get()) for X, y in workload.test_set().batches(cupy)]
        auc = roc_auc_score(*map(np.concatenate, zip(*pairs, strict=True)))
        results[shape] = {"seconds": statistics.median(np.diff(clock.times).tolist()), "auc": float(auc), **peaks}
    return results
