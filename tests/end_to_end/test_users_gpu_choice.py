"""Users' code may select another GPU or stream, and leave it selected."""

import sys
import types

import numpy as np
import pytest

import oocgbm
from oocgbm_kernels.cuda.device import CudaDevice
from simulated_gpu import SimulatedGpu
from training_samples import QUIET, mixed_table, trees_of

X, Y = mixed_table(2000, 6, seed=0)


def train_with(action, device_type):
    """`action` is called from an objective, a metric and a callback."""

    def objective(scores, _):
        action()
        return scores - Y, np.ones(len(Y))

    def metric(scores, _):
        action()
        return "mean", scores.mean(), False

    params, data = QUIET | {"objective": objective, "device_type": device_type}, oocgbm.Dataset(X, Y)
    return trees_of(oocgbm.train(params, data, 3, [data], feval=metric, callbacks=[lambda env: action()]))


def test_the_gpu_is_selected_again_after_users_code(monkeypatch):
    selected, launches = {"gpu": 0, "stream": "ours"}, []
    stream = types.SimpleNamespace(use=lambda: selected.update(stream="ours"))

    class TwoGpus(SimulatedGpu):
        """Like CuPy, it keeps the choice of GPU and stream until the next one."""

        gpu_id, reselecting = 0, CudaDevice.reselecting
        _cupy = types.SimpleNamespace(cuda=types.SimpleNamespace(get_current_stream=lambda: stream))
        _runtime = types.SimpleNamespace(setDevice=lambda gpu: selected.update(gpu=gpu))

        def empty(self, shape, dtype):
            launches.append(tuple(selected.values()))
            return super().empty(shape, dtype)

    monkeypatch.setattr("oocgbm.runtime.devices.list_gpus", lambda: ["one", "other"])
    monkeypatch.setattr("oocgbm.runtime.devices._open_gpu", lambda *_, device=TwoGpus(): device)  # noqa: B008
    train_with(lambda: selected.update(gpu=1, stream="theirs"), "cuda")
    assert set(launches) == {(0, "ours")}


@pytest.mark.gpu
def test_a_stream_that_users_code_selects_is_not_trained_on():
    cuda, seen = sys.modules["cupy"].cuda, []
    ours = cuda.get_current_stream()

    def select():
        seen.append(cuda.get_current_stream())
        cuda.Stream(non_blocking=True).use()

    assert train_with(select, "cuda") == train_with(lambda: None, "cpu")
    assert set(map(id, seen)) == {id(ours)}
