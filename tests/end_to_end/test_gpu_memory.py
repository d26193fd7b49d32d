"""GPU memory as the driver counts it. Its figure is for the whole card, so nothing else may use the card meanwhile."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oocgbm
from training_samples import ONE_SPLIT, QUIET, mixed_table

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="other workers' GPU memory would be counted"),
]

ON_THE_GPU = {"device_type": "cuda"}
# The driver hands out memory in pieces of this size.
GRANULE = 2 << 20


def used_bytes():
    import cupy

    free, total = cupy.cuda.runtime.memGetInfo()
    return total - free


def test_255_leaves_on_100_000_features_stay_in_the_budget():
    """One leaf's histograms take a third of the budget."""
    budget, random = 10**9, np.random.default_rng(0)
    data = oocgbm.Dataset(random.standard_normal((200, 100_000), np.float32), random.normal(size=200))
    params = ONE_SPLIT | ON_THE_GPU | {"num_leaves": 255, "learning_rate": 0.1, "gpu_memory": budget}
    # The budget leaves out the CUDA context, with the kernels' code. A small run loads those.
    oocgbm.train(params, oocgbm.Dataset(random.normal(size=(200, 40)), random.normal(size=200)), 2)
    gc.collect()
    context, samples, finished = used_bytes(), [], threading.Event()

    def watch():
        while not finished.wait(0.002):
            samples.append(used_bytes())

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            booster = oocgbm.train(params, data, 2, callbacks=[lambda env: samples.append(used_bytes())])
        finally:
            finished.set()
    watching.result()

    driver_peak, reported_peak = max(samples) - context, booster.report["peak_gpu_bytes"]
    print(f"peak beside a context of {context:,} bytes: {driver_peak:,} by the driver, {reported_peak:,} reported")
    assert booster.feature_importance().sum() > 2 * 150
    assert reported_peak <= budget
    assert reported_peak / 2 < driver_peak <= budget


@pytest.mark.parametrize("keeps_data", [False, True])
def test_memory_is_flat_over_50_trainings(keeps_data):
    X, y = mixed_table(1000, 100, seed=0)
    boosters, datasets, during, after = [], [], [], []
    for _ in range(50):
        data = oocgbm.Dataset(X, y)
        boosters.append(oocgbm.train(QUIET | ON_THE_GPU, data, 3, callbacks=[lambda env: during.append(used_bytes())]))
        if keeps_data:
            datasets.append(data)
        del data
        after.append(used_bytes())

    peaks = [booster.report["peak_gpu_bytes"] for booster in boosters]
    print(f"after the first and last run: {after[0]:,} and {after[-1]:,} by the driver; {peaks[0]:,} and {peaks[-1]:,}")
    assert max(after) <= after[0] + GRANULE
    assert max(during) <= max(during[:3]) + GRANULE
    assert 0 < max(peaks) <= peaks[0] + GRANULE
