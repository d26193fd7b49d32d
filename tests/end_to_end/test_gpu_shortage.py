"""A second process takes the card's memory, so nothing else may use the card meanwhile."""

import os
import subprocess
import sys

import numpy as np
import pytest

import oocgbm
from command_line import error_of, launch
from long_runs import PARAMS, ROUNDS, before_round, once
from oocgbm.params import Params
from oocgbm.runtime.devices import check_device
from oocgbm.streaming.tile_cache import TileCache
from training_samples import trees_of

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="it would starve the other workers"),
]

ON_THE_GPU = PARAMS | {"device_type": "cuda"}
STORE_BYTES, LEFT_BYTES = 1 << 28, 160 << 20

# Each line that it reads says how many bytes to leave. It answers with how many are free.
NEIGHBOUR = """
import sys, cupy
free, held = lambda: cupy.cuda.runtime.memGetInfo()[0], []
print(free(), flush=True)
for line in sys.stdin:
    size = 1 << 32
    while size >= 2 << 20:
        if free() - size >= int(line):
            try:
                held.append(cupy.cuda.Memory(size))
                continue
            except (RuntimeError, MemoryError):
                pass
        size //= 2
    print(free(), flush=True)
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("shortage") / "store.zarr"
    X = random.integers(0, 30, (STORE_BYTES // 4096, 4096), np.uint8)
    y = X[:, ::500].sum(axis=1) + 10 * random.normal(size=len(X)) > 130
    shape = {"chunk_rows": 8192, "chunk_features": 512, "bin_construct_sample_cnt": 2000, "verbosity": -1}
    oocgbm.build_store((X, y.astype(float)), path, shape)
    return path


@pytest.fixture(scope="module")
def expected(store):
    """These runs also load the kernels, whose code takes memory too."""
    paged, resident = (train(store, budget) for budget in ({"gpu_memory": LEFT_BYTES // 2}, {}))
    assert (trees_of(paged), resident.report["peak_gpu_bytes"] > STORE_BYTES) == (trees_of(resident), True)
    return trees_of(resident)


@pytest.fixture
def leave_only(expected):
    TileCache.empty_idle()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], **pipes) as neighbour:
        assert int(neighbour.stdout.readline()) > 2 * STORE_BYTES

        def leave(size):
            print(size, file=neighbour.stdin, flush=True)
            assert int(neighbour.stdout.readline()) < size + (32 << 20)

        yield leave


def train(store, settings, *callbacks):
    return oocgbm.train(ON_THE_GPU | settings, oocgbm.Dataset(store), ROUNDS, callbacks=list(callbacks))


def the_gpu():
    return check_device(Params.parse(ON_THE_GPU))


def test_memory_that_is_taken_between_plan_and_allocation(store, expected, leave_only, monkeypatch):
    reset_peak, take = the_gpu().reset_peak, once(lambda: leave_only(LEFT_BYTES))

    def take_first():
        take()
        reset_peak()

    monkeypatch.setitem(vars(the_gpu()), "reset_peak", take_first)
    booster = train(store, {})
    print(booster.report["healed"])
    assert trees_of(booster) == expected
    assert "has run out of memory" in booster.report["healed"][0]


@pytest.mark.parametrize("allocates", [False, True])
def test_memory_that_is_taken_in_the_middle_of_a_run(store, expected, leave_only, tmp_path, allocates):
    """Plain rounds reuse their buffers and may never notice, so the second case asks for a new one."""

    def take():
        leave_only(0)
        if allocates:
            the_gpu().empty(64 << 20, np.uint8)

    booster = train(store, {"checkpoint_dir": tmp_path}, before_round(4, once(take)))
    print(booster.report["healed"])
    assert trees_of(booster) == expected
    assert not allocates or "has run out of memory" in booster.report["healed"][0]


def test_a_card_that_is_full_from_the_start_is_a_clear_error(store, leave_only, tmp_path):
    leave_only(0)
    result = launch("train", store, "-o", tmp_path / "model.txt", "device_type=cuda")
    assert "memory" in error_of(result)
