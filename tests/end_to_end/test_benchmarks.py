"""The benchmarks are run by hand, mostly on a GPU. These tests keep them in step with the source."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import xxhash

from oocgbm_kernels.cpu.kernels import CpuKernels
from oocgbm_kernels.records import EXTENT


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")


def test_every_suite_imports():
    assert all(map(callable, importlib.import_module("benchmark").SUITES.values()))


def test_a_timed_kernel_returns_its_result(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", mock.Mock())
    timer = importlib.import_module("benchmarks.kernel_timer").KernelTimer(CpuKernels(1))
    zeros = np.zeros(4096, np.uint8)
    checksums = timer.checksum_ranges(np.array([(zeros.ctypes.data, 4096)], EXTENT))
    assert checksums.tolist() == [xxhash.xxh3_64_intdigest(bytes(4096))]
