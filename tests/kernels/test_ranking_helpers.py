"""The sort and the logarithm that the ranking kernels use."""

import itertools
import math

import numpy as np
import pytest

from oocgbm_kernels.cpu.portable_math import portable_log2
from oocgbm_kernels.cpu.score_order import rank_rows


def test_rows_are_ranked_as_by_a_stable_sort():
    random = np.random.default_rng(0)
    for rows, top in itertools.product((1, 2, 63, 64, 65, 128, 129, 700), (1, 5, 16, 17, 1000)):
        scores = random.normal(size=rows).round(1)
        ranked = rank_rows(scores, top, np.empty((2, rows), np.int64))
        assert ranked.tolist() == np.argsort(-scores, kind="stable")[:top].tolist()


def test_the_portable_logarithm_is_accurate():
    for x in [1.0, 2.0, 1024.0, 1 + 1e-12, *np.exp(np.random.default_rng(0).uniform(0, 30, 300))]:
        assert portable_log2(x) == pytest.approx(math.log2(x), rel=1e-15, abs=0)
