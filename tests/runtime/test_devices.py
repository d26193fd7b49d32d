import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import oocgbm
from oocgbm.params import Params
from oocgbm.runtime.devices import choose_device
from oocgbm_kernels.cuda.device import list_gpus, using_gpu
from training_samples import QUIET, mixed_table, trees_of


@pytest.fixture
def fake_cuda(monkeypatch):
    """Three cards. `selected` lists those that were selected, each of which would have got a context."""
    selected = []
    runtime = SimpleNamespace(
        getDeviceCount=lambda: 3,
        getDeviceProperties=lambda gpu: {"name": b"Card %c" % b"ABC"[gpu]},
        getDevice=lambda: selected[-1] if selected else 0,
        setDevice=selected.append,
    )
    cuda = SimpleNamespace(runtime=runtime, driver=SimpleNamespace(ctxGetCurrent=lambda: len(selected)))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    return selected


def test_using_a_gpu_touches_no_other_and_restores_the_caller_s(fake_cuda):
    with using_gpu(2):
        pass
    assert fake_cuda == [2]
    with using_gpu(1):
        assert fake_cuda[-1] == 1
    assert fake_cuda == [2, 1, 2]


def test_a_wrong_id_lists_the_visible_gpus(fake_cuda, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    with pytest.raises(oocgbm.DeviceError) as raised:
        choose_device(Params.parse({"gpu_device_id": 4}))
    assert str(raised.value) == (
        "gpu_device_id=4 does not exist; the visible GPUs under CUDA_VISIBLE_DEVICES='4,5,6' are: "
        "0 (Card A), 1 (Card B), 2 (Card C)"
    )


@pytest.mark.parametrize(("platform", "reason"), [("darwin", "macOS has no CUDA"), ("linux", "CuPy is not installed")])
def test_auto_says_why_it_uses_the_cpu(monkeypatch, caplog, platform, reason):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr("oocgbm_kernels.cuda.device.sys", SimpleNamespace(platform=platform))
    assert choose_device(Params.parse({})).kind == "cpu"
    assert caplog.messages[0].startswith(f"Using the CPU, because {reason}")


@pytest.mark.gpu
def test_every_visible_gpu_trains_from_a_fresh_thread():
    import cupy

    X, y = mixed_table(20_000, 60, seed=0)

    def train_on(settings):
        booster = oocgbm.train(QUIET | settings, oocgbm.Dataset(X, y), 3)
        return trees_of(booster), booster.report["device_name"], cupy.cuda.runtime.getDevice()

    expected = train_on({"device_type": "cpu"})[0]
    for gpu_id, name in enumerate(list_gpus()):
        with ThreadPoolExecutor(1) as fresh:
            outcome = fresh.submit(train_on, {"device_type": "cuda", "gpu_device_id": gpu_id}).result()
        assert outcome == (expected, name, gpu_id)
