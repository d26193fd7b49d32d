"""A small run, and ways to interfere with it."""

from functools import partial

import numpy as np

import oocgbm
from oocgbm.scan.scanner import Scanner
from oocgbm_kernels.protocol import call_each
from training_samples import sparse_signal, trees_of

ROUNDS = 8
PARAMS = {"objective": "binary", "num_leaves": 4, "look_ahead": False, "verbosity": 0}


def replace_kernel(monkeypatch, kernels, name, replacement):
    """Works in the middle of a run too, since each scan then prepares its calls anew."""
    scan = Scanner.scan

    def unprepared(scanner, *arguments, **options):
        scanner._prepared.clear()
        return scan(scanner, *arguments, **options)

    monkeypatch.setattr(Scanner, "scan", unprepared)
    monkeypatch.setitem(vars(kernels), "prepare", lambda calls: partial(call_each, calls))
    monkeypatch.setitem(vars(kernels), name, replacement)


def before_round(number, action):
    """A callback that acts each time that round, counted from 1, is about to run."""

    def callback(env):
        if env.iteration + 1 == number:
            action()

    callback.before_iteration = True
    return callback


def once(action):
    waiting = [action]
    return lambda *arguments: waiting and waiting.pop()(*arguments)


class Job:
    def __init__(self, folder, rows=6144, features=640):
        self.store = folder / "store.zarr"
        shape = {"chunk_rows": rows // 4, "chunk_features": 64, "max_bin": 31, "verbosity": -1}
        oocgbm.build_store(sparse_signal(rows, features, seed=0), self.store, shape)
        self._expected = {}

    def train(self, settings, *callbacks, data=None, rounds=ROUNDS):
        return oocgbm.train(PARAMS | settings, data or oocgbm.Dataset(self.store), rounds, callbacks=list(callbacks))

    def expected(self, rounds=ROUNDS, **settings):
        """The trees of an undisturbed run on the CPU."""
        key = (rounds, *settings.items())
        if key not in self._expected:
            self._expected[key] = trees_of(self.train(settings | {"device_type": "cpu"}, rounds=rounds))
        return self._expected[key]

    def assert_resumes(self, folder, rounds, **settings):
        resumed = self.train(settings | {"device_type": "cpu", "checkpoint_dir": folder})
        assert (resumed.report["resumed_from"], trees_of(resumed)) == (rounds, self.expected(**settings))


def flip_bit(device, buffer, index=0, mask=1):
    """A bit of an item of a flat buffer, in RAM or on the GPU."""
    if isinstance(buffer, np.ndarray):
        buffer[index] ^= mask
    else:
        device.upload(buffer[index : index + 1], device.get(buffer[index : index + 1]) ^ mask)
        device.synchronize()
