import math
import sys
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oocgbm.runtime import exact_sum
from oocgbm.runtime.exact_sum import ExactSum

LARGEST = sys.float_info.max


def sum_of(*batches):
    total = ExactSum()
    for batch in batches:
        total.add(np.array(batch, np.float64))
    return total


@given(st.lists(st.floats(-1e300, 1e300)), st.lists(st.floats(-1e-300, 1e-300)), st.randoms())
def test_is_the_rounded_true_sum_however_it_is_batched(large, tiny, random):
    values = [*large, *tiny, *(-value for value in large[1:])]
    random.shuffle(values)
    first, second = sorted(random.randint(0, len(values)) for _ in range(2))
    total = sum_of(values[:first], values[second:])
    total.merge(sum_of(values[first:second]))
    assert total.value() == float(sum(map(Fraction, values)))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([], 0.0),
        ([1e100, 1.0, -1e100], 1.0),
        ([1.0, 2.0**-53], 1.0),
        ([1.0, 2.0**-53, 5e-324], 1.0 + 2.0**-52),
        ([LARGEST, LARGEST, -LARGEST], LARGEST),
        ([-LARGEST, -LARGEST], -math.inf),
        ([math.inf, 1.0], math.inf),
        ([math.inf, -math.inf], math.nan),
        ([math.nan, 1.0], math.nan),
    ],
)
def test_corner_values(values, expected):
    merged = ExactSum()
    merged.merge(sum_of(values))
    np.testing.assert_equal([sum_of(values).value(), merged.value()], [expected, expected])


def test_reading_merging_and_folding_lose_nothing(monkeypatch):
    monkeypatch.setattr(exact_sum, "_MOST_TERMS_AT_ONCE", 1000)
    values = np.random.default_rng(0).standard_cauchy(30_000)
    total, copy = sum_of(*np.split(values[:10_000], 25)), ExactSum()
    copy.merge(total)
    assert total.value() == copy.value() == math.fsum(values[:10_000])
    total.add(values[10_000::2])
    total.add(values[10_001::2])
    assert total.value() == math.fsum(values)
    assert values.flags.writeable
